"""Flower strategies. Each takes all of `FedAvg`'s keywords, and needs nothing more of clients."""

from fedthorn.strategies.adversaries.attacked import Attacked
from fedthorn.strategies.adversaries.curious import Curious
from fedthorn.strategies.base import Defended
from fedthorn.strategies.fedsgd import FedSGD
from fedthorn.strategies.legacy import Legacy
from fedthorn.strategies.ring import Ring
from fedthorn.strategies.rules.backdoor import RLR, AlignIns, MultiMetrics
from fedthorn.strategies.rules.detectors import (
    AFA,
    FLAIR,
    FLAME,
    LASA,
    CosDefense,
    FedRoLA,
    FLDetector,
    FLTrust,
    FoolsGold,
    SignGuard,
    Thorn,
)
from fedthorn.strategies.rules.estimators import (
    CAF,
    Bulyan,
    CenteredClipping,
    DnC,
    GeometricMedian,
    Krum,
    Median,
    MultiKrum,
    TrimmedMean,
)

__all__ = [
    "AFA",
    "CAF",
    "FLAIR",
    "FLAME",
    "LASA",
    "RLR",
    "AlignIns",
    "Attacked",
    "Bulyan",
    "CenteredClipping",
    "CosDefense",
    "Curious",
    "Defended",
    "DnC",
    "FLDetector",
    "FLTrust",
    "FedRoLA",
    "FedSGD",
    "FoolsGold",
    "GeometricMedian",
    "Krum",
    "Legacy",
    "Median",
    "MultiKrum",
    "MultiMetrics",
    "Ring",
    "SignGuard",
    "Thorn",
    "TrimmedMean",
]
