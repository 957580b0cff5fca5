"""Which levels of a category, and which labels, a site holds at all.

A level that no row has is a constant input −p/s, for its share p and deviation s. So in the first
layer its weights move by −p/s times the bias under SGD, and exactly against the bias under Adam.
Its row of an embedding does not move. A level is held if its weights do anything else.
A class that no row has is only ever pushed down: it is held if a weight towards it rises.
"""

import torch
from scipy.stats import chi2, norm
from torch import Tensor

from fedthorn.leakage.dense import trace
from fedthorn.leakage.embeddings import Embedded
from fedthorn.leakage.inference.transcript import Transcript
from fedthorn.leakage.inference.whitening import TINY
from fedthorn.tables.columns import CategoricalColumn
from fedthorn.tables.encoder import TableEncoder
from fedthorn.training.functional.model import FunctionalModel, Weights

FALSE_ALARMS = 0.005
"""The chance that the site's own noise makes one level or label look held."""
ROUNDING = {"sgd": 1e-8, "adam": 1e-4}
"""A level's energy counts from this share of the largest in its column. Adam's ε blurs it."""
LABEL_ROUNDING = 1e-4


@torch.no_grad()
def held_levels(
    network: FunctionalModel, transcript: Transcript, encoder: TableEncoder, probe: Tensor
) -> dict[int, Tensor]:
    """For each category whose levels have weights of their own, which of them the site holds."""
    held = {}
    first = next(iter(trace(network, probe)[0]), None)
    adam = transcript.training.optimizer == "adam"
    tables = network.model.tables(network.names) if isinstance(network.model, Embedded) else {}
    direct = first and None not in (first.weight, first.bias) and torch.equal(first.inputs, probe)

    def own_part(parts: Weights, number: int) -> Tensor:
        """One row for each level, which is zero if the site lacks it."""
        if number in tables:
            index, rows = tables[number]
            return parts[index][rows]
        assert first is not None
        place, joined = encoder.slices[number], first.joined(parts).T
        constant = torch.as_tensor(encoder.mean[place] / encoder.std[place]).to(joined)
        return joined[place] + (constant.sign() if adam else constant)[:, None] * joined[-1]

    for number, column in enumerate(encoder.columns):
        one_hot = isinstance(column, CategoricalColumn) and column.encoding == "one-hot"
        if not (one_hot and (direct or number in tables)):
            continue
        traces = []
        for span in transcript.spans:
            moved = own_part(span.update, number).double()
            if transcript.training.weight_decay:
                moved = _without(moved, own_part(span.path[0], number).double())
            traces.append(moved / len(span.rounds) ** 0.5)
        stacked = torch.cat(traces, dim=1)
        energy = stacked.square().sum(1)
        noise = (1 + adam) * transcript.noise**2 * chi2.isf(FALSE_ALARMS, stacked.shape[1])
        held[number] = (
            energy > noise + ROUNDING[transcript.training.optimizer] * energy.max()
        ).cpu()
    return held


@torch.no_grad()
def held_labels(network: FunctionalModel, transcript: Transcript, probe: Tensor) -> Tensor | None:
    """Which classes the site holds. None if the last layer does not score each class."""
    calls, outputs = trace(network, probe)
    if transcript.training.loss not in ("cross-entropy", "bce") or not calls:
        return None
    last = calls[-1]
    if last.weight is None or last.outputs.shape != outputs.shape:
        return None
    # Only a weight whose input is never negative must fall.
    telling = (last.features(last.inputs) >= 0).all(0)
    moves = [last.joined(s.update)[:, telling] / len(s.rounds) ** 0.5 for s in transcript.spans]
    moved = torch.cat(moves, dim=1)
    if not telling.any():
        return None
    if len(moved) == 1:
        moved = torch.cat([-moved, moved])
    noise = transcript.noise * norm.isf(FALSE_ALARMS / moved.shape[1])
    return (moved.amax(1) > noise + LABEL_ROUNDING * moved.abs().max()).cpu()


def _without(rows: Tensor, directions: Tensor) -> Tensor:
    along = torch.linalg.vecdot(rows, directions) / (directions.square().sum(1) + TINY)
    return rows - along[:, None] * directions
