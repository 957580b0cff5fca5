"""Every rule and stage against its literal definition."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from fedthorn.aggregation.kernels import linear, order_statistics, sorting_network
from fedthorn.aggregation.rules.detectors.fldetector import higher_cluster
from fedthorn.aggregation.stages.bucketing import Bucketing
from tests.aggregation import literal
from tests.aggregation.rounds import (
    SIZE,
    SPANS,
    assert_close,
    build,
    flat,
    make_model,
    make_rows,
    updates_of,
)

W = flat(make_model())
F = 3
STATELESS = {
    "krum": lambda u: literal.multi_krum(u, F, 1),
    "multi-krum": lambda u: literal.multi_krum(u, F, len(u) - F),
    "multi-krum(select=5)": lambda u: literal.multi_krum(u, F, 5),
    "bulyan": lambda u: literal.bulyan(u, F),
    "trimmed-mean": lambda u: literal.trimmed_mean(u, F),
    "median": lambda u: np.median(u, axis=0),
    "caf": lambda u: literal.caf(u, F),
    "dnc": lambda u: literal.dnc(u, F, [slice(None)]),
    "fltrust": lambda u: literal.fltrust(u, np.full(SIZE, 0.05)),
    "cosdefense": lambda u: literal.cosdefense(u, W, SPANS[2]),
    "signguard(sample=1)": lambda u: literal.signguard(u, slice(None)),
    "flame(noise=0)": lambda u: literal.flame_without_noise(u, W),
    "lasa": lambda u: literal.lasa(u, SPANS, SPANS[::2]),
    "clip+median": lambda u: np.median(literal.clip_to_median(u), axis=0),
    "clip(norm=0.9)+fedavg": lambda u: np.mean([literal.clip(x, 0.9) for x in u], axis=0),
    "arc+fedavg": lambda u: literal.arc(u, F).mean(0),
    "nnm+fedavg": lambda u: literal.nnm(u, F).mean(0),
    "arc+nnm+trimmed-mean": lambda u: literal.trimmed_mean(literal.nnm(literal.arc(u, F), F), F),
    "nnm+arc+median": lambda u: np.median(literal.arc(literal.nnm(u, F), F), axis=0),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Blocks that cut through layers, as they do in real models."""
    monkeypatch.setattr(linear, "CPU_BLOCK", 16 * 19)
    monkeypatch.setattr(linear, "CPU_STREAM", 23)
    monkeypatch.setattr(order_statistics, "SORT_BLOCK", 16 * 17)
    monkeypatch.setattr(sorting_network, "WIDTH", 29)
    monkeypatch.setattr(order_statistics, "FEW_ROWS", 18)


@pytest.mark.parametrize("name", STATELESS)
def test_a_round_matches_the_definition(name):
    for seed in range(8):
        rows = make_rows(15 + seed, seed, outliers=seed % 4)
        defense = build(name, published=True, assumed_malicious=F)
        assert_close(defense.aggregate(updates_of(rows)).aggregate, STATELESS[name](rows))


