"""How much of a batch was recovered, always beside what can be scored without the update."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from fedthorn.errors import FedthornError
from fedthorn.leakage.result import Reconstruction
from fedthorn.tables.columns import NumericColumn
from fedthorn.tables.encoder import TableEncoder
from fedthorn.tables.encodings import Floats, Integers

BLOCK = 2**15
"""Pairs of rows that are compared at a time, so that their differences stay in the cache."""


@dataclass(frozen=True, eq=False)
class Accuracy:
    """Shares of cells right, of whole rows right, and of cells right in each column."""

    cells: float
    rows: float
    columns: dict[str | int, float]


@dataclass(frozen=True, eq=False)
class Score:
    """An attack's accuracy and its floors.

    Attributes:
        attack: The reconstruction against the batch.
        unrelated: Real rows that the client never used, against the batch.
        swapped: The reconstruction against batches that the client never used.
        pairing: ``pairing[i]`` is the reconstructed row matched to true row i.
        correct: ``correct[i, j]`` says whether true row i's column j was recovered.
    """

    attack: Accuracy
    unrelated: Accuracy
    swapped: Accuracy
    pairing: Integers
    correct: NDArray[np.bool_]
    _marginal: Callable[[], Accuracy] = field(repr=False)

    @cached_property
    def marginal(self) -> Accuracy:
        """Rows with every cell drawn from its own column, against the batch. Paired when asked."""
        return self._marginal()

    @property
    def control(self) -> Accuracy:
        """The higher of ``unrelated`` and ``swapped``, figure by figure."""
        one, other = self.unrelated, self.swapped
        columns = {name: max(share, other.columns[name]) for name, share in one.columns.items()}
        return Accuracy(max(one.cells, other.cells), max(one.rows, other.rows), columns)

    @property
    def excess(self) -> float:
        """The share of cells recovered beyond the control."""
        return self.attack.cells - self.control.cells


def score(
    found: Reconstruction | pd.DataFrame,
    truth: pd.DataFrame,
    encoder: TableEncoder,
    others: pd.DataFrame,
    *,
    draws: int = 20,
    seed: int = 0,
) -> Score:
    """Score ``found`` against the client's rows, ``truth``.

    A category is right when equal and a number when within 0.319 standard deviations, under the
    one-to-one pairing of rows that gets most cells right (Vero et al., TabLeak, ICML 2023).
    ``others`` are real rows that the client did not use; each floor is a mean of ``draws``
    batches from them.
    """
    if isinstance(found, Reconstruction):
        if found.inconclusive:
            raise FedthornError(f"An inconclusive attack has no score. {found.inconclusive}")
        found = found.table
    if len(found) != len(truth):
        raise FedthornError(
            f"Cannot pair {len(found)} reconstructed rows with {len(truth)} true ones: "
            "reconstruct as many rows as the client used."
        )
    if others.empty or draws < 1:
        raise FedthornError("The control needs at least one draw of rows the client did not use.")
    guess, batch = encoder.cells(found), encoder.cells(truth)
    random = np.random.default_rng(seed)
    repeat = len(others) < len(batch)
    picks = [random.choice(len(others), len(batch), replace=repeat) for _ in range(draws)]
    drawn = encoder.cells(others.iloc[np.concatenate(picks)])
    strangers, shuffled = np.split(drawn, draws), np.split(random.permuted(drawn, axis=0), draws)
    pairing, correct = pair_rows(guess, batch, encoder)
    return Score(
        attack=_accuracy([correct], encoder),
        unrelated=_floor(strangers, batch, encoder),
        swapped=_accuracy([pair_rows(guess, rows, encoder)[1] for rows in strangers], encoder),
        pairing=pairing,
        correct=correct,
        _marginal=partial(_floor, shuffled, batch, encoder),
    )


def nearest_rows(found: pd.DataFrame, table: pd.DataFrame, encoder: TableEncoder) -> Integers:
    """Return the places of the rows of a larger ``table`` that ``found`` is best paired with."""
    right = _right_cells(encoder.cells(table), encoder.cells(found), encoder)
    places: Integers = linear_sum_assignment(right, maximize=True)[1]
    return places


def pair_rows(
    guess: Floats, truth: Floats, encoder: TableEncoder
) -> tuple[Integers, NDArray[np.bool_]]:
    """Pair two arrays of ``encoder.cells``; return each true row's partner and its right cells."""
    tolerances, right = _tolerances(encoder), _right_cells(guess, truth, encoder)
    # Whole rows break ties, with a bonus too small to cost a single cell.
    bonus = (right == len(tolerances)) / (len(truth) + 1)
    _, partner = linear_sum_assignment(right + bonus, maximize=True)
    return partner, np.abs(truth - guess[partner]) <= tolerances


def _tolerances(encoder: TableEncoder) -> list[float]:
    return [c.tolerance if isinstance(c, NumericColumn) else 0.0 for c in encoder.columns]


def _right_cells(guess: Floats, truth: Floats, encoder: TableEncoder) -> NDArray[np.uint16]:
    """Return how many cells each true row shares with each guessed one."""
    right = np.zeros((len(truth), len(guess)), dtype=np.uint16)
    columns = list(zip(truth.T.copy(), guess.T.copy(), _tolerances(encoder), strict=True))
    height = max(1, BLOCK // max(1, len(guess)))
    for first in range(0, len(truth), height):
        rows = slice(first, first + height)
        for column, found, tolerance in columns:
            true = column[rows, None]
            right[rows] += np.abs(true - found) <= tolerance if tolerance else true == found
    return right


def _floor(guesses: list[Floats], truth: Floats, encoder: TableEncoder) -> Accuracy:
    return _accuracy([pair_rows(guess, truth, encoder)[1] for guess in guesses], encoder)


def _accuracy(trials: list[NDArray[np.bool_]], encoder: TableEncoder) -> Accuracy:
    correct = np.concatenate(trials)
    columns = dict(zip(encoder.names, correct.mean(axis=0).tolist(), strict=True))
    return Accuracy(float(correct.mean()), float(correct.all(axis=1).mean()), columns)
