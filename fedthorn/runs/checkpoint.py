"""Checkpoints: nested state in one safetensors file, with its structure as JSON in the header."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import safetensors
import safetensors.torch
import torch

from fedthorn.core.files import replacing
from fedthorn.errors import FedthornError, require
from fedthorn.runs import checksums

FORMAT = 1
FILE_NAME = "checkpoint.safetensors"


def save(path: Path | str, state: Any) -> None:
    """Store tensors, numbers, text, and lists or dicts of them. The old file outlives a failure."""
    tensors, structure = _pack(state)
    header = {"format": str(FORMAT), "state": structure}
    header[checksums.KEY] = checksums.of_tensors(tensors, header)
    write_tensors(Path(path), tensors, header)


def load(path: Path | str, device: torch.device | str = "cpu") -> Any:
    """Read what `save` stored. Tensors that were on an accelerator go to `device`."""
    file, header = _open(path)
    tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    require(
        checksums.KEY not in header
        or header[checksums.KEY] == checksums.of_tensors(tensors, header),
        f"the checkpoint {path} is damaged, for it does not match its checksum: restore it",
    )
    try:
        return _unpack(header["state"], tensors.__getitem__, device)
    except (LookupError, TypeError, ValueError) as error:
        raise FedthornError(f"the checkpoint {path} is damaged ({error!r}): restore it") from error


def all_on_cpu(path: Path) -> bool:
    """Whether no tensor of the saved state was on an accelerator."""
    return '"on_cpu": false' not in _open(path)[1].get("state", "")


def to_bytes(state: Any) -> bytes:
    """What `save` takes, for sending to another process."""
    tensors, structure = _pack(state)
    # As a tensor, since safetensors reads a header's metadata only from a file.
    tensors["state"] = torch.frombuffer(bytearray(structure.encode()), dtype=torch.uint8)
    return safetensors.torch.save(tensors)


def from_bytes(data: bytes) -> Any:
    """Read what `to_bytes` made, with every tensor on the CPU."""
    try:
        tensors = safetensors.torch.load(data)
        return _unpack(tensors["state"].numpy().tobytes(), tensors.__getitem__, "cpu")
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
        raise FedthornError(f"these bytes are not fedthorn's saved state: {error}") from error


def write_tensors(
    path: Path, tensors: dict[str, torch.Tensor], header: dict[str, str] | None = None
) -> None:
    try:
        with replacing(path) as partial:
            safetensors.torch.save_file(tensors, partial, header)
    except (OSError, safetensors.SafetensorError) as error:
        raise FedthornError(f"cannot write {path}: {error}") from error


def _open(path: Path | str) -> tuple[Any, dict[str, str]]:
    try:
        file = safetensors.safe_open(path, "pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise FedthornError(f"cannot read the checkpoint {path}: {error}") from error
    header = file.metadata() or {}
    require(
        header.get("format") == str(FORMAT),
        f"{path} has format {header.get('format')}, not {FORMAT}: upgrade fedthorn to open it",
    )
    return file, header


def _pack(state: Any) -> tuple[dict[str, torch.Tensor], str]:
    """The state's tensors by number, and the rest of it as JSON."""
    tensors: dict[str, torch.Tensor] = {}

    def pack(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            key = str(len(tensors))
            tensors[key] = value.to("cpu", memory_format=torch.contiguous_format, copy=True)
            return {"tensor": key, "on_cpu": value.is_cpu}
        if isinstance(value, dict):
            # As pairs, because JSON would turn client numbers into text.
            return {"pairs": [[key, pack(item)] for key, item in value.items()]}
        return [pack(item) for item in value] if isinstance(value, list | tuple) else value

    return tensors, json.dumps(pack(state), default=_refuse)


def _unpack(
    structure: str | bytes, tensor: Callable[[str], torch.Tensor], device: torch.device | str
) -> Any:
    def unpack(value: Any) -> Any:
        if isinstance(value, dict) and "tensor" in value:
            return tensor(value["tensor"]).to("cpu" if value["on_cpu"] else device, copy=True)
        if isinstance(value, dict):
            return {key: unpack(item) for key, item in value["pairs"]}
        return [unpack(item) for item in value] if isinstance(value, list) else value

    return unpack(json.loads(structure))


def _refuse(value: object) -> NoReturn:
    raise FedthornError(
        f"a checkpoint cannot hold a value of type {type(value).__name__}: keep a defence's or an "
        "attack's state in tensors, numbers, text, and lists or dicts of them"
    )
