"""Five signs that a client works against the rest. None is proof alone, so they are added up."""

import torch
from torch import Tensor

from fedthorn.aggregation.thorn.constants import LIMIT
from fedthorn.aggregation.thorn.course import Course
from fedthorn.aggregation.thorn.geometry import Geometry

OPPOSES = "it pulls against a majority of the clients, who agree with each other"
UNDOES = "it undoes what the model has learnt, as flipped labels or a stale model do"
STEERS = "it leads the model in a direction from which a majority pulls back"
ASCENDS = "it asks for more of each step that the model takes, as a reversed update does"
REVERSED = "its update has turned against its own earlier ones"


def signs(g: Geometry, course: Course, distress: Tensor) -> dict[str, Tensor]:
    """Each sign in cosines, by the words for it."""
    along = course.alignment(g) * g.excess_length.clamp(max=LIMIT)
    return {
        OPPOSES: opposition(g) * distress,
        UNDOES: undoing(g, along),
        STEERS: steering(g, along),
        ASCENDS: ascent(g, course.curvature(g)),
        REVERSED: reversal(g),
    }


def opposition(g: Geometry) -> Tensor:
    """How far support falls short of none or, given the same features, of half the usual.

    A site with classes of its own has other features, and owes the rest no agreement. One with
    their features that learns something else has other labels.
    """
    due = g.median(g.support).clamp(min=0) * g.feature_overlap**8 / 2
    return (due - g.support) * g.kept


def undoing(g: Geometry, along: Tensor) -> Tensor:
    return (-along).clamp(min=0) * g.kept / 2


def steering(g: Geometry, along: Tensor) -> Tensor:
    """A site large enough to have its way undoes nothing: the majority does."""
    return (-g.median(along)).clamp(min=0) * (along > 0)


def ascent(g: Geometry, curvature: Tensor) -> Tensor:
    """A step downhill leaves less to gain in its direction. A step uphill leaves more."""
    return _beyond_most(g, curvature) / 2


def reversal(g: Geometry) -> Tensor:
    return _beyond_most(g, g.surprise - 1) / 2


def _beyond_most(g: Geometry, values: Tensor) -> Tensor:
    """(v − (median v)⁺)⁺. What most share comes of the learning rate, not of a fault."""
    return torch.relu(values - g.median(values).clamp(min=0))
