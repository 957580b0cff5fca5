"""A user's Flower project: what its pyproject.toml declares, and a copy to play it in."""

import os
import shutil
import stat
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedthorn.errors import FedthornError, require
from fedthorn.settings.options import read_toml

MANIFEST = "pyproject.toml"
NEVER_COPIED = (".git", "__pycache__", "node_modules")
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
MOST_BYTES, MOST_FILES = 10 * 2**30, 500_000


@dataclass(frozen=True)
class Project:
    folder: Path
    server_app: str
    client_app: str
    run_config: dict[str, Any]
    nodes: int | None
    """Its default federation's size, which only projects from before Flower 1.26 declare."""

    @classmethod
    def read(cls, path: Path) -> Self:
        folder = (path.parent if path.name == MANIFEST else path).resolve()
        manifest = folder / MANIFEST
        require(manifest.is_file(), f"{path} is not a Flower project: it holds no {MANIFEST}")
        flower = read_toml(manifest).get("tool", {}).get("flwr", {})
        try:
            apps = [flower["app"]["components"][name] for name in ("serverapp", "clientapp")]
        except (KeyError, TypeError):
            raise FedthornError(
                f"{manifest} names no serverapp and clientapp under [tool.flwr.app.components]"
            ) from None
        federations = flower.get("federations", {})
        options = federations.get(federations.get("default"), {}).get("options", {})
        config = flower["app"].get("config", {})
        return cls(folder, str(apps[0]), str(apps[1]), config, options.get("num-supernodes"))


class Copy:
    """The folder in which plays run, so that what they write reaches neither the project nor a
    later play. Repositories, virtual environments and `unwanted` folders are left out.
    """

    def __init__(self, original: Path, path: Path, unwanted: Collection[Path]) -> None:
        self.original, self.path = original, path
        self._names: set[Path] = set()
        self._stamps: dict[Path, tuple[int, ...]] = {}
        size = 0
        for entry in _walk(original, unwanted):
            self._names.add(entry.relative_to(original))
            size += entry.lstat().st_size
            require(
                size <= MOST_BYTES and len(self._names) <= MOST_FILES,
                f"{original} holds over {MOST_BYTES >> 30} GB or {MOST_FILES:,} files, and a check "
                "plays in a copy: move the data out, and leave a symbolic link to it",
            )

    def restore(self) -> None:
        """Make it the same as the original, copying only what has changed."""
        self.path.mkdir(parents=True, exist_ok=True)
        for folder, folders, files in os.walk(self.path):
            for entry in (Path(folder, name) for name in folders + files):
                if self._stamps.get(entry.relative_to(self.path)) != _stamp(entry):
                    shutil.rmtree(entry) if _is_folder(entry) else entry.unlink()
        for name in sorted(self._names):
            if not os.path.lexists(self.path / name):
                self._copy(self.original / name, self.path / name)
                self._stamps[name] = _stamp(self.path / name)

    def locate(self, path: Path) -> Path:
        """Where a path of the original leads in the copy. Others lead where they did."""
        if not path.is_relative_to(self.original):
            return path
        name = path.relative_to(self.original)
        left_out = name.parts and name not in self._names and path.exists()
        return path if left_out else self.path / name

    def _copy(self, source: Path, target: Path) -> None:
        if source.is_symlink():
            target.symlink_to(self.locate(Path(os.path.realpath(source))))
        elif source.is_dir():
            target.mkdir()
        else:
            shutil.copy2(source, target)
            target.chmod(target.stat().st_mode | stat.S_IWUSR)


def _walk(folder: Path, unwanted: Collection[Path]) -> Iterator[Path]:
    for entry in folder.iterdir():
        if entry.name in NEVER_COPIED or entry in unwanted:
            continue
        if entry.is_symlink() or entry.is_file():
            yield entry
        elif entry.is_dir() and not any((entry / mark).exists() for mark in ENVIRONMENT_MARKS):
            yield entry
            yield from _walk(entry, unwanted)


def _is_folder(path: Path) -> bool:
    return stat.S_ISDIR(path.lstat().st_mode)


def _stamp(path: Path) -> tuple[int, ...]:
    found = path.lstat()
    return () if stat.S_ISDIR(found.st_mode) else (found.st_size, found.st_mtime_ns)
