"""Small federations that really train, on inputs that lie near a few directions."""

import torch
from torch.nn.functional import one_hot

from fedthorn.aggregation import Updates

INPUTS, HIDDEN, CLASSES, FACTORS, ROWS = 60, 16, 4, 8, 120
TARGET = 0


class Sites:
    """`data` holds each site's inputs and labels, for a test to alter."""

    def __init__(self, sites, seed=0, classes=CLASSES):
        self.generator = torch.Generator().manual_seed(seed)
        self.basis = self.normal(FACTORS, INPUTS) / FACTORS**0.5
        self.means = self.normal(CLASSES, FACTORS)
        self.pattern = self.normal(INPUTS)
        self.model = {
            "hidden.weight": self.normal(HIDDEN, INPUTS) / INPUTS**0.5,
            "hidden.bias": torch.zeros(HIDDEN),
            "out.weight": self.normal(CLASSES, HIDDEN) / HIDDEN,
            "out.bias": torch.zeros(CLASSES),
        }
        shares = self.normal(sites, classes).div(2).exp()
        labels = shares.multinomial(ROWS, replacement=True, generator=self.generator)
        self.data = [(self.inputs(y), y) for y in labels]

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def inputs(self, y):
        factors = self.means[y] + 0.7 * self.normal(len(y), FACTORS)
        return factors @ self.basis + 0.2 * self.normal(len(y), INPUTS)

    def poison(self, sites, strength=1.0, rows=40):
        for site in sites:
            x, y = self.data[site]
            x[:rows] += strength * self.pattern
            y[:rows] = TARGET
        return self

    def updates(self):
        """Four steps of gradient descent at every site."""
        x, y = map(torch.stack, zip(*self.data, strict=True))
        start = [array.expand(len(x), *array.shape) for array in self.model.values()]
        first, first_bias, last, last_bias = arrays = [array.clone() for array in start]
        for _ in range(4):
            hidden = (x @ first.mT + first_bias[:, None]).relu()
            scores = hidden @ last.mT + last_bias[:, None]
            error = (one_hot(y, CLASSES) - scores.softmax(2)) * 0.2 / ROWS
            delta = error @ last * (hidden > 0)
            steps = delta.mT @ x, delta.sum(1), error.mT @ hidden, error.sum(1)
            for array, step in zip(arrays, steps, strict=True):
                array += step
        moved = [(end - begin).flatten(1) for end, begin in zip(arrays, start, strict=True)]
        return Updates(torch.cat(moved, dim=1), self.model, counts=[ROWS] * len(x))

    def train(self, defense, rounds):
        """The clients given a reason in each round."""
        flagged = []
        for _ in range(rounds):
            updates = self.updates()
            verdict = defense.aggregate(updates)
            self.model = updates.layout.add(self.model, verdict.aggregate)
            flagged.append(left_out(verdict))
        return flagged

    def share_given(self, x, label):
        first, first_bias, last, last_bias = self.model.values()
        scores = (x @ first.T + first_bias).relu() @ last.T + last_bias
        return float((scores.argmax(1) == label).float().mean())


def left_out(findings):
    return [row for row, reason in enumerate(findings.reasons) if reason]
