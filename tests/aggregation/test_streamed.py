"""Updates that are read block by block must be the ones that subtracting whole arrays gives."""

import tracemalloc

import numpy as np
import pytest
import torch

from fedthorn.aggregation import Updates, build_defense, streamed
from fedthorn.aggregation.aggregator import Aggregator
from fedthorn.catalog import DEFENSES, ORACLE

ARRAYS = {"a": ((7, 5), "f4"), "b": ((), "f8"), "c": ((3, 2), "c8"), "d": ((40,), "f2")}
CLIENTS = 9


@pytest.fixture(autouse=True)
def always_streamed(monkeypatch):
    monkeypatch.setattr(streamed, "MOST_HELD", 0)
    monkeypatch.setattr(streamed, "BLOCK", 100)
    monkeypatch.setattr(streamed, "NARROWEST", 1)


def both(round=1):
    """One round, streamed and as a plain tensor. Client 2 sends NaN."""
    rng = np.random.default_rng(round)
    model = {
        name: np.array(rng.normal(size=shape), dtype) for name, (shape, dtype) in ARRAYS.items()
    }
    trained = {
        client: {n: np.array(a + rng.normal(0.1, 0.1, a.shape), a.dtype) for n, a in model.items()}
        for client in range(CLIENTS)
    }
    trained[2]["a"][0, 0] = np.nan

    def flat(arrays):
        parts = [np.stack([a.real, a.imag], -1) if n == "c" else a for n, a in arrays.items()]
        return np.concatenate([part.ravel().astype("f8") for part in parts])

    values = torch.tensor(np.stack([flat(each) - flat(model) for each in trained.values()])).float()
    tensors = {name: torch.from_numpy(array) for name, array in model.items()}
    facts = {"counts": list(range(10, 10 + CLIENTS)), "round": round}
    return streamed.subtracted(trained, tensors, **facts), Updates(values, tensors, **facts)


@pytest.mark.parametrize(
    "index", [slice(None), slice(30, 50), slice(5, 5), torch.tensor([87, 0, 35, 36, 0])]
)
def test_any_columns_are_the_differences(index):
    lazy, plain = both()
    assert isinstance(lazy, streamed.StreamedUpdates)
    torch.testing.assert_close(lazy.columns(index), plain.columns(index), equal_nan=True)


NAMES = [*(name for name in DEFENSES.entries if name != ORACLE), "arc+nnm+median", "bucketing+krum"]


@pytest.mark.parametrize("name", NAMES)
def test_every_defence_gives_the_same_outcome(name):
    def aggregator():
        server = lambda updates: torch.full((updates.layout.size,), 0.1)  # noqa: E731
        return Aggregator(build_defense(name, server_update=server).seed(0))

    lazy, plain = aggregator(), aggregator()
    for round in (1, 2):
        found, due = (each.step(u) for each, u in zip((lazy, plain), both(round), strict=True))
        assert [d.reason for d in found.decisions] == [d.reason for d in due.decisions]
        torch.testing.assert_close(found.model, due.model, atol=2e-3, rtol=0)


def test_a_round_with_a_bad_reply_is_never_copied(monkeypatch):
    monkeypatch.setattr(streamed, "BLOCK", 2**16)
    size = 100_000
    trained = {client: {"w": np.full(size, client, "f4")} for client in range(40)}
    trained[7]["w"][-1] = np.inf
    aggregator = Aggregator(build_defense("fedavg"))
    tracemalloc.start()
    outcome = aggregator.step(streamed.subtracted(trained, {"w": torch.zeros(size)}))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert outcome.model["w"][0].item() == pytest.approx((sum(range(40)) - 7) / 39)
    assert peak < 4 * trained[0]["w"].nbytes
