"""A run that is too large is refused before it has a folder, with the setting to lower."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from fedthorn.aggregation.rules.fedavg import FedAvg
from fedthorn.core import memory
from fedthorn.errors import FedthornError
from fedthorn.experiments import run, sweep
from fedthorn.federation import limits
from fedthorn.runs.folder import OutputFolder

WHOLE_BATCH = {"clients": 1, "batch_size": 2000, "task": "digits"}
TOO_LARGE = {
    # 4 bytes × (65·4000 + 4001·10) weights × 400 clients = 480 MB.
    "needs about 4[89]. MB.*lower per-round": {
        "model": "mlp(hidden=4000)",
        "clients": 400,
        "per_round": 400,
        "partition": "iid",
    },
    "100 MB is available: lower local-epochs": {"local_epochs": 100_000},
    "lower batch-size": {"model": "mlp(hidden=20000)", **WHOLE_BATCH},
    "1,000,000,000 steps a round.*lower local-epochs": {"local_epochs": 10**9, **WHOLE_BATCH},
}


@pytest.fixture
def small_machine(monkeypatch):
    for module in (memory, limits):
        monkeypatch.setattr(module, "available_bytes", lambda device: 100e6)


@pytest.mark.parametrize("start", [run, sweep])
@pytest.mark.parametrize(("message", "settings"), TOO_LARGE.items())
def test_the_largest_need_names_its_setting(tmp_path, small_machine, start, message, settings):
    with pytest.raises(FedthornError, match=message):
        start(out=tmp_path / "out", device="cpu", **settings)
    assert not (tmp_path / "out").exists()


def test_a_network_is_stopped_at_its_first_layer_too_many(small_machine):
    built = []
    refused = pytest.raises(FedthornError, match="training wide needs about 128 MB")
    with refused, limits.bounded_network("wide", torch.device("cpu")):
        for _ in range(9):
            built.append(nn.Linear(2000, 2000, bias=False))  # 16 MB, and four copies of it
    assert len(built) == 1
    nn.Linear(4000, 2000)  # outside the block, nothing is counted


def test_a_layer_that_no_machine_could_hold_is_refused():
    refused = pytest.raises(FedthornError, match="choose a smaller model")
    with refused, limits.bounded_network("vast", torch.device("cpu")):
        nn.Linear(10**9, 10**9)


def test_an_allocation_that_fails_all_the_same_leaves_a_run_to_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(FedAvg, "aggregate", lambda self, updates: torch.empty(10**18))
    with pytest.raises(FedthornError, match="round 1 ran out of memory: lower per-round"):
        run(defense="fedavg", clients=4, rounds=1, out=tmp_path)
    assert OutputFolder(tmp_path).summary["status"] == "failed"
    monkeypatch.undo()
    assert run(out=tmp_path, resume=True).finished


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--model 'mlp(hidden=10000-10000)'", "--local-epochs 1000000000"]
)
def test_the_command_refuses_in_one_line_under_a_cap(tmp_path, flags):
    capped = f'ulimit -d 1500000 -t 30; exec "$0" -m fedthorn run --device cpu {flags}'
    command = ["bash", "-c", capped, sys.executable]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n"), list(tmp_path.iterdir())) == (1, 1, [])
    assert done.stderr.endswith(("smaller model\n", "raise batch-size\n"))
