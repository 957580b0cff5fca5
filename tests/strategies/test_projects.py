"""What an existing Flower project needs of a strategy that replaces FedAvg."""

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod, adaptiveclipping_mod, fixedclipping_mod
from flwr.serverapp import strategy as flower
from torch import nn

from fedthorn.errors import FedthornError
from fedthorn.strategies import Defended, FedRoLA, FedSGD, FLTrust, Median, MultiKrum
from fedthorn.strategies.replies.unnamed import statistic_names
from tests.flower_grid import LocalGrid
from tests.strategies.support import STEP, arrays_of, build, honest, initial, record, trained


def weights_only(dtype=np.float32):
    return {name: array for name, array in initial(dtype).items() if name.endswith("weight")}


def play(strategy, arrays, client=honest, nodes=8, rounds=1):
    return strategy.start(LocalGrid(client, nodes), record(arrays), num_rounds=rounds)


def with_first_node(spoil):
    def client(message, context):
        reply = honest(message, context)
        if context.node_config["partition-id"] == 0 and "arrays" in reply.content:
            arrays = arrays_of(reply.content["arrays"])
            reply.content["arrays"] = record(arrays | spoil(arrays))
        return reply

    return client


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_every_float_keeps_its_dtype(dtype):
    model = initial(dtype)
    result = arrays_of(play(Median(), model, nodes=7).arrays)
    for name, array in model.items():
        expected = np.median([trained(model, client)[name] for client in range(7)], axis=0)
        assert result[name].dtype == array.dtype
        np.testing.assert_allclose(result[name], expected, atol=max(np.finfo(dtype).eps, 1e-8))


def test_a_tiny_step_on_large_float64_weights_survives():
    result = arrays_of(play(FedRoLA(), {"0": np.full(50, 1e9)}).arrays)["0"]
    np.testing.assert_allclose(result - 1e9, STEP, rtol=0.5)


@pytest.mark.parametrize(
    ("optimizer", "reference"),
    [
        ("sgd", flower.FedAvg),
        ("fedavgm", lambda: flower.FedAvgM(server_momentum=0.9)),
        ("fedadam", flower.FedAdam),
    ],
)
def test_a_server_optimizer_takes_flowers_step(optimizer, reference):
    ours = play(Defended("fedavg", server_optimizer=optimizer), weights_only(), rounds=4)
    theirs = play(reference(), weights_only(), rounds=4)
    for name, array in arrays_of(theirs.arrays).items():
        np.testing.assert_allclose(ours.arrays[name].numpy(), array, atol=1e-4)


def test_honest_clients_metrics_are_averaged_as_fedavg_does():
    def uneven(message, context):
        reply, client = honest(message, context), context.node_config["partition-id"]
        values = {"num-examples": 3**client, "loss": client / 7, "curve": [1.0, float(client)]}
        reply.content["metrics"] = MetricRecord(values)
        return reply

    ours, theirs = (play(each, weights_only(), uneven) for each in (Median(), flower.FedAvg()))
    for name, value in theirs.evaluate_metrics_clientapp[1].items():
        assert ours.evaluate_metrics_clientapp[1][name] == pytest.approx(value)
        assert ours.train_metrics_clientapp[1][name] == pytest.approx(value)


def test_fedavgs_keywords_work():
    def client(message, context):
        assert set(message.content) == {"model", "options"}
        message.content["arrays"] = message.content["model"]
        reply = honest(message, context)
        reply.content["metrics"] = MetricRecord({"rows": 5})
        return reply

    strategy = Median(
        fraction_train=0.5,
        fraction_evaluate=0.0,
        weighted_by_key="rows",
        arrayrecord_key="model",
        configrecord_key="options",
        train_metrics_aggr_fn=lambda replies, key: MetricRecord({key: len(replies)}),
    )
    assert play(strategy, initial(), client).train_metrics_clientapp[1]["rows"] == 4


def test_flags_are_on_the_strategy_and_the_metrics_are_single_numbers():
    strategy = MultiKrum(num_malicious_nodes=1)
    client = with_first_node(lambda arrays: {"dense.weight": -arrays["dense.weight"]})
    metrics = play(strategy, initial(), client, rounds=2).train_metrics_clientapp[2]
    ((node, reason),) = strategy.flagged.items()
    assert node == 2**63
    assert reason
    assert dict(metrics) == {"loss": pytest.approx(0.5), "num-flagged": 1, "num-dropped": 0}
    assert strategy.times_flagged == {node: 2}


def test_the_first_sample_is_sized_once_the_nodes_have_come(monkeypatch):
    grid = LocalGrid(honest, 20)
    everyone, grid.nodes = grid.nodes, []
    arrive = lambda seconds: grid.nodes.extend(everyone)  # noqa: E731
    monkeypatch.setattr("fedthorn.strategies.grid.time.sleep", arrive)
    strategy = MultiKrum(num_malicious_nodes=3, fraction_train=0.5, min_available_nodes=20)
    assert len(strategy.configure_train(1, record(initial()), ConfigRecord(), grid)) == 10


@pytest.mark.parametrize(
    ("strategy", "arrays", "cause"),
    [
        (lambda: MultiKrum(num_malicious_nodes=8), initial(), "at most"),
        (Median, {"trees": np.zeros(9, np.uint8)}, "no floating-point weights"),
        (Median, {"text": np.array(["a"])}, "cannot defend the initial arrays"),
        (lambda: MultiKrum(num_malicious_nodes=0.25), initial(), "a whole number"),
        (lambda: Median(server_optimizer=None), initial(), "a name such as 'fedavgm'"),
        (lambda: Defended("median+clip"), initial(), "clip is a stage"),
        (lambda: FedSGD(Median, 0.1), initial(), "pass an instance"),
    ],
)
def test_what_cannot_work_is_refused_before_any_client_trains(strategy, arrays, cause):
    asked = []
    with pytest.raises(FedthornError, match=cause):
        play(strategy(), arrays, lambda message, context: asked.append(message))
    assert not asked


def app_with(mod):
    app = ClientApp(mods=[])
    app.train(mods=[mod])(honest)
    app.evaluate()(honest)
    return app


def test_flowers_local_dp_mod():
    mod = LocalDpMod(clipping_norm=0.05, sensitivity=1e-6, epsilon=1.0, delta=1e-5)
    strategy = FedRoLA()
    result = arrays_of(play(strategy, weights_only(), app_with(mod)).arrays)
    change = np.concatenate([(result[name] - a).ravel() for name, a in weights_only().items()])
    assert not strategy.dropped
    assert 0.04 < np.linalg.norm(change) < 0.0501


@pytest.mark.parametrize("adaptive", [False, True])
def test_flowers_client_side_clipping(adaptive):
    inner, options = FedRoLA(), {"noise_multiplier": 0.0, "num_sampled_clients": 8}
    if adaptive:
        wrapper = flower.DifferentialPrivacyClientSideAdaptiveClipping
        strategy, mod = wrapper(inner, initial_clipping_norm=0.05, **options), adaptiveclipping_mod
    else:
        wrapper = flower.DifferentialPrivacyClientSideFixedClipping
        strategy, mod = wrapper(inner, clipping_norm=0.05, **options), fixedclipping_mod
    result = arrays_of(play(strategy, weights_only(), app_with(mod)).arrays)
    change = np.concatenate([(result[name] - a).ravel() for name, a in weights_only().items()])
    assert not inner.dropped
    assert 0.04 < np.linalg.norm(change) < 0.0501


def test_gradients_become_the_servers_step():
    def client(message, context):
        reply = honest(message, context)
        if message.metadata.message_type == "train":
            assert message.content["config"]["sends"] == "gradient"
            slope = (1.0, 2.0, 7.0, np.nan)[context.node_config["partition-id"]]
            reply.content["arrays"] = record({"w": np.full(3, slope)})
        return reply

    result = play(FedSGD(Median(), 0.1, decay=0.5), {"w": np.ones(3)}, client, nodes=4, rounds=2)
    np.testing.assert_allclose(result.arrays["w"].numpy(), 1 - 0.1 * 2 - 0.05 * 2, rtol=1e-6)


def unnamed(arrays):
    return {str(position): array for position, array in enumerate(arrays)}


def marked(arrays):
    return list(statistic_names(unnamed(map(np.asarray, arrays))).values())


def test_batch_norm_is_found_in_a_list_and_other_norms_are_not():
    ones, zeros = np.ones(4), np.zeros(4)
    keras = [np.ones((3, 4)), zeros, ones, zeros, ones, ones, np.ones((4, 2))]
    assert marked(keras) == ["4.running_mean", "5.running_var"]
    assert marked(nn.BatchNorm2d(3).state_dict().values()) == ["2.running_mean", "3.running_var"]
    assert not marked(nn.TransformerEncoderLayer(4, 2, 4).state_dict().values())
    assert not marked([ones] * 4)


@pytest.mark.parametrize("name", ["FedRoLA", "FLTrust"])
@pytest.mark.parametrize("variance", [-1e3, 1e9])
def test_statistics_in_a_list_are_defended(name, variance):
    model = unnamed(initial().values())
    client = with_first_node(lambda arrays: {"4": np.full(6, variance, np.float32)})
    strategy = build(name)
    result = arrays_of(play(strategy, model, client).arrays)
    assert list(result) == list(model)
    assert bool(strategy.dropped) == (variance < 0)
    np.testing.assert_allclose(result["4"], 1 + STEP, atol=STEP / 2)


def test_fltrusts_server_trains_on_a_list_as_the_clients_get_it():
    def train_on_server(arrays):
        assert list(arrays) == list(model)
        return ArrayRecord(list(map(np.asarray, trained(arrays_of(arrays), 99).values())))

    model = unnamed(initial().values())
    result = arrays_of(play(FLTrust(train_on_server), model).arrays)
    np.testing.assert_allclose(result["0"], model["0"] + STEP, atol=STEP / 2)
