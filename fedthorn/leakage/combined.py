"""The exact search and gradient matching together, each taking up what the other leaves."""

from dataclasses import replace

import torch

from fedthorn.leakage.exact.certificates import Prover
from fedthorn.leakage.exact.search import search
from fedthorn.leakage.matching.dropout import dropouts
from fedthorn.leakage.matching.search import match
from fedthorn.leakage.problem import Guess, Problem
from fedthorn.training.functional.training import Training


def strongest(problem: Problem) -> Guess:
    """Prove what can be proved, and match the rest. Matched rows often prove the next few."""
    prover = Prover(problem)
    search(prover)
    while prover.missing:
        rest = match(_remainder(prover))
        if not (prover.can_prove and prover.offer(rest.rows)):
            return _proved(prover).joined(rest) if len(prover.rows) else _checked(rest, prover)
        search(prover)
    return _proved(prover)


def exact_only(problem: Problem) -> Guess:
    """Prove what can be proved. The other rows are blind draws; with no proof, inconclusive."""
    prover = Prover(problem)
    search(prover)
    proved, missing = _proved(prover), prover.missing
    if not missing:
        return proved
    blind = Guess.unproved(
        rows=problem.space.sample(missing),
        labels=prover.labels.new_zeros(missing),
        confidence=proved.confidence.new_zeros(missing, len(problem.encoder.columns)),
        method=proved.method,
        unexplained=0.0 if len(prover.rows) else 1.0,
    )
    return proved.joined(blind)


def _checked(guess: Guess, prover: Prover) -> Guess:
    """Rows in the row spaces that fit no labels show that the stated loss or scale is wrong."""
    problem = prover.problem
    excused = problem.training.distorted or dropouts(problem.network.model)
    return replace(guess, unexplained=1.0) if prover.misfit and not excused else guess


def _proved(prover: Prover) -> Guess:
    columns = len(prover.problem.encoder.columns)
    confidence = torch.ones(len(prover.rows), columns, device=prover.rows.device)
    return Guess(prover.rows, prover.labels, confidence, prover.certified, "exact")


def _remainder(prover: Prover) -> Problem:
    """Return the problem that is left once the proved rows' gradient is taken out."""
    problem, network = prover.problem, prover.network
    if not len(prover.rows):
        return problem
    known = network.gradient(network.weights, prover.rows, network.targets_of(prover.labels))
    scale = problem.rows / prover.missing
    pairs = zip(problem.gradient, known, strict=True)
    update = [(scale * whole - (scale - 1) * part).float() for whole, part in pairs]
    before = problem.training
    training = Training(
        loss=before.loss,
        classes=before.classes,
        label_range=before.label_range,
        clip_norm=before.clip_norm,
        noise=scale * max(problem.noise) if before.distorted else 0.0,
    )
    return replace(problem, update=update, rows=prover.missing, training=training, labels=None)
