"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017)."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedthorn.tasks.datasets.sources import Download, Source, decoded, fetch_all
from fedthorn.tasks.task import Examples, Task
from fedthorn.training.recipe import Recipe

URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
FILES = {
    "train_x": "train-images-idx3-ubyte.gz",
    "train_y": "train-labels-idx1-ubyte.gz",
    "test_x": "t10k-images-idx3-ubyte.gz",
    "test_y": "t10k-labels-idx1-ubyte.gz",
}
CHECKSUMS = {
    "train_x": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train_y": "md5:25c81989df183df01b3e8a0aad5dffbe",
    "test_x": "md5:bef4ecab320f06d8554ea6380940ec79",
    "test_y": "md5:bb300cfdad3c16e7a12a480ee83cd310",
}
"""These and the address are torchvision's, written out because it is slow to import."""
MEAN, STD = 0.1307, 0.3081
RECIPES = {"alexnet": Recipe(local_epochs=3, batch_size=16, learning_rate=0.01), "mlp": Recipe()}


def fashion_mnist(data_dir: Path | None = None) -> Task:
    sources = [Source([name], Download(URL + name, CHECKSUMS[key])) for key, name in FILES.items()]
    paths = fetch_all("fashion-mnist", sources, data_dir)
    data = decoded(
        "fashion-mnist", paths, lambda: dict(zip(FILES, map(_read_idx, paths), strict=True))
    )
    train = Examples(data["train_x"].unsqueeze(1), data["train_y"].long())
    test = Examples(data["test_x"].unsqueeze(1), data["test_y"].long())
    return Task(train, test, 10, RECIPES, prepare)


def prepare(pixels: Tensor) -> Tensor:
    return pixels.float().sub_(255 * MEAN).mul_(1 / (255 * STD))


def _read_idx(path: Path) -> Tensor:
    """An IDX file: a 4-byte code that ends in the rank, a size per axis, then the bytes."""
    raw = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return torch.tensor(np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape))
