"""fedthorn beside a user's project: at the lowest versions declared, and under plain `flwr run`.

Each test downloads a PyTorch of its own. Set UV_CACHE_DIR to keep it for the next time.
"""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from benchmarks.check import superlink
from fedthorn.runs.folder import OutputFolder
from tests import projects

ROOT = Path(__file__).parents[2]
ATTACK = "sign-flip(scale=20)"

pytestmark = pytest.mark.slow


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def environment(tmp_path):
    """One that does not lead to this checkout."""
    variables = {"UV_CACHE_DIR": str(tmp_path / "cache"), **os.environ}
    variables.pop("PYTHONPATH", None)
    yield variables
    for name in ("cache", "clean", "flwr"):  # gigabytes, which pytest would keep
        shutil.rmtree(tmp_path / name, ignore_errors=True)


def test_the_wheel_serves_a_project_at_the_lowest_versions(environment, tmp_path):
    there = {"cwd": tmp_path, "env": environment}
    uv, python = (sys.executable, "-m", "uv"), tmp_path / "clean/bin/python"
    call(*uv, "build", "--wheel", "--out-dir", tmp_path, ROOT, **there)
    call(*uv, "venv", "--python", sys.executable, "clean", **there)
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    floors = [line.replace(">=", "==") for line in declared]
    call(*uv, "pip", "install", "--python", python, *floors, *tmp_path.glob("*.whl"), **there)

    project = projects.swapped("convnet", tmp_path)
    flags = ("--attack", f"{ATTACK},label-flip", "--defense", "fedavg", "--out", "checked")
    call(python, "-m", "fedthorn", "check", project, *flags, **there)
    call(python, "-m", "fedthorn", "run", "--rounds", "2", "--attack", "min-max", **there)
    call(python, "-m", "fedthorn", "audit", "--trials", "2", "--no-mitigate", **there)

    folder = OutputFolder(tmp_path / "checked")
    scores = {(f["defense"], f["attack"]): f["score"] for f in folder.summary["findings"]}
    assert scores["project", ATTACK] > 0.8 > scores["fedavg", ATTACK]
    pins = {each.name: each.specifier for each in map(Requirement, floors)}
    assert all(Version(folder.versions[name]) in pins[name] for name in ("numpy", "torch"))


def test_the_manuals_dependency_line_serves_plain_flwr_run(environment, tmp_path):
    (line,) = re.findall(r'"fedthorn @ .*?"', (ROOT / "docs/install.md").read_text("utf-8"))
    line = line.replace("file:///path/to/fedthorn", ROOT.as_uri())
    project = projects.swapped(
        "convnet", tmp_path, f"enforce=False, out={str(tmp_path / 'seen')!r}"
    )
    manifest = project / "pyproject.toml"
    manifest.write_text(manifest.read_text().replace('"torch"', f'"torch==2.8.0", {line}'))

    del environment["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"]
    (home := tmp_path / "flwr").mkdir()
    federation = "num-supernodes=10 client-resources-num-cpus=1 init-args-num-cpus=1"
    with superlink(home, environment):
        log = call(
            "flwr", "run", project, "--stream", "--federation-config", federation, env=environment
        )

    assert "fedthorn==" in log, log
    assert re.search(r"round 4: accuracy 0\.[89]", log), log
    folder = OutputFolder(tmp_path / "seen")
    assert folder.versions["torch"].startswith("2.8.0")
    assert len(folder.rows("clients")) == 40
    assert folder.report.exists()
