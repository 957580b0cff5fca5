"""The memory that this process can still take, so that work too large is refused before it starts.

The system's own figure is not enough: a container that passes its limit is killed without a word.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import psutil

from fedthorn.errors import require

if TYPE_CHECKING:
    import torch

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
CGROUP_NAMES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
"""For versions 2 and 1: the limit's file, and the statistic of use that cannot be reclaimed."""


def require_memory(
    needed: float, what: str, remedy: str, device: "torch.device | str" = "cpu"
) -> None:
    """Refuse `what` if it needs more bytes than are available. `remedy` names what to lower."""
    free = available_bytes(device)
    where = "" if str(device) == "cpu" else f" on {device}"
    require(
        needed <= free,
        f"{what} needs about {in_units(needed)} of memory{where}, and {in_units(free)} is "
        f"available: {remedy}",
    )


def available_bytes(device: "torch.device | str" = "cpu") -> int:
    """What a GPU has free, or the least that the system, the container and `ulimit` leave."""
    if str(device).startswith("cuda"):
        from torch import cuda

        cached = cuda.memory_reserved(device) - cuda.memory_allocated(device)
        return cuda.mem_get_info(device)[0] + cached
    rooms = [psutil.virtual_memory().available, *_under_cgroups(), *_under_rlimits()]
    return max(0, min(rooms))


def in_units(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _under_cgroups() -> Iterator[int]:
    """The room under the limit of this process's control group, and of each above it."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller in CGROUP_NAMES:
            limit, used = CGROUP_NAMES[controller]
            own = PurePosixPath(name.lstrip("/"))
            for group in (CGROUPS / controller / each for each in (own, *own.parents)):
                # A container sees only some of the groups, and "max" stands for no limit.
                with suppress(OSError, ValueError):
                    most = int((group / limit).read_text())
                    yield most - _statistic(group, used)


def _statistic(group: Path, name: str) -> int:
    file = group / "memory.stat"
    lines = file.read_text().splitlines() if file.exists() else []
    return int(dict(map(str.split, lines)).get(name, 0))


def _under_rlimits() -> Iterator[int]:
    if psutil.LINUX:  # elsewhere they are not enforced
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken
