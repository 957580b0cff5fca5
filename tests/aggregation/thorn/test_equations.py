"""Thorn does what its page says."""

import numpy as np
import pytest
import torch

from fedthorn.aggregation.thorn import conflict, evidence, limits
from tests.aggregation.rounds import assert_close
from tests.aggregation.thorn.literal import Literal
from tests.aggregation.thorn.rounds import SHAPES, play, thorn

TWO_CLASSES = {"hidden": (30, 20), "head": (2, 30)}
WIDER_THAN_THE_SKETCH = {"hidden": (90, 70), "scale": (7,), "head": (5, 90)}
WIDER_THAN_THE_SIGNS = {"hidden": (400, 340), "head": (3, 400)}


def eventful_rounds(n, shapes, seed, rounds=10):
    """Unequal, skewed clients, sampled in every third round, of whom some are faulty."""
    rng, size = np.random.default_rng(seed), sum(np.prod(shape) for shape in shapes.values())
    signal, push = rng.normal(size=(2, size))
    own, sizes = rng.normal(size=(2 * n, size)), 10 ** rng.uniform(2, 3.5, 2 * n)
    for round in range(rounds):
        clients = np.sort(rng.permutation(2 * n)[:n]) if round % 3 == 2 else np.arange(n)
        rows = 0.9**round * signal + 0.5 * own[clients] + 0.5 * rng.normal(size=(n, size))
        counts, statistics = sizes[clients], rng.uniform(1, 2, (n, 4))
        for row in rng.choice(n, max(1, n // 4), replace=False):
            match rng.integers(9):
                case 0:
                    rows[row] *= -1
                case 1:
                    rows[row] = rows[row - 1]
                case 2:
                    rows[row] *= rng.choice([4, 8, 40])
                case 3:
                    rows[row] = 0
                case 4:
                    counts[row] = 1e7
                case 5:
                    statistics[row] *= 30
                case 6:
                    rows[row] -= 1.5 * signal
                case 7:
                    rows[row], counts[row] = rng.normal(size=size), 5000
        if round == 0 and seed % 2:  # the last has inputs of its own
            first, width = np.prod(shapes["hidden"]), shapes["hidden"][1]
            rows[:, :first] *= (np.arange(first) % width < 3) ^ (np.arange(n) < n - 1)[:, None]
        if round > 3:
            rows[: n // 5] += 0.7 * push
        rows *= counts.clip(max=5000)[:, None] ** 0.5 * rng.uniform(0.9, 1.1, (n, 1)) / 100
        yield rows.astype(np.float32), counts, clients.tolist(), clients % 7 == 6, statistics
    rows = rng.normal(size=(n, size)) + (np.arange(n)[:, None] % 5 < 2) * 0.3 * push  # a new bloc
    newcomers = list(range(100, 100 + n))
    yield rows.astype(np.float32) / 10, np.ones(n), newcomers, np.zeros(n, bool), statistics


def compare(n, shapes, seed, rounds=10):
    """The reasons that were given, once every round's verdict has matched."""
    defense, reasons = thorn(), set()
    literal = Literal(shapes, key=int(np.random.default_rng(0).integers(2**63)))
    for rows, counts, clients, vouched, statistics in eventful_rounds(n, shapes, seed, rounds):
        buffers = {"running_var": torch.tensor(statistics)}
        verdict = play(
            defense, rows, shapes, counts=counts, clients=clients, vouched=vouched, buffers=buffers
        )
        step, weights, scores = literal.aggregate(
            rows.astype(np.float64), counts, clients, vouched, statistics
        )
        assert verdict.scores.tolist() == pytest.approx(scores, abs=1e-4)
        assert verdict.flagged == (scores >= 1).tolist()
        assert_close(verdict.weights, weights, 1e-4)
        assert_close(verdict.aggregate, step, 1e-4)
        reasons |= set(verdict.reasons)
    return reasons


def test_few_and_many_clients_are_judged_by_the_equations():
    given = set()
    for seed, n in enumerate([2, 3, 4, 5, 6, 9, 15, 16, 17, 24, 33]):
        given |= compare(n, SHAPES, seed) | compare(n, TWO_CLASSES, seed)
    constants = [each for module in (conflict, evidence, limits) for each in vars(module).items()]
    every = {text for name, text in constants if name.isupper() and isinstance(text, str)}
    assert every <= given, "the rounds must reach every reason"


@pytest.mark.parametrize(
    ("n", "shapes", "rounds"),
    [(5, WIDER_THAN_THE_SKETCH, 6), (20, WIDER_THAN_THE_SKETCH, 6), (5, WIDER_THAN_THE_SIGNS, 2)],
)
def test_large_models_are_sketched_by_the_equations(n, shapes, rounds):
    compare(n, shapes, 0, rounds)
