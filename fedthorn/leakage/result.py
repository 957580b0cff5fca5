"""What a reconstruction returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Reconstruction:
    """Rows read out of an update, in no particular order.

    Attributes:
        table: The rows, in the original columns, types and units.
        certified: Per row, whether the update proves that it was in the batch.
        labels: Per row, its class number, or its number.
        confidence: Per cell, from 0 to 1. It ranks cells and is not a probability.
        method: The attacks that produced the rows, joined by ``+``.
        mismatch: The share of the update's length that the rows leave unexplained.
        inconclusive: None, or why this update could not be attacked. An inconclusive result says
            nothing about privacy, and cannot be scored.
    """

    table: pd.DataFrame
    certified: NDArray[np.bool_]
    labels: NDArray[Any]
    confidence: pd.DataFrame
    method: str
    mismatch: float
    inconclusive: str | None = None
