from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import (
    Code,
    EvaluateRes,
    FitRes,
    Status,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server import LegacyContext, ServerConfig, SimpleClientManager
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from fedthorn.errors import FedthornError
from fedthorn.runs.recording import Recording
from fedthorn.strategies import Curious, Defended, FedRoLA, Legacy, Median
from tests.flower_grid import LocalGrid
from tests.strategies.support import STEP, initial, trained

OK = Status(Code.OK, "")
NAMES = ["7", "8", "9", "ipv4:127.0.0.1:5001", "c0ffee"]


def total_loss(results):
    return {"loss": sum(metrics["loss"] for _, metrics in results)}


def fit(strategy, spoil=lambda result: None, model=None):
    """One round in which the first client's result is spoilt."""
    model, manager = model or initial(), SimpleClientManager()
    clients = [SimpleNamespace(cid=name) for name in NAMES]
    for client in clients:
        manager.register(client)
    strategy.configure_fit(1, ndarrays_to_parameters(list(model.values())), manager)
    arrays = [ndarrays_to_parameters(list(trained(model, n).values())) for n in range(len(NAMES))]
    results = [
        FitRes(OK, each, 10 + n, {"loss": 1.0, "site": "a"}) for n, each in enumerate(arrays)
    ]
    spoil(results[0])
    parameters, metrics = strategy.aggregate_fit(1, list(zip(clients, results, strict=True)), [])
    return parameters_to_ndarrays(parameters), metrics


def test_without_a_defence_it_is_the_older_fedavg():
    model = {"w": initial()["dense.weight"]}
    (ours,), _ = fit(Legacy(Defended("fedavg")), model=model)
    (theirs,), _ = fit(FedAvg(), model=model)
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


def replace_array(position, value):
    data = value if isinstance(value, bytes) else ndarrays_to_parameters([value]).tensors[0]
    return lambda result: result.parameters.tensors.__setitem__(position, data)


@pytest.mark.parametrize(
    "spoil",
    [
        replace_array(0, b"junk"),
        replace_array(0, np.full((6, 20), np.nan, np.float32)),
        replace_array(0, np.zeros(20, np.float32)),
        replace_array(4, np.full(6, -1, np.float32)),
        lambda result: result.parameters.tensors.pop(),
        lambda result: setattr(result, "num_examples", -46),
    ],
)
def test_a_bad_result_is_dropped_with_its_reason(spoil):
    defense = Median()
    arrays, metrics = fit(Legacy(defense, fit_metrics_aggregation_fn=total_loss), spoil)
    assert metrics == {"num-dropped": 1, "num-flagged": 0, "loss": 4}
    assert list(defense.dropped) == [7]
    for new, old in zip(arrays, initial().values(), strict=True):
        assert new.dtype == old.dtype
        np.testing.assert_allclose(new - old, 4 if old.dtype.kind == "i" else STEP, rtol=0.51)


@pytest.mark.parametrize(
    ("odd", "total"),
    [
        (EvaluateRes(OK, float("nan"), 10, {"loss": 1.0}), 5),
        (EvaluateRes(OK, 9.0, -40, {"loss": 1.0}), 4),
        (EvaluateRes(OK, 0.5, 10, {"loss": "high"}), 4),
        (EvaluateRes(OK, 0.5, 10, {}), 4),
    ],
)
def test_the_odd_part_of_an_evaluation_is_left_out(odd, total):
    results = [odd, *[EvaluateRes(OK, 0.5, 10, {"loss": 1.0})] * 4]
    pairs = [(SimpleNamespace(cid=name), each) for name, each in zip(NAMES, results, strict=True)]
    strategy = Legacy(Median(), evaluate_metrics_aggregation_fn=total_loss)
    assert strategy.aggregate_evaluate(1, pairs, []) == (0.5, {"loss": total})


def test_curious_records_through_the_adapter(tmp_path):
    fit(Legacy(Curious(Median(), tmp_path, clients=[8])))
    (capture,) = Recording(tmp_path).captures()
    assert (capture.clients, capture.counts) == ([8], [11])
    np.testing.assert_array_equal(capture.returned["0"], trained(initial(), 1)["dense.weight"])


def test_the_wrong_kind_of_strategy_is_refused(tmp_path):
    with pytest.raises(FedthornError, match="takes a fedthorn defence"):
        Legacy(FedAvg())
    with pytest.raises(FedthornError, match="for the older API see Legacy"):
        Curious(FedAvg(), tmp_path)


def test_flowers_secure_aggregation_is_refused_plainly():
    class Client(NumPyClient):
        def fit(self, parameters, config):
            return [array + STEP for array in parameters], 10, {}

    app = ClientApp(client_fn=lambda context: Client().to_client(), mods=[secaggplus_mod])
    start = ndarrays_to_parameters([np.zeros(5)])
    strategy = Legacy(FedRoLA(), min_available_clients=3, initial_parameters=start)
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(1), strategy)
    workflow = DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(3, 2))
    with pytest.raises(FedthornError, match="cannot work under secure aggregation"):
        workflow(LocalGrid(app, [11, 12, 13]), context)
