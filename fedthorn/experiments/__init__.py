"""The engines, sweeps, the audit and the studies."""

from fedthorn.experiments.auditing import audit
from fedthorn.experiments.launch import run
from fedthorn.experiments.studies import study
from fedthorn.experiments.sweeps import sweep
from fedthorn.experiments.threads import yield_if_busy

__all__ = ["audit", "run", "study", "sweep"]

yield_if_busy()  # Here, since commands and scripts alike pass this way before PyTorch loads.
