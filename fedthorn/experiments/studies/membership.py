"""Membership inference on the one update that a study's attackers reconstruct rows from."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from fedthorn.experiments.studies.cases import CaseRun
from fedthorn.leakage import client_update
from fedthorn.leakage.inference import rates
from fedthorn.leakage.inference.gradients import Candidates
from fedthorn.leakage.inference.membership import membership_scores
from fedthorn.leakage.inference.transcript import Transcript
from fedthorn.training.functional.model import FunctionalModel

NON_MEMBERS = 1024


def infer_membership(run: CaseRun, model: nn.Module) -> None:
    """Tell the client's rows from others, given the mean of its steps' gradients.

    That mean does not say where Adam took the weights, so the attacker trains on public rows
    to find the path along which to take each candidate's gradient.
    """
    case, training = run.case, run.case.training
    members, others = run.draw()
    outsiders = others.take(np.arange(min(NON_MEMBERS, len(others) // 2)))
    public = others.take(np.arange(len(outsiders), len(others))[: case.rows])
    sent = client_update(model, members.inputs, members.labels, training)
    moved = client_update(model, public.inputs, public.labels, replace(training, sends="weights"))

    network = FunctionalModel(model, training, run.rows.encoder.width)
    unscaled = replace(training, local_optimizer="sgd")  # gradients are sent as they were taken
    transcript = Transcript(1, unscaled, training.steps(case.rows), late=False)
    transcript.add(network.weights, [moved[name] for name in network.names])
    transcript.spans[0].update = [-sent[name] for name in network.names]

    labels = np.concatenate([members.labels, outsiders.labels])
    targets = network.targets_of(network.classes(labels, len(labels)))
    inputs = torch.cat([members.inputs, outsiders.inputs]).to(targets)
    scores = membership_scores(network, transcript, Candidates(inputs, targets))
    if scores is not None:
        inside, outside = np.split(scores.double().cpu().numpy(), [len(members)])
        run.record(
            "membership",
            setting=case.setting,
            x=case.x,
            membership_auc=rates.area_under_curve(inside, outside)[0],
            membership_tpr=rates.true_positive_rate(inside, outside),
        )
