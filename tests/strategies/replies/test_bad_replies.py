"""No single reply, first or last, ends a run or spoils the model."""

import copy
import logging
import zlib

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord

from fedthorn.catalog import DEFENSES, ORACLE
from fedthorn.errors import FedthornError
from fedthorn.strategies import FedRoLA, Median, Ring
from tests.flower_grid import LocalGrid
from tests.strategies.support import CLASSES, NODES, STEP, arrays_of, build, honest, initial, record

WEIGHT = "dense.weight"
SHAPE = (6, 20)
UNDEFENDED = ("fedavg", ORACLE)


def array(name, value):
    return lambda content: content["arrays"].__setitem__(name, Array(np.asarray(value)))


def filled(value, dtype=np.float32):
    return array(WEIGHT, np.full(SHAPE, value, dtype))


def raw(data):
    return lambda c: c["arrays"].__setitem__(WEIGHT, Array("float32", SHAPE, "numpy.ndarray", data))


def metric(name, value):
    return lambda content: content["metrics"].__setitem__(name, value)


def count(value):
    return metric("num-examples", value)


def both(first, second):
    return lambda content: (first(content), second(content))


def widened(content):
    arrays = arrays_of(content["arrays"])
    content["arrays"][WEIGHT] = Array(arrays[WEIGHT].astype(np.float64))


BAD_COUNTS = {
    "negative count": count(-5),
    "counts that sum to zero": count(-sum(range(10, 10 + NODES - 1))),
    "zero count": count(0),
    "NaN count": count(float("nan")),
    "infinite count": count(float("inf")),
    "count beyond a float": count(10**400),
    "list as count": count([1, 2]),
    "no count": lambda content: content["metrics"].pop("num-examples"),
    "no metrics": lambda content: content.pop("metrics"),
    "two counts": lambda c: c.__setitem__("more", MetricRecord({"num-examples": 1})),
}
DROPPED = {
    **BAD_COUNTS,
    "NaN": filled(np.nan),
    "infinity": filled(np.inf),
    "1e30": filled(1e30),
    "float64 beyond float32": filled(1e300, np.float64),
    "wrong shape": array(WEIGHT, np.zeros((20, 6), np.float32)),
    "shape that broadcasts": array(WEIGHT, np.zeros(20, np.float32)),
    "missing array": lambda content: content["arrays"].pop(WEIGHT),
    "extra array": array("extra", np.zeros(3, np.float32)),
    "no arrays": lambda content: content.pop("arrays"),
    "two records": lambda content: content.__setitem__("more", ArrayRecord()),
    "strings": filled("a", str),
    "integers": filled(1, np.int64),
    "complex": filled(1, np.complex64),
    "corrupt bytes": raw(b"not an array"),
    "no bytes": raw(b""),
    "truncated bytes": raw(Array(np.zeros(SHAPE, np.float32)).data[:-4]),
    "shape that lies": raw(Array(np.zeros(5, np.float32)).data),
    "negative variance": array("norm.running_var", np.full(6, -1, np.float32)),
    "NaN statistic": array("norm.running_mean", np.full(6, np.nan, np.float32)),
}
ODD_METRICS = {
    "extra metric": metric("extra", 1.0),
    "missing metric": lambda content: content["metrics"].pop("loss"),
    "list as metric": metric("loss", [1.0, 2.0]),
    "empty list as metric": metric("loss", []),
    "NaN metric": metric("loss", float("nan")),
    "metric beyond a float": metric("loss", 10**400),
    "second record": lambda content: content.__setitem__("more", MetricRecord({"loss": 9.0})),
    "absurd count": both(count(10**15), metric("loss", 9.0)),
}
HARMLESS = {
    **ODD_METRICS,
    "float64": widened,
    "float counter": array("norm.num_batches_tracked", 4.5),
}
POISONED = {
    "outlier": filled(1e6),
    "outlier with a huge count": both(filled(1e6), count(10**15)),
    "huge variance": array("norm.running_var", np.full(6, 1e9, np.float32)),
    "huge counter": array("norm.num_batches_tracked", 2**62),
}


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "flwr")


def exchange(strategy, kind="train"):
    grid = LocalGrid(honest, NODES)
    configure = getattr(strategy, f"configure_{kind}")
    replies = grid.send_and_receive(configure(1, record(initial()), ConfigRecord(), grid))
    return sorted(replies, key=lambda reply: reply.metadata.src_node_id)


def with_one_spoilt(replies, place, spoil):
    replies = list(replies)
    replies[place] = copy.deepcopy(replies[place])
    spoil(replies[place].content)
    return replies


def snapshot(replies):
    """Checksums, since a copy of an Array would share the bytes that might be written to."""
    return [
        (name, key, zlib.crc32(value.data) if isinstance(value, Array) else repr(value))
        for reply in replies
        for name, each in reply.content.items()
        for key, value in each.items()
    ]


def assert_sound(arrays, case):
    """Within reach of the honest steps, and of the same names, shapes and dtypes."""
    before, after = initial(), arrays_of(arrays)
    assert list(after) == list(before), case
    for name, old in before.items():
        assert (after[name].dtype, after[name].shape) == (old.dtype, old.shape), case
    assert after.pop("norm.num_batches_tracked") == 4, case
    change = np.concatenate([(after[name] - before[name]).ravel() for name in after])
    assert np.linalg.norm(change) <= 2 * STEP * change.size**0.5, case


