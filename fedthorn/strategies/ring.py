"""Sequential peer-to-peer training, with one curious peer."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Unpack

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedthorn.aggregation.relay import Relay
from fedthorn.core.state import Stateful
from fedthorn.errors import require
from fedthorn.runs.recorder import Recorder
from fedthorn.strategies.grid import wait_for_nodes
from fedthorn.strategies.replies import records
from fedthorn.strategies.replies.reader import Reader
from fedthorn.strategies.screened import Screened, ScreenedKeywords


class Ring(Screened):
    """Each round is a lap: every node in turn, by id, trains the model that the last one returned.

    Flower has no links between nodes, so the server carries the model. A peer whose reply is
    unsound or late is skipped. Nothing can be outvoted in a ring, so this is no defence.

    Args:
        captures: a folder, or a `Recorder`, for what the curious peer sees. Default: none.
        curious: that peer's place in the first lap, from 0.
        timeout: seconds to wait for each peer but the last, for which `start`'s timeout holds.
    """

    def __init__(
        self,
        captures: str | Path | Recorder | None = None,
        *,
        curious: int = 1,
        timeout: float = 3600,
        **keywords: Unpack[ScreenedKeywords],
    ) -> None:
        super().__init__(**keywords)
        require(self.fraction_train == 1, "every node trains in a ring: leave fraction_train out")
        recorder = Recorder(captures) if isinstance(captures, str | Path) else captures
        self.relay = Relay(recorder=recorder, patience=math.inf)
        self.curious, self.timeout = curious, timeout
        self.reply_reader = Reader()
        self._contents: dict[int, RecordDict] = {}

    def stateful_parts(self) -> Mapping[str, Stateful]:
        return {"relay": self.relay, "reader": self.reply_reader}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Take the model round all peers but the last, and return the message for that one."""
        least = max(self.min_available_nodes, self.min_train_nodes, 1)
        peers = wait_for_nodes(grid, least)
        if self.relay.recorder and self.relay.curious is None:
            require(
                0 <= self.curious < len(peers),
                f"the curious peer's place must be from 0 to {len(peers) - 1}, not {self.curious}",
            )
            self.relay.curious = peers[self.curious]
        config["server-round"] = server_round
        self.meet(grid)
        self.relay.begin(self.begin(server_round), records.to_model(arrays))
        self._contents = {}
        self._peers = peers
        *others, last = peers
        for peer in others:
            replies = grid.send_and_receive([self._message(peer, config)], timeout=self.timeout)
            self._pass_on(peer, replies)
        return [self._message(last, config)]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        self._pass_on(self._peers[-1], replies)
        outcome = self.relay.finish()
        arrays = None if outcome.model is None else records.to_record(outcome.model)
        self.conclude(self.relay.round, outcome, arrays, self._contents)
        return arrays, self.train_metrics(server_round, self._contents)

    def _message(self, peer: int, config: ConfigRecord) -> Message:
        self._carried = records.to_record(self.relay.model)
        content = RecordDict({self.arrayrecord_key: self._carried, self.configrecord_key: config})
        return Message(content, peer, MessageType.TRAIN)

    def _receive(self, peer: int, own: Iterable[Message]) -> records.Received:
        model, round = self.relay.model, self.relay.round
        return records.receive(own, model, self.weighted_by_key, round, [peer])

    def _follow_form(self, own: Iterable[Message]) -> bool:
        """Carry other arrays, as under FedBN, if with this reply most peers have sent them."""
        contents, _ = records.by_node(own)
        reading = self.reply_reader.read(self._carried, contents, self._peers)
        if reading.objection or not reading.trained:
            return False
        self.relay.model = records.to_model(reading.to_record(reading.model))
        if self.relay.known and self.relay.known.keys() != self.relay.model.keys():
            self.relay.known, self.relay.between = None, {}
        return True

    def _pass_on(self, peer: int, replies: Iterable[Message]) -> None:
        own = [reply for reply in replies if reply.metadata.src_node_id == peer]
        received = self._receive(peer, own)
        if received.dropped and not self.resumable and self._follow_form(own):
            received = self._receive(peer, own)
        self.relay.pass_on(peer, received.updates, received.dropped)
        # No arrays are kept, so that a lap's memory does not grow with its peers.
        for content in received.contents.values():
            self._contents[peer] = RecordDict({**content.metric_records, **content.config_records})
