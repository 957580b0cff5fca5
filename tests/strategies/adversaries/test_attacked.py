"""The client mod and the strategy wrapper, in an ordinary Flower project."""

import numpy as np
import pytest
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Message,
    MetricRecord,
    RecordDict,
)
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import FitIns, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.common import recorddict_compat as legacy
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg, FedMedian

from fedthorn.client_app.malicious_mod import malicious_mod
from fedthorn.errors import FedthornError
from fedthorn.strategies import Attacked, FedRoLA, FLTrust, MultiKrum
from tests.flower_grid import LocalGrid

NODES, WIDTH = 8, 200
QUIET = {"fraction_evaluate": 0.0}


def step(partition):
    return np.random.default_rng(partition).normal(0.02, 0.1, WIDTH)


STEPS = np.stack([step(partition) for partition in range(NODES)])


def initial(dtype=np.float32):
    return ArrayRecord({"w": Array(np.ones(WIDTH, dtype)), "seen": Array(np.array([0]))})


def project(*mods):
    """Each client adds its own fixed step to the weights."""
    app = ClientApp(mods=list(mods))

    @app.train()
    def train(message, context):
        arrays = message.content["arrays"]
        w, seen = arrays.pop("w").numpy(), arrays.pop("seen").numpy()
        w = (w + step(context.node_config["partition-id"])).astype(w.dtype)
        trained = ArrayRecord({"w": Array(w), "seen": Array(seen + 1)})
        metrics = MetricRecord({"num-examples": 10, "loss": 0.5})
        return Message(RecordDict({"arrays": trained, "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        metrics = MetricRecord({"num-examples": 10, "loss": 0.25})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def moved(strategy, grid, rounds=1, dtype=np.float32):
    return strategy.start(grid, initial(dtype), rounds).arrays["w"].numpy() - 1


def exchange(grid, arrays=None, round=None):
    config = ConfigRecord({} if round is None else {"server-round": round})
    content = RecordDict({"arrays": arrays or initial(), "config": config})
    return grid.send_and_receive([Message(content, node, "train") for node in grid.nodes])


def updates_in(replies, start=1):
    return np.stack([reply.content["arrays"]["w"].numpy() - start for reply in replies])


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float16, 5e-3), (np.float32, 1e-6), (np.float64, 1e-6)]
)
def test_the_wrapper_colludes_under_any_strategy(dtype, tolerance):
    grid = LocalGrid(project(), NODES)
    strategy = Attacked(FedAvg(), "lie(z=3)", grid.nodes[:3])
    forgery = STEPS[:3].mean(0) - 3 * STEPS[:3].std(0)
    expected = (3 * forgery + STEPS[3:].sum(0)) / NODES
    np.testing.assert_allclose(moved(strategy, grid, dtype=dtype), expected, atol=tolerance)


def test_full_knowledge_sees_the_honest_replies():
    grid = LocalGrid(project(), NODES)
    strategy = Attacked(FedMedian(), "ipm", grid.nodes[:2], knowledge="full")
    expected = np.median([*[-2 * STEPS.mean(0)] * 2, *STEPS[2:]], axis=0)
    np.testing.assert_allclose(moved(strategy, grid), expected, atol=1e-6)


def test_an_inflated_count_reaches_the_strategy():
    grid = LocalGrid(project(), NODES)
    found = moved(Attacked(FedAvg(), "inflated-count(factor=93)", grid.nodes[:1]), grid)
    np.testing.assert_allclose(found, (STEPS[1:].sum(0) - 93 * STEPS[0]) / 100, atol=1e-6)


def test_the_user_learns_who_attacked_and_how_many_were_caught():
    grid = LocalGrid(project(), NODES)
    inner = MultiKrum(num_malicious_nodes=2, **QUIET)
    strategy = Attacked(inner, "sign-flip(scale=9, start=2)", malicious=0.25)
    metrics = strategy.start(grid, initial(), 3).train_metrics_clientapp
    assert len(strategy.malicious) == 2 and set(inner.flagged) == strategy.malicious
    assert strategy.attackers == {1: set(), 2: strategy.malicious, 3: strategy.malicious}
    assert metrics[3]["num-attacking"] == len(strategy.malicious)
    first = MultiKrum(num_malicious_nodes=2, **QUIET)
    first.start(grid, initial(), 1)
    wrongly = set(first.flagged) - strategy.malicious
    assert (strategy.tpr, strategy.fpr) == (1, len(wrongly) / 18)


