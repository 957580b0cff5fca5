"""Fashion-MNIST as five two-way tasks, each of which only a few owners have."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, one_hot

from fedthorn.errors import require
from fedthorn.tasks.datasets.fashion_mnist import fashion_mnist, prepare
from fedthorn.tasks.task import Examples, Task
from fedthorn.training.recipe import Recipe

PAIRS = ((0, 6), (2, 4), (1, 3), (5, 7), (8, 9))
"""T-shirt or shirt, pullover or coat, trousers or dress, sandal or sneaker, bag or boot."""
RECIPES = {"heads": Recipe(learning_rate=0.05, momentum=0.5, weight_decay=0.0)}


def fashion_pairs(owners_per_task: int = 3, data_dir: Path | None = None) -> Task:
    """An input is an image at half its resolution, flattened, and then its task, one-hot."""
    require(owners_per_task > 0, f"owners-per-task must be at least 1, not {owners_per_task}")
    images = fashion_mnist(data_dir)
    train, test = (_paired(each, owners_per_task) for each in (images.train, images.test))
    return Task(train, test, 2, RECIPES)


def _paired(images: Examples, owners_per_task: int) -> Examples:
    place: Tensor = torch.tensor(PAIRS).flatten().argsort()[images.y]
    task, label = place // 2, place % 2
    pixels = avg_pool2d(prepare(images.x), 2).flatten(1)
    owners = task * owners_per_task + torch.arange(len(task)) % owners_per_task
    return Examples(torch.cat([pixels, one_hot(task, len(PAIRS))], dim=1), label, owners)
