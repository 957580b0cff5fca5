"""Strategies for published rules against backdoors.

The maths, the papers and the meaning of each option are in `fedthorn.aggregation`.
"""

from typing import Unpack

from fedthorn.aggregation.rules.backdoor import alignins, multi_metrics, rlr
from fedthorn.strategies.base import Defended, Keywords

_ALIGNINS = alignins.AlignIns()
_MULTI_METRICS = multi_metrics.MultiMetrics()
_RLR = rlr.RLR()


class AlignIns(Defended):
    """Leaves out updates of unusual direction or signs (Xu et al., CVPR 2025)."""

    def __init__(
        self,
        *,
        share: float = _ALIGNINS.share,
        radius: float = _ALIGNINS.radius,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(alignins.AlignIns(share, radius), **keywords)


class RLR(Defended):
    """Reverses the step wherever clients disagree on its sign (Ozdayi et al., AAAI 2021)."""

    def __init__(self, *, threshold: float = _RLR.threshold, **keywords: Unpack[Keywords]) -> None:
        super().__init__(rlr.RLR(threshold), **keywords)


class MultiMetrics(Defended):
    """Averages the updates nearest the others by three distances (Huang et al., ICCV 2023)."""

    def __init__(self, *, keep: float = _MULTI_METRICS.keep, **keywords: Unpack[Keywords]) -> None:
        super().__init__(multi_metrics.MultiMetrics(keep), **keywords)
