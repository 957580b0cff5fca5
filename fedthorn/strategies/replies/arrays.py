"""Between Flower's arrays and NumPy's or PyTorch's, without needless copies or any trust."""

import io
import math
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord
from numpy.lib import format as npy
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.errors import FedthornError

HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
SHORTEST_HEADER, LONGEST_HEADER = 12, 4096  # bytes, up to the line break that ends one
WIDEST = {"b": 1, "i": 8, "u": 8, "f": 8, "c": 16}
"""The kinds of number, and the most bytes in which PyTorch can hold one of each."""
LONGEST_QUOTE = 300


class BadReply(FedthornError):
    """Why a reply is dropped, worded to follow "because"."""


def decode(array: Array) -> NDArray[Any]:
    """The array's values in C order, sharing its bytes if it can: to read, never to write to."""
    data = array.data
    try:
        header = data[: data.index(b"\n", SHORTEST_HEADER, LONGEST_HEADER) + 1]
        shape, dtype, usable, order, offset, size = _read_header(header)
        if len(data) != size:
            raise ValueError("the header and the data disagree")
        values: NDArray[Any] = np.ndarray(shape, dtype, data, offset, order=order)
    except Exception as error:  # hostile bytes can fail NumPy's header parser in many ways
        raise BadReply("an array's bytes are corrupt or do not hold numbers") from error
    return values if usable is None else values.astype(usable, order="C")


@lru_cache(maxsize=1024)
def _read_header(header: bytes) -> tuple[Any, ...]:
    """Cached, because every reply repeats the same few headers and NumPy parses them slowly.

    The second dtype is the one to copy the values into, or None if they can be used in place.
    """
    stream = io.BytesIO(header)
    shape, fortran, dtype = HEADER_READERS[npy.read_magic(stream)](stream)
    offset = stream.tell()
    usable = np.dtype(f"{dtype.kind}{min(dtype.itemsize, WIDEST[dtype.kind])}")
    in_place = usable == dtype and not fortran and offset % dtype.itemsize == 0
    size = offset + math.prod(shape) * dtype.itemsize
    return shape, dtype, None if in_place else usable, "F" if fortran else "C", offset, size


def decode_all(record: ArrayRecord) -> dict[str, NDArray[Any]]:
    return {name: decode(array) for name, array in record.items()}


def shared(values: NDArray[Any]) -> Tensor:
    """A tensor over the same memory. PyTorch has none that is read-only, so it is not told."""
    interface = {**values.__array_interface__, "data": (values.ctypes.data, False)}
    return torch.from_numpy(np.asarray(SimpleNamespace(base=values, __array_interface__=interface)))


def packed(array: Array) -> list[Any]:
    """An array for a checkpoint: as its own bytes, since safetensors lacks some dtypes."""
    data = torch.frombuffer(bytearray(array.data), dtype=torch.uint8)
    return [array.dtype, list(array.shape), array.stype, data]


def unpacked(saved: list[Any]) -> Array:
    dtype, shape, stype, data = saved
    return Array(dtype, tuple(shape), stype, data.numpy().tobytes())


def quote(text: str) -> str:
    """A client's words, cut short and with control characters escaped, to go in a log."""
    return repr(text if len(text) <= LONGEST_QUOTE else "…" + text[-LONGEST_QUOTE:])
