"""How PyTorch's CPU threads wait for each other."""

import os
from pathlib import Path

LOAD = Path("/proc/loadavg")
"""Linux's count of running threads: its means over 1, 5 and 15 minutes, then `now/all`."""


def yield_if_busy() -> None:
    """Have waiting threads sleep if other programs are running. Call it before PyTorch loads.

    They spin by default, which is quickest on cores of their own. On shared cores each spins
    through its turn while the one it waits for is not running, and a round takes many times longer.
    """
    if LOAD.exists():
        last_minute, _, _, now, *_ = LOAD.read_text().replace("/", " ").split()
        # The user's own last run may have filled every core for that minute, but no more.
        if int(now) > 1 or float(last_minute) > (os.cpu_count() or 1) + 1:
            os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
