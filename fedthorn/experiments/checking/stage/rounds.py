"""A round of training as it passes through the grid, in either of Flower's APIs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from flwr.app import ArrayRecord, Message
from numpy.typing import NDArray

from fedthorn.experiments.checking.stage.stops import NotTried
from fedthorn.strategies.replies.arrays import BadReply, decode_all

COUNT_KEYS = ("num-examples", "num_examples")
"""The names of a sample count in the message API and in the older one."""
NO_WEIGHTS = "its messages hold no floating-point weights, as with trees or secure aggregation"


@dataclass(frozen=True)
class Round:
    number: int
    messages: Mapping[int, Message]
    """The instructions, by node."""
    strategies: Sequence[Any]
    """The project's, from the innermost outwards."""

    def sent(self) -> ArrayRecord:
        """The global model."""
        first, *others = map(only_arrays, self.messages.values())
        data = [array.data for array in first.values()]
        if any([array.data for array in other.values()] != data for other in others):
            raise NotTried("nodes are sent different models, so there is no global one")
        return first

    def count_key(self, replies: Mapping[int, Message]) -> str:
        named = [
            each.weighted_by_key for each in self.strategies if hasattr(each, "weighted_by_key")
        ]
        contents = [reply.content for reply in replies.values() if reply.has_content()]
        given = {
            key for each in contents for record in each.metric_records.values() for key in record
        }
        return next((key for key in (*named, *COUNT_KEYS) if key in given), COUNT_KEYS[0])


def only_arrays(message: Message) -> ArrayRecord:
    records = list(message.content.array_records.values())
    if not records:
        raise NotTried(NO_WEIGHTS)
    if len(records) > 1:
        raise NotTried(f"its messages hold {len(records)} ArrayRecords, where FedAvg's hold one")
    return records[0]


def weights_in(reply: Message) -> dict[str, NDArray[Any]]:
    """A reply's floating-point arrays, without which there is nothing to attack or defend."""
    with suppress(BadReply):
        arrays = decode_all(only_arrays(reply))
        if weights := {name: each for name, each in arrays.items() if each.dtype.kind in "fc"}:
            return weights
    raise NotTried(NO_WEIGHTS)


def stated_round(message: Message) -> int | None:
    for config in message.content.config_records.values():
        if isinstance(number := config.get("server-round"), int):
            return number
    return int(message.metadata.group_id) if message.metadata.group_id.isdecimal() else None
