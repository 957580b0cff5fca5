import errno
import json
import stat

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import strategy as flower

from fedthorn.errors import FedthornError
from fedthorn.runs.recording import Recording
from fedthorn.strategies import Curious, FedRoLA, Median
from fedthorn.strategies.wrapper import StrategyWrapper
from tests.flower_grid import LocalGrid
from tests.strategies.support import arrays_of, honest, initial, record, trained

NODES = [11, 12, 13, 14, 15]


def play(strategy, client=honest, rounds=3):
    return arrays_of(strategy.start(LocalGrid(client, NODES), record(initial()), rounds).arrays)


def listed(path):
    return [(each.round, *each.clients) for each in Recording(path).captures()]


def assert_same(model, expected):
    assert list(model) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(np.asarray(model[name]), array, strict=True)


@pytest.mark.parametrize("outer", [lambda strategy: strategy, StrategyWrapper])
@pytest.mark.parametrize("inner", [FedRoLA, flower.FedMedian])
def test_it_records_what_was_sent_and_returned_and_changes_nothing(inner, outer, tmp_path):
    """Flower's FedMedian empties its replies, and an outer wrapper bypasses `start`."""

    def strategy():
        return inner(seed=0) if inner is FedRoLA else inner()

    assert_same(play(outer(Curious(strategy(), tmp_path))), play(strategy()))

    assert listed(tmp_path) == [(round, node) for round in (1, 2, 3) for node in NODES]
    (capture,) = Recording(tmp_path).captures([2], [13])
    after_one = play(strategy(), rounds=1)
    assert capture.counts == [12]
    assert_same(capture.sent, after_one)
    assert_same(capture.returned, trained(after_one, 2))


def test_only_chosen_rounds_and_clients(tmp_path):
    play(Curious(Median(), tmp_path, rounds=range(2, 9), clients={12, 15}))
    assert listed(tmp_path) == [(2, 12), (2, 15), (3, 12), (3, 15)]


def test_a_choice_that_matches_nothing_is_reported(tmp_path, caplog):
    play(Curious(Median(), tmp_path, clients=[0]))
    assert "Curious recorded nothing" in caplog.text


def test_a_strategys_own_start_and_attributes_are_kept(tmp_path):
    class Twice(flower.FedAvg):
        def start(self, grid, arrays, rounds):
            self.started = True
            return super().start(grid, arrays, 2 * rounds)

    curious = Curious(Twice(), tmp_path, clients=[11])
    play(curious, rounds=1)
    assert curious.started
    assert listed(tmp_path) == [(1, 11), (2, 11)]


