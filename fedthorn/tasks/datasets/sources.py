"""Finds a dataset's files, downloads them if need be, and keeps what was decoded from them."""

import hashlib
import http.client
import logging
import os
import shutil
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
DAMAGE = (OSError, EOFError, LookupError, ValueError, zipfile.BadZipFile, zlib.error)


class Source(NamedTuple):
    """A file: the names or glob patterns it may go by, and where to download it."""

    names: Sequence[str]
    url: str | None = None


def fetch(dataset: str, names: Sequence[str], url: str | None, data_dir: Path | None) -> Path:
    """`fetch_all` for a dataset of one file."""
    return fetch_all(dataset, [Source(names, url)], data_dir)[0]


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
        files = [names[0] + (f" (from {url})" if url else "") for names, url in missing]
        return f"put {', '.join(files)} in {folder}"

    paths = []
    for source in sources:
        path = find(source)
        if path is None:
            if data_dir is not None or source.url is None:
                raise FedthornError(f"{dataset} is missing a file: {advice()}")
            path = folder / source.names[0]
            try:
                _download(source.url, path)
            except (OSError, http.client.HTTPException) as error:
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


def _download(url: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT) as response,
        replacing(target) as partial,
        partial.open("wb") as file,
    ):
        shutil.copyfileobj(response, file)
        if response.length:
            raise ConnectionError(f"the transfer ended {response.length} bytes early")