def test_flowers_own_strategies_flag_no_one():
    strategy = Attacked(FedAvg(), "ipm", 2)
    result = strategy.start(LocalGrid(project(), NODES), initial(), 1)
    assert (strategy.tpr, strategy.fpr) == (None, None)
    assert result.evaluate_metrics_clientapp[1]["loss"] == 0.25


@pytest.mark.parametrize(("malicious", "counts"), [(0.5, [1, 4]), (3, [2, 3]), (0, [0, 0])])
def test_nodes_that_connect_late_are_counted(malicious, counts):
    grid, strategy = LocalGrid(project(), NODES), Attacked(FedAvg(), "ipm", malicious)
    everyone = grid.nodes
    for connected, count in zip((2, NODES), counts, strict=True):
        grid.nodes = everyone[:connected]
        strategy.configure_train(1, initial(), ConfigRecord(), grid)
        assert len(strategy.malicious) == count


def test_replies_are_not_altered_and_bad_ones_pass_through():
    grid = LocalGrid(project(), NODES)
    strategy = Attacked(FedRoLA(), "min-max", grid.nodes[:4])
    replies = grid.send_and_receive(strategy.configure_train(1, initial(), ConfigRecord(), grid))
    replies.sort(key=lambda reply: reply.metadata.src_node_id)
    del replies[0].content["arrays"]["seen"]
    arrays, _ = strategy.aggregate_train(1, replies)
    np.testing.assert_allclose(updates_in(replies), STEPS, atol=1e-6)
    assert strategy.attackers[1] == set(grid.nodes[1:4])
    assert list(strategy.strategy.dropped) == grid.nodes[:1]
    assert arrays["seen"].numpy().tolist() == [1]


def test_an_optimised_attack_gets_past_the_wrapped_defence():
    grid, caught = LocalGrid(project(), NODES), []
    for attack in ("ipm(epsilon=100)", "optimized-ipm"):
        strategy = Attacked(MultiKrum(num_malicious_nodes=2), attack, 2, knowledge="full", seed=0)
        moved(strategy, grid)
        caught.append(strategy.tpr)
    assert caught[0] == 1 and caught[1] < 1


def test_an_optimised_attack_asks_fltrusts_server_once_a_round():
    calls = []

    def server_update(arrays):
        calls.append(1)
        return ArrayRecord({**arrays, "w": Array(arrays["w"].numpy() + np.float32(0.02))})

    moved(Attacked(FLTrust(server_update), "optimized-lie"), LocalGrid(project(), NODES), rounds=2)
    assert len(calls) == 2 + 2  # for the attack's copy, and for the defence itself


def test_the_count_key_is_found_inside_flowers_wrappers():
    inner = FedAvg(weighted_by_key="loss")
    wrapped = DifferentialPrivacyServerSideFixedClipping(inner, 0.0, 1e6, NODES)
    grid = LocalGrid(project(), NODES)
    found = moved(Attacked(wrapped, "inflated-count(factor=186)", grid.nodes[:1]), grid)
    np.testing.assert_allclose(found, (STEPS[1:].sum(0) - 186 * STEPS[0]) / 193, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("label-flip",), "poisons training data"),
        (("lie(rejoin=true)",), "Flower assigns node ids"),
        (("optimized-lie",), "needs a fedthorn strategy, not FedAvg"),
        (("lei",), "did you mean 'lie'"),
        (("lie", 1.5), "a share below 1"),
        (("lie", -1), "a share below 1"),
        (("lie", lambda node: True), "a share below 1"),
        (("lie", [0, 1]), "not from partition ids"),
    ],
)
def test_the_wrapper_refuses(arguments, message):
    with pytest.raises(FedthornError, match=message):
        moved(Attacked(FedAvg(), *arguments), LocalGrid(project(), NODES))


@pytest.mark.parametrize(
    "malicious", [2, [0, 1], range(2), lambda context: context.node_config["partition-id"] < 2]
)
def test_the_mod_poisons_the_chosen_clients(malicious):
    grid = LocalGrid(project(malicious_mod("sign-flip(scale=4)", malicious)), NODES)
    expected = (STEPS[2:].sum(0) - 4 * STEPS[:2].sum(0)) / NODES
    result = FedAvg().start(grid, initial(), 1)
    np.testing.assert_allclose(result.arrays["w"].numpy() - 1, expected, atol=1e-6)
    assert result.evaluate_metrics_clientapp[1]["loss"] == 0.25


