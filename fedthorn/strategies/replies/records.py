"""Between Flower's records and tensors, without needless copies and without trusting a reply."""

import io
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from numpy.lib import format as npy
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from fedthorn.aggregation import Updates
from fedthorn.aggregation.kernels.linear import RowPool
from fedthorn.aggregation.screening import count_fault
from fedthorn.core.layout import Layout, Model
from fedthorn.errors import FedthornError, require

COUNT_KEY = "num-examples"
"""The metric that holds a reply's sample count, unless a strategy names another."""
HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
SHORTEST_HEADER, LONGEST_HEADER = 12, 4096  # bytes, up to the line break that ends one
LONGEST_QUOTE = 300


class BadReply(FedthornError):
    """Why a reply is dropped, worded to follow "because"."""


@dataclass(frozen=True)
class Received:
    """A round's replies: the well-formed ones' updates and contents, and why others are not."""

    updates: Updates
    contents: dict[int, RecordDict]
    dropped: dict[int, str]


def view(array: Array) -> Tensor:
    """The array's values, sharing its bytes: to read, never to write to."""
    try:
        header = array.data[: array.data.index(b"\n", SHORTEST_HEADER, LONGEST_HEADER) + 1]
        shape, fortran, dtype, offset = _read_header(header)
        values = np.frombuffer(array.data, dtype, offset=offset)
        if values.size != math.prod(shape):
            raise ValueError("the header and the data disagree")
        return from_dlpack(values.reshape(shape, order="F" if fortran else "C"))
    except Exception as error:  # hostile bytes can fail NumPy's header parser in many ways
        raise BadReply("an array's bytes are corrupt or do not hold numbers") from error


@lru_cache(maxsize=1024)
def _read_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    """Cached, because every reply repeats the same few headers and NumPy parses them slowly."""
    stream = io.BytesIO(header)
    return *HEADER_READERS[npy.read_magic(stream)](stream), stream.tell()


def to_model(record: ArrayRecord) -> dict[str, Tensor]:
    """Read-only views of a record's arrays."""
    return {name: view(array) for name, array in record.items()}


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


def read_arrays(content: RecordDict, model: Model) -> dict[str, Tensor]:
    """A reply's arrays, once their names, shapes and dtypes are known to be the model's."""
    if len(content.array_records) != 1:
        raise BadReply(f"it holds {len(content.array_records)} ArrayRecords, not one")
    (record,) = content.array_records.values()
    if missing := model.keys() - record.keys():
        raise BadReply(f"it lacks the array {quote(min(missing))}")
    if extra := record.keys() - model.keys():
        raise BadReply(f"it holds an unknown array, {quote(min(extra))}")
    arrays = to_model(record)
    for name, expected in model.items():
        sent = arrays[name]
        if sent.shape != expected.shape:
            shapes = f"{tuple(sent.shape)}, not {tuple(expected.shape)}"
            raise BadReply(f"its array {quote(name)} has shape {shapes}")
        # NumPy and scikit-learn clients answer a float32 model in float64. The model keeps its own.
        both_float = sent.is_floating_point() and expected.is_floating_point()
        if sent.dtype != expected.dtype and not both_float:
            dtypes = f"{sent.dtype}, not {expected.dtype}".replace("torch.", "")
            raise BadReply(f"its array {quote(name)} has dtype {dtypes}")
    return arrays


def read_count(content: RecordDict, key: str) -> float:
    counts = [record[key] for record in content.metric_records.values() if key in record]
    if len(counts) != 1:
        raise BadReply(f"it must give its sample count, the metric {key!r}, exactly once")
    if fault := count_fault(counts[0]):
        raise BadReply(fault)
    return float(counts[0])  # type: ignore[arg-type]


def by_node(replies: Iterable[Message]) -> tuple[dict[int, RecordDict], dict[int, str]]:
    """Each node's content, in the order of their ids, and why any node has none to offer."""
    replies = sorted(replies, key=lambda reply: reply.metadata.src_node_id)
    times = Counter(reply.metadata.src_node_id for reply in replies)
    contents, dropped = {}, {}
    for reply in replies:
        node = reply.metadata.src_node_id
        if reply.has_error():
            dropped[node] = f"it reported an error: {quote(reply.error.reason or '')}"
        elif times[node] > 1:
            dropped[node] = "it replied more than once"
        else:
            contents[node] = reply.content
    return contents, dropped


def receive(
    replies: Iterable[Message],
    model: Model,
    count_key: str,
    round: int,
    pool: RowPool | None = None,
) -> Received:
    """Check each reply against the global model, never against another, and gather the rest."""
    contents, dropped = by_node(replies)
    arrays, counts = {}, {}
    for node, content in contents.items():
        try:
            arrays[node], counts[node] = read_arrays(content, model), read_count(content, count_key)
        except BadReply as fault:
            dropped[node] = str(fault)
    updates = gather(arrays, counts, model, round, pool)
    return Received(updates, {node: contents[node] for node in arrays}, dropped)


def gather(
    arrays: Mapping[int, Model],
    counts: Mapping[int, float],
    model: Model,
    round: int,
    pool: RowPool | None = None,
) -> Updates:
    layout = Layout.of(model)
    require(layout.size, "the global model has no floating-point arrays to aggregate")
    values = (pool or RowPool()).take(len(arrays), layout.size)
    buffers = {n: model[n].new_empty(len(arrays), *model[n].shape) for n in layout.buffers}
    for row, trained in enumerate(arrays.values()):
        layout.subtract(trained, model, out=values[row])
        for name, stack in buffers.items():
            stack[row] = trained[name]
    claimed = [counts[node] for node in arrays]
    return Updates(
        values, model, clients=list(arrays), counts=claimed, buffers=buffers, round=round
    )


def quote(text: str) -> str:
    """A client's words, cut short and with control characters escaped, to go in a log."""
    return repr(text if len(text) <= LONGEST_QUOTE else "…" + text[-LONGEST_QUOTE:])
