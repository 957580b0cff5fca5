"""What earlier releases wrote still opens. Mend the code when one of these fails, not the files."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from fedthorn import __version__
from fedthorn.aggregation import sizes
from fedthorn.errors import FedthornError
from fedthorn.experiments import run, sweep
from fedthorn.experiments.reconstruction.recordings import reconstruct_recording
from fedthorn.experiments.reporting import redraw
from fedthorn.report import draw
from fedthorn.runs import checkpoint, recording
from fedthorn.runs.folder import FORMAT, OutputFolder
from tests.fixtures.wards import FEATURES

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_the_current_formats_have_samples():
    for number in (FORMAT, checkpoint.FORMAT, recording.FORMAT):
        assert any(FIXTURES.glob(f"format-{number}*")), "run `python -m tests.fixtures.write`"


@pytest.mark.parametrize(("name", "rounds"), [("run", 4), ("interrupted", 2)])
def test_a_run_folder_opens_and_is_redrawn(stored, name, rounds):
    folder = OutputFolder(stored / name)
    assert (folder.settings["attack"], folder.summary["rounds"]) == ("ipm", rounds)
    assert len(folder.rows("clients")) == 8 * rounds
    accuracy = json.loads((stored / name / "summary.json").read_text())["accuracy"]
    assert f"{accuracy:.1%}" in draw(folder).read_text("utf-8")


def test_a_checkpoint_resumes_to_the_stored_whole_run(stored, monkeypatch):
    if OutputFolder(stored / "run").versions["fedthorn"] == "0.1.0":
        monkeypatch.setattr(sizes, "MANY", 0)  # its bound treated few clients as it did many
    played = []
    resumed = run(out=stored / "interrupted", resume=True, on_round=played.append)
    whole = OutputFolder(stored / "run")
    assert [row["round"] for row in played] == [3, 4]
    for column, kind in {"flagged": int, "weight": float}.items():
        found, expected = (
            [kind(row[column]) for row in f.rows("clients")] for f in (resumed, whole)
        )
        assert found == pytest.approx(expected, abs=1e-4)
    weights = [load_file(each.path / "model.safetensors") for each in (resumed, whole)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


@pytest.mark.parametrize("source", sorted(FIXTURES.glob("*/thorn")), ids=lambda p: p.parent.name)
def test_the_default_defences_memory_resumes(source, tmp_path):
    """Its verdicts are not compared, since a later release may well improve them."""
    played = []
    resumed = run(
        out=shutil.copytree(source, tmp_path / "thorn"), resume=True, on_round=played.append
    )
    assert [row["round"] for row in played] == [3, 4]
    assert resumed.summary["status"] == "completed"


def test_a_recording_gives_up_its_rows(stored):
    found = reconstruct_recording(stored / "recording", out=stored / "found", device="cpu")
    rows = pd.read_csv(found.table("rows"))
    assert found.summary["certified_rows"] == len(rows) == 6
    assert len(rows[FEATURES.columns].merge(FEATURES)) == 6


def test_a_run_says_which_releases_played_it(tmp_path):
    old = shutil.copytree(FIXTURES / "format-1" / "interrupted", tmp_path / "old")
    page = run(out=old, resume=True).report.read_text("utf-8")
    assert f"fedthorn 0.1.0 began this run, and {__version__} took it up after round 2" in page


@pytest.fixture
def old_sweep(tmp_path):
    """Three of four runs. Its `tables/` are as release 0.1.0 worked them out."""
    return OutputFolder(shutil.copytree(FIXTURES / "sweep-0.1.0", tmp_path / "sweep"))


def test_an_interrupted_sweep_is_redrawn_with_the_figures_it_had(old_sweep):
    tables = {file: file.read_text("utf-8") for file in old_sweep.path.glob("tables/*")}
    rankings = old_sweep.summary["rankings"]
    shutil.rmtree(old_sweep.path / "tables")
    assert "1 run of 4 still to play" in redraw(old_sweep).read_text("utf-8")
    assert {file: file.read_text("utf-8") for file in tables} == tables
    assert old_sweep.summary["rankings"] == rankings


def test_a_sweep_with_checksums_is_redrawn_and_an_edited_plan_is_refused(tmp_path):
    folder = OutputFolder(shutil.copytree(FIXTURES / "format-1-0.2.0" / "sweep", tmp_path / "new"))
    rankings = folder.summary["rankings"]
    assert "1. median" in redraw(folder).read_text("utf-8")
    assert folder.summary["rankings"] == rankings
    plan = folder.path / "plan.json"
    plan.write_text(plan.read_text().replace('"defense": "median"', '"defense": "krum"'))
    with pytest.raises(FedthornError, match=r"plan\.json does not match its checksum"):
        redraw(folder)


def test_a_sweep_mixes_releases_only_when_told_to_and_then_says_so(old_sweep):
    grid = {"defense": ["oracle", "median"], "attack": "ipm", "seeds": 2, "clients": 4, "rounds": 2}
    with pytest.raises(FedthornError, match=r"played by fedthorn 0\.1\.0.*--mix-releases"):
        sweep(out=old_sweep.path, serial=True, **grid)
    assert old_sweep.versions["fedthorn"] == "0.1.0"
    sweep(out=old_sweep.path, serial=True, mix_releases=True, **grid)
    assert old_sweep.summary["releases"] == {"0.1.0": 3, __version__: 1}
    assert [row["fedthorn"] for row in old_sweep.rows("results")] == [*3 * ["0.1.0"], __version__]
    assert "fedthorn 0.1.0 played 3 runs" in old_sweep.report.read_text("utf-8")