@pytest.mark.parametrize("n", range(1, 35))
def test_every_trim_of_every_size_matches_a_full_sort(n, monkeypatch):
    monkeypatch.setattr(order_statistics, "FEW_ROWS", 32)
    monkeypatch.setattr(sorting_network, "WIDTH", 1500)
    rows = np.random.default_rng(n).integers(-40, 40, size=(n, 2000))
    for trim in range((n + 1) // 2):
        expected = np.sort(rows, axis=0)[trim : n - trim].mean(0)
        assert_close(order_statistics.trimmed_mean(updates_of(rows), trim), expected)


def test_bulyan_on_more_clients_than_a_network_sorts():
    rows = make_rows(27, outliers=2)
    found = build("bulyan", assumed_malicious=2).aggregate(updates_of(rows))
    assert_close(found.aggregate, literal.bulyan(rows, 2))


def test_the_geometric_median_minimises_the_summed_distance():
    rows = make_rows(outliers=3)
    best = minimize(lambda z: np.linalg.norm(rows - z, axis=1).sum(), rows.mean(0), tol=1e-10)
    assert_close(build("geometric-median").aggregate(updates_of(rows)).aggregate, best.x, 1e-4)


def test_a_zero_update_does_not_hold_the_geometric_median_at_its_start():
    rows = np.array([[0.0, 0], [4, 1], [4, -1], [5, 0], [3, 0], [4, 0], [4, 0]])
    assert_close(build("geometric-median").aggregate(updates_of(rows)).aggregate, [4, 0], 1e-3)


def test_dnc_keeps_those_that_pass_on_every_sample():
    rows, rng = make_rows(20, outliers=2), np.random.default_rng(0)
    samples = [rng.choice(SIZE, 10, replace=False) for _ in range(5)]
    defense = build("dnc(coordinates=10, iterations=5)", published=True, assumed_malicious=F)
    assert_close(defense.aggregate(updates_of(rows)).aggregate, literal.dnc(rows, F, samples))


def test_signguard_counts_signs_on_one_stretch():
    rows = make_rows(20, outliers=4)
    rows[-1] *= 10
    start = np.random.default_rng(0).integers(SIZE - 41 + 1)
    verdict = build("signguard(sample=0.5)").aggregate(updates_of(rows))
    assert_close(verdict.aggregate, literal.signguard(rows, slice(start, start + 41)))
    assert "signs" in verdict.reasons[0]
    assert "norm" in verdict.reasons[-1]


def test_flame_adds_noise_in_proportion_to_the_median_norm():
    rows = np.ones((3, 4000)) * np.array([[1.0], [2], [3]])
    noisy, plain = (build(f"flame(noise={n})").aggregate(updates_of(rows)) for n in (0.01, 0))
    expected = 0.01 * 2 * 4000**0.5
    assert (noisy.aggregate - plain.aggregate).std() == pytest.approx(expected, rel=0.05)


def test_fltrust_takes_no_step_when_it_trusts_no_one():
    verdict = build("fltrust").aggregate(updates_of(make_rows(4, outliers=4)))
    assert all(verdict.flagged)
    assert not verdict.aggregate.any()


@pytest.mark.parametrize("tau", [None, 0.3])
def test_centered_clipping_starts_from_its_last_aggregate(tau):
    defense = build(f"centered-clipping(tau={tau})" if tau else "centered-clipping")
    centre = np.zeros(SIZE)
    for seed in range(4):
        rows = make_rows(seed=seed, outliers=2)
        centre = literal.centered_clipping(rows, centre, 3, tau)
        assert_close(defense.aggregate(updates_of(rows)).aggregate, centre)


@pytest.mark.parametrize("compare", ["models", "updates"])
def test_afa_filters_learns_and_blocks(compare):
    defense = build(f"afa(compare={compare})", published=True)
    records, counts = [[3, 3] for _ in range(16)], list(range(10, 26))
    base = W if compare == "models" else 0
    for seed in range(10):
        rows = make_rows(16, seed, outliers=2 if seed < 8 else 0)
        mean, good = literal.afa(base + rows, counts, records)
        verdict = defense.aggregate(updates_of(rows, counts=counts))
        assert_close(verdict.aggregate, mean - base)
        assert verdict.flagged == [row not in good for row in range(16)]
    assert verdict.reasons[0].startswith("blocked")


def test_flair_keeps_reputations_by_client():
    defense = build("flair", published=True, assumed_malicious=F)
    reputations, last = np.zeros(20), np.zeros(SIZE)
    for seed in range(6):
        clients = np.random.default_rng(seed).choice(20, 12, replace=False)
        rows = make_rows(seed=seed, outliers=2)
        rows[:, seed] = 0
        last, reputations[clients], penalised = literal.flair(rows, F, reputations[clients], last)
        verdict = defense.aggregate(updates_of(rows, clients=clients.tolist()))
        assert_close(verdict.aggregate, last)
        assert verdict.flagged == penalised.tolist()


def test_foolsgold_sums_each_clients_history():
    defense, sums = build("foolsgold", published=True), np.zeros((14, SIZE))
    for seed in range(5):
        clients = [0, 1, 2, *np.random.default_rng(seed).choice(range(3, 14), 9, replace=False)]
        rows = make_rows(seed=seed, outliers=3)
        sums[clients] += rows
        verdict = defense.aggregate(updates_of(rows, clients=[int(c) for c in clients]))
        assert_close(verdict.aggregate, literal.foolsgold(rows, sums[clients]))
    assert verdict.flagged == [True] * 3 + [False] * 9


def test_fldetector_predicts_from_each_clients_last_round():
    """Clients descend quadratics, so honest updates are predictable. Three send noise."""
    window, rng = 3, np.random.default_rng(0)
    defense = build(f"fldetector(window={window})")
    curvature, optima = rng.uniform(0.1, 0.4, SIZE), 3 + 0.1 * rng.normal(size=(16, SIZE))
    w, secants, last, errors = np.zeros(SIZE), [], {}, {client: [] for client in range(16)}
    for _ in range(8):
        clients = [0, 1, 2, *sorted(rng.choice(range(3, 16), 11, replace=False).tolist())]
        rows = curvature * (optima[clients] - w)
        rows[:3] = rng.normal(size=(3, SIZE))
        verdict = defense.aggregate(updates_of(rows, {"w": torch.tensor(w)}, clients=clients))

        kept = [not flag for flag in verdict.flagged]
        assert_close(verdict.aggregate, np.median(rows[kept], axis=0))
        if len(secants) >= window:
            moves, changes = np.swapaxes(secants[-window:], 0, 1)
            hessian = literal.bfgs(moves, changes)
            missed = {
                client: np.linalg.norm(last[client][0] + hessian @ (w - last[client][1]) - row)
                for client, row in zip(clients, rows, strict=True)
                if client in last
            }
            for client, error in missed.items():
                errors[client].append(error / np.mean(list(missed.values())))
                assert defense.errors[client] == pytest.approx(errors[client][-window:], rel=0.01)
        assert kept == [len(secants) < window] * 3 + [True] * 11
        if back := [row for row, client in enumerate(clients) if kept[row] and client in last]:
            sent, models = np.swapaxes([last[clients[row]] for row in back], 0, 1)
            secants.append((w - models.mean(0), np.median(rows[back], 0) - np.median(sent, 0)))
        last |= {client: (row, w) for client, row in zip(clients, rows, strict=True)}
        w = w + verdict.aggregate.double().numpy()


def test_the_gap_statistic_tells_two_clusters_from_one():
    rng = np.random.default_rng(0)
    two = np.array([1.0, 1.1, 0.9, 1.05, 0.95, 1.02, 0.97, 3.0, 3.1, 1.01])
    assert higher_cluster(two, rng).tolist() == (two > 2).tolist()
    alarms = sum(higher_cluster(rng.normal(size=32), rng).any() for _ in range(50))
    assert alarms <= 5


def test_bucketing_averages_disjoint_groups_and_shuffles_anew():
    stage, updates = Bucketing(3).seed(0), updates_of(np.eye(8))
    first, second = (stage.apply(updates).values for _ in range(2))
    assert (first > 0).sum(1).tolist() == [3, 3, 2]
    assert (first > 0).sum(0).tolist() == [1] * 8
    assert_close(first.sum(1), [1, 1, 1])
    assert not torch.equal(first, second)
