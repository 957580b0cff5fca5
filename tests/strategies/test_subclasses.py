"""What users build on FedAvg, built on our strategies instead."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common import Code, FitIns, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import SimpleClientManager
from flwr.serverapp.strategy import FedProx

from fedthorn.aggregation import Defense, Verdict
from fedthorn.errors import FedthornError
from fedthorn.strategies import Defended, Legacy, Median
from tests.flower_grid import LocalGrid
from tests.strategies.support import STEP, arrays_of, honest, initial, record, trained


class FirstThree:
    def configure_train(self, server_round, arrays, config, grid):
        for node in grid.get_node_ids()[:3]:
            yield Message(RecordDict({"arrays": arrays, "config": config}), node, "train")


class Replacing(Median):
    configure_train = FirstThree.configure_train


class Mixed(FirstThree, Median):
    pass


@pytest.mark.parametrize("kind", [Replacing, Mixed])
def test_a_subclass_may_replace_configure_train(kind):
    def client(message, context):
        return honest(message, context) if context.node_config["partition-id"] else None

    strategy, grid = kind(), LocalGrid(client, 6)
    result = arrays_of(strategy.start(grid, record(initial()), 2).arrays)
    assert strategy.dropped == {grid.nodes[0]: "it did not reply in time"}
    step = result["dense.weight"] - initial()["dense.weight"]
    np.testing.assert_allclose(step, 2 * STEP, rtol=0.51)


def test_aggregate_train_works_alone_as_fedavgs_does():
    grid = LocalGrid(honest, 3)
    replies = grid.send_and_receive(
        FirstThree().configure_train(1, record(initial()), ConfigRecord(), grid)
    )
    arrays, _ = Median().aggregate_train(1, replies)
    expected = np.median([trained(initial(), n)["dense.weight"] for n in range(3)], axis=0)
    np.testing.assert_allclose(arrays["dense.weight"].numpy(), expected, atol=1e-6)


@pytest.mark.parametrize("bases", [(Median,), (Median, FedProx), (FedProx, Median)])
def test_fedprox_is_a_keyword_or_a_base_class(bases):
    def client(message, context):
        seen.append(message.content["config"].get("proximal-mu"))
        return honest(message, context)

    seen, strategy = [], type("Mine", bases, {})(proximal_mu=0.3, fraction_evaluate=0)
    strategy.start(LocalGrid(client, 3), record(initial()), 1)
    assert seen == [0.3] * 3
    assert len(strategy.outcome.decisions) == 3


def managing(count):
    manager = SimpleClientManager()
    for number in range(count):
        manager.register(SimpleNamespace(cid=str(number)))
    return manager


def test_a_subclass_of_legacy_may_replace_configure_fit():
    class Mine(Legacy):
        def configure_fit(self, server_round, parameters, client_manager):
            return [(each, FitIns(parameters, {})) for each in client_manager.all().values()]

    strategy = Mine(Median())
    asked = strategy.configure_fit(1, ndarrays_to_parameters([np.zeros(2)]), managing(4))
    results = [
        (client, FitRes(Status(Code.OK, ""), ndarrays_to_parameters([np.full(2, value)]), 1, {}))
        for (client, _), value in zip(asked, [1.0, 2.0, 9.0], strict=False)
    ]
    parameters, _ = strategy.aggregate_fit(1, results, [MemoryError("no room")])
    assert parameters_to_ndarrays(parameters)[0].tolist() == [2, 2]
    assert strategy.strategy.dropped == {3: "it reported an error: 'no room'"}


@pytest.mark.parametrize("inside", [False, True])
def test_legacy_sends_the_older_fedproxs_setting(inside):
    mu = {"proximal_mu": 0.3}
    strategy = Legacy(Median(**mu)) if inside else Legacy(Median(), **mu)
    asked = strategy.configure_fit(1, ndarrays_to_parameters([np.zeros(2)]), managing(2))
    assert [instruction.config for _, instruction in asked] == [mu, mu]


def test_legacy_says_where_our_keywords_go():
    with pytest.raises(FedthornError, match=r"Legacy\(Thorn\(out=...\)\)"):
        Legacy(Median(), out="runs")


class Failing(Defense):
    def __init__(self, round):
        self.round = round

    def aggregate(self, updates):
        if updates.round >= self.round:
            raise MemoryError("no room")
        return Verdict.weighted(updates, updates.counts)


def test_an_error_in_the_defence_does_not_lose_the_model():
    strategy = Defended(Failing(3))
    result = strategy.start(LocalGrid(honest, 3), record(initial()), 9)
    assert result.arrays["norm.num_batches_tracked"].numpy() == 8
    assert "no room" in strategy.outcome.failure
    with pytest.raises(MemoryError):
        Defended(Failing(1)).start(LocalGrid(honest, 3), record(initial()), 9)


def test_the_model_outlasts_an_error_in_the_users_own_code():
    strategy = Median()
    with pytest.raises(ZeroDivisionError):
        grid = LocalGrid(honest, 3)
        strategy.start(grid, record(initial()), 5, evaluate_fn=lambda r, _: 1 / (r - 3) and None)
    assert strategy.last_arrays["norm.num_batches_tracked"].numpy() == 12


@pytest.mark.slow
def test_strategies_and_mods_import_without_ray():
    modules = (
        "strategies, strategies.oversight.journal, client_app.malicious_mod, client_app.privacy"
    )
    imports = ", ".join(f"fedthorn.{name}" for name in modules.split(", "))
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.modules['ray'] = None; import {imports}"],
        check=True,
    )
