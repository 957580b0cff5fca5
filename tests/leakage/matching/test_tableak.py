import math

import pandas as pd
import pytest
import torch
from torch import nn

from fedthorn.leakage import TableEncoder, Training, client_update, reconstruct
from fedthorn.leakage.attack import pose
from fedthorn.leakage.matching.pooling import align, entropy_confidence
from fedthorn.leakage.matching.tableak import Relaxation, cosine_distance
from tests.leakage.cases import Batch, gradient_of, mlp


def joined(update):
    return torch.cat([part.flatten() for part in update.values()])


@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU, nn.GELU, nn.Mish])
def test_the_batched_distance_and_its_derivative_match_plain_autograd(activation):
    batch = Batch(6)
    model = mlp(batch.width, 16, 16, 2, activation=activation)
    update = gradient_of(model, batch.inputs, batch.labels)
    problem = pose(model, update, batch.encoder, 6)
    assert (problem.stack is None) == (activation is nn.Mish)
    rows = torch.randn(3, 1, 6, batch.width, requires_grad=True)
    ours = cosine_distance(problem, rows, torch.eye(2)[batch.labels].expand(3, -1, -1))
    expected = []
    for (member,) in rows:
        loss = nn.functional.cross_entropy(model(member), batch.labels)
        parts = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        guess = torch.cat([part.flatten() for part in parts])
        expected.append(1 - torch.cosine_similarity(guess, joined(update), dim=0))
    torch.testing.assert_close(ours, torch.stack(expected))
    slopes = [torch.autograd.grad(total, rows)[0] for total in (ours.sum(), sum(expected))]
    torch.testing.assert_close(*slopes)


def test_the_relaxation_is_a_softmax_of_raw_logits_and_a_bounded_sigmoid():
    table = pd.DataFrame({"n": [0, 1, 5, 10], "c": list("aabc")})
    encoder, model = TableEncoder.fit(table), mlp(4, 2)
    space = pose(model, dict(model.named_parameters()), encoder, 1).space
    variables = torch.tensor([[0.3, 1.0, -2.0, 0.5]], requires_grad=True)
    mean, std = torch.tensor(encoder.mean).float(), torch.tensor(encoder.std).float()
    raw = torch.cat(
        [10 * variables[:, :1].sigmoid(), (variables * std + mean)[:, 1:].softmax(1)], 1
    )
    ours, expected = Relaxation(space, space.groups)(variables), (raw - mean) / std
    torch.testing.assert_close(ours, expected)
    slopes = [torch.autograd.grad(rows.square().sum(), variables)[0] for rows in (ours, expected)]
    torch.testing.assert_close(*slopes)


def test_members_are_aligned_and_their_entropy_sets_confidence():
    table = pd.DataFrame({"n": [0, 10, 20], "c": list("aab")})
    encoder = TableEncoder.fit(table)
    other = pd.DataFrame({"n": [20, 0, 12], "c": list("bba")})
    ensemble = align(torch.stack([encoder.encode(table), encoder.encode(other)]), 0, encoder)
    assert encoder.decode(ensemble[1])["n"].tolist() == [0, 12, 20]
    expected = torch.tensor([[1, 0], [math.exp(-0.2 / 2**0.5), 1], [1, 1]])
    torch.testing.assert_close(entropy_confidence(ensemble, encoder), expected)


@pytest.mark.parametrize("method", ["dlg", "inverting-gradients", "tableak"])
def test_published_attacks_beat_the_control_on_a_small_batch(method):
    batch = Batch(4)
    model = mlp(batch.width, 64, 64, 2)
    update = gradient_of(model, batch.inputs, batch.labels)
    found = reconstruct(
        model,
        update,
        batch.encoder,
        4,
        labels=batch.labels,
        method=method,
        effort=0.1 if method == "tableak" else 0.4,
    )
    assert not found.certified.any()
    assert batch.score(found).excess > 0.2


def test_the_fedavg_form_estimates_label_counts_and_beats_the_control():
    batch, training = Batch(8), Training(sends="weights", batch_size=4, epochs=2)
    model = mlp(batch.width, 64, 64, 2)
    update = client_update(model, batch.inputs, batch.labels, training)
    found = reconstruct(
        model, update, batch.encoder, 8, training=training, method="tableak", effort=0.04
    )
    assert abs(found.labels.sum() - int(batch.labels.sum())) <= 1
    assert batch.score(found).excess > 0.2


def test_a_softmax_over_bits_is_what_makes_binary_encoding_look_safe():
    batch = Batch(6, "binary")
    model = mlp(batch.width, 64, 64, 2)
    update = gradient_of(model, batch.inputs, batch.labels)
    adapted, unadapted = (
        batch.score(
            reconstruct(model, update, batch.encoder, 6, labels=batch.labels, method=m, effort=0.1)
        )
        for m in ("tableak", "tableak-unadapted")
    )
    assert adapted.attack.cells > unadapted.attack.cells + 0.25
