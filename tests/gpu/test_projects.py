"""Flower projects whose clients share a GPU, under `flwr run` and in a check."""

import subprocess

import pytest

from fedthorn.experiments import check
from fedthorn.runs.folder import OutputFolder
from tests import projects
from tests.cli.test_packaging import flwr_run

QUARTERS = (
    "num-supernodes=10 client-resources-num-cpus=1 client-resources-num-gpus=0.25 "
    "init-args-num-cpus=4"
)


def moved(project, device):
    """The convolutional project, with its network and its batches on the device."""
    task = project / "convnet" / "task.py"
    text = task.read_text().replace("10))", f"10)).to({device!r})")
    batch = f"poisonable(images.to({device!r}), labels.to({device!r}))"
    task.write_text(text.replace("poisonable(images, labels)", batch))
    return project


@pytest.mark.slow
def test_a_swapped_project_trains_on_quarters_of_a_gpu(gpu, flwr_environment, tmp_path):
    out = tmp_path / "record"
    project = moved(projects.swapped("convnet", tmp_path, f"out={str(out)!r}"), gpu)
    command = ["flwr", "run", project, "--stream", "--federation-config", QUARTERS]
    log = subprocess.check_output(command, env=flwr_environment, text=True, timeout=600)
    assert "round 4: accuracy" in log, log
    rows = OutputFolder(out).rows("clients")
    assert [row["dropped"] for row in rows] == ["0"] * 40


@pytest.mark.slow
def test_colluders_train_on_quarters_of_a_gpu(gpu, flwr_environment, tmp_path):
    settings = {"attack": "min-max", "clients": 16, "rounds": 2, "device": gpu}
    settings["out"] = str(tmp_path)
    folder = flwr_run(flwr_environment, settings, "--federation-config", QUARTERS)
    assert folder.summary["dropped"] == 0
    assert [row["attackers_judged"] for row in folder.rows("rounds")] == ["4", "4"]


def test_a_check_finds_what_the_cpus_does(gpu, tmp_path):
    def scores(device):
        project = moved(projects.copied("convnet", tmp_path / device), device)
        attacks = ["sign-flip(scale=20)", "label-flip", "badnets"]
        settings = {"malicious": 1, "run_config": "num-server-rounds=2"}
        folder = check(project, attack=attacks, out=tmp_path / device / "out", **settings)
        return {(f["defense"], f["attack"]): f["score"] for f in folder.summary["findings"]}

    found = scores(gpu)
    assert None not in found.values()
    assert found == pytest.approx(scores("cpu"), abs=0.05)
