"""The Dockerfile, checked without a Docker engine."""

import os
import pwd
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from fedthorn.core.requirements import TESTED_FLOWER

ROOT = Path(__file__).parents[2]


def steps(instruction):
    lines = (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [line.partition(" ")[2] for line in lines if line.startswith(f"{instruction} ")]


def test_only_the_packages_source_can_enter_the_image():
    rules = [rule for rule in (ROOT / ".dockerignore").read_text().splitlines() if rule[0] != "#"]
    let_in = {rule.removeprefix("!") for rule in rules if rule.startswith("!")}
    assert rules[0] == "*"
    assert let_in == {"LICENSE", "README.md", "fedthorn", "pyproject.toml"}
    assert let_in == {source for step in steps("COPY") for source in step.split()[:-1]}


def test_the_image_does_not_run_as_root():
    assert steps("USER") == ["1000"]


def test_the_image_has_the_tested_flower_and_torchvision_from_pytorchs_own_index():
    assert any(f'"flwr=={TESTED_FLOWER}.*"' in step for step in steps("RUN"))
    assert any("TORCH_INDEX" in step and "torchvision" in step for step in steps("RUN"))


@pytest.mark.slow
def test_its_copy_and_pip_steps_give_a_working_install(tmp_path):
    source, python = tmp_path / "source", tmp_path / "python"
    source.mkdir()
    for name in (name for step in steps("COPY") for name in step.split()[:-1]):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    venv.create(python, with_pip=True)
    # With our own packages in view, pip builds only fedthorn. Clean installs have other tests.
    (packages,) = python.glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
    path = {"PATH": f"{python / 'bin'}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    # The user's own pip config, and PyPI's PyTorch as in the GPU image, so that a mirror will do.
    for_pip = {**os.environ, **path, "HOME": pwd.getpwuid(os.getuid()).pw_dir, "TORCH_INDEX": ""}
    for step in steps("RUN"):
        if step.startswith("pip "):
            subprocess.run(
                step.replace("/source", str(source)), shell=True, env=for_pip, check=True
            )

    assert (packages / "fedthorn").is_dir()
    for command in ("fedthorn deploy init", "fedthorn run --rounds 1"):
        subprocess.run(command, shell=True, cwd=tmp_path, env={**os.environ, **path}, check=True)
    assert (tmp_path / "deployment/site-2/docker-compose.yml").exists()
