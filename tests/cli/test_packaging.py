"""The three ways in which the code leaves the checkout: Flower's bundle, a wheel and a git URL."""

import json
import os
import pwd
import shutil
import socket
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from fedthorn.deployment.services import SEARCH_PATH
from fedthorn.experiments import run
from fedthorn.runs.folder import OutputFolder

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
COMMANDS = (
    "list",
    "run --rounds 2 --attack min-max --out local",
    "run --rounds 2 --attack min-max --clients 16 --engine flower --out flower",
    "report flower",
    "sweep arena-quick --defense median --attack ipm --rounds 2 --seeds 1 --serial --out sweep",
    "audit --trials 2 --no-mitigate --out audit",
    "deploy init",
    "deploy add",
    "run --task wards:task --clients 2 --client-rows 3 --rounds 1 --sends gradient --record seen",
    "reconstruct seen --out found",
)
STUDY = "study encoding --datasets german --seeds 1 --effort 0.01"


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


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


def as_wheel(checkout, pip):
    pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", checkout.parent, checkout)
    return next(checkout.parent.glob("*.whl"))


def as_git_url(checkout, pip):
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--message", "Copy"]):
        call(*git, *step)
    return f"git+{checkout.as_uri()}"


def try_every_command(clean, elsewhere):
    """With nothing but the environment `clean`. A study needs real data, and a proxy nginx."""
    environment = os.environ | {"PATH": f"{clean / 'bin'}{os.pathsep}{os.defpath}"}
    environment.pop("PYTHONPATH", None)
    program, there = clean / "bin/fedthorn", {"cwd": elsewhere, "env": environment}
    shutil.copy(ROOT / "tests/fixtures/wards.py", elsewhere)

    def fedthorn(line):
        return call(program, *line.split(), **there)

    for line in COMMANDS:
        fedthorn(line)
    expected = {"local", "flower", "sweep", "audit", "found"}
    if data := os.environ.get("FEDTHORN_DATA_DIR"):
        fedthorn(f"{STUDY} --data-dir {data} --out study")
        expected.add("study")
    if shutil.which("nginx", path=SEARCH_PATH):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        fedthorn(f"deploy init trial --sites 1 --colluders 1 --port {port}")
        command = [program, "deploy", "up", "trial", "--profile", "malicious"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **there) as runner:
            try:
                assert runner.stdout.readline().startswith("Up:")
                assert "site-0" in fedthorn("deploy status --folder trial")
                fedthorn("deploy run --folder trial --attack ipm --rounds 1 --out deployed")
            finally:
                runner.terminate()
        assert OutputFolder(elsewhere / "deployed").summary["dropped"] == 0
        expected.add("deployed")
    assert {report.parent.name for report in elsewhere.glob("*/report.html")} == expected


@pytest.mark.slow
@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_a_clean_install_runs_outside_the_checkout(package, checkout, tmp_path):
    def pip(python, *arguments):
        """With the user's own pip config and cache, which the tests' HOME hides."""
        home = pwd.getpwuid(os.getuid()).pw_dir
        call(python, "-m", "pip", *arguments, env=os.environ | {"HOME": home})

    clean, elsewhere = tmp_path / "clean", tmp_path / "elsewhere"
    elsewhere.mkdir()
    try:
        venv.create(clean, with_pip=True)
        pip(clean / "bin/python", "install", "--no-compile", package(checkout, pip))
        shutil.rmtree(checkout)
        try_every_command(clean, elsewhere)
    finally:
        shutil.rmtree(clean)  # gigabytes, which pytest would keep
