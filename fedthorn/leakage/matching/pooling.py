"""Lining up several reconstructions of one batch, and reading confidence from their agreement."""

import math

import numpy as np
import torch
from torch import Tensor

from fedthorn.leakage.scoring import pair_rows
from fedthorn.tables.columns import NumericColumn
from fedthorn.tables.encoder import TableEncoder


def align(ensemble: Tensor, anchor: int, encoder: TableEncoder) -> Tensor:
    """Reorder each member's rows to agree with the anchor's in as many cells as possible."""
    if len(ensemble) == 1:
        return ensemble
    cells = np.split(encoder.cells(encoder.decode(ensemble.flatten(0, 1))), len(ensemble))
    orders = [torch.from_numpy(pair_rows(own, cells[anchor], encoder)[0]) for own in cells]
    return torch.stack([member[order] for member, order in zip(ensemble, orders, strict=True)])


def entropy_confidence(ensemble: Tensor, encoder: TableEncoder) -> Tensor:
    """Turn TabLeak's entropy of each cell, over aligned members, into a confidence from 0 to 1.

    A category's is 1 - H / ln K, where H is the entropy of the members' mean choice among K
    levels. A number's entropy is that of a normal with the members' deviation s, which rises
    with s; its confidence is exp(-s). One member has nothing to agree with, and gets zeros.
    """
    members, rows, _ = ensemble.shape
    confidence = ensemble.new_zeros(rows, len(encoder.columns))
    if members == 1:
        return confidence
    raw = ensemble.cpu().double().numpy() * encoder.std + encoder.mean
    cells = encoder.cells(encoder.decode(ensemble.flatten(0, 1))).reshape(members, rows, -1)
    for index, (column, part) in enumerate(zip(encoder.columns, encoder.slices, strict=True)):
        if isinstance(column, NumericColumn):
            confidence[:, index] = (-ensemble[:, :, part.start].std(0)).exp()
            continue
        levels = len(column.levels)
        if column.encoding == "one-hot":
            choice = raw[:, :, part].clip(0, 1).mean(0)
        else:
            choice = (cells[:, :, index, None] == np.arange(levels)).mean(0)
        entropy = torch.special.entr(torch.from_numpy(choice)).sum(1)
        confidence[:, index] = (1 - entropy / math.log(max(levels, 2))).clamp(0, 1)
    return confidence
