"""What a service finds in its working folder, in a container or as a local process."""

from pathlib import Path
from typing import NamedTuple, Self

from fedthorn.errors import require

COMPOSE_FILE = "docker-compose.yml"
LOCAL = ".local"
"""Under a deployment or a bundle: the working folders of its services as local processes."""

BUNDLE = Path("bundle")
"""The service's own secrets and config, to read."""
STATE = Path("state")
RUNS = Path("runs")
PRIVACY = Path("privacy")
"""Holds a site's privacy account. Unlike `state`, it outlasts `docker compose down --volumes`."""
DEVICE_VARIABLE = "FEDTHORN_DEVICE"
"""How the GPU compose file asks for one."""

AUTHORITY, CERTIFICATE, CERTIFICATE_KEY = "ca.crt", "tls.crt", "tls.key"
NODE_KEY, NODE_CONFIG, PUBLIC_KEYS = "node.key", "node.toml", "nodes"
TOKEN = "adversary.token"

LINK_READY = STATE / "ready"
"""Holds the SuperLink's address, from the moment that every node's key is registered."""
TICKETS = STATE / "tickets"

SITE, COLLUDER = "site", "colluder"
"""What nodes' names start with."""

LOOPBACK, EVERYWHERE = "127.0.0.1", "0.0.0.0"
USUAL_PORT = 8443


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        host, _, port = text.rpartition(":")
        require(host and port.isdigit(), f"{text!r} is not an address: write host:port")
        return cls(host, int(port))

    @property
    def dialled(self) -> "Address":
        """Where this machine reaches a server that listens here."""
        return Address(LOOPBACK, self.port) if self.host == EVERYWHERE else self

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def in_order(name: str) -> tuple[bool, int, str]:
    """Sorts nodes as a simulation numbers its clients: colluders first, and 9 before 10."""
    return not name.startswith(COLLUDER), len(name), name
