"""What every client does differently is the project's way. What a minority does is its fault."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message

from fedthorn.runs.recording import Recording
from fedthorn.strategies import Attacked, Curious, Defended, FedSGD, Median, Ring
from tests.flower_grid import LocalGrid
from tests.strategies.support import STEP, arrays_of, build, honest, initial, record

SHARED = ["dense.weight", "head.weight"]


def keeping_home(who=lambda client, round: True, silent=lambda client, round: False):
    """Clients of whom some leave BatchNorm's arrays out of their replies."""

    def client(message, context):
        place = context.node_config["partition-id"], message.content["config"]["server-round"]
        reply = honest(message, context)
        if who(*place) and "arrays" in reply.content:
            arrays = arrays_of(reply.content["arrays"])
            reply.content["arrays"] = record({name: arrays[name] for name in SHARED})
        return None if silent(*place) else reply

    return client


def play(strategy, client, rounds=2, nodes=8):
    return arrays_of(strategy.start(LocalGrid(client, nodes), record(initial()), rounds).arrays)


def one_round(strategy, grid, round, clients):
    """The arrays that come of asking these clients alone."""
    nodes = [grid.nodes[client] for client in clients]
    messages = strategy.configure_train(round, record(initial()), ConfigRecord(), grid)
    strategy.expect(round, record(initial()), nodes)
    asked = [Message(m.content, m.metadata.dst_node_id, "train") for m in messages]
    replies = grid.send_and_receive(m for m in asked if m.metadata.dst_node_id in nodes)
    return strategy.aggregate_train(round, replies)[0]


@pytest.mark.parametrize("deviants", [1, 3, 4])
def test_no_more_than_half_can_take_arrays_out_of_the_model(deviants):
    strategy = Median()
    assert list(play(strategy, keeping_home(lambda c, r: c < deviants))) == list(initial())
    assert list(strategy.dropped.values()) == ["it lacks the array 'norm.bias'"] * deviants


def test_a_ring_follows_most_of_its_peers_and_no_fewer():
    strategy = Ring()
    assert list(play(strategy, keeping_home())) == SHARED
    assert not strategy.dropped
    assert list(play(Ring(), keeping_home(lambda c, r: c < 4))) == list(initial())


def test_a_minority_cannot_veto_fedbn_either():
    strategy, grid = Median(), LocalGrid(keeping_home(lambda c, r: c >= 3), 8)
    assert list(one_round(strategy, grid, 1, range(8))) == SHARED
    assert list(strategy.dropped) == grid.nodes[:3]
    assert set(strategy.dropped.values()) == {"it holds an unknown array, 'norm.bias'"}


@pytest.mark.parametrize("outage", [1, 2])
def test_a_minority_gains_nothing_while_the_others_are_away(outage):
    client = keeping_home(lambda c, r: c < 3, silent=lambda c, r: c >= 3 and r == outage)
    result = play(Median(), client, rounds=3)
    assert list(result) == list(initial())
    assert result["norm.num_batches_tracked"] == 8


def test_a_minority_gains_nothing_by_being_most_of_a_sample():
    strategy, grid = Median(), LocalGrid(keeping_home(lambda c, r: c < 3), 12)
    assert list(one_round(strategy, grid, 1, range(3, 10))) == list(initial())
    assert one_round(strategy, grid, 2, range(5)) is None
    assert "only 3 of 10 nodes agree" in strategy.outcome.failure


def test_fedbn_is_reached_though_most_nodes_miss_each_round():
    client = keeping_home(silent=lambda c, r: c // 3 != r - 1)
    assert list(play(Median(), client)) == SHARED


@pytest.mark.parametrize("name", ["Thorn", "FLTrust", "FoolsGold", "CenteredClipping"])
def test_a_defence_with_a_memory_goes_on_when_the_model_changes_form(name):
    strategy = build(name, server_optimizer="fedavgm(momentum=0.01)")
    result = play(strategy, keeping_home(lambda c, r: r > 2), rounds=4)
    assert (list(result), strategy.outcome.failure) == (SHARED, "")
    assert strategy.last_round == 4


def test_a_minority_cannot_spoil_a_model_that_the_clients_bring():
    def client(message, context):
        message.content["arrays"] = record({"w": np.ones(5), "mask": np.array([0, 1.0])})
        reply = honest(message, context)
        spoilt = {0: np.nan, 1: -1e6}.get(context.node_config["partition-id"])
        if spoilt and "arrays" in reply.content:
            reply.content["arrays"] = record({"w": np.full(5, spoilt), "mask": np.zeros(2)})
        return reply

    result = Median().start(LocalGrid(client, 7), record({}), 1).arrays
    np.testing.assert_allclose(result["w"].numpy(), 1 + STEP, atol=STEP / 2)


def test_a_minority_that_replies_alone_cannot_replace_a_mask():
    def client(message, context):
        message.content["arrays"] = record({"w": np.ones(5), "mask": np.zeros(2)})
        return honest(message, context) if context.node_config["partition-id"] < 2 else None

    model = record({"w": np.ones(5), "mask": np.array([0, -np.inf])})
    result = Median().start(LocalGrid(client, 7), model, 1).arrays
    assert result["mask"].numpy().tolist() == [0, -np.inf]


def test_a_model_of_whole_numbers_is_averaged_as_fedavg_does():
    def client(message, context):
        reply, votes = honest(message, context), context.node_config["partition-id"]
        reply.content["arrays"] = record({"votes": np.array([votes, 1])})
        return reply

    strategy = Defended("fedavg", fraction_evaluate=0)
    result = strategy.start(LocalGrid(client, 2), record({"votes": np.zeros(2, int)}), 2).arrays
    np.testing.assert_allclose(result["votes"].numpy(), [11 / 21, 1], rtol=1e-6)


def test_misshapen_gradients_are_never_taken_for_weights():
    with pytest.raises(ValueError, match="gradient is unusable: it lacks the array"):
        play(FedSGD(Median(), 0.1), keeping_home())


def test_attackers_and_a_curious_server_follow_fedbn_from_the_first_round(tmp_path):
    strategy = Attacked(Curious(Median(), tmp_path), "sign-flip", 2)
    assert list(play(strategy, keeping_home(), rounds=1)) == SHARED
    assert len(strategy.attackers[1]) == 2
    assert [sorted(each.sent) for each in Recording(tmp_path).captures()] == [SHARED] * 8
