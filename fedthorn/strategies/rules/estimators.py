"""Strategies for the rules that judge one round's geometry: distances, ranks and spectra.

`num_malicious_nodes` is how many of a round's nodes a rule assumes to be malicious. By default it
is a quarter. The maths, the papers and the other options are in `fedthorn.aggregation`.
"""

from typing import Unpack

from fedthorn.aggregation.rules.estimators import (
    bulyan,
    caf,
    centered_clipping,
    dnc,
    geometric_median,
    krum,
    trimmed_mean,
)
from fedthorn.strategies.base import Defended, Keywords

# The rules as they come, so that a signature here shows their defaults and does not repeat them.
_CENTERED = centered_clipping.CenteredClipping()
_DNC = dnc.DnC()
_GEOMETRIC = geometric_median.GeometricMedian()


class Krum(Defended):
    """Takes the one update closest to its neighbours (Blanchard et al., NeurIPS 2017)."""

    def __init__(
        self, *, num_malicious_nodes: int | None = None, **keywords: Unpack[Keywords]
    ) -> None:
        super().__init__(krum.Krum(num_malicious_nodes), **keywords)


class MultiKrum(Defended):
    """Averages the updates closest to their neighbours: by default, all but the assumed bad."""

    def __init__(
        self,
        *,
        num_malicious_nodes: int | None = None,
        num_nodes_to_select: int | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(krum.MultiKrum(num_malicious_nodes, num_nodes_to_select), **keywords)


class Bulyan(Defended):
    """Repeated Krum, then the values nearest the median (El Mhamdi et al., ICML 2018)."""

    def __init__(
        self, *, num_malicious_nodes: int | None = None, **keywords: Unpack[Keywords]
    ) -> None:
        super().__init__(bulyan.Bulyan(num_malicious_nodes), **keywords)


class TrimmedMean(Defended):
    """Cuts a number, or the share `beta`, off each end of each coordinate (Yin et al., 2018)."""

    def __init__(
        self,
        *,
        num_malicious_nodes: int | None = None,
        beta: float | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(trimmed_mean.TrimmedMean(num_malicious_nodes, beta), **keywords)


class Median(Defended):
    """The median of every coordinate (Yin et al., ICML 2018)."""

    def __init__(self, **keywords: Unpack[Keywords]) -> None:
        super().__init__(trimmed_mean.Median(), **keywords)


class GeometricMedian(Defended):
    """The point with the least summed distance to the updates (Pillutla et al., 2022)."""

    def __init__(
        self,
        *,
        iterations: int = _GEOMETRIC.iterations,
        smoothing: float = _GEOMETRIC.smoothing,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(geometric_median.GeometricMedian(iterations, smoothing), **keywords)


class CenteredClipping(Defended):
    """Clips each update's distance from the last aggregate (Karimireddy et al., ICML 2021)."""

    def __init__(
        self,
        *,
        tau: float | None = None,
        iterations: int = _CENTERED.iterations,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(centered_clipping.CenteredClipping(tau, iterations), **keywords)


class CAF(Defended):
    """Filters along the direction of most variance (Allouah et al., ICML 2025)."""

    def __init__(
        self, *, num_malicious_nodes: int | None = None, **keywords: Unpack[Keywords]
    ) -> None:
        super().__init__(caf.CAF(num_malicious_nodes), **keywords)


class DnC(Defended):
    """Drops spectral outliers on sampled coordinates (Shejwalkar and Houmansadr, NDSS 2021)."""

    def __init__(
        self,
        *,
        num_malicious_nodes: int | None = None,
        iterations: int = _DNC.iterations,
        coordinates: int = _DNC.coordinates,
        filter_fraction: float = _DNC.filter_fraction,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(
            dnc.DnC(num_malicious_nodes, iterations, coordinates, filter_fraction), **keywords
        )
