"""The engines, sweeps, the audit and the studies."""

from fedthorn.experiments.auditing import audit
from fedthorn.experiments.checking import check
from fedthorn.experiments.launch.engines import run
from fedthorn.experiments.studies import study
from fedthorn.experiments.sweeps import sweep

__all__ = ["audit", "check", "run", "study", "sweep"]