def test_by_default_the_node_config_decides():
    grid = LocalGrid(project(malicious_mod("sign-flip")), 3)
    grid.contexts[grid.nodes[1]].node_config["malicious"] = True
    grid.contexts[grid.nodes[2]].node_config["malicious"] = "false"
    expected = STEPS[:3] * [[1], [-1], [1]]
    np.testing.assert_allclose(updates_in(exchange(grid)), expected, atol=1e-6)


def test_the_mod_keeps_dtypes_buffers_and_other_metrics():
    grid = LocalGrid(project(malicious_mod("inflated-count", 1)), 1)
    (reply,) = exchange(grid, initial(np.float16))
    arrays, metrics = reply.content["arrays"], reply.content["metrics"]
    assert (arrays["w"].dtype, arrays["seen"].numpy().tolist()) == ("float16", [1])
    assert dict(metrics) == {"num-examples": 10_000, "loss": 0.5}
    assert isinstance(metrics["num-examples"], int)


@pytest.mark.parametrize("rounds", [(1, 2, 3), (None, None, None)])
def test_the_mod_follows_a_schedule_with_or_without_round_numbers(rounds):
    grid = LocalGrid(project(malicious_mod("sign-flip(start=2, stop=2)", 1)), 1)
    sent = [updates_in(exchange(grid, round=round))[0] for round in rounds]
    np.testing.assert_allclose(sent, [STEPS[0], -STEPS[0], STEPS[0]], atol=1e-6)


def test_lone_clients_draw_their_own_noise_from_one_seed():
    first, again = (
        updates_in(exchange(LocalGrid(project(malicious_mod("gaussian", 2, seed=3)), 2)))
        for _ in range(2)
    )
    assert (first == again).all() and abs(np.corrcoef(first)[0, 1]) < 0.3


def test_memory_lasts_in_the_context_and_lone_clients_share_their_signs():
    grid = LocalGrid(project(malicious_mod("poisonedfl", 2)), 2)
    first = updates_in(exchange(grid, round=1))
    grid.client = project(malicious_mod("poisonedfl", 2))
    later = ArrayRecord({**initial(), "w": Array(np.full(WIDTH, 1.5, np.float32))})
    second = updates_in(exchange(grid, later, round=2), start=1.5)
    assert (np.sign([*first, *second]) == np.sign(first[0])).all()
    assert np.linalg.norm(second, axis=1) == pytest.approx(8 * 0.5 * WIDTH**0.5, rel=1e-4)


def test_the_mod_serves_the_older_client_api():
    class Client(NumPyClient):
        def fit(self, parameters, config):
            return [array + 1 for array in parameters], 10, {"loss": 0.5}

    mod = malicious_mod("inflated-count(start=3)", 1)
    grid = LocalGrid(ClientApp(client_fn=lambda context: Client().to_client(), mods=[mod]), 1)
    order = FitIns(ndarrays_to_parameters([np.zeros((2, 2)), np.ones(2)]), {})
    content = legacy.fitins_to_recorddict(order, keep_input=True)
    (reply,) = grid.send_and_receive([Message(content, grid.nodes[0], "train", group_id="3")])
    result = legacy.recorddict_to_fitres(reply.content, keep_input=True)
    arrays = [array.tolist() for array in parameters_to_ndarrays(result.parameters)]
    assert arrays == [[[-1, -1], [-1, -1]], [0, 0]]
    assert (result.num_examples, result.metrics) == (10_000, {"loss": 0.5})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("lie",), "a mod sees only its own"),
        (("optimized-ipm",), "a mod sees only its own"),
        (("ipm(knowledge=full)",), "a mod sees only its own"),
        (("dba",), "poisons training data"),
        (("ipm+gaussian",), "a mod runs one attack"),
        (("ipm", 0.25), "must be partition ids"),
        (("ipm", ["0", "1"]), "must be partition ids"),
        (("ipm", True), "must be partition ids"),
    ],
)
def test_the_mod_refuses_what_a_lone_client_cannot_do(arguments, message):
    with pytest.raises(FedthornError, match=message):
        malicious_mod(*arguments)
