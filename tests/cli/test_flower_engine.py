"""`fedthorn run --engine flower`, with real Ray processes."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch
from safetensors.torch import load_file

from fedthorn.experiments import run
from fedthorn.runs.folder import OutputFolder

SMALL = {"clients": 64, "per-round": 8, "malicious": 24, "rounds": 3, "device": "cpu"}
MARK = "FEDTHORN_TEST_RUN"
"""A variable that every process of one run inherits, however it detaches itself."""
PATIENCE_SECONDS = 300
BROKEN_DEFENSE = """
from fedthorn.aggregation.rules.fedavg import FedAvg

class Broken(FedAvg):
    def aggregate(self, updates):
        raise RuntimeError("this rule is broken")
"""


def processes_of(folder):
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get(MARK) == str(folder)
    ]


@contextmanager
def started(folder, **settings):
    """The command, running in `folder`. Once it has ended, none of its processes may be left."""
    flags = [f"--{name}={value}" for name, value in (SMALL | settings).items()]
    command = ["fedthorn", "run", "--engine=flower", "--out=flower", *flags]
    # Ray would otherwise write its titles over the environment that shows whose a process is.
    environment = os.environ | {MARK: str(folder), "SPT_NOENV": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process:
        try:
            yield process
            wait_until(lambda: not processes_of(folder), seconds=30)
        finally:
            for left in processes_of(folder):
                with suppress(psutil.NoSuchProcess):
                    left.kill()


def wait_until(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.2)


def decisions(folder):
    columns = ("round", "client", "attacking", "flagged", "dropped")
    return [[row[name] for name in columns] for row in folder.rows("clients")]


@pytest.mark.parametrize(
    "settings",
    [
        {"defense": "fedrola-pcsi", "attack": "min-max"},
        pytest.param(
            {"defense": "thorn", "attack": "lie+label-flip", "knowledge": "full"},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {
                "defense": "multi-krum",
                "attack": "stale-model(claims=5, start=2)+swapped-columns",
                "faulty": "middle",
                "size-ratio": 10,
                "feature-shift": 0.2,
                "rare-share": 0.05,
                "local-optimizer": "adam",
            },
            marks=pytest.mark.slow,
        ),
    ],
    ids=lambda settings: settings["defense"],
)
def test_one_seed_gives_both_engines_the_same_run(settings, tmp_path):
    with started(tmp_path, **settings) as process:
        local = run(SMALL | settings, out=tmp_path / "local")
        printed = process.communicate(timeout=PATIENCE_SECONDS)[0]
    assert process.returncode == 0, printed
    flower = OutputFolder(tmp_path / "flower")
    assert decisions(flower) == decisions(local)
    assert {row["flagged"] for row in flower.rows("clients")} == {"0", "1"}
    weights = [load_file(each.path / "model.safetensors") for each in (flower, local)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
    assert flower.report.exists()


@pytest.mark.slow
def test_a_failed_run_exits_with_its_cause(tmp_path):
    (tmp_path / "rules.py").write_text(BROKEN_DEFENSE)
    with started(tmp_path, defense="rules:Broken") as process:
        printed = process.communicate(timeout=PATIENCE_SECONDS)[0]
    assert process.returncode == 1
    assert "this rule is broken" in printed
    assert OutputFolder(tmp_path / "flower").summary["status"] == "failed"


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_stopped_run_leaves_no_process(stop, tmp_path):
    with started(tmp_path, attack="ipm", rounds=10_000) as process:
        wait_until(lambda: process.poll() or OutputFolder(tmp_path / "flower").rows("rounds"))
        assert any("ClientAppActor" in " ".join(each.cmdline()) for each in processes_of(tmp_path))
        process.send_signal(stop)
        printed = process.communicate(timeout=PATIENCE_SECONDS)[0]
    assert process.returncode
    assert "Traceback" not in printed
