"""A deployed run's settings, handed to the ServerApp on the server's own disk.

Flower shows the run config to every node, so that holds only the ticket's random name.
"""

import json
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from fedthorn.core.files import write_json
from fedthorn.errors import require

KEY = "ticket"
"""The run config's key for the name."""
FOLDER_VARIABLE = "FEDTHORN_TICKETS"


@dataclass(frozen=True)
class RunRequest:
    settings: Mapping[str, Any]
    """Only those that the user gave."""
    nodes: Sequence[str] = ()
    """The registered names of clients 0, 1 and so on."""
    private_seed: int | None = None

    def leave(self, folder: Path) -> str:
        """Store the ticket, and return its name."""
        name = secrets.token_hex(16)
        folder.mkdir(mode=0o700, exist_ok=True)
        write_json(folder / name, asdict(self))
        return name

    @classmethod
    def take(cls, name: str) -> Self:
        """Read a ticket, which serves once."""
        require(name.isalnum(), f"{name!r} is not a ticket's name")
        path = Path(os.environ[FOLDER_VARIABLE], name)
        ticket = cls(**json.loads(path.read_bytes()))
        path.unlink()
        return ticket
