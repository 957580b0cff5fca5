"""A recording: what clients were sent and what they returned. `docs/formats.md` has the format.

The folder holds `recording.json`, which lists one safetensors file for each exchange of messages.
"""

import json
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
from torch import Tensor

from fedthorn.core.layout import Model
from fedthorn.errors import FedthornError, require
from fedthorn.runs import checksums

FORMAT = 1
MANIFEST = "recording.json"
SCHEMA = "schema.json"
TRAINING = "training.json"
TRAINING_SETTINGS = (
    "model",
    "classes",
    "sends",
    "local-optimizer",
    "local-epochs",
    "batch-size",
    "shuffle",
    "learning-rate",
    "lr-decay",
    "momentum",
    "weight-decay",
)
"""What a run leaves in that file for `fedthorn reconstruct`."""


@dataclass(frozen=True)
class Capture:
    """One update: the arrays that went out to one client, or round a ring, and those that came
    back. `counts` are the sample counts that `clients` claimed, or None where one gave none."""

    round: int
    clients: Sequence[int]
    counts: Sequence[float | None]
    sent: Model
    returned: Model
    topology: str = "star"


class Recording:
    """Reads a recording.

    Attributes:
        stopped: why recording ended before training did, or "" if it did not.
        unreadable: how many chosen replies were left out because they were malformed.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        require(
            (self.path / MANIFEST).is_file(),
            f"{path} is not a recording: it has no {MANIFEST}. Name the folder given to Curious",
        )
        with _reading(self.path / MANIFEST):
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            require(
                manifest["format"] == FORMAT,
                f"{path} has format {manifest['format']}: upgrade fedthorn to open it",
            )
            self.rounds = [int(round) for round in manifest["rounds"]]
            """The round of each file, in order."""
            self.stopped, self.unreadable = str(manifest["stopped"]), int(manifest["unreadable"])

    def beside(self, name: str) -> dict[str, Any]:
        """The content of a JSON file that the run left in the folder, or nothing."""
        if not (self.path / name).exists():
            return {}
        with _reading(self.path / name):
            return dict(json.loads((self.path / name).read_bytes()))

    def captures(
        self, rounds: Container[int] | None = None, clients: Container[int] | None = None
    ) -> Iterator[Capture]:
        """The updates of some rounds that involve some clients. Arrays are mapped, not copied."""
        for number, round in enumerate(self.rounds):
            if rounds is None or round in rounds:
                for capture in _load(file_path(self.path, number), round):
                    if clients is None or any(client in clients for client in capture.clients):
                        yield capture


def file_path(folder: Path, number: int) -> Path:
    return folder / f"{number:06d}.safetensors"


def save(path: Path, captures: Sequence[Capture]) -> None:
    """Write captures to one file, in which a model that several were sent stands once."""
    models = {id(model): model for each in captures for model in (each.sent, each.returned)}
    numbers = {key: number for number, key in enumerate(models)}
    arrays = {
        f"{number}/{position}": array.detach().cpu().contiguous()
        for number, model in enumerate(models.values())
        for position, array in enumerate(model.values())
    }
    entries = [
        {
            "clients": list(each.clients),
            "counts": list(each.counts),
            "topology": each.topology,
            "sent": numbers[id(each.sent)],
            "returned": numbers[id(each.returned)],
        }
        for each in captures
    ]
    names = [list(model) for model in models.values()]
    header = {"format": str(FORMAT), "names": json.dumps(names), "captures": json.dumps(entries)}
    header[checksums.KEY] = checksums.of_tensors(arrays, header)
    safetensors.numpy.save_file({key: each.numpy() for key, each in arrays.items()}, path, header)


def _load(path: Path, round: int) -> list[Capture]:
    with _reading(path):
        file = safetensors.safe_open(path, "pt")
        header = file.metadata()
        arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if checksums.KEY in header and header[checksums.KEY] != checksums.of_tensors(
            arrays, header
        ):
            raise ValueError("it does not match its checksum")
        models: list[dict[str, Tensor]] = [
            {name: arrays[f"{number}/{position}"] for position, name in enumerate(names)}
            for number, names in enumerate(json.loads(header["names"]))
        ]
        return [
            Capture(
                round,
                entry["clients"],
                entry["counts"],
                models[entry["sent"]],
                models[entry["returned"]],
                entry["topology"],
            )
            for entry in json.loads(header["captures"])
        ]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FedthornError:
        raise
    except (OSError, ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        raise FedthornError(
            f"the recording is truncated or damaged: cannot read {path} ({error}). "
            "Copy it again, or record again"
        ) from error
