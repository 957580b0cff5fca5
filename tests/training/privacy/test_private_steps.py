from collections import UserDict, namedtuple
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from opacus.layers import DPLSTM
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from fedthorn.errors import FedthornError
from fedthorn.training.privacy.batches import poisson_batches
from fedthorn.training.privacy.dp_sgd import Steps, private_steps

X, Y = torch.linspace(-1, 1, 24).view(6, 4), torch.arange(6) % 2
TOKENS = torch.arange(18).view(6, 3) % 4


def descend(model, optimizer, batches, loss):
    for x, y in batches:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()


def privately(model, loss=cross_entropy, x=X, rate=1.0, **more):
    """Three steps with no noise and no clipping, which are then those of plain descent."""
    optimizer, rows = torch.optim.SGD(model.parameters(), lr=0.1), list(zip(x, Y, strict=True))
    steps = Steps(0.0, rate, 3)
    with private_steps(model, optimizer, rows, steps, 1e9, torch.Generator(), **more) as tools:
        descend(model, *tools, loss)


def drift(model):
    return sum((weight - 1).square().sum() for weight in model.parameters())


class Words(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(4, 3), DPLSTM(3, 3, batch_first=True), None
        if shared:
            self.head = nn.Linear(3, 4)
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        last = self.lstm(self.embed(tokens))[0][:, -1]
        return self.head(last) if self.head else last @ self.embed.weight.T


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.inner = nn.Parameter(torch.ones(2)), nn.Linear(4, 2)

    def forward(self, x):
        return self.scale * (self.inner(x) + self.inner.bias)


@pytest.mark.parametrize(
    ("build", "x"), [(lambda: nn.Linear(4, 2), X), (Scaled, X), (lambda: Words(True), TOKENS)]
)
def test_a_penalty_acts_as_that_term_of_a_plain_loss(build, x):
    model = build()
    plain = deepcopy(model)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    descend(plain, optimizer, [(x, Y)] * 3, lambda *both: cross_entropy(*both) + drift(plain))
    privately(model, x=x, penalty=lambda: drift(model))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("strength", [5.0, 1e-12])
def test_a_term_of_the_weights_in_the_loss_is_refused_however_small(strength):
    model = nn.Linear(4, 2)
    weight = model.weight
    privately(model, lambda *both: cross_entropy(*both) + 0 * drift(model))
    with pytest.raises(FedthornError, match="penalty="):
        privately(model, lambda *both: cross_entropy(*both) + strength * drift(model))
    assert model.weight is weight
    assert not model._forward_hooks


def test_a_weight_used_outside_its_layer_is_refused():
    with pytest.raises(FedthornError, match="outside that weight's own layer"):
        privately(Words(shared=False), x=TOKENS)


def test_a_gradient_edited_by_hand_is_refused():
    model = nn.Linear(4, 2)

    def corrected(outputs, labels):
        model.bias.grad += 0.1
        return cross_entropy(outputs, labels)

    with pytest.raises(FedthornError, match="would drop that part"):
        privately(model, corrected)


def test_steps_by_hand_are_refused():
    model = nn.Linear(4, 2)
    optimizer, rows = torch.optim.SGD(model.parameters(), lr=0.1), list(zip(X, Y, strict=True))
    with (
        pytest.raises(FedthornError, match="outside DP-SGD"),
        private_steps(model, optimizer, rows, Steps(1, 1, 1), 1, torch.Generator()) as (_, batches),
    ):
        x, y = next(batches)
        cross_entropy(model(x), y).backward()
        model.bias.data -= model.bias.grad


@pytest.mark.parametrize("kind", [nn.CrossEntropyLoss, nn.NLLLoss])
@pytest.mark.parametrize("options", [{"weight": torch.tensor([1.0, 9.0])}, {"ignore_index": 0}])
def test_a_loss_that_couples_rows_is_refused_and_its_mended_form_trains(kind, options):
    with pytest.raises(FedthornError, match="reduction='none'"):
        privately(nn.Linear(4, 2), kind(**options))
    privately(nn.Linear(4, 2), lambda *both: kind(**options, reduction="none")(*both).mean())


def empty_batch(rows, collate_fn=None):
    (batch,) = poisson_batches(rows, 1e-9, 1, torch.Generator(), collate_fn)
    return batch


def test_text_fields_are_empty_in_an_empty_batch():
    x, names = empty_batch([(X[0], "scan.png")])
    assert (x.shape, len(names)) == ((0, 4), 0)
    row = namedtuple("Row", "x notes")(X[0], {"file": "scan.png", "age": 40})
    notes = empty_batch([row]).notes
    assert (notes["file"], notes["age"].shape) == ([], (0,))


@dataclass(frozen=True)
class Batch:
    tokens: UserDict
    ids: np.ndarray
    rows: list


def test_an_empty_batch_has_the_form_that_collate_fn_gives():
    def collate(rows):
        return Batch(UserDict(time_first=pad_sequence(rows)), np.arange(len(rows)), rows)

    batch = empty_batch([torch.ones(5), torch.ones(2)], collate)
    assert (batch.tokens["time_first"].shape, batch.ids.shape, batch.rows) == ((5, 0), (0,), [])
    with pytest.raises(FedthornError, match="cannot make an empty set"):
        empty_batch([1], set)


def test_rows_of_different_lengths_train_through_collate_fn():
    def padded(rows):
        tokens, labels = zip(*rows, strict=True)
        return pad_sequence(tokens, batch_first=True, padding_side="left"), torch.stack(labels)

    model = Words(shared=True)
    before = model.head.bias.clone()
    privately(model, x=[row[: 1 + n % 3] for n, row in enumerate(TOKENS)], collate_fn=padded)
    assert not torch.equal(before, model.head.bias)
