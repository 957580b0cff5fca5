"""The attacks, on updates from a plain PyTorch training loop."""

from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm
from torch import nn

from fedthorn.core.seeds import torch_seeded
from fedthorn.leakage import TableEncoder, Training
from fedthorn.leakage.embeddings import Embedded, level_counts
from fedthorn.leakage.inference.attributes import HiddenColumn, infer_values
from fedthorn.leakage.inference.fedmia import fedmia_scores
from fedthorn.leakage.inference.gradients import Candidates, factors
from fedthorn.leakage.inference.membership import membership_scores
from fedthorn.leakage.inference.rare import held_labels, held_levels
from fedthorn.leakage.inference.rates import true_positive_rate
from fedthorn.leakage.inference.transcript import Transcript
from fedthorn.tasks.embedding_model import EntityEmbeddings
from fedthorn.tasks.models import linear, mlp
from fedthorn.training.functional.model import FunctionalModel, flattened

SITE, ROUNDS, BATCH, CLASSES = 64, 6, 16, 3
RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(RANDOM.normal(size=(800, 12))).assign(
    illness=RANDOM.choice(list("abcd"), 800), town=RANDOM.choice(40, 800).astype(str)
)
ENCODER = TableEncoder.fit(TABLE)
LABELS = torch.tensor(np.where(np.arange(800) == SITE, 2, TABLE[0] > 0))
"""Only the second site holds class 2."""
ROWS = Candidates(ENCODER.encode(TABLE), torch.eye(CLASSES)[LABELS])
MODELS = {
    "mlp": lambda: mlp((ENCODER.width,), CLASSES, "48-48"),
    "linear": lambda: linear((ENCODER.width,), CLASSES),
    "embeddings": lambda: Embedded(
        EntityEmbeddings((14,), CLASSES, level_counts(ENCODER)), ENCODER
    ),
}


def federate(model="mlp", optimizer="sgd", weight_decay=0.0):
    """The network, and the transcripts of three sites of `SITE` rows."""
    kind, rate = {"sgd": (torch.optim.SGD, 0.1), "adam": (torch.optim.Adam, 0.001)}[optimizer]
    training = Training(sends="weights", optimizer=optimizer, lr=rate, weight_decay=weight_decay)
    transcripts = [Transcript(ROUNDS, training, SITE // BATCH) for _ in range(3)]
    with torch_seeded(0):
        shared = MODELS[model]()
        network = FunctionalModel(shared, training, ENCODER.width)
        for _ in range(ROUNDS):
            sent, start = [w.detach().clone() for w in shared.parameters()], deepcopy(shared)
            for site, transcript in enumerate(transcripts):
                local = deepcopy(start)
                steps = kind(local.parameters(), rate, weight_decay=weight_decay)
                for batch in (site * SITE + torch.randperm(SITE)).split(BATCH):
                    steps.zero_grad()
                    nn.functional.cross_entropy(local(ROWS.inputs[batch]), LABELS[batch]).backward()
                    steps.step()
                update = [w.detach() - s for w, s in zip(local.parameters(), sent, strict=True)]
                transcript.add(sent, update)
                for weight, part in zip(shared.parameters(), update, strict=True):
                    weight.detach().add_(part / 3)
    return network, transcripts


def gradient(network, weights, row):
    return flattened(network.gradient(weights, *ROWS.take(slice(row, row + 1))))


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_members_stand_out_in_their_own_sites_updates_only(optimizer):
    network, (own, other, _) = federate(optimizer=optimizer)
    candidates = ROWS.take(torch.cat([torch.arange(SITE), torch.arange(3 * SITE, 800)]))
    found, control = (
        true_positive_rate(*np.split(membership_scores(network, each, candidates).numpy(), [SITE]))
        for each in (own, other)
    )
    assert found > 0.8
    assert control < 0.1


def test_the_factors_multiply_out_to_a_rows_clipped_gradient():
    network = FunctionalModel(MODELS["mlp"](), Training(clip_norm=0.1), ENCODER.width)
    whole = network.gradient(network.weights, *ROWS.take(slice(1)))
    for each in factors(network, network.weights, ROWS.take(slice(5))):
        product = torch.outer(each.errors[0], each.inputs[0])
        torch.testing.assert_close(product, each.layer.joined(whole))


def test_fedmia_is_its_papers_formula():
    network, transcripts = federate()
    scores = []
    for samples in zip(*(each.samples for each in transcripts), strict=True):
        own = gradient(network, samples[0][0], row=2)
        target, *others = (
            float(torch.cosine_similarity(own, -flattened(update), dim=0)) for _, update in samples
        )
        scores.append(norm.cdf(target, np.mean(others), np.std(others)))
    found = fedmia_scores(network, transcripts[0], transcripts[1:], ROWS.take(slice(4)))
    assert float(found[2]) == pytest.approx(np.mean(scores), abs=1e-4)


def test_a_hidden_column_is_inferred_without_its_true_values():
    network, (own, other, _) = federate()
    column, place = ENCODER.columns[12], ENCODER.slices[12]
    codes = torch.tensor((column.codes - ENCODER.mean[place]) / ENCODER.std[place]).float()
    hidden = HiddenColumn(place, codes, torch.full((SITE, 4), 0.25).log())
    people = Candidates(ROWS.inputs[:SITE].clone(), ROWS.targets[:SITE])
    people.inputs[:, place] = torch.nan
    found, control = (
        infer_values(network, each, people, [hidden], ROWS.take(slice(400, 800)))[0].numpy()
        == column.cells(TABLE["illness"][:SITE])
        for each in (own, other)
    )
    assert found.mean() > 0.6
    assert control.mean() < 0.42


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"optimizer": "adam"},
        {"weight_decay": 0.01},
        {"model": "linear"},
        {"model": "embeddings"},
    ],
)
def test_the_levels_that_a_site_holds_are_told_exactly(how):
    network, (own, *_) = federate(**how)
    truth = [level in set(TABLE["town"][:SITE]) for level in ENCODER.columns[13].levels]
    assert not all(truth)
    assert held_levels(network, own, ENCODER, ROWS.inputs[:64])[13].tolist() == truth


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_one_row_of_a_rare_label_shows(optimizer):
    network, transcripts = federate(optimizer=optimizer)
    held = [bool(held_labels(network, each, ROWS.inputs)[2]) for each in transcripts]
    assert held == [False, True, False]


@pytest.mark.parametrize("rounds", [1, 3, 9, 31, 500])
def test_a_transcript_counts_every_round_once(rounds):
    transcript = Transcript(rounds, Training(), steps=1)
    for round in range(rounds):
        transcript.add([torch.tensor(float(round))], [torch.tensor(1.0)])
    assert sum(float(span.update[0]) for span in transcript.spans) == rounds
    assert float(transcript.late.path[0][0]) == pytest.approx((rounds // 2 + rounds - 1) / 2)


def test_embeddings_keep_their_outputs_and_gradients():
    wrapped = MODELS["embeddings"]()
    by_column = torch.tensor(ENCODER.cells(TABLE[:9])).float()
    by_column[:, :12] = ROWS.inputs[:9, :12]
    gradients = [
        flattened(torch.autograd.grad(outputs.square().sum(), list(wrapped.parameters())))
        for outputs in (wrapped(ROWS.inputs[:9]), wrapped.model(by_column))
    ]
    torch.testing.assert_close(*gradients)
