"""The simulated client against torch.optim and torch.nn, which it shares no code with."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from fedthorn.errors import FedthornError
from fedthorn.leakage import LOSSES, Training, client_update
from fedthorn.training.privacy.distortions import keep_top_k, quantize
from tests.leakage.cases import Batch, gradient_of, mlp

BATCH = Batch(12)


def train(model, optimizer, inputs, labels, size, epochs):
    gradients = []
    for _ in range(epochs):
        for rows, classes in zip(inputs.split(size), labels.split(size), strict=True):
            optimizer.zero_grad()
            functional.cross_entropy(model(rows), classes).backward()
            gradients.append([parameter.grad.clone() for parameter in model.parameters()])
            optimizer.step()
    return [torch.stack(each).mean(0) for each in zip(*gradients, strict=True)]


def change(after, before):
    return [a - b for a, b in zip(after.parameters(), before.parameters(), strict=True)]


def assert_update(update, expected):
    torch.testing.assert_close(list(update.values()), list(expected), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("sends", ["gradient", "weights"])
@pytest.mark.parametrize(
    ("name", "optimizer", "options"),
    [
        ("sgd", torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
        ("adam", torch.optim.Adam, {"lr": 0.01, "weight_decay": 0.01}),
    ],
)
def test_local_training_matches_torch(sends, name, optimizer, options):
    model = mlp(BATCH.width, 8, 2)
    client = copy.deepcopy(model)
    mean = train(
        client, optimizer(client.parameters(), **options), BATCH.inputs, BATCH.labels, 5, 2
    )
    training = Training(sends=sends, optimizer=name, batch_size=5, epochs=2, **options)
    update = client_update(model, BATCH.inputs, BATCH.labels, training)
    assert_update(update, mean if sends == "gradient" else change(client, model))


def test_a_ring_is_one_sequence_of_steps_and_parallel_clients_are_one_batch():
    model = mlp(BATCH.width, 8, 2)
    last = copy.deepcopy(model)
    train(last, torch.optim.SGD(last.parameters(), 0.5), BATCH.inputs, BATCH.labels, 4, 1)
    ring = Training(sends="weights", lr=0.5, clients=3, topology="ring")
    assert_update(client_update(model, BATCH.inputs, BATCH.labels, ring), change(last, model))
    together = gradient_of(model, BATCH.inputs, BATCH.labels).values()
    assert_update(client_update(model, BATCH.inputs, BATCH.labels, Training(clients=3)), together)


@pytest.mark.parametrize(
    ("name", "outputs", "reference"),
    [
        ("cross-entropy", 1, lambda z, y: nn.BCEWithLogitsLoss()(z[:, 0], y.float())),
        ("bce", 1, lambda z, y: nn.BCELoss()(z[:, 0], y.float())),
        ("mse", 1, lambda z, y: nn.MSELoss()(z[:, 0], y.float())),
        ("mse", 2, lambda z, y: nn.MSELoss()(z, functional.one_hot(y).float())),
        (
            "ordinal",
            2,
            lambda z, y: nn.BCEWithLogitsLoss()(z, (y[:, None] > torch.arange(2)) * 1.0),
        ),
    ],
)
def test_losses_match_torch(name, outputs, reference):
    model = mlp(BATCH.width, 8, outputs).append(nn.Sigmoid() if name == "bce" else nn.Identity())
    update = client_update(model, BATCH.inputs, BATCH.labels, Training(loss=name))
    assert_update(update, gradient_of(model, BATCH.inputs, BATCH.labels, reference).values())


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_s_error_is_its_derivative(name, outputs):
    loss = LOSSES[name]
    targets = loss.targets(outputs, 2)
    values = torch.linspace(0.1, 0.9, targets.numel()).view_as(targets).requires_grad_()
    (expected,) = torch.autograd.grad(loss.per_row(values, targets).sum(), values)
    torch.testing.assert_close(loss.error(values, targets), expected)


@pytest.mark.parametrize("entries_at_a_time", [1, 1500, 10**6])
def test_each_row_is_clipped_before_averaging(monkeypatch, entries_at_a_time):
    monkeypatch.setattr(
        "fedthorn.training.functional.model.ROW_GRADIENT_ENTRIES", entries_at_a_time
    )
    model = mlp(BATCH.width, 8, 2)
    clipped = []
    for row, label in zip(BATCH.inputs, BATCH.labels, strict=True):
        model.zero_grad()
        functional.cross_entropy(model(row), label).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.5)
        clipped.append([parameter.grad.clone() for parameter in model.parameters()])
    expected = [torch.stack(each).mean(0) for each in zip(*clipped, strict=True)]
    assert_update(
        client_update(model, BATCH.inputs, BATCH.labels, Training(clip_norm=1.5)), expected
    )


@pytest.mark.parametrize(
    ("options", "expected"), [({"noise": 0.5}, 0.5), ({"noise_multiplier": 3}, 3 * 2 / 12)]
)
def test_noise_has_the_stated_size(options, expected):
    model = mlp(BATCH.width, 200, 2)
    clean, noisy = (
        client_update(model, BATCH.inputs, BATCH.labels, Training(clip_norm=2, **extra))["0.weight"]
        for extra in ({}, options)
    )
    assert (noisy - clean).std() == pytest.approx(expected, rel=0.05)


def test_top_k_ranks_all_tensors_together_and_quantisation_rounds():
    kept = keep_top_k([torch.tensor([1.0, -4.0]), torch.tensor([3.0, 2.0])], 0.5)
    assert [part.tolist() for part in kept] == [[0, -4], [3, 0]]
    values = torch.tensor([-3.0, 0.4, 1.6])
    assert quantize(values, 3).tolist() == [-3, 0, 2]
    assert quantize(values, 1).tolist() == pytest.approx([-5 / 3, 5 / 3, 5 / 3])


def test_the_model_and_the_global_generator_are_left_alone():
    model = nn.Sequential(nn.BatchNorm1d(BATCH.width), nn.Dropout(), nn.Linear(BATCH.width, 2))
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    training = Training(sends="weights", batch_size=6, shuffle=True, noise=0.1)
    first, second = (client_update(model, BATCH.inputs, BATCH.labels, training) for _ in range(2))
    torch.testing.assert_close(first, second)
    torch.testing.assert_close(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "options",
    [
        {"sends": "delta"},
        {"loss": "hinge"},
        {"lr": 0},
        {"epochs": 0},
        {"batch_size": 2.5},
        {"noise": float("nan")},
        {"top_k": 10},
        {"noise_multiplier": 1},
        {"topology": "ring"},
        {"max_grad_norm": 1},
        {"momentun": 0.5},
    ],
)
def test_impossible_settings_are_refused(options):
    (name,) = options
    with pytest.raises(FedthornError, match="learning_rate" if name == "lr" else name):
        Training(**options)
