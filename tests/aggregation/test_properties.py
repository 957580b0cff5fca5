"""What holds for every defence in the catalogue."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedthorn.aggregation import Updates
from fedthorn.aggregation.aggregator import Aggregator
from fedthorn.core.layout import Layout
from fedthorn.errors import FedthornError
from fedthorn.runs import checkpoint
from tests.aggregation.rounds import (
    CHAINS,
    RULES,
    SIZE,
    assert_close,
    build,
    flat,
    make_model,
    make_rows,
    updates_of,
)

EVERY = [*RULES, *CHAINS]
DEFENDED = [name for name in EVERY if name != "fedavg"]
seeds = st.integers(0, 10**6)
few = settings(max_examples=6)


def quiet(name):
    """FLAME without the noise that would hide what is being compared."""
    return "flame(noise=0)" if name == "flame" else name


@pytest.mark.parametrize("name", [name for name in EVERY if "bucketing" not in name])
@few
@given(seed=seeds, n=st.integers(7, 20))
def test_the_order_of_clients_does_not_matter(name, seed, n):
    rows, order = make_rows(n, seed, outliers=1), np.random.default_rng(seed).permutation(n)
    counts = np.arange(10.0, 10 + n)
    first = build(name).aggregate(updates_of(rows, counts=counts))
    second = build(name).aggregate(
        updates_of(rows[order], counts=counts[order], clients=order.tolist())
    )
    assert_close(second.aggregate, first.aggregate)
    if first.flagged is not None and "nnm" not in name:  # equal mixtures tie
        assert second.flagged == [first.flagged[row] for row in order]


@pytest.mark.parametrize("name", EVERY)
@few
@given(seed=seeds, power=st.sampled_from([-30, -10, 10, 30]))
def test_the_scale_of_the_problem_does_not_matter(name, seed, power):
    scale, plain, scaled = 2.0**power, build(name), build(name, 2.0**power)
    for round in (1, 2):
        rows = make_rows(13, seed + round, outliers=2)
        expected = plain.aggregate(updates_of(rows, round=round))
        found = scaled.aggregate(updates_of(scale * rows, make_model(scale=scale), round=round))
        assert_close(found.aggregate / scale, expected.aggregate)
        assert found.flagged == expected.flagged


@pytest.mark.parametrize("name", EVERY)
@settings(max_examples=12)
@given(picks=st.lists(st.integers(0, 3), min_size=1, max_size=9))
def test_duplicates_zeros_and_tiny_rounds_give_a_sound_verdict(name, picks):
    choices = make_rows(4, outliers=1)
    choices[3] = 0
    defense = build("fldetector(window=1)" if name == "fldetector" else name)
    for round in (1, 2, 3):
        updates = updates_of(choices[picks], round=round)
        verdict = defense.aggregate(updates)
        assert torch.equal(updates.values, updates_of(choices[picks]).values)
        assert verdict.aggregate.dtype == torch.float32
        assert verdict.aggregate.norm() <= 1.1 * np.linalg.norm(choices, axis=1).max()
        assert verdict.reasons is None or len(verdict.reasons) == len(picks)
        if verdict.weights is not None:
            assert verdict.weights.shape == (len(picks),)
            assert (verdict.weights >= 0).all()
            assert verdict.weights.sum() <= 1 + 1e-9


# FLTrust rescales, LASA sparsifies, and to FoolsGold copies are the attack itself.
@pytest.mark.parametrize("name", sorted(set(EVERY) - {"fltrust", "lasa", "foolsgold"}))
@pytest.mark.parametrize("n", [1, 2, 3, 8])
def test_clients_who_agree_get_their_update(name, n):
    rows = make_rows(1).repeat(n, axis=0)
    assert_close(build(quiet(name)).aggregate(updates_of(rows)).aggregate, rows[0])


@pytest.mark.parametrize("name", EVERY)
def test_zero_updates_give_no_step(name):
    assert not build(name).aggregate(updates_of(np.zeros((6, SIZE)))).aggregate.any()


@pytest.mark.parametrize("name", DEFENDED)
@pytest.mark.parametrize("n", [3, 5, 16])
@pytest.mark.parametrize("spike", [slice(None), slice(7, 8)], ids=["dense", "one-value"])
def test_no_single_client_takes_over_by_norm_or_count(name, n, spike):
    rows = make_rows(n)
    longest = np.linalg.norm(rows, axis=1).max()
    rows[0, spike] = 1e12
    name = "dnc(coordinates=5)" if name == "dnc" else name  # so that it can miss the one value
    huge, double = (
        build(name).aggregate(updates_of(rows, counts=[claim] + [10] * (n - 1)))
        for claim in (1e12, 20)
    )
    assert huge.aggregate.norm() < 2 * longest
    assert torch.equal(huge.aggregate, double.aggregate)


@pytest.mark.parametrize("name", EVERY)
def test_tiny_updates_on_large_weights_are_judged_the_same(name):
    """The weights are a thousand times larger, and the updates a million times smaller."""
    rows, steps = np.round(make_rows(13, outliers=2) * 2**10) / 2**10, []  # exact in both
    for weights, size in ((1e3, 2.0**-10), (1e6, 2.0**-20)):
        model = make_model(scale=weights, dtype=torch.float64)
        layout, values = Layout.of(model), torch.empty(13, SIZE)
        for row, update in enumerate(rows):
            layout.subtract(layout.add(model, torch.tensor(size * update)), model, out=values[row])
        outcome = Aggregator(build(name, size)).step(Updates(values, model))
        steps.append((flat(outcome.model) - flat(model)) / size)
    assert_close(steps[1], steps[0], 0.02)


def play(aggregator, model, rounds):
    """The model, and every decision, after rounds that sample 11 of 14 clients."""
    decisions = []
    for round in rounds:
        drawn = sorted(np.random.default_rng(round).choice(14, 11, replace=False).tolist())
        clients = [2**63 + client for client in drawn]  # as large as Flower's node ids
        rows = make_rows(11, round, outliers=2)
        outcome = aggregator.step(updates_of(rows, model, clients=clients, round=round))
        model, decisions = outcome.model, [*decisions, *outcome.decisions]
    return model, decisions


@pytest.mark.parametrize("name", EVERY)
def test_saved_state_resumes_exactly(name, tmp_path):
    whole, resumed = (Aggregator(build(name), "fedadam").seed(seed) for seed in (1, 2))
    model, _ = play(whole, make_model(), range(1, 14))
    checkpoint.save(tmp_path / "state", whole.state_dict())
    resumed.load_state_dict(checkpoint.load(tmp_path / "state"))
    expected, found = (play(each, model, range(14, 18)) for each in (whole, resumed))
    assert np.array_equal(flat(found[0]), flat(expected[0]))
    assert found[1] == expected[1]


def values_held(state):
    if isinstance(state, torch.Tensor):
        return state.untyped_storage().nbytes() // state.itemsize
    if isinstance(state, dict | list | tuple):
        return sum(map(values_held, state.values() if isinstance(state, dict) else state))
    return 1


@pytest.mark.parametrize("name", RULES)
def test_memory_does_not_grow_with_the_rounds(name):
    aggregator, model, sizes = Aggregator(build(name)), make_model(), []
    for round in range(1, 61):
        model, _ = play(aggregator, model, [round])
        sizes.append(values_held(aggregator.state_dict()))
    assert max(sizes[40:]) <= 1.05 * max(sizes[:40])


@pytest.mark.parametrize("name", ["foolsgold", "fldetector"])
def test_history_is_refused_before_it_outgrows_its_limit(name):
    room = 40 * SIZE * 4
    defense = build(f"{name}(max-history-gib={room / 2**30})", published=True)
    with pytest.raises(FedthornError, match=r"needs \S+ GiB for its history of \d+ clients"):
        for round in range(20):
            defense.aggregate(updates_of(make_rows(5), clients=range(5 * round, 5 * round + 5)))
    assert round > 1
    assert 4 * values_held(defense.state_dict()) <= room + 1000  # its counters and generator


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", EVERY)
def test_a_gpu_gives_the_cpus_verdict(name):
    name = "fldetector(window=1)" if name == "fldetector" else quiet(name)
    on_cpu, on_gpu = build(name), build(name)
    for round in range(1, 5):
        updates = updates_of(make_rows(13, round, outliers=2), make_model(round), round=round)
        model = {key: array.cuda() for key, array in updates.model.items()}
        expected = on_cpu.aggregate(updates)
        found = on_gpu.aggregate(Updates(updates.values.cuda(), model, round=round))
        assert found.aggregate.is_cuda
        assert_close(found.aggregate.cpu(), expected.aggregate, 1e-4)
