"""Where a sweep's runs take place. None of this changes their results."""

import re
from typing import Self

from pydantic import Field, model_validator

from fedthorn.errors import require
from fedthorn.settings.options import Options


class Placement(Options):
    """By default, Ray tasks on this machine."""

    unset = (None,)  # `auto` is an address, at which Ray looks for a running cluster

    serial: bool = False
    """Play the runs one after another in this process, without Ray."""
    shard: str | None = None
    """Play only share I of N, serially, as in 2/8. All N can write to one folder at once."""
    address: str | None = None
    """Join this Ray cluster (HOST:PORT or auto) and do not start one."""
    workers: int | None = Field(None, ge=1)
    """The most runs at a time. Default: as many as the CPUs and GPUs allow."""
    cpus_per_run: int = Field(1, ge=1)
    """The threads that each run may use."""
    runs_per_gpu: int = Field(4, ge=1, le=1000)
    """The runs that share one GPU."""
    retries: int = Field(3, ge=0)
    """How often a run is started again after its worker or node is lost."""
    mix_releases: bool = False
    """Add runs to a folder whose others were played by another release of fedthorn."""

    @property
    def share(self) -> slice:
        """This process's part of a list of runs."""
        index, shards = map(int, (self.shard or "1/1").split("/"))
        return slice(index - 1, None, shards)

    @property
    def uses_ray(self) -> bool:
        return bool(self.address) or not (self.serial or self.shard or self.workers == 1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(
            self.shard is None
            or (re.fullmatch(r"\d+/\d+", self.shard) and 0 <= self.share.start < self.share.step),
            f"shard is written I/N with I from 1 to N, as in 2/8, not {self.shard!r}",
        )
        # Ray would take `local` as an order to start a cluster, with its calls to outside hosts on.
        require(
            self.address is None or re.fullmatch(r"auto|.+:\d+", self.address),
            f"address is written HOST:PORT or auto, not {self.address!r}",
        )
        require(
            not (self.address and (self.serial or self.shard)),
            "address runs the sweep on Ray, and serial or shard without it: choose one",
        )
        return self
