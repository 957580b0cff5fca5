"""The checkout as a Flower app: its bundle, and `flwr run .`."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

from fedthorn.experiments import run
from fedthorn.runs.folder import OutputFolder
from tests.cli.support import call

ROOT = Path(__file__).parents[2]
TOP_FILES = (".gitignore", "LICENSE", "README.md", "pyproject.toml")
PRIVATE_FILES = (
    "runs/1/summary.json",
    "results/settings.json",
    "captures/schema.json",
    "deployment/site-1/node.toml",
    "fedthorn/runs/20260101-run/summary.json",
    "notes.md",
    "scratch.py",
)


@pytest.fixture
def checkout(tmp_path):
    """A copy of what a build reads."""
    copy = tmp_path / "checkout"
    unwanted = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "fedthorn", copy / "fedthorn", ignore=unwanted)
    for name in TOP_FILES:
        shutil.copy(ROOT / name, copy)
    return copy


def test_the_bundle_holds_the_source_and_templates_and_nothing_private(checkout, tmp_path):
    wanted = [*checkout.glob("fedthorn/**/*.py"), *checkout.glob("fedthorn/report/templates/*")]
    for name in PRIVATE_FILES:
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text("{}")
    call("flwr", "build", "--app", checkout, cwd=tmp_path)
    (bundle,) = tmp_path.glob("*.fab")
    held = set(zipfile.ZipFile(bundle).namelist())
    source = {path.relative_to(checkout).as_posix() for path in wanted}
    assert held == {*source, ".info/CONTENT", "LICENSE", "README.md", "pyproject.toml"}


def flwr_run(environment, settings, *flags):
    """`flwr run .`, which exits with 0 whatever becomes of the run."""
    config = " ".join(f"{name}={json.dumps(value)}" for name, value in settings.items())
    command = ["flwr", "run", ".", "--stream", "--run-config", config, *flags]
    log = call(*command, cwd=ROOT, env=environment)
    folder = OutputFolder(Path(settings["out"]))
    assert f"Report: {folder.report}" in log, log
    assert folder.summary["status"] == "completed"
    return folder


@pytest.mark.slow
def test_flwr_run_colludes_on_flowers_two_nodes_and_one_worker(flwr_environment, tmp_path):
    settings = {"attack": "min-max", "clients": 16, "rounds": 2, "out": str(tmp_path)}
    folder = flwr_run(flwr_environment, settings, "--federation-config", "init-args-num-cpus=2")
    assert folder.summary["dropped"] == 0
    assert [row["attackers_judged"] for row in folder.rows("rounds")] == ["4", "4"]


@pytest.mark.slow
def test_fedrola_withstands_min_max_under_flwr_run(flwr_environment, data_dir, tmp_path):
    settings = {
        "task": "fashion-mnist",
        "model": "mlp",
        "attack": "min-max",
        "rounds": 20,
        "data-dir": str(data_dir),
    }
    summary = flwr_run(
        flwr_environment,
        settings | {"defense": "fedrola-pcsi", "out": str(tmp_path / "flower")},
        "--federation-config",
        "num-supernodes=128 client-resources-num-cpus=1",
    ).summary
    oracle = run(settings, defense="oracle", out=tmp_path / "oracle").summary
    assert summary["tpr"] >= 0.93
    assert summary["fpr"] <= 0.06
    assert summary["settled_accuracy"] >= oracle["settled_accuracy"] - 0.01
