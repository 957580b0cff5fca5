"""The process in which the flower engine runs."""

from types import SimpleNamespace

import pytest
import torch

from fedthorn.errors import FedthornError
from fedthorn.experiments import run
from fedthorn.experiments.launch import simulation


@pytest.mark.parametrize(
    ("device", "workers", "share"), [("cpu", 12, 0), ("cuda", 12, 1 / 6), ("cuda:1", 8, 0)]
)
def test_workers_on_twelve_cores_and_two_gpus(device, workers, share, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 12)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    settings = SimpleNamespace(round_size=32)
    pool = simulation._pool(SimpleNamespace(device=torch.device(device), settings=settings))
    assert (pool["init_args"]["num_cpus"], pool["client_resources"]["num_gpus"]) == (workers, share)


@pytest.mark.slow
def test_a_ray_that_cannot_start_ends_the_run_with_its_cause(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / ("long" * 30)))
    with pytest.raises(FedthornError, match="path length"):
        run(engine="flower", clients=2, rounds=1, out=tmp_path / "run")
