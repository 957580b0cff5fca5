"""The engines, sweeps, the audit and the studies."""

from fedthorn.experiments.auditing import audit
from fedthorn.experiments.launch.engines import run
from fedthorn.experiments.launch.threads import yield_if_busy
from fedthorn.experiments.studies import study
from fedthorn.experiments.sweeps import sweep

__all__ = ["audit", "run", "study", "sweep"]

yield_if_busy()  # Here, since commands and scripts alike pass this way before PyTorch loads.
