"""fedthorn installed elsewhere: from a wheel, from a git URL, and under plain `flwr run`.

Each test installs a PyTorch of its own. uv links it from the user's cache, so only the first run
downloads anything.
"""

import os
import pwd
import re
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer
from packaging.requirements import Requirement
from packaging.version import Version

from benchmarks.check import superlink
from fedthorn.cli import app
from fedthorn.deployment.services import SEARCH_PATH
from fedthorn.runs.folder import OutputFolder
from tests import projects
from tests.cli.support import call

ROOT = Path(__file__).parents[2]
UV = (sys.executable, "-m", "uv")
ATTACK = "sign-flip(scale=20)"
COMMANDS = (
    "list",
    f"check convnet --attack {ATTACK},label-flip --defense fedavg --out checked",
    "run --rounds 2 --attack min-max --clients 16 --engine flower --out flower",
    "report flower",
    "sweep arena-quick --defense median --attack ipm --rounds 2 --seeds 1 --serial --out sweep",
    "suite --only reversed-2-of-20 --seeds 1 --workers 1 --out suite",
    "audit --local-steps 1 --rounds 8 --trials 2 --effort 0.1 --no-mitigate --out audit",
    "deploy init",
    "deploy add",
    "privacy show privacy-account.json",
    "run --task wards:task --clients 2 --client-rows 3 --rounds 1 --sends gradient --record seen",
    "reconstruct seen --out found",
)
STUDY = "study encoding --datasets german --seeds 1 --effort 0.01"


@pytest.fixture
def environment(tmp_path):
    """One that does not lead to this checkout, with the uv cache that the tests' HOME hides."""
    cache = Path(pwd.getpwuid(os.getuid()).pw_dir, ".cache", "uv")
    variables = {"UV_CACHE_DIR": str(cache), **os.environ}
    variables.pop("PYTHONPATH", None)
    yield variables
    for name in ("clean", "flwr"):  # gigabytes, which pytest would keep
        shutil.rmtree(tmp_path / name, ignore_errors=True)


def install(*requirements, cwd, env):
    """Into a new virtual environment, which becomes the only one on the path of `env`."""
    call(*UV, "venv", "--python", sys.executable, "clean", cwd=cwd, env=env)
    call(*UV, "pip", "install", "--python", "clean/bin/python", *requirements, cwd=cwd, env=env)
    env["PATH"] = f"{cwd / 'clean/bin'}{os.pathsep}{os.defpath}"


def try_every_command(cwd, env):
    """A study needs real data."""
    for name in ("wards.py", "privacy-account-0.2.0/privacy-account.json"):
        shutil.copy(ROOT / "tests/fixtures" / name, cwd)
    projects.swapped("convnet", cwd)
    data = os.environ.get("FEDTHORN_DATA_DIR")
    for line in [*COMMANDS, *([f"{STUDY} --data-dir {data} --out study"] if data else [])]:
        call("fedthorn", *line.split(), cwd=cwd, env=env)
        if out := line.partition("--out ")[2]:
            assert OutputFolder(cwd / out).report.exists(), line
    findings = OutputFolder(cwd / "checked").summary["findings"]
    scores = {(each["defense"], each["attack"]): each["score"] for each in findings}
    assert scores["project", ATTACK] > 0.8 > scores["fedavg", ATTACK]


def try_a_deployment(cwd, env):
    def deploy(line):
        return call("fedthorn", "deploy", *line.split(), cwd=cwd, env=env)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    deploy(f"init trial --sites 1 --colluders 1 --port {port}")
    command = ["fedthorn", "deploy", "up", "trial", "--profile", "malicious"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=cwd, env=env) as runner:
        try:
            assert runner.stdout.readline().startswith("Up:")
            assert "site-0" in deploy("status --folder trial")
            deploy("run --folder trial --attack ipm --rounds 1 --out deployed")
        finally:
            runner.terminate()
    assert OutputFolder(cwd / "deployed").summary["dropped"] == 0


def test_no_command_is_left_out_of_the_clean_installs():
    tried = {line.split()[0] for line in (*COMMANDS, STUDY)}
    assert tried == set(typer.main.get_command(app).commands)


@pytest.mark.slow
def test_the_wheel_runs_every_command_at_the_lowest_versions(environment, tmp_path):
    there = {"cwd": tmp_path, "env": environment}
    call(*UV, "build", "--wheel", "--out-dir", tmp_path, ROOT, **there)
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    floors = [line.replace(">=", "==") for line in declared]
    install(*floors, *tmp_path.glob("*.whl"), **there)
    try_every_command(**there)
    versions = OutputFolder(tmp_path / "checked").versions
    pins = {each.name: each.specifier for each in map(Requirement, floors)}
    assert all(Version(versions[name]) in pins[name] for name in ("numpy", "torch"))


@pytest.mark.slow
def test_a_git_url_runs_every_command_at_the_latest_versions(environment, tmp_path):
    """The repository is a copy, so that it holds changes that are not yet committed here."""
    there, copy = {"cwd": tmp_path, "env": environment}, tmp_path / "repository"
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    call("git", "init", copy)
    call(*git, "--work-tree", ROOT, "add", "fedthorn", "LICENSE", "README.md", "pyproject.toml")
    call(*git, "commit", "--message", "Copy")
    install(f"git+{copy.as_uri()}", **there)
    shutil.rmtree(copy)
    try_every_command(**there)
    if nginx := shutil.which("nginx", path=SEARCH_PATH):
        environment["PATH"] += f"{os.pathsep}{Path(nginx).parent}"
        try_a_deployment(**there)


@pytest.mark.slow
def test_the_manuals_dependency_line_serves_plain_flwr_run(environment, tmp_path):
    (line,) = re.findall(r'"fedthorn @ .*?"', (ROOT / "docs/install.md").read_text("utf-8"))
    line = line.replace("file:///path/to/fedthorn", ROOT.as_uri())
    project = projects.swapped(
        "convnet", tmp_path, f"enforce=False, out={str(tmp_path / 'seen')!r}"
    )
    manifest = project / "pyproject.toml"
    manifest.write_text(manifest.read_text().replace('"torch"', f'"torch==2.6.0", {line}'))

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
    assert folder.versions["torch"].startswith("2.6.0")
    assert len(folder.rows("clients")) == 40
    assert folder.report.exists()
