"""scikit-learn's bundled 8×8 handwritten digits (Alpaydin and Kaynak): the offline default."""

import importlib.metadata

import numpy as np
import torch

from fedthorn.tasks.task import Examples, Task
from fedthorn.training.recipe import Recipe

FILE = "sklearn/datasets/data/digits.csv.gz"
LARGEST_PIXEL = 16
TEST_EVERY = 5


def digits() -> Task:
    # The file is read directly because importing scikit-learn takes longer than a whole run.
    package = importlib.metadata.distribution("scikit-learn")
    rows = torch.from_numpy(np.loadtxt(str(package.locate_file(FILE)), delimiter=","))
    x = rows[:, :-1].float().view(-1, 1, 8, 8) / LARGEST_PIXEL * 2 - 1
    y = rows[:, -1].long()
    test = torch.arange(len(y)) % TEST_EVERY == 0
    recipe = Recipe(local_epochs=3, batch_size=8, learning_rate=0.05, lr_decay=0.99)
    return Task(Examples(x[~test], y[~test]), Examples(x[test], y[test]), 10, {"mlp": recipe})
