"""Runs whose sites differ in size, features and labels, and runs of regression."""

import numpy as np
import pytest
import torch

from fedthorn.errors import FedthornError
from fedthorn.experiments import run
from fedthorn.federation.federation import Federation
from fedthorn.settings.federation import RunSettings
from fedthorn.tasks import Examples, Task


def federation(**settings):
    return Federation(RunSettings.of({"clients": 5, "device": "cpu"}, settings))


def line(rows: int = 600) -> Task:
    """y = 3·x₀ − x₁, and noise of a tenth of the variance: the least relative error is √0.1."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows + 4000, 2))
    y = x @ [3, -1] + rng.normal(scale=(10 / 9) ** 0.5, size=len(x))
    train, test = (Examples(x[r], y[r], continuous=True) for r in (np.s_[:rows], np.s_[rows:]))
    return Task(train, test, classes=1)


@pytest.mark.parametrize("partition", ["iid", "dirichlet"])
@pytest.mark.parametrize(
    ("faulty", "rows"), [("largest", [160, 80]), ("middle", [40, 20]), ("smallest", [10, 20])]
)
def test_the_faulty_sites_are_those_of_the_size_asked_for(partition, faulty, rows):
    sites = federation(
        partition=partition, train_rows=310, size_ratio=16, faulty=faulty, attack="ipm", malicious=2
    )
    sizes = list(map(len, sites.shards))
    assert sorted(sizes) == [10, 20, 40, 80, 160]
    assert [size for client, size in enumerate(sizes) if sites.adversary.controls(client)] == rows


def test_each_site_has_one_scale_and_offset_in_every_round():
    plain, shifted = federation(), federation(feature_shift=0.5)
    fits = {}
    for round, client in [(1, 0), (2, 0), (1, 1)]:
        x, seen = (each.job(round, client).x.flatten().numpy() for each in (plain, shifted))
        fits[round, client] = np.polyfit(x, seen, 1)
        assert np.allclose(np.polyval(fits[round, client], x), seen, atol=1e-4)
    assert np.allclose(fits[1, 0], fits[2, 0])
    assert not np.allclose(fits[1, 0], fits[1, 1], atol=0.01)


def test_a_rare_class_is_rare_in_training_alone():
    sites = federation(rare_share=0.02)
    labels = sites.task.train.y[np.concatenate(sites.shards)]
    assert (labels == 0).float().mean() == pytest.approx(0.02, abs=0.001)
    assert len(sites.task.test) == 360


def test_test_rows_do_not_depend_on_the_seed():
    first, second = (federation(test_rows=50, seed=seed).task.test for seed in (0, 1))
    assert len(first) == 50
    assert torch.equal(first.x, second.x)


def test_regression_reaches_the_noise_and_flipped_targets_spoil_it(tmp_path, monkeypatch):
    monkeypatch.setattr("__main__.line", line, raising=False)
    settings = {"task": "__main__:line", "model": "linear", "clients": 4, "rounds": 14}
    settings |= {"defense": "fedavg", "alpha": 5, "momentum": 0}
    clean = run(**settings, out=tmp_path / "clean").summary
    assert clean["relative_error"] == pytest.approx(0.1**0.5, abs=0.02)
    assert clean["accuracy"] is clean["balanced_accuracy"] is None
    faulty = run(**settings, attack="label-flip", faulty="largest", out=tmp_path / "faulty")
    assert faulty.summary["relative_error"] > 0.5


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"task": "diabetes", "rare_share": 0.1}, "rare-share needs classes"),
        ({"task": "diabetes", "attack": "label-flip(source=0, target=0)"}, "task with classes"),
        ({"task": "diabetes", "attack": "badnets"}, "aims at a class"),
        ({"size_ratio": 5000}, "too few for 5 clients with size-ratio 5000"),
        ({"size_ratio": 0.5}, "size-ratio"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(settings, cause):
    with pytest.raises(FedthornError, match=cause):
        sites = federation(**settings)
        sites.train(1, [0], sites.initial_model)
