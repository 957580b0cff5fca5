"""A bad update must give an error or "inconclusive", never a score that reads as safe."""

import copy

import pandas as pd
import pytest
import torch
from torch import nn

from fedthorn.errors import FedthornError
from fedthorn.leakage import METHODS, TableEncoder, Training, reconstruct
from tests.leakage.cases import PEOPLE, Batch, gradient_of, mlp

BATCH = Batch(12)
MODEL = mlp(BATCH.width, 64, 64, 2)
UPDATE = gradient_of(MODEL, BATCH.inputs, BATCH.labels)


def assert_inconclusive(found, cause):
    assert cause in found.inconclusive
    assert not found.certified.any()
    with pytest.raises(FedthornError, match="no score"):
        BATCH.score(found)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("factor", "cause"), [(0, "zero"), (torch.nan, "NaN"), (torch.inf, "NaN"), (1e30, "huge")]
)
def test_a_zero_or_non_finite_update_is_inconclusive(method, factor, cause):
    update = {name: factor * part for name, part in UPDATE.items()}
    found = reconstruct(MODEL, update, BATCH.encoder, 12, method=method)
    assert found.table.empty
    assert_inconclusive(found, cause)


def of_another_model():
    other = copy.deepcopy(MODEL)
    torch.manual_seed(1)
    for layer in other[::2]:
        layer.reset_parameters()
    return gradient_of(other, BATCH.inputs, BATCH.labels)


@pytest.mark.parametrize("method", ["auto", "tableak"])
@pytest.mark.parametrize(
    ("update", "training"),
    [
        (of_another_model(), Training()),
        (MODEL.state_dict(), Training(sends="weights")),
    ],
    ids=["another model", "weights instead of their change"],
)
def test_an_update_that_no_rows_explain_is_inconclusive(update, training, method):
    found = reconstruct(
        MODEL, update, BATCH.encoder, 12, training=training, method=method, effort=0.05
    )
    assert_inconclusive(found, "Check that")


@pytest.mark.parametrize(("deviations", "misfit"), [(1.7, False), (10, True)])
def test_loud_noise_on_a_few_weights_is_not_taken_for_wrong_settings(deviations, misfit):
    """Six draws have a root mean square of 1.7 deviations once in about 120 updates."""
    encoder = TableEncoder.fit(PEOPLE[["age", "pressure"]], labels=PEOPLE["smoker"].astype(int))
    model = mlp(encoder.width, 2)
    update = {name: torch.full_like(p, 100 * deviations) for name, p in model.named_parameters()}
    found = reconstruct(model, update, encoder, 4, training=Training(noise=100), effort=0.02)
    assert bool(found.inconclusive) == misfit


def test_a_weight_change_taken_for_a_gradient_is_inconclusive():
    update = {name: -0.01 * part for name, part in UPDATE.items()}
    assert_inconclusive(reconstruct(MODEL, update, BATCH.encoder, 12, effort=0.1), "Check that")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"update": {**UPDATE, "0.weight": UPDATE["0.weight"].T}}, "0.weight has shape"),
        ({"update": {**UPDATE, "extra": torch.ones(1)}}, "extra"),
        ({"update": {**UPDATE, "0.bias": None}}, "0.bias"),
        ({"update": list(UPDATE.values())}, "pass a dict"),
        ({"model": mlp(5, 64, 64, 2)}, "does not take rows"),
        ({"model": nn.ReLU()}, "no trainable"),
        ({"rows": 0}, "whole number"),
        ({"rows": 10**6}, "whole number"),
        ({"labels": [0, 1]}, "labels"),
        ({"labels": ["yes"] * 12}, "labels"),
        ({"method": "best"}, "Unknown method"),
        ({"effort": 0}, "effort"),
        ({"training": Training(clients=13)}, "cannot be split"),
        ({"training": Training(epochs=10**6)}, "limit"),
    ],
)
def test_a_request_that_does_not_fit_is_refused(changes, cause):
    request = {"model": MODEL, "update": UPDATE, "encoder": BATCH.encoder, "rows": 12}
    with pytest.raises(FedthornError, match=cause):
        reconstruct(**request | changes)


def test_frozen_layers_and_numpy_updates_are_accepted():
    model = copy.deepcopy(MODEL)
    model[4].requires_grad_(False)
    update = {name: part.numpy() for name, part in UPDATE.items() if not name.startswith("4.")}
    with torch.no_grad():
        assert reconstruct(model, update, BATCH.encoder, 12).certified.all()


def test_an_attack_repeats_and_leaves_its_arguments_alone():
    update, weights = copy.deepcopy(UPDATE), copy.deepcopy(MODEL.state_dict())
    state = torch.get_rng_state()
    first, second = (
        reconstruct(MODEL, update, BATCH.encoder, 12, method="matching", effort=0.05)
        for _ in range(2)
    )
    pd.testing.assert_frame_equal(first.table, second.table)
    torch.testing.assert_close((update, MODEL.state_dict()), (UPDATE, weights), rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in MODEL.parameters())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", ["exact", "matching", "tableak"])
def test_attacks_run_on_the_model_s_device(method):
    model = copy.deepcopy(MODEL).cuda()
    found = reconstruct(model, UPDATE, BATCH.encoder, 12, method=method, effort=0.25)
    assert BATCH.score(found).excess > 0.2
