"""Tables over every pair of clients are built in little memory, or refused before they are."""

import pytest
import torch

from fedthorn.aggregation import Updates, build_defense
from fedthorn.aggregation.aggregator import Aggregator
from fedthorn.errors import FedthornError


@pytest.fixture
def crowd(monkeypatch):
    monkeypatch.setattr("fedthorn.core.memory.available_bytes", lambda device: 2 * 10**9)
    return Updates(torch.randn(15_000, 4, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("rule", ["multi-krum", "bulyan", "nnm+median"])
def test_a_round_whose_pairs_cannot_fit_is_refused(rule, crowd):
    with pytest.raises(FedthornError, match=r"pair of 15,000 clients needs about 9\.0 GB.*fewer"):
        Aggregator(build_defense(rule)).step(crowd)


def test_the_rule_that_the_refusal_suggests_takes_that_round(crowd):
    assert Aggregator(build_defense("median")).step(crowd).model


def test_grams_made_in_waves_are_the_inner_products(monkeypatch):
    monkeypatch.setattr("fedthorn.aggregation.updates.SMALL_TABLES", 3 * 4 * 5 * 5)
    monkeypatch.setattr("fedthorn.aggregation.kernels.linear.CPU_STREAM", 4)
    rows = torch.arange(5 * 30).view(5, 30).remainder(7).float()
    grams = Updates(rows, {"a": torch.zeros(17), "b": torch.zeros(13)}).layer_grams()
    assert grams.tolist() == [(part @ part.T).tolist() for part in rows.split([17, 13], 1)]