def test_a_strategy_still_sees_the_nodes_names(tmp_path):
    class Named(LocalGrid):
        def get_nodes(self):
            return [NodeInfo(node_id=node, name="ward") for node in self.nodes]

    class ByName(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            self.names = [node.name for node in grid.get_nodes()]
            return super().configure_train(server_round, arrays, config, grid)

    strategy = Curious(ByName(), tmp_path)
    strategy.start(Named(honest, 2), record(initial()), num_rounds=1)
    assert strategy.names == ["ward", "ward"]


def test_each_node_is_paired_with_its_own_model(tmp_path):
    class Personal(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            for message in super().configure_train(server_round, arrays, config, grid):
                own = np.full(3, float(message.metadata.dst_node_id))
                message.content = type(message.content)({"arrays": record({"w": own})})
                yield message

    play(Curious(Personal(), tmp_path), rounds=1)
    assert [each.sent["w"][0] for each in Recording(tmp_path).captures()] == NODES


def test_only_the_owner_can_read_it(tmp_path):
    folder = tmp_path / "captures"
    folder.mkdir(mode=0o755)
    play(Curious(Median(), folder))
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o600}


@pytest.mark.parametrize("megabytes", [0.008, 0.021, 0.03])
def test_the_budget_stops_the_recording_and_not_the_training(megabytes, tmp_path, caplog):
    assert_same(
        play(Curious(Median(), tmp_path, megabytes=megabytes), rounds=6), play(Median(), rounds=6)
    )
    assert 0 < len(listed(tmp_path)) < 30
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= megabytes * 1e6
    assert "MB were used up" in Recording(tmp_path).stopped
    assert caplog.text.count("has stopped, and training goes on") == 1


def test_a_full_disk_stops_the_recording_and_not_the_training(tmp_path, monkeypatch, caplog):
    def fill_the_disk(path, captures):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    def client(message, context):
        if message.content["config"]["server-round"] == 2:
            monkeypatch.setattr("fedthorn.runs.recording.save", fill_the_disk)
        return honest(message, context)

    assert_same(play(Curious(Median(), tmp_path), client), play(Median()))
    assert listed(tmp_path) == [(1, node) for node in NODES]
    assert "No space left" in Recording(tmp_path).stopped
    assert "No space left" in caplog.text
    assert len(list(tmp_path.iterdir())) == 2


def test_a_malformed_reply_is_counted_and_the_others_are_kept(tmp_path):
    def client(message, context):
        reply = honest(message, context)
        if context.node_id == 11 and "arrays" in reply.content:
            del reply.content["arrays"]["norm.bias"]
        if context.node_id == 12:
            del reply.content["metrics"]
        return reply

    play(Curious(Median(), tmp_path), client, rounds=1)
    recording = Recording(tmp_path)
    assert recording.unreadable == 1
    assert [each.counts for each in recording.captures()] == [[None], [12], [13], [14]]


def test_an_earlier_recording_is_never_written_over(tmp_path):
    first, rival = Curious(Median(), tmp_path), Curious(Median(), tmp_path)
    play(first, rounds=1)
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(FedthornError, match="not empty"):
        Curious(Median(), tmp_path)
    with pytest.raises(FedthornError, match="not empty"):
        play(rival)
    with pytest.raises(FedthornError, match="not empty"):
        play(Curious(Median(), tmp_path, resume=True))
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files
    play(first, rounds=1)
    assert len(listed(tmp_path)) == 2 * len(NODES)


def test_a_folder_that_cannot_be_made_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    curious, grid = Curious(Median(), tmp_path / "file" / "captures"), LocalGrid(honest, NODES)
    with pytest.raises(FedthornError, match="cannot record in"):
        curious.configure_train(1, record(initial()), ConfigRecord(), grid)


@pytest.mark.parametrize("options", [{"rounds": 3}, {"clients": "11"}, {"megabytes": 0}])
def test_impossible_options(options, tmp_path):
    with pytest.raises(FedthornError, match="must be"):
        Curious(Median(), tmp_path, **options)


def test_format_one_opens_and_a_later_one_is_refused(tmp_path):
    """The file is built from the format's description, so this pins the format."""
    entry = {"clients": [4], "counts": [9], "topology": "star", "sent": 0, "returned": 1}
    notes = {"format": "1", "names": '[["w"], ["w"]]', "captures": json.dumps([entry])}
    arrays = {
        f"{n}/0": {"dtype": "F32", "shape": [1], "data_offsets": [4 * n, 4 * n + 4]} for n in (0, 1)
    }
    header = json.dumps({"__metadata__": notes, **arrays}).encode().ljust(512)
    data = np.array([1.5, 2.5], "<f4").tobytes()
    (tmp_path / "000000.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    manifest = {"format": 1, "rounds": [7], "stopped": "", "unreadable": 0}
    (tmp_path / "recording.json").write_text(json.dumps(manifest))

    (capture,) = Recording(tmp_path).captures()
    assert (capture.round, capture.sent["w"].item(), capture.returned["w"].item()) == (7, 1.5, 2.5)

    (tmp_path / "recording.json").write_text(json.dumps(manifest | {"format": 2}))
    with pytest.raises(FedthornError, match="upgrade fedthorn"):
        Recording(tmp_path)
