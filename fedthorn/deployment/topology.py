"""Which machines a deployment has, and the compose files that describe them."""

import re
from dataclasses import dataclass
from pathlib import Path

from fedthorn.deployment.layout import COLLUDER, COMPOSE_FILE, LOOPBACK, SITE, USUAL_PORT
from fedthorn.deployment.rendering import render
from fedthorn.errors import require

SERVER, ADVERSARY = "server", "adversary"
GPU_FILE = "docker-compose.gpu.yml"
MOST_NODES = 1000
HOST_NAME = re.compile(r"(?!-)[a-z0-9-]{1,63}(\.(?!-)[a-z0-9-]{1,63})*")


@dataclass(frozen=True)
class Topology:
    """A server, a machine for each honest site and, if there are colluders, one for them all.

    The colluders share a machine with their adversary, so that its port need not be published.
    """

    host: str = LOOPBACK
    port: int = USUAL_PORT
    sites: int = 3
    colluders: int = 0

    def __post_init__(self) -> None:
        require(
            HOST_NAME.fullmatch(self.host),
            f"{self.host!r} is not a host name or an IPv4 address: leave out any scheme or port",
        )
        require(0 < self.port < 2**16, f"there is no port {self.port}")
        require(self.sites >= 1, "a deployment needs at least one site")
        require(self.colluders >= 0, "the number of colluders cannot be negative")
        require(self.sites + self.colluders <= MOST_NODES, f"the limit is {MOST_NODES} nodes")

    @property
    def site_names(self) -> list[str]:
        return [f"{SITE}-{number}" for number in range(self.sites)]

    @property
    def colluder_names(self) -> list[str]:
        return [f"{COLLUDER}-{number}" for number in range(self.colluders)]

    @property
    def machines(self) -> list[str]:
        return [SERVER, *self.site_names, *([ADVERSARY] if self.colluders else [])]

    def machine_files(self, machine: str) -> dict[str, str]:
        """The compose files inside one machine's bundle, by name."""
        return self._files({machine: "."}, together=False, builds=False)

    def joint_files(self, folder: str = ".", builds: bool = False) -> dict[str, str]:
        """The compose files that run every machine's bundle, found in `folder`, on one host."""
        homes = {machine: f"{folder}/{machine}" for machine in self.machines}
        return self._files(homes, together=True, builds=builds)

    def _files(self, homes: dict[str, str], **manner: bool) -> dict[str, str]:
        sites = [machine for machine in homes if machine not in (SERVER, ADVERSARY)]
        colluders = self.colluder_names if ADVERSARY in homes else []
        values = {"topology": self, "homes": homes, "sites": sites, "colluders": colluders}
        return {name: render(name, **values, **manner) for name in (COMPOSE_FILE, GPU_FILE)}


def repository_files() -> dict[str, str]:
    """The compose files beside the Dockerfile."""
    return Topology(colluders=2).joint_files("./deployment", builds=True)


if __name__ == "__main__":
    for file_name, text in repository_files().items():
        Path(file_name).write_text(text)
