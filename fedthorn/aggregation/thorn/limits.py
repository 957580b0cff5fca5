"""What a client that nothing is proved against may do to the step."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedthorn.aggregation import sizes
from fedthorn.aggregation.thorn import blocs
from fedthorn.aggregation.thorn.constants import LIMIT
from fedthorn.aggregation.thorn.course import Course
from fedthorn.aggregation.thorn.geometry import Geometry

CLAIMS = "it claims more data than the other clients' sizes and its own update bear out"
DOUBTED = "it has stood out for several rounds, and shares one vote with others that have"
CROWDED = "its direction has far more weight behind it than is usual in this round"
SHORTENED = "its update is longer than its sample count accounts for, and was shortened"


def limit(g: Geometry, course: Course, voteless: Tensor) -> tuple[Tensor, Tensor, list[str]]:
    """Each client's weight, the factor on its update, and the cause if they halve its pull."""
    weights, shortened = g.counts.exp() * ~voteless, shortening(g, course.distress(g))
    cuts = {CLAIMS: (g.counts - g.claims).exp()}
    if g.many:
        g.records.oddness = blocs.running_oddness(g)
        g.records.doubt = doubt = blocs.doubt(g.records.oddness) * g.exposure
        privilege = (g.lengths + shortened.log() - g.median_length).clamp(min=0)
        shortened = shortened * (-doubt * privilege).exp()
        cuts[DOUBTED] = blocs.pooling(g, doubt)
        pull = weights * cuts[DOUBTED] * shortened * g.sketches.norm(dim=1)
        cuts[CROWDED] = blocs.thinning(g, pull) ** g.exposure
        weights = weights * cuts[DOUBTED] * cuts[CROWDED]
    return weights, shortened, _main_causes(cuts | {SHORTENED: shortened})


def shortening(g: Geometry, distress: float) -> Tensor:
    """The factor that holds each update to the length that its count allows.

    The further a client overreaches, the less it gets. But with two classes the majority is soon
    content, and those who hold the rarer one are not: they are held at a limit that rises to its
    square as distress falls.
    """
    most = LIMIT ** (1 + g.skew * (1 - distress))
    factors = (most / g.excess_length).clamp(max=1) ** (2 - g.skew)
    if not g.many:
        return factors
    longest = sizes.ceiling(g.lengths[g.usual], most)
    return factors.minimum((longest - g.lengths).exp().where(~g.vouched, 1.0))


def _main_causes(cuts: Mapping[str, Tensor]) -> list[str]:
    words, each = list(cuts), torch.stack(list(cuts.values()))
    deepest, halved = each.argmin(0).tolist(), (each.prod(0) <= 1 / 2).tolist()
    return [words[cause] * cut for cause, cut in zip(deepest, halved, strict=True)]
