"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), from the authors' archives or from Parquet files."""

import io
import tempfile
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedthorn.tasks.datasets.sources import (
    Download,
    Source,
    decoded,
    fetch,
    fetch_all,
    require_checksum,
)
from fedthorn.tasks.task import Examples, Task
from fedthorn.training.recipe import Recipe

URL = "https://www.cs.toronto.edu/~kriz/"
ARCHIVES = {
    "cifar10": ("cifar-10-python.tar.gz", "md5:c58f30108f718f92721af3b95e74349a"),
    "cifar100": ("cifar-100-python.tar.gz", "md5:eb9058c3a382ffc7106e4002c42a8d85"),
}
"""These and the address are torchvision's, written out because it is slow to import."""
SPLITS = ("train", "test")
RECIPES = {
    "vgg11": Recipe(local_epochs=3, batch_size=16, learning_rate=0.01),
    "resnet18": Recipe(local_epochs=3, batch_size=128, learning_rate=0.01),
}
Channels = tuple[float, float, float]


def cifar10(data_dir: Path | None = None) -> Task:
    train, test = _load("cifar10", "label", data_dir)
    prepare = partial(_standardise, mean=(0.4914, 0.4822, 0.4465), std=(0.2023, 0.1994, 0.2010))
    return Task(train, test, 10, RECIPES, prepare)


def cifar100(data_dir: Path | None = None) -> Task:
    train, test = _load("cifar100", "fine_label", data_dir)
    prepare = partial(_standardise, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
    return Task(train, test, 100, {"resnet18": RECIPES["resnet18"]}, prepare)


def _standardise(pixels: Tensor, mean: Channels, std: Channels) -> Tensor:
    centre, spread = _in_pixels(mean, pixels.device), _in_pixels(std, pixels.device)
    return (pixels - centre).div_(spread)


@cache
def _in_pixels(channels: Channels, device: torch.device) -> Tensor:
    return 255 * torch.tensor(channels, device=device).view(3, 1, 1)


def _load(dataset: str, label: str, data_dir: Path | None) -> list[Examples]:
    archive, checksum = ARCHIVES[dataset]
    shards = [f"{split}-?????-of-?????.parquet" for split in SPLITS]
    path = fetch(dataset, [archive, shards[-1]], Download(URL + archive, checksum), data_dir)
    if path.name == archive:
        data = decoded(dataset, [path], lambda: _read_archive(dataset, path))
        return [Examples(data[f"{split}_x"], data[f"{split}_y"]) for split in SPLITS]
    sources = [Source([name.replace("?????-of-?????", "00000-of-00001"), name]) for name in shards]
    found = fetch_all(dataset, sources, path.parent)
    return [_split(dataset, _every_shard(dataset, path), label) for path in found]


def _read_archive(dataset: str, path: Path) -> dict[str, Tensor]:
    require_checksum(path, ARCHIVES[dataset][1])  # it holds pickles, so no other file is opened
    from torchvision import datasets

    with tempfile.TemporaryDirectory() as folder:
        datasets.utils.extract_archive(path, folder)
        kind = datasets.CIFAR10 if dataset == "cifar10" else datasets.CIFAR100
        parts = {split: kind(folder, train=split == "train") for split in SPLITS}
    pixels = {f"{s}_x": torch.from_numpy(p.data).permute(0, 3, 1, 2) for s, p in parts.items()}
    return pixels | {f"{split}_y": torch.tensor(part.targets) for split, part in parts.items()}


def _every_shard(dataset: str, one: Path) -> list[Path]:
    split, _, _, count = one.stem.split("-")
    names = [f"{split}-{index:05}-of-{count}.parquet" for index in range(int(count))]
    return fetch_all(dataset, [Source([name]) for name in names], one.parent)


def _split(dataset: str, shards: Sequence[Path], label: str) -> Examples:
    data = decoded(dataset, shards, lambda: _read_images(shards, label))
    return Examples(data["x"], data["y"])


def _read_images(shards: Sequence[Path], label: str) -> dict[str, Tensor]:
    from PIL import Image
    from pyarrow import parquet

    table = parquet.read_table(list(shards), columns=["img", label]).to_pydict()
    images = [np.asarray(Image.open(io.BytesIO(i["bytes"])).convert("RGB")) for i in table["img"]]
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
    return {"x": pixels, "y": torch.tensor(table[label])}
