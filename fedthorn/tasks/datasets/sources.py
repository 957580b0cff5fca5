"""Finds a dataset's files, downloads them if need be, and keeps what was decoded from them."""

import hashlib
import http.client
import logging
import os
import shutil
import struct
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
from torch import Tensor

from fedthorn.core.files import cache_dir, replacing
from fedthorn.errors import FedthornError, require

logger = logging.getLogger(__name__)

DOWNLOAD_TIMEOUT = 30
DECODED_FORMAT = 1
"""Part of each cached file's key. Raise it whenever a decoder's output changes."""
DAMAGE = (OSError, EOFError, LookupError, ValueError, struct.error, zipfile.BadZipFile, zlib.error)


class Download(NamedTuple):
    """A file's address, and how to know that what came from there is that file."""

    url: str
    check: str | Callable[[Path], object]
    """Its checksum, as `sha256:hex`. If none is known, a reader that fails on any other file."""


class Source(NamedTuple):
    """A file: the names or glob patterns it may go by, and where to download it."""

    names: Sequence[str]
    download: Download | None = None


def fetch(
    dataset: str, names: Sequence[str], download: Download | None, data_dir: Path | None
) -> Path:
    """`fetch_all` for a dataset of one file."""
    return fetch_all(dataset, [Source(names, download)], data_dir)[0]


def fetch_all(dataset: str, sources: Sequence[Source], data_dir: Path | None) -> list[Path]:
    """Each source's file, in `data_dir` or its subfolder `dataset`.

    Without a `data_dir` they are looked for in the cache, and downloaded there under their first
    names. With one, nothing is ever downloaded.
    """
    root = data_dir or cache_dir()
    require(data_dir is None or root.is_dir(), f"the data folder {root} does not exist")
    folder = root / dataset

    def find(source: Source) -> Path | None:
        found = (sorted(place.glob(name)) for place in (folder, root) for name in source.names)
        return next((paths[0] for paths in found if paths), None)

    def advice() -> str:
        missing = [source for source in sources if not find(source)]
        files = [names[0] + (f" (from {at.url})" if at else "") for names, at in missing]
        return f"put {', '.join(files)} in {folder}"

    paths = []
    for source in sources:
        path = find(source)
        if path is None:
            if data_dir is not None or source.download is None:
                raise FedthornError(f"{dataset} is missing a file: {advice()}")
            path = folder / source.names[0]
            try:
                _download(source.download, path)
            except (*DAMAGE, http.client.HTTPException) as error:
                raise FedthornError(f"cannot download {dataset} ({error}): {advice()}") from error
        paths.append(path)
    return paths


def decoded(
    dataset: str, files: Sequence[Path], decode: Callable[[], dict[str, Tensor]]
) -> dict[str, Tensor]:
    """What `decode` makes of `files`, cached until one of them changes."""
    stamps = [(os.fspath(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    key = hashlib.sha256(repr((DECODED_FORMAT, stamps)).encode()).hexdigest()[:16]
    path = cache_dir() / "decoded" / f"{dataset}-{key}.safetensors"
    if path.is_file():
        return safetensors.torch.load_file(path)
    try:
        tensors = {name: tensor.contiguous() for name, tensor in decode().items()}
    except FedthornError:
        raise
    except DAMAGE as error:
        place, cause = os.path.commonpath(files), " ".join(str(error).split())
        raise FedthornError(
            f"cannot read {dataset} from {place} ({cause}): get it again"
        ) from error
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            safetensors.torch.save_file(tensors, partial)
    except (OSError, safetensors.SafetensorError) as error:
        logger.warning("%s will be decoded again next time: %s", dataset, error)
    return tensors


def require_checksum(path: Path, checksum: str) -> None:
    algorithm, _, expected = checksum.partition(":")
    with path.open("rb") as file:
        found = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    if found.hexdigest() != expected:
        raise ValueError(f"its {algorithm} is {found.hexdigest()}, and should be {expected}")


def _download(download: Download, target: Path) -> None:
    """Only a file that has passed its check enters the cache.

    torchvision's `download_url` has no timeout, falls back to plain HTTP and keeps a bad file.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        arrived = Path(folder, target.name)  # under its own name, which tells a reader its format
        with (
            urllib.request.urlopen(download.url, timeout=DOWNLOAD_TIMEOUT) as response,
            arrived.open("wb") as file,
        ):
            shutil.copyfileobj(response, file)
            if response.length:
                raise ConnectionError(f"the transfer ended {response.length} bytes early")
        try:
            if callable(download.check):
                download.check(arrived)
            else:
                require_checksum(arrived, download.check)
        except DAMAGE as error:
            raise ValueError(f"another file came instead: {error}") from error
        with replacing(target) as partial:
            arrived.replace(partial)
