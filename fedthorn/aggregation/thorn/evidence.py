"""The charges for which Thorn leaves a client out. Each is scaled so that 1 is its threshold."""

import math

import torch
from torch import Tensor

from fedthorn.aggregation.kernels.linear import unit
from fedthorn.aggregation.sizes import middle
from fedthorn.aggregation.thorn.constants import (
    GROSS,
    MEMORY,
    NOISE,
    OPPOSITION,
    SPREADS,
    STAKE,
    TINY,
    UNDOING,
)
from fedthorn.aggregation.thorn.geometry import Geometry
from fedthorn.aggregation.thorn.records import folded
from fedthorn.core.layout import Model

OPPOSES = "it pulls against a majority of the clients, who agree with each other"
UNDOES = "it undoes what the model has learnt, as flipped labels or a stale model do"
DISCORDANT = "the signs of its update agree with a majority's far less than is usual"
REVERSED = "its update has turned against its own earlier ones"
OVERSIZED = "its update is many times as long as its sample count accounts for"
STATISTICS = "its normalisation statistics are far from the others', as with unscaled inputs"

COPY = 200
"""Two updates are copies if a majority is this many times as far from the median client."""
ROUNDING = 1e-6


def opposition(g: Geometry, distress: float) -> Tensor:
    """Negative support, counted only so far as the model still fails the majority.

    Near convergence honest updates sum to nothing, so some must oppose the rest. But then they are
    short: `distress` is the median length over its highest so far. In a client's first round the
    labels' shares are most of what it teaches, so skew excuses twice as much.
    """
    excuse = g.skew * (1 + g.new.double()) * ~g.held
    return _standing(g, -g.support * distress, OPPOSITION, excuse) * (g.support < 0)


def undoing(g: Geometry, progress: Tensor) -> Tensor:
    """The part of an update that lies against the sum of all steps, in usual lengths.

    Skew excuses only what the client has done all along. Once it is left out, skew excuses it so
    far as its update has grown, or the others' uneven lengths show that they are skewed too. One
    that a majority sides with is mending the model, not undoing it.
    """
    before = g.above_usual(-g.records.signature @ unit(folded(progress)))
    excuse = before.clamp(0, g.skew).where(~g.new, g.skew)
    unevenness = (SPREADS * middle(g.excess_length[g.usual].log().abs())).square()
    excuse = excuse.where(~g.held, g.skew * (g.excess_length - 1).maximum(unevenness).clamp(0, 1))
    against = -g.units @ unit(progress) * g.excess_length
    alone = g.support <= middle(g.support) + ROUNDING  # a pair often shares the median support
    return _standing(g, against, UNDOING, excuse) * (g.held | alone)


def running_sign_discord(g: Geometry) -> Tensor:
    """Signs weigh every coordinate alike, so that skew, which moves few, hardly shows in them."""
    if g.sign_support is None:
        return g.records.sign_discord
    return g.above_usual(-g.sign_support).lerp(g.records.sign_discord, MEMORY**2)


def discord(g: Geometry) -> Tensor:
    return _standing(g, running_sign_discord(g), NOISE, g.skew) * g.many


def reversal(g: Geometry) -> Tensor:
    return _standing(g, g.surprise, 1.0, 0.0) * (g.surprise > 1)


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
    """
    same = g.cosines > 1 + ROUNDING - middle(1 - g.support) / COPY
    oddness = (g.lengths - g.median_length).abs() + (g.counts - g.median_count).abs()
    ranks = (SPREADS * flagged + g.surprise + NOISE * oddness).argsort(stable=True).argsort()
    return (same & (ranks < ranks[:, None])).any(1) & (g.chance < OPPOSITION)


def _standing(g: Geometry, values: Tensor, floor: float, excuse: Tensor | float) -> Tensor:
    """(x − median − excuse) / (floor + SPREADS·MAD)."""
    above = g.above_usual(values)
    threshold = floor + g.chance + SPREADS * middle(above[g.usual].abs())
    return (above - excuse) / threshold
