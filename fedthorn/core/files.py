"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

CACHE_VARIABLE = "FEDTHORN_CACHE_DIR"
PARTIAL_FILES = ".*.partial"
"""What a killed `replacing` leaves behind."""


def cache_dir() -> Path:
    """Where downloaded and decoded datasets are kept."""
    return Path(os.environ.get(CACHE_VARIABLE) or Path.home() / ".cache" / "fedthorn")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only once it is whole and on disk.

    A file that is replaced keeps its permissions, so that a private one stays private.
    """
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")
