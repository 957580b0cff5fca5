"""HAPT (Reyes-Ortiz et al., 2015): six activities, from the phones of 30 people."""

import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedthorn.tasks.datasets.sources import Download, decoded, fetch
from fedthorn.tasks.task import Examples, Task
from fedthorn.training.recipe import Recipe

NAME = "smartphone+based+recognition+of+human+activities+and+postural+transitions.zip"
DOWNLOAD = Download(
    f"https://archive.ics.uci.edu/static/public/341/{NAME}",
    "sha256:4ac4ae064227c07045a99551876b54d204837e995e298b6488559e209b3deb09",
)
ACTIVITIES = 6
"""The labels above this are transitions between postures, which are left out."""
TEST_SUBJECTS = (2, 4, 9, 10, 12, 13, 18, 20, 24)
"""The authors' split. Windows overlap, so a random one would leak test rows into training."""
WINDOW, STRIDE = 128, 64
FREQUENCIES = 32
"""The lowest Fourier coefficients that are kept: up to 12.5 Hz."""
NOISE_FLOOR = 0.01
RECIPES = {"mlp": Recipe(local_epochs=3, batch_size=16, learning_rate=0.05)}


def hapt(data_dir: Path | None = None, raw: bool = False) -> Task:
    """Windows of 2.56 s as spectral features or, with `raw`, as 6 × 128 sensor readings."""
    path = fetch("uci_hapt", ["hapt.zip", "hapt_raw.zip", NAME], DOWNLOAD, data_dir)
    data = decoded("hapt", [path], lambda: _read_windows(path))
    x, y, subjects = data["x"] if raw else _features(data["x"]), data["y"], data["subjects"]
    test = torch.isin(subjects, torch.tensor(TEST_SUBJECTS))
    x = (x - x[~test].mean(0)) / x[~test].std(0)
    train = Examples(x[~test], y[~test], subjects[~test])
    return Task(train, Examples(x[test], y[test], subjects[test]), ACTIVITIES, RECIPES)


def _features(windows: Tensor) -> Tensor:
    """Each channel's mean and log spectrum, and the correlation of each pair of channels."""
    means = windows.mean(2, keepdim=True)
    spectra = torch.fft.rfft(windows)[..., 1 : FREQUENCIES + 1].abs().add(NOISE_FLOOR).log()
    directions = torch.nn.functional.normalize(windows - means, dim=2)
    first, second = torch.triu_indices(windows.shape[1], windows.shape[1], offset=1)
    correlations = (directions @ directions.mT)[:, first, second]
    return torch.cat([means.flatten(1), spectra.flatten(1), correlations], dim=1)


def _read_windows(path: Path) -> dict[str, Tensor]:
    windows, labels, subjects = [], [], []
    with zipfile.ZipFile(path) as archive:
        members = {Path(name).name: name for name in archive.namelist()}

        def table(name: str) -> Tensor:
            return torch.from_numpy(np.loadtxt(archive.open(members[name]), np.float32, ndmin=2))

        recordings = {}
        for experiment, subject, activity, first, last in table("labels.txt").long().tolist():
            if experiment not in recordings:
                name = f"exp{experiment:02}_user{subject:02}.txt"
                recordings[experiment] = torch.cat([table(f"acc_{name}"), table(f"gyro_{name}")], 1)
            segment = recordings[experiment][first - 1 : last]
            if activity <= ACTIVITIES and len(segment) >= WINDOW:
                windows.append(segment.unfold(0, WINDOW, STRIDE))
                labels += [activity - 1] * len(windows[-1])
                subjects += [subject] * len(windows[-1])
    return {"x": torch.cat(windows), "y": torch.tensor(labels), "subjects": torch.tensor(subjects)}
