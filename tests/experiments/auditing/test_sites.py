from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from fedthorn.experiments.auditing.scenarios.cohorts import split
from fedthorn.experiments.auditing.scenarios.sites import Site
from fedthorn.leakage import Training
from fedthorn.leakage.inference.gradients import Candidates
from fedthorn.tables import Table
from fedthorn.training.functional.model import FunctionalModel, flattened


def site_of(model, inputs, labels, training):
    network = FunctionalModel(model, training, inputs.shape[1])
    rows = Candidates(inputs, network.targets[labels])
    return Site(network, None, rows, training, len(labels), seed=0), flattened(network.weights)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_site_trains_as_pytorch_does(optimizer):
    generator = torch.Generator().manual_seed(0)
    inputs, labels = torch.randn(20, 4, generator=generator), torch.arange(20) % 2
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
    training = Training(sends="weights", epochs=3, optimizer=optimizer, weight_decay=0.1)
    site, weights = site_of(model, inputs, labels, training)
    trained = deepcopy(model)
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer]
    steps = kind(trained.parameters(), 0.01, weight_decay=0.1)
    for _ in range(3):
        steps.zero_grad()
        nn.functional.cross_entropy(trained(inputs), labels).backward()
        steps.step()
    expected = flattened(trained.parameters()).detach() - weights
    torch.testing.assert_close(site.update(weights), expected, atol=1e-5, rtol=1e-3)


def test_under_dp_sgd_rows_are_sampled_one_by_one_and_noise_is_added():
    private = {"batch_size": 8, "lr": 1e-3, "clip_norm": 0.5, "noise_multiplier": 1e-9}
    model, inputs, labels = nn.Linear(400, 2), torch.eye(400)[:64] * 10, torch.zeros(64).long()
    site, weights = site_of(model, inputs, labels, Training(sends="weights", **private))
    # Eight draws at a rate of 1/8 miss a row with a chance of 0.34. An epoch would miss none.
    missed = site.update(weights)[:64].abs() < 1e-6
    assert 0.15 < missed.float().mean() < 0.55
    noisy = Training(sends="weights", **private | {"noise_multiplier": 2})
    site, weights = site_of(model, inputs, labels, noisy)
    spread = 1e-3 * 2 * 0.5 / 8 * 8**0.5
    assert site.update(weights)[:800].view(2, 400)[:, 64:].std() == pytest.approx(spread, rel=0.1)


def test_no_person_plays_two_parts():
    persons = np.random.default_rng(0).integers(200, size=1000)
    table = Table(pd.DataFrame({"x": np.arange(1000.0)}), persons % 2, persons=persons)
    cohorts = split(table, 300, sites=4, seed=0)
    parts = [set(each.persons) for each in (cohorts.members, cohorts.held_out, cohorts.public)]
    assert sum(map(len, parts)) == len(set(persons))
    assert len(cohorts.members) == pytest.approx(300, abs=6)
    assert set().union(*(site.persons for site in cohorts.others)) <= parts[2]
