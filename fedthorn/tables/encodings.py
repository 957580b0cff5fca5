"""Ways to turn a category into numbers. A new one is a subclass and a line in ``ENCODINGS``."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


class Encoding(ABC):
    """Gives each level of a column a code. The attacks adapt to it through the codes alone."""

    needs_labels: ClassVar[bool] = False

    @abstractmethod
    def codes(self, levels: int, label_shares: Floats) -> Floats:
        """Return one row per level. ``label_shares[k, c]`` is class c's share within level k."""

    def decode(self, values: Floats, codes: Floats) -> Integers:
        """Return the level whose code is nearest to each row of ``values``."""
        nearest: Integers = ((codes**2).sum(axis=1) - 2 * values @ codes.T).argmin(axis=1)
        return nearest


class OneHot(Encoding):
    """One input per level."""

    def codes(self, levels: int, label_shares: Floats) -> Floats:
        return np.eye(levels)


class Binary(Encoding):
    """The level's index in ceil(log2 K) bits, most significant first."""

    def codes(self, levels: int, label_shares: Floats) -> Floats:
        bits = max(1, (levels - 1).bit_length())
        shifts = np.arange(bits)[::-1]
        return ((np.arange(levels)[:, None] >> shifts) & 1).astype(np.float64)

    def decode(self, values: Floats, codes: Floats) -> Integers:
        """Round each bit, then scale an unused code v from [0, 2^bits - 1] into [0, K - 1]."""
        levels, bits = codes.shape
        index = (values > 0.5) @ (1 << np.arange(bits)[::-1])
        clipped = index * (levels - 1) // (2**bits - 1)
        return np.where(index < levels, index, clipped)


class Ordinal(Encoding):
    """The level's index as one number."""

    def codes(self, levels: int, label_shares: Floats) -> Floats:
        return np.arange(levels, dtype=np.float64)[:, None]


class Target(Encoding):
    """The share of each class but the first among the level's rows.

    Levels with equal shares get equal codes, and then neither a model nor an attack can tell
    them apart.
    """

    needs_labels = True

    def codes(self, levels: int, label_shares: Floats) -> Floats:
        return label_shares[:, 1:]


ENCODINGS: dict[str, Encoding] = {
    "one-hot": OneHot(),
    "binary": Binary(),
    "ordinal": Ordinal(),
    "target": Target(),
}
