"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), from Parquet files as Hugging Face serves them."""

import io
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedthorn.tasks.datasets.sources import Source, decoded, fetch_all
from fedthorn.tasks.task import Examples, Task
from fedthorn.training.recipe import Recipe

URL = "https://huggingface.co/datasets/uoft-cs/"
SPLITS = ("train", "test")
RECIPES = {
    "vgg11": Recipe(local_epochs=3, batch_size=16, learning_rate=0.01),
    "resnet18": Recipe(local_epochs=3, batch_size=128, learning_rate=0.01),
}
Channels = tuple[float, float, float]


def cifar10(data_dir: Path | None = None) -> Task:
    train, test = _load("cifar10", "plain_text", "label", data_dir)
    prepare = partial(_standardise, mean=(0.4914, 0.4822, 0.4465), std=(0.2023, 0.1994, 0.2010))
    return Task(train, test, 10, RECIPES, prepare)


def cifar100(data_dir: Path | None = None) -> Task:
    train, test = _load("cifar100", "cifar100", "fine_label", data_dir)
    prepare = partial(_standardise, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
    return Task(train, test, 100, {"resnet18": RECIPES["resnet18"]}, prepare)


def _standardise(pixels: Tensor, mean: Channels, std: Channels) -> Tensor:
    centre, spread = _in_pixels(mean, pixels.device), _in_pixels(std, pixels.device)
    return (pixels - centre).div_(spread)


@cache
def _in_pixels(channels: Channels, device: torch.device) -> Tensor:
    return 255 * torch.tensor(channels, device=device).view(3, 1, 1)


def _load(dataset: str, subset: str, label: str, data_dir: Path | None) -> list[Examples]:
    sources = []
    for split in SPLITS:
        name = f"{split}-00000-of-00001.parquet"
        url = f"{URL}{dataset}/resolve/main/{subset}/{name}"
        sources.append(Source([name, f"{split}-?????-of-?????.parquet"], url))
    found = fetch_all(dataset, sources, data_dir)
    return [_split(dataset, _every_shard(dataset, path), label) for path in found]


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
