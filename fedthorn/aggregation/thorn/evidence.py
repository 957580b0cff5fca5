"""The charges for which Thorn leaves a client out. Each is scaled so that 1 is its threshold."""

import math

import torch
from torch import Tensor

from fedthorn.aggregation.thorn import conflict
from fedthorn.aggregation.thorn.constants import (
    COPY,
    FEWEST_TO_JUDGE,
    GROSS,
    MEMORY,
    NOISE,
    OPPOSITION,
    ROUNDING,
    SPREADS,
    STAKE,
    TINY,
)
from fedthorn.aggregation.thorn.course import Course
from fedthorn.aggregation.thorn.geometry import Geometry
from fedthorn.core.layout import Model

FOREIGN = "its inputs are unlike a majority's, as with swapped columns"
DISCORDANT = "the signs of its update agree with a majority's far less than is usual"
OVERSIZED = "its update is many times as long as its sample count accounts for"
STATISTICS = "its normalisation statistics are far from the others', as with unscaled inputs"
HELD = "it was flagged in an earlier round, and has not yet cleared itself"
COPIED = "its update is a copy of another client's, which has the one vote"


def weigh(g: Geometry, course: Course, statistics: Tensor) -> tuple[Tensor, list[str]]:
    """Each client's score and, from a score of 1, the charge against it.

    Once a faulty client is left out, the others no longer pull against it, and the evidence
    fades. So half the evidence that it takes to flag a client is enough to keep it flagged.
    """
    charged = charges(g, course) | {OVERSIZED: oversize(g), STATISTICS: statistics}
    today, strongest = torch.stack(list(charged.values())).max(0)
    today = today * (g.n >= FEWEST_TO_JUDGE)
    scores = today.maximum(MEMORY * g.records.score + g.held * today / 2).clamp(0, SPREADS)
    minority = scores > scores.sort().values[g.n // 2]
    scores = scores.where(minority, scores.clamp(max=1 / 2))
    words = list(charged)
    named = zip(scores.tolist(), today.tolist(), strongest.tolist(), strict=True)
    return scores, [
        "" if score < 1 else words[charge] if now >= 1 / 2 else HELD for score, now, charge in named
    ]


def charges(g: Geometry, course: Course) -> dict[str, Tensor]:
    """The charges that rest on directions. The sum of the signs of conflict goes to the largest.

    Near convergence honest updates sum to nothing, so some must oppose the rest. But then they are
    short, so disagreement counts only so far as the majority is in distress.
    """
    distress = torch.full_like(g.kept, course.distress(g)).where(~g.held, 1.0)
    signs = conflict.signs(g, course, distress)
    each = torch.stack(list(signs.values()))
    total = each.sum(0) / OPPOSITION - g.skew * ~g.held - g.chance
    largest = torch.zeros_like(each).scatter(0, each.argmax(0, keepdim=True), total[None])
    values = torch.cat([largest, torch.stack([foreign_inputs(g) * distress, discord(g)])])
    return dict(zip([*signs, FOREIGN, DISCORDANT], at_stake(g, values), strict=True))


def foreign_inputs(g: Geometry) -> Tensor:
    return -g.input_overlap.log() / math.log(GROSS)


def discord(g: Geometry) -> Tensor:
    """With two classes, label skew alone reverses the signs."""
    above = g.above_usual(g.sign_discord)
    threshold = NOISE + g.chance + SPREADS * g.median(above.abs())
    return (above - g.skew) / threshold * (1 - g.skew) * g.many


def oversize(g: Geometry) -> Tensor:
    return g.excess_length.log() / math.log(GROSS)


def odd_statistics(buffers: Model, rows: Tensor) -> Tensor:
    """‖s − m‖ / (GROSS·‖m‖), for a client's running statistics s and their median m."""
    stacks = [each.reshape(len(each), each[0].numel()) for each in buffers.values()]
    stacks = [each.cpu().double() for each in stacks if each.is_floating_point()]
    if not stacks:
        return torch.zeros(len(rows), dtype=torch.float64)
    sent = torch.cat(stacks, dim=1)[rows]
    median = sent.median(0).values
    return (sent - median).norm(dim=1) / (GROSS * median.norm()).clamp(min=TINY)


def at_stake(g: Geometry, charges: Tensor) -> Tensor:
    """These charges, lessened if all who are half-way to a flag hold little of the data.

    A small odd site can do little harm, and may be the only one to hold a class.
    """
    share = g.counts.softmax(0) @ (charges.amax(0) > 1 / 2).double()
    return charges.where(g.held, charges * (share / STAKE).clamp(max=1))


def copies(g: Geometry, flagged: Tensor) -> Tensor:
    """Who sends the same as a client that is likelier to be its author.

    The yardstick is how closely a majority agrees, so a majority is never taken for copies.
    The harder pull is preferred, so that a faint copy cannot silence a large site.
    """
    same = g.cosines > 1 + ROUNDING - g.median(1 - g.support) / COPY
    unexplained = g.claims - g.counts + g.excess_length.log().abs()
    oddness = SPREADS * flagged + g.surprise + unexplained - (g.counts + g.lengths)
    ranks = oddness.argsort(stable=True).argsort()
    return (same & (ranks < ranks[:, None])).any(1) & (g.chance < 1)
