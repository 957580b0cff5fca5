"""Between Flower's messages and tensors, for callers that know which model to expect."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from flwr.app import Array, ArrayRecord, Error, Message, Metadata, MetricRecord, RecordDict
from torch import Tensor

from fedthorn.aggregation import Updates
from fedthorn.aggregation.screening import count_fault
from fedthorn.aggregation.streamed import subtracted
from fedthorn.core.layout import Layout, Model
from fedthorn.errors import require
from fedthorn.strategies.replies import forms
from fedthorn.strategies.replies.arrays import BadReply as BadReply
from fedthorn.strategies.replies.arrays import decode, decode_all, quote, shared

Record = TypeVar("Record")

UNKNOWN_ERROR = 0
COUNT_KEY = "num-examples"
"""The metric that holds a reply's sample count, unless a strategy names another."""


@dataclass(frozen=True)
class Received:
    """A round's replies: the well-formed ones' updates and contents, and why others are not."""

    updates: Updates
    contents: dict[int, RecordDict]
    dropped: dict[int, str]


def to_model(record: ArrayRecord) -> dict[str, Tensor]:
    """Views of a record's arrays: to read, never to write to."""
    return {name: shared(decode(array)) for name, array in record.items()}


def to_record(model: Model) -> ArrayRecord:
    return ArrayRecord({name: Array(array) for name, array in model.items()})


def sent_model(message: Message) -> dict[str, Tensor]:
    """Read-only views of the one ArrayRecord in a message from our own server."""
    (record,) = message.content.array_records.values()
    return to_model(record)


def to_reply(message: Message, arrays: Model, count: float, name: str = "arrays") -> Message:
    """A training reply, as `FedAvg` expects it."""
    content = RecordDict({name: to_record(arrays), "metrics": MetricRecord({COUNT_KEY: count})})
    return Message(content, reply_to=message)


def to_error(metadata: Metadata, reason: str) -> Message:
    """A reply that says only that its node failed."""
    return Message(error=Error(UNKNOWN_ERROR, reason), metadata=metadata)  # type: ignore[call-overload]


def records_of(content: RecordDict, kind: type[Record]) -> list[Record]:
    """Flower's `array_records` and the like build and check a new dictionary at every access."""
    return [record for record in content.values() if isinstance(record, kind)]


def only_record(content: RecordDict) -> ArrayRecord:
    records = records_of(content, ArrayRecord)
    if len(records) != 1:
        raise BadReply(f"it holds {len(records)} ArrayRecords, not one")
    return records[0]


def read_arrays(content: RecordDict, model: Model) -> dict[str, Tensor]:
    """A reply's arrays, once they are known to have the model's form."""
    arrays = decode_all(only_record(content))
    expected = forms.form_of({name: array.numpy() for name, array in model.items()})
    if fault := forms.difference(forms.form_of(arrays), expected):
        raise BadReply(fault)
    return {name: shared(array) for name, array in arrays.items()}


def read_count(content: RecordDict, key: str) -> float:
    counts = [record[key] for record in records_of(content, MetricRecord) if key in record]
    if len(counts) != 1:
        raise BadReply(f"it must give its sample count, the metric {key!r}, exactly once")
    if fault := count_fault(counts[0]):
        raise BadReply(fault)
    return float(counts[0])  # type: ignore[arg-type]


def read_counts(
    contents: Mapping[int, RecordDict], key: str
) -> tuple[dict[int, float], dict[int, str]]:
    """The sample count that each node claims, and why any other has none."""
    counts, faults = {}, {}
    for node, content in contents.items():
        try:
            counts[node] = read_count(content, key)
        except BadReply as fault:
            faults[node] = str(fault)
    return counts, faults


def by_node(
    replies: Iterable[Message], asked: Iterable[int] = ()
) -> tuple[dict[int, RecordDict], dict[int, str]]:
    """Each node's content, in the order of their ids, and why any node has none to offer."""
    replies, nodes = sorted(replies, key=lambda reply: reply.metadata.src_node_id), set(asked)
    times = Counter(reply.metadata.src_node_id for reply in replies)
    contents, dropped = {}, {}
    for reply in replies:
        node = reply.metadata.src_node_id
        if reply.has_error():
            # The SuperLink answers for a dead node under its own id, which is no client's.
            if node in nodes or not nodes:
                dropped[node] = f"it reported an error: {quote(reply.error.reason or '')}"
        elif times[node] > 1:
            dropped[node] = "it replied more than once"
        else:
            contents[node] = reply.content
    return contents, dropped | dict.fromkeys(sorted(nodes - set(times)), "it did not reply in time")


def receive(
    replies: Iterable[Message], model: Model, count_key: str, round: int, asked: Iterable[int] = ()
) -> Received:
    """Check each reply against the model, and gather those that have its form."""
    contents, dropped = by_node(replies, asked)
    arrays, counts = {}, {}
    for node, content in contents.items():
        try:
            arrays[node], counts[node] = read_arrays(content, model), read_count(content, count_key)
        except BadReply as fault:
            dropped[node] = str(fault)
    updates = gather(arrays, counts, model, round)
    return Received(updates, {node: contents[node] for node in arrays}, dropped)


def gather(
    arrays: Mapping[int, Model], counts: Mapping[int, float], model: Model, round: int
) -> Updates:
    require(Layout.of(model).size, "the global model has no floating-point arrays to aggregate")
    trained = {node: {n: a.numpy() for n, a in each.items()} for node, each in arrays.items()}
    return subtracted(trained, model, hold=True, counts=[counts[n] for n in arrays], round=round)
