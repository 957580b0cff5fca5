"""Projects of six common shapes: each can be checked, takes the swap, and keeps a record."""

import pkgutil
import sys

import pytest
import torch
from flwr.app import Context, RecordDict
from pytest import approx

from fedthorn.experiments.checking.project import Project
from fedthorn.experiments.checking.stage import flower
from fedthorn.experiments.checking.stage.apps import modules_from
from fedthorn.runs.folder import OutputFolder
from tests import projects
from tests.flower_grid import LocalGrid

ATTACK = "sign-flip(scale=20)"
each_project = pytest.mark.parametrize("name", projects.NAMES)


@each_project
def test_a_check_foretells_what_the_swap_does(name, check, tmp_path):
    short = {"attack": ATTACK, "malicious": 1, "run_config": "num-server-rounds=3"}
    before = check(projects.FOLDER / name, **short)
    after = check(projects.swapped(name, tmp_path), defense="project", **short)
    assert before.summary["strategy"] == "FedAvg"
    assert before.found["project", ATTACK]["outcome"] != "held"
    assert (
        before.found["thorn", ATTACK]["harm"] < (before.found["project", ATTACK]["harm"] or 9) / 3
    )
    for attack in ("none", ATTACK):
        foretold = before.found["thorn", attack]["score"]
        assert after.found["project", attack]["score"] == approx(foretold, abs=0.01)


@each_project
def test_the_swapped_project_keeps_a_record(name, tmp_path, monkeypatch):
    out = tmp_path / "record"
    project = Project.read(projects.swapped(name, tmp_path, f"out={str(out)!r}"))
    config = flower.run_config(project.run_config, "num-server-rounds=2")
    monkeypatch.chdir(project.folder)
    monkeypatch.syspath_prepend(project.folder)
    try:
        client, server = map(pkgutil.resolve_name, (project.client_app, project.server_app))
        with torch.random.fork_rng(devices=[]):
            server(LocalGrid(client, 10, config), Context(1, 1, {}, RecordDict(), config))
    finally:
        for module in modules_from(project.folder):
            del sys.modules[module]
    folder = OutputFolder(out)
    rows = folder.rows("clients")
    assert len(rows) == 2 * (8 if name == "older" else 10)
    assert sum(float(row["weight"]) for row in rows) == approx(2, abs=0.01)
    assert folder.report.exists()


@pytest.mark.slow
@each_project
def test_the_default_check(name, check):
    folder = check(projects.FOLDER / name)
    assert folder.summary["swaps"][0]["verdict"] == "helps"
    (swap,) = folder.summary["swaps"]
    assert {"nan", "wrong-shape", "inflated-count"} <= {*swap["stops"], *swap["softens"]}
