import pytest
import torch
from torch import nn

from fedthorn.leakage import Training, client_update, reconstruct
from fedthorn.leakage.dense import DenseStack
from fedthorn.training.functional.model import FunctionalModel
from tests.leakage.cases import Batch, mlp


def attack(model, batch, training, effort=0.25, **options):
    update = client_update(model, batch.inputs, batch.labels, training, seed=5)
    rows = len(batch.table)
    return reconstruct(
        model, update, batch.encoder, rows, training=training, effort=effort, **options
    )


def test_a_batch_wider_than_the_layers_gives_whole_rows_and_their_labels():
    batch = Batch(72)
    found = attack(mlp(batch.width, 64, 64, 2), batch, Training(), effort=0.5)
    result = batch.score(found)
    assert result.attack.rows > 0.5
    assert result.excess > 0.2
    assert (found.labels[result.pairing] == batch.labels.numpy()).mean() > 0.9


@pytest.mark.parametrize(
    "options",
    [
        {"sends": "weights", "batch_size": 4, "epochs": 5},
        {"sends": "weights", "batch_size": 5, "epochs": 2, "shuffle": True, "momentum": 0.5},
        {"sends": "weights", "clients": 4, "topology": "ring"},
        {"sends": "weights", "clients": 3, "batch_size": 4},
        {"sends": "weights", "optimizer": "adam", "lr": 0.001},
        {"sends": "weights", "optimizer": "adam", "lr": 0.001, "batch_size": 8},
        {"optimizer": "adam", "lr": 0.001, "batch_size": 4},
        {"noise": 0.001},
        {"clip_norm": 1.0, "noise_multiplier": 0.01},
        {"top_k": 0.2},
        {"quantize_bits": 4},
        {"quantize_bits": 1},
    ],
    ids=str,
)
def test_the_attack_adapts_to_the_training(options):
    batch = Batch(16)
    found = attack(mlp(batch.width, 64, 64, 2), batch, Training(**options))
    assert batch.score(found).excess > 0.25


@pytest.mark.parametrize("encoding", ["binary", "ordinal", "target"])
def test_the_attack_adapts_to_the_encoding(encoding):
    batch = Batch(16, encoding)
    found = attack(mlp(batch.width, 64, 64, 2), batch, Training(), method="matching")
    assert batch.score(found).excess > 0.25


@pytest.mark.parametrize("extra", [lambda: nn.BatchNorm1d(64), lambda: nn.Dropout(0.3)])
def test_models_whose_rows_are_mixed_or_masked_fall_to_matching(extra):
    batch = Batch(12)
    found = attack(mlp(batch.width, 64, 64, 2).insert(1, extra()), batch, Training())
    assert batch.score(found).excess > 0.2


def test_strong_private_noise_leaves_no_excess():
    batch = Batch(32)
    training = Training(clip_norm=1.0, noise_multiplier=4.0)
    found = attack(mlp(batch.width, 64, 64, 2), batch, training)
    assert not found.certified.any()
    assert batch.score(found).excess < 0.03


def test_confident_cells_are_more_often_right():
    batch = Batch(32)
    found = attack(mlp(batch.width, 64, 64, 2), batch, Training(noise=0.003), effort=1)
    result = batch.score(found)
    confidence = torch.tensor(found.confidence.to_numpy()[result.pairing])
    assert confidence[result.correct].mean() > confidence[~result.correct].mean() + 0.03


def test_a_transformer_is_attacked_through_its_attention():
    batch = Batch(6)
    model = mlp(batch.width, 64, 2)
    attention = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model[1] = nn.Sequential(nn.Unflatten(1, (4, 16)), attention, nn.Flatten())
    assert batch.score(attack(model, batch, Training(), effort=0.1)).excess > 0.2


def test_a_dense_stack_is_found_though_one_tensors_gradient_cancels():
    batch = Batch(64)
    model = mlp(batch.width, 64, 64, 2)
    # Both classes get a chance of one half, so on even labels the last bias has no gradient.
    model[-1].weight.detach().mul_(1e-4)
    nn.init.zeros_(model[-1].bias)
    assert DenseStack.find(FunctionalModel(model, Training(), batch.width), batch.inputs)