def check_every_bad_reply(name, place):
    cases = {**DROPPED, **HARMLESS, **({} if name in UNDEFENDED else POISONED)}
    sound, sent = exchange(build(name)), record(initial())
    for case, spoil in cases.items():
        strategy = build(name)
        strategy.expect(1, sent, [reply.metadata.src_node_id for reply in sound])
        replies = with_one_spoilt(sound, place, spoil)
        before = snapshot(replies)

        arrays, metrics = strategy.aggregate_train(1, replies)

        assert_sound(arrays, case)
        bad = [replies[place].metadata.src_node_id] if case in DROPPED else []
        assert (list(strategy.dropped), metrics["num-dropped"]) == (bad, len(bad)), case
        assert metrics.get("loss", 0.5) == pytest.approx(0.5), case
        assert snapshot(replies) == before, case


@pytest.mark.parametrize("place", [0, -1])
@pytest.mark.parametrize("name", [*CLASSES, "fedavg"])
def test_training_survives(name, place):
    check_every_bad_reply(name, place)


@pytest.mark.slow
@pytest.mark.parametrize("place", [0, -1])
@pytest.mark.parametrize("name", DEFENSES.entries)
def test_training_survives_under_every_name(name, place):
    check_every_bad_reply(name, place)


@pytest.mark.parametrize("place", [0, -1])
@pytest.mark.parametrize("name", [*CLASSES, "Ring"])
def test_evaluation_survives(name, place):
    strategy = Ring() if name == "Ring" else build(name)
    sound = exchange(strategy, "evaluate")
    for case, spoil in {**BAD_COUNTS, **ODD_METRICS}.items():
        replies = with_one_spoilt(sound, place, spoil)
        assert dict(strategy.aggregate_evaluate(1, replies)) == {"loss": pytest.approx(0.5)}, case


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSES)
def test_a_whole_run_survives_a_node_that_tries_everything(name):
    spoilers = iter([*DROPPED.values(), *POISONED.values()][::3])

    def client(message, context):
        reply = honest(message, context)
        if context.node_config["partition-id"] == 0:
            train = message.metadata.message_type == "train"
            (next(spoilers) if train else ODD_METRICS["extra metric"])(reply.content)
        return reply

    result = build(name).start(LocalGrid(client, NODES), record(initial()), num_rounds=12)
    assert len(result.evaluate_metrics_clientapp) == 12
    assert np.abs(arrays_of(result.arrays)[WEIGHT] - initial()[WEIGHT]).max() < 12 * 3 * STEP


def test_a_second_reply_costs_the_node_both():
    strategy = Median()
    replies = exchange(strategy)
    strategy.aggregate_train(1, [*replies, *[replies[3]] * 20])
    assert strategy.dropped == {replies[3].metadata.src_node_id: "it replied more than once"}


def test_errors_and_silence_are_put_down_to_the_right_nodes():
    strategy = Median()
    failed, dead, *replies = exchange(strategy)
    error = Message(error=Error(2, "boom\n\x1b[2J"), metadata=failed.metadata)
    from_the_link = copy.deepcopy(dead.metadata)
    from_the_link.__dict__["_src_node_id"] = 1
    notice = Message(error=Error(5, "node unavailable"), metadata=from_the_link)

    arrays, _ = strategy.aggregate_train(1, [error, notice, *replies])

    assert_sound(arrays, "errors")
    assert strategy.dropped == {
        failed.metadata.src_node_id: r"it reported an error: 'boom\n\x1b[2J'",
        dead.metadata.src_node_id: "it did not reply in time",
    }


def test_a_dropped_reply_is_logged_with_its_reason(caplog):
    caplog.set_level(logging.WARNING, "flwr")
    strategy = Median()
    replies = exchange(strategy)
    DROPPED["wrong shape"](replies[0].content)
    strategy.aggregate_train(1, replies)
    node = replies[0].metadata.src_node_id
    assert f"node {node} dropped: its array 'dense.weight' has shape (20, 6)" in caplog.text


@pytest.mark.parametrize(("keywords", "left"), [({}, 1), ({}, 0), ({"min_replies": 6}, 5)])
def test_too_few_replies_leave_the_model_as_it_was(keywords, left):
    strategy = FedRoLA(**keywords)
    arrays, metrics = strategy.aggregate_train(1, exchange(strategy)[:left])
    assert arrays is None
    assert metrics["num-dropped"] == NODES - left


@pytest.mark.parametrize("name", CLASSES)
def test_a_short_round_still_moves_the_model_soundly(name):
    strategy = build(name)
    assert_sound(strategy.aggregate_train(1, exchange(strategy)[:2])[0], name)


@pytest.mark.parametrize("strategy", [FedRoLA, Ring])
def test_a_run_that_never_trains_ends_with_the_cause(strategy):
    def broken(message, context):
        raise MemoryError("out of memory")

    with pytest.raises(FedthornError, match=r"no round trained.*out of memory"):
        strategy().start(LocalGrid(broken, 3), record(initial()), num_rounds=7)


@pytest.mark.parametrize("strategy", [Median, Ring])
def test_an_outage_only_skips_rounds(strategy):
    def flaky(message, context):
        on = message.content["config"]["server-round"] in (8, 16)
        return honest(message, context) if on else None

    result = strategy().start(LocalGrid(flaky, 3), record(initial()), num_rounds=22)
    steps = 2 if strategy is Median else 6
    assert result.arrays["norm.num_batches_tracked"].numpy() == 4 * steps
