"""AlignIns, RLR and Multi-Metrics, against their literal definitions."""

import numpy as np
import pytest

from fedthorn.aggregation import build_defense
from tests.aggregation.rounds import flat, make_model, make_rows, updates_of

COUNTS = np.arange(10.0, 22.0)


def cos(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def alignins(rows):
    majority = np.sign(np.sign(rows).sum(0))
    largest = np.argsort(-np.abs(rows))[:, : int(0.3 * rows.shape[1])]
    signs = [
        np.mean(np.sign(u[top]) == majority[top]) for u, top in zip(rows, largest, strict=True)
    ]
    angles = [cos(u, flat(make_model())) for u in rows]
    typical = [np.abs(scores - np.median(scores)) < np.std(scores) for scores in (signs, angles)]
    kept = rows[typical[0] & typical[1]]
    norms = np.linalg.norm(kept, axis=1, keepdims=True)
    return np.mean(kept * np.minimum(1, np.quantile(norms, 0.5, method="lower") / norms), axis=0)


def rlr(rows):
    rates = np.where(np.abs(np.sign(rows).sum(0)) >= 0.2 * len(rows), 1, -1)
    return rates * np.average(rows, axis=0, weights=COUNTS)


def multi_metrics(rows):
    def distances(a, b):
        return 1 - cos(a, b), np.abs(a - b).sum(), abs(np.linalg.norm(a) - np.linalg.norm(b))

    x = np.array([[distances(a, b) for b in rows] for a in rows]).sum(1)
    scores = [each @ np.linalg.inv(np.cov(x.T)) @ each for each in x]
    kept = np.argsort(scores)[: int(0.3 * len(rows))]
    return np.average(rows[kept], axis=0, weights=COUNTS[kept])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("literal", [alignins, rlr, multi_metrics])
def test_the_rule_follows_its_definition(literal, seed):
    rows = make_rows(seed=seed, outliers=seed)
    rule = build_defense(literal.__name__.replace("_", "-"), published=True)
    found = rule.aggregate(updates_of(rows, counts=COUNTS)).aggregate
    assert found.tolist() == pytest.approx(literal(rows), abs=1e-6)
