"""`fedthorn check` with its real worker processes."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from fedthorn.experiments import check
from fedthorn.experiments.checking import procedure

DIES_OF_NAN = """
assert os.environ["FLWR_TELEMETRY_ENABLED"] == "0"
def measure(weights):
    print("measuring")
    if np.isnan(weights).any():
        os._exit(7)
    return {"error": float(np.abs(weights - 1).mean())}
"""
HANGS = """
def measure(weights):
    while np.isnan(weights).any():
        time.sleep(1)
    return {"error": 1}
"""


def command(project, *flags):
    return [sys.executable, "-m", "fedthorn", "check", project, *flags]


def test_the_gate_exits_with_3_and_the_command_keeps_flower_offline(toy, tmp_path):
    flags = [
        "--attack",
        "offline",
        "--attack",
        "nan",
        "--defense",
        "project",
        "--fail-above",
        "0.1",
    ]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("FLWR_")}
    project, out = toy(DIES_OF_NAN), tmp_path / "out"
    done = subprocess.run(
        command(project, *flags, "--out", out), env=environment, capture_output=True, text=True
    )
    assert done.returncode == 3, done.stderr
    assert "failed: nan crashes it" in done.stderr
    assert "1 of 2 faults and attacks harms this project" in done.stdout
    findings = json.loads((out / "summary.json").read_text())["findings"]
    assert [each["score"] for each in findings] == pytest.approx([0.125, 0.125, None])
    assert findings[-1]["detail"] == "its process ended with status 7"
    assert "measuring" in (out / "logs" / findings[0]["log"]).read_text()
    assert sorted(each.name for each in project.iterdir()) == ["pyproject.toml", "toy.py"]


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_play_that_hangs_is_ended_and_the_rest_go_on(toy, tmp_path, monkeypatch, jobs):
    monkeypatch.setattr(procedure, "GRACE_SECONDS", 5)
    monkeypatch.setattr(procedure, "PATIENCE", 0)
    before = psutil.Process().children()
    folder = check(toy(HANGS), attack="nan", defense="median", jobs=jobs, out=tmp_path / "out")
    findings = folder.summary["findings"]
    assert [each["outcome"] for each in findings] == ["held", "held", "crashed", "held"]
    assert "still running after 5 s" in findings[2]["detail"]
    assert psutil.Process().children() == before


@pytest.mark.slow
@pytest.mark.parametrize("signal", [2, 9])
def test_an_ended_check_leaves_no_worker_and_no_copy(toy, tmp_path, signal):
    (temporary := tmp_path / "temporary").mkdir()
    flags = ["--attack", "nan", "--defense", "project", "--out", tmp_path / "out"]
    environment = os.environ | {"TMPDIR": str(temporary)}
    with psutil.Popen(command(toy(HANGS), *flags), env=environment) as parent:
        while not list(tmp_path.glob("out/logs/01-*")):
            assert parent.poll() is None
            time.sleep(0.1)
        (worker,) = parent.children()
        parent.send_signal(signal)
    for _ in range(100):
        if not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE:
            break
        time.sleep(0.1)
    else:
        pytest.fail("the worker lives on")
    assert not list(temporary.glob("fedthorn-*"))
