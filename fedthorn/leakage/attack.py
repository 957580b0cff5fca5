"""``reconstruct``: the one entry point to every attack."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedthorn.errors import FedthornError
from fedthorn.leakage.combined import exact_only, strongest
from fedthorn.leakage.matching import tableak
from fedthorn.leakage.matching.dropout import with_unknown_dropout
from fedthorn.leakage.matching.search import match
from fedthorn.leakage.problem import Guess, Problem, read_update
from fedthorn.leakage.result import Reconstruction
from fedthorn.leakage.space import RowSpace
from fedthorn.tables.encoder import TableEncoder
from fedthorn.training.functional.model import FunctionalModel, flattened
from fedthorn.training.functional.training import Training

MAX_ROWS = 4096
MAX_PARAMETERS = 20_000_000
MAX_STEPS = 5000
#: An update is taken not to come from the stated model and training if this share of its energy
#: cannot be explained by any rows that the attack finds.
MAX_UNEXPLAINED = 0.4
#: The same goes if the rows found would give an update that is off by this many times its length.
MAX_MISMATCH = 3.0
CHECK_SETTINGS = "Check that the model, schema, row count and training settings are the client's."

METHODS: dict[str, Callable[[Problem], Guess]] = {
    "auto": strongest,
    "exact": exact_only,
    "matching": match,
    "tableak": tableak.TABLEAK,
    "tableak-unadapted": tableak.TABLEAK_UNADAPTED,
    "inverting-gradients": tableak.INVERTING_GRADIENTS,
    "dlg": tableak.DLG,
}
NUMERIC_LABEL_METHODS = ("auto", "exact", "matching")


def reconstruct(
    model: nn.Module,
    update: Mapping[str, Tensor],
    encoder: TableEncoder,
    rows: int,
    *,
    training: Training | None = None,
    labels: ArrayLike | Tensor | None = None,
    method: str = "auto",
    effort: float = 1.0,
    seed: int = 0,
) -> Reconstruction:
    """Recover the rows that a client trained on from the update that it sent.

    Args:
        model: The global model that the client started from, in the mode that it trained in. It
            is not changed, and the attack runs on its device.
        update: A tensor for each trainable parameter's name: a gradient, or a weight change if
            ``training`` says so. Buffers are ignored.
        encoder: How the client encoded its table.
        rows: How many rows the client used.
        training: How the update was made; by default, one gradient of the mean cross-entropy.
        labels: The rows' class numbers, if the attacker is to be given them.
        method: A name in ``METHODS``.
        effort: Scales the length of the search, and so the time that a hard case takes.
        seed: Fixes the attack's random starts.
    """
    if method not in METHODS:
        raise FedthornError(f"Unknown method {method!r}: use {', '.join(METHODS)}.")
    problem = pose(
        model, update, encoder, rows, training=training, labels=labels, effort=effort, seed=seed
    )
    if problem.network.regression and method not in NUMERIC_LABEL_METHODS:
        raise FedthornError(f"The method {method!r} needs classes: use auto for a numeric label.")
    if fault := _fault(problem):
        return _inconclusive(problem, method, fault)
    # Only the plain form of attention has a second derivative.
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        guess = METHODS[method](problem)
    if not guess.rows.isfinite().all():
        return _inconclusive(problem, method, f"The search overflowed. {CHECK_SETTINGS}")
    table = encoder.decode(guess.rows)
    mismatch = _mismatch(problem, encoder.encode(table), guess.labels)
    return Reconstruction(
        table=table,
        certified=guess.certified.cpu().numpy(),
        labels=guess.labels.cpu().numpy(),
        confidence=pd.DataFrame(guess.confidence.cpu().numpy(), columns=encoder.names),
        method=guess.method,
        mismatch=mismatch,
        inconclusive=_misfit(problem, guess, mismatch),
    )


def pose(
    model: nn.Module,
    update: Mapping[str, Tensor],
    encoder: TableEncoder,
    rows: int,
    *,
    training: Training | None = None,
    labels: ArrayLike | Tensor | None = None,
    effort: float = 1.0,
    seed: int = 0,
) -> Problem:
    """Check the arguments of ``reconstruct`` and gather them for an attack."""
    training = training or Training()
    _check_limits(model, rows, training, effort)
    network = FunctionalModel(with_unknown_dropout(model).float(), training, encoder.width)
    if network.regression and labels is not None:
        raise FedthornError("A numeric label is searched for with its row: leave labels out.")
    return Problem(
        network=network,
        update=read_update(model, network, update),
        encoder=encoder,
        space=RowSpace(encoder, network.targets.device, seed),
        rows=int(rows),
        training=training,
        labels=None if labels is None else network.classes(labels, rows),
        effort=effort,
    )


def _check_limits(model: nn.Module, rows: int, training: Training, effort: float) -> None:
    if not 0 < effort < math.inf:
        raise FedthornError(f"The effort is {effort}: it must be above zero.")
    if not (1 <= rows <= MAX_ROWS and rows % 1 == 0):
        raise FedthornError(f"Cannot attack {rows} rows: give a whole number from 1 to {MAX_ROWS}.")
    parameters = sum(parameter.numel() for parameter in model.parameters())
    steps = training.steps(rows) * training.clients
    for size, limit, noun in (
        (parameters, MAX_PARAMETERS, "parameters"),
        (steps, MAX_STEPS, "steps"),
    ):
        if size > limit:
            raise FedthornError(
                f"Cannot attack an update of {size:,} {noun}: the limit is {limit:,}."
            )


def _misfit(problem: Problem, guess: Guess, mismatch: float) -> str | None:
    """Say so if the update does not look as if this model and training had made it."""
    if guess.unexplained is None:
        return None
    overshoots = mismatch > MAX_MISMATCH and not problem.training.distorted
    if guess.unexplained <= MAX_UNEXPLAINED and not overshoots:
        return None
    return f"The {guess.method} attack found no rows that explain the update. {CHECK_SETTINGS}"


def _fault(problem: Problem) -> str | None:
    """Say why there is nothing to attack, if that is so."""
    if not all(part.isfinite().all() for part in problem.network.weights):
        return "The model has NaN or infinite weights, so training had already diverged."
    if not all(part.square().sum().isfinite() for part in problem.update):
        return "The update has NaN, infinite or huge values, so the client's training diverged."
    if not any(part.square().sum() > 0 for part in problem.update):
        return "The update is zero. Check that it is the weights after training minus those before."
    return None


def _inconclusive(problem: Problem, method: str, reason: str) -> Reconstruction:
    encoder = problem.encoder
    return Reconstruction(
        table=encoder.decode(torch.zeros(0, encoder.width)),
        certified=np.zeros(0, dtype=bool),
        labels=np.zeros(0, dtype=np.int64),
        confidence=pd.DataFrame(columns=encoder.names, dtype=float),
        method=method,
        mismatch=math.nan,
        inconclusive=reason,
    )


def _mismatch(problem: Problem, rows: Tensor, labels: Tensor) -> float:
    targets = problem.network.targets_of(labels)
    replayed = problem.replay(rows[None].to(targets), targets, smooth=False)
    ours, seen = flattened(replayed), flattened(problem.update)
    return float((ours - seen).norm() / seen.norm())
