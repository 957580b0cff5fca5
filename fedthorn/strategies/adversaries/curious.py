"""The honest-but-curious server, which follows the protocol and keeps what it sees."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedthorn.core.layout import Model
from fedthorn.runs.recorder import Recorder, RecorderOptions, logger
from fedthorn.runs.recording import Capture
from fedthorn.strategies.grid import GridWrapper
from fedthorn.strategies.replies import records
from fedthorn.strategies.wrapper import StrategyWrapper

Sent = Mapping[int, Model]
"""The model that each node to be recorded was sent."""


class Curious(StrategyWrapper):
    """Records clients' updates for `fedthorn reconstruct`, and leaves training as it is.

    Args:
        strategy: any Flower strategy.
        captures: a folder that is missing or empty. Only its owner will be able to read it.
        rounds: the rounds to record. Default: all.
        clients: the node ids to record. Default: all.
        megabytes: the disk budget, at which recording stops with a warning. Default: 1000.

    Attributes:
        recorder: `recorder.stopped` says why recording ended early, if it did.
    """

    def __init__(
        self, strategy: Strategy, captures: str | Path, **options: Unpack[RecorderOptions]
    ) -> None:
        super().__init__(strategy)
        self.recorder = Recorder(captures, **options)
        self._sent: Sent = {}
        self._round = 0

    def start(self, grid: Grid, *args: Any, **kwargs: Any) -> Result:
        """Run the strategy's own `start`, which it may have overridden, and listen on the grid."""
        self.recorder.open(1)
        result = self.strategy.start(_Tap(grid, self, self._round_of), *args, **kwargs)
        if not self.recorder.recorded:
            logger.warning("Curious recorded nothing: no chosen client trained in a chosen round")
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.recorder.open(server_round)
        tap = _Tap(grid, self, lambda _: server_round)  # a ring trains while it is configured
        messages = list(self.strategy.configure_train(server_round, arrays, config, tap))
        self._sent = self.read_sent(server_round, _contents(messages))
        return messages

    def expect(self, server_round: int, arrays: ArrayRecord, nodes: Sequence[int]) -> None:
        """See `Defended.expect`."""
        self.recorder.open(server_round)
        self.strategy.expect(server_round, arrays, nodes)  # type: ignore[attr-defined]
        self._sent = self.read_sent(server_round, dict.fromkeys(nodes, RecordDict({"": arrays})))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        # First, because some of Flower's strategies empty the replies that they use.
        self.record(server_round, self._sent, replies)
        self._sent = {}
        return self.strategy.aggregate_train(server_round, replies)

    def read_sent(self, round: int, contents: Mapping[int, RecordDict]) -> Sent:
        """Views of the arrays that are going out, which outlast any change to the messages."""
        sent, models = {}, {}
        with self.recorder.guarded():
            for node, content in contents.items():
                if self.recorder.wants(round, node) and (arrays := self._arrays(content)):
                    if id(arrays) not in models:
                        models[id(arrays)] = records.to_model(arrays)
                    sent[node] = models[id(arrays)]
        return sent

    def record(self, round: int, sent: Sent, replies: Sequence[Message]) -> None:
        captures, unreadable = [], 0
        with self.recorder.guarded():
            contents, _ = records.by_node(replies)
            sent = _shared_part(sent, {n for c in contents.values() for n in self._arrays(c)})
            for node, content in contents.items():
                if node not in sent or not self.recorder.wants(round, node):
                    continue
                try:
                    arrays = RecordDict({"": self._arrays(content)})
                    returned = records.read_arrays(arrays, sent[node])
                except records.BadReply as fault:
                    logger.warning("Round %d: node %d is not recorded: %s", round, node, fault)
                    unreadable += 1
                else:
                    count = self._count(content)
                    captures.append(Capture(round, [node], [count], sent[node], returned))
            self.recorder.add(captures, unreadable)

    def _arrays(self, content: RecordDict) -> ArrayRecord:
        """The model, which need not be a message's only ArrayRecord."""
        found = content.array_records
        key = getattr(self, "arrayrecord_key", "arrays")
        return found[key] if key in found else next(iter(found.values()), ArrayRecord())

    def _count(self, content: RecordDict) -> float | None:
        try:
            return records.read_count(content, getattr(self, "weighted_by_key", records.COUNT_KEY))
        except records.BadReply:
            return None

    def _round_of(self, content: RecordDict) -> int:
        """The round that a message names, as Flower's do, or else the one after the last."""
        named = (config.get("server-round") for config in content.config_records.values())
        self._round = next((each for each in named if isinstance(each, int)), self._round + 1)
        return self._round


class _Tap(GridWrapper):
    """Shows `curious` the training that passes through a grid."""

    def __init__(self, grid: Grid, curious: Curious, round_of: Callable[[RecordDict], int]) -> None:
        super().__init__(grid)
        self._curious = curious
        self._round_of = round_of

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        messages = list(messages)
        contents = _contents(messages)
        if not contents:
            return super().send_and_receive(messages, timeout=timeout)
        round = self._round_of(next(iter(contents.values())))
        sent = self._curious.read_sent(round, contents)
        replies = list(super().send_and_receive(messages, timeout=timeout))
        self._curious.record(round, sent, replies)
        return replies


def _shared_part(sent: Sent, names: Collection[str]) -> Sent:
    """The models without the arrays that every client keeps at home, as under FedBN."""
    models = {id(model): model for model in sent.values()}
    parts = {key: {n: a for n, a in model.items() if n in names} for key, model in models.items()}
    return {node: parts[id(model)] or model for node, model in sent.items()}


def _contents(messages: Iterable[Message]) -> dict[int, RecordDict]:
    """What each node is sent to train on."""
    return {
        message.metadata.dst_node_id: message.content
        for message in messages
        if message.metadata.message_type.partition(".")[0] == MessageType.TRAIN
    }
