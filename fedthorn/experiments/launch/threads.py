"""How PyTorch's CPU threads wait for each other.

They spin by default, which is quickest on cores of their own. On shared cores each spins through
its turn while the one it waits for is not running, and a round takes many times longer.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

LOAD = Path("/proc/loadavg")
"""Linux's count of running threads: its means over 1, 5 and 15 minutes, then `now/all`."""
POLICY = "OMP_WAIT_POLICY"
PARALLEL_SIZE = 2**16
"""PyTorch shares out the work on a tensor this large."""


def wait_policy() -> dict[str, str]:
    """The variable that has a new process's threads sleep, if other programs are running."""
    return {POLICY: "PASSIVE"} if POLICY not in os.environ and _busy() else {}


def yield_if_busy() -> None:
    """For a command, to call before PyTorch loads."""
    os.environ.update(wait_policy())


@contextmanager
def sharing_cores() -> Iterator[None]:
    """For a call from Python, where PyTorch may have read the environment long ago.

    GNU OpenMP stops spinning while it has more threads than there are cores, so this keeps idle
    ones. The threads at work stay as many as before, and so every result stays the same.
    """
    with ExitStack() as idle:
        if wait_policy():
            import torch

            team = torch.get_num_threads() - 1  # what OpenMP starts for each thread that calls it
            for _ in range((os.cpu_count() or 1) // team if team else 0):
                idle.enter_context(ThreadPoolExecutor(1)).submit(torch.ones, PARALLEL_SIZE).result()
        yield


def _busy() -> bool:
    if not LOAD.exists():
        return False
    last_minute, _, _, now, *_ = LOAD.read_text().replace("/", " ").split()
    # The user's own last run may have filled every core for that minute, but no more.
    return int(now) > 1 or float(last_minute) > (os.cpu_count() or 1) + 1
