"""HARBox (Ouyang et al., MobiSys 2021): five activities, from the phones of 120 people."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedthorn.errors import FedthornError, require
from fedthorn.tasks.datasets.sources import decoded, fetch
from fedthorn.tasks.task import Examples, Task
from fedthorn.training.recipe import Recipe

HOME = "https://github.com/xmouyang/FL-Datasets-for-HAR"
NAMES = ("large_scale_HARBox.zip", "large_scale_HARBox")
ACTIVITIES = ("call", "hop", "typing", "walk", "wave")
RECORDING = re.compile(rf"(?:^|/)(\d+)/({'|'.join(ACTIVITIES)})_train\.txt$", re.IGNORECASE)
"""A person's numbered folder, and in it one file for each activity they recorded."""
WINDOW, CHANNELS = 100, 9
TEST_SHARE = 0.2
RECIPES = {"dnn": Recipe(local_epochs=2, batch_size=16, learning_rate=1e-4)}


def harbox(data_dir: Path | None = None) -> Task:
    """Windows of 2 s as 900 readings. The last fifth of each recording is for testing."""
    try:
        path = fetch("harbox", NAMES, None, data_dir)
    except FedthornError as error:
        raise FedthornError(f"{error}; its authors link to it from {HOME}") from None
    files = [path, *sorted(path.rglob("*.txt"))] if path.is_dir() else [path]
    data = decoded("harbox", files, lambda: _read_windows(path))
    x, y, people, test = data["x"], data["y"], data["people"], data["test"]
    train = Examples(x[~test], y[~test], people[~test])
    return Task(train, Examples(x[test], y[test], people[test]), len(ACTIVITIES), RECIPES)


def _read_windows(path: Path) -> dict[str, Tensor]:
    windows, labels, people, test = [], [], [], []
    for match, content in _recordings(path):
        readings = _readings(match.string, content)
        count = len(readings) // WINDOW
        windows.append(readings[: count * WINDOW].reshape(count, WINDOW * CHANNELS))
        labels += [ACTIVITIES.index(match[2].lower())] * count
        people += [int(match[1])] * count
        test += [index >= count - round(TEST_SHARE * count) for index in range(count)]
    require(
        any(test), f"{path} holds too few recordings such as 1/Walk_train.txt: get it from {HOME}"
    )
    columns = {"y": labels, "people": people, "test": test}
    return {"x": torch.cat(windows), **{name: torch.tensor(c) for name, c in columns.items()}}


def _recordings(path: Path) -> Iterator[tuple[re.Match[str], bytes]]:
    if path.is_dir():
        names = [file.relative_to(path).as_posix() for file in path.rglob("*.txt")]
        for match in filter(None, map(RECORDING.search, sorted(names))):
            yield match, (path / match.string).read_bytes()
    else:
        with zipfile.ZipFile(path) as archive:
            for match in filter(None, map(RECORDING.search, sorted(archive.namelist()))):
                yield match, archive.read(match.string)


def _readings(name: str, content: bytes) -> Tensor:
    """A recording's rows without their first column, which is the time."""
    lines = content.decode("utf-8-sig").replace(",", " ").splitlines()
    rows = [line.split()[1:] for line in lines if line.strip()]
    fault = f"HARBox's {name} must have a time and {CHANNELS} finite numbers on every line"
    try:
        readings = np.array(rows, np.float32).reshape(len(rows), CHANNELS)
    except ValueError:
        raise FedthornError(fault) from None
    require(np.isfinite(readings).all(), fault)
    return torch.from_numpy(readings)
