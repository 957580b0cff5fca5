"""A folder that was damaged, edited or saved again gives the true result, or names the cause."""

import copy
import json
import shutil
from contextlib import suppress
from unittest.mock import patch

import pandas as pd
import pytest
import torch

from fedthorn.errors import FedthornError
from fedthorn.experiments import run
from fedthorn.experiments.reporting import redraw_stored
from fedthorn.federation.local_engine import LocalEngine
from fedthorn.runs import checkpoint
from fedthorn.runs.folder import OutputFolder
from fedthorn.runs.progress import Progress
from fedthorn.runs.recorder import Recorder
from fedthorn.runs.recording import Capture, Recording
from fedthorn.runs.resuming import choose_settings
from fedthorn.tasks import models
from tests.fixtures import wards
from tests.fixtures.write import RUN, stop_halfway

SETTINGS = RUN | {"model": "mlp(hidden=512)", "device": "auto"}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    path = tmp_path_factory.mktemp("originals")
    run(SETTINGS, out=path / "whole")
    with patch.object(LocalEngine, "checkpoint_share", 1.0):
        for name, seed in (("cut", 0), ("other", 1)):
            with suppress(KeyboardInterrupt):
                run(SETTINGS, stop_halfway, out=path / name, seed=seed)
    return path


@pytest.fixture
def cut(originals, tmp_path):
    return shutil.copytree(originals / "cut", tmp_path / "cut")


@pytest.fixture
def whole(originals, tmp_path):
    return shutil.copytree(originals / "whole", tmp_path / "whole")


def untimed(folder):
    return {name: value for name, value in folder.summary.items() if "seconds" not in name}


def assert_refused(path, cause):
    before = {file: file.read_bytes() for file in path.glob("[!.]*")}
    with pytest.raises(FedthornError, match=cause):
        run(out=path, resume=True)
    assert {file: file.read_bytes() for file in path.glob("[!.]*")} == before


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))


def edit_table(path, change, **options):
    change(pd.read_csv(path)).to_csv(path, **{"index": False, **options})


def edit_text(path, old, new):
    assert old.encode() in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


def test_a_zeroed_checkpoint_is_refused_and_the_run_can_be_played_again(cut, whole):
    zero_the_end(cut / checkpoint.FILE_NAME)
    assert_refused(cut, "does not match its checksum.*delete checkpoint.safetensors")
    (cut / checkpoint.FILE_NAME).unlink()
    assert untimed(run(out=cut, resume=True)) == untimed(OutputFolder(whole))


def test_a_checkpoints_numbers_are_checked_as_well_as_its_tensors(cut):
    edit_text(cut / checkpoint.FILE_NAME, r"[\"round\", 2]", r"[\"round\", 1]")
    assert_refused(cut, "does not match its checksum")


def test_another_runs_checkpoint_is_refused(cut, originals):
    shutil.copy(originals / "other" / checkpoint.FILE_NAME, cut)
    assert_refused(cut, "belongs to a run with other settings")


def test_a_run_is_not_resumed_on_other_data(cut, monkeypatch):
    task = copy.deepcopy(wards.task())
    task.train.x[0, 0] += 1
    monkeypatch.setattr(wards, "task", lambda: task)
    assert_refused(cut, "data, or the model's shape, is not what this run began with")


def test_a_run_is_not_resumed_with_another_network(cut, monkeypatch):
    mlp = models.mlp
    monkeypatch.setattr(models, "mlp", lambda shape, classes, hidden: mlp(shape, classes, "7"))
    assert_refused(cut, "data, or the model's shape, is not what this run began with")
    monkeypatch.setattr("fedthorn.runs.progress.__version__", "9.0")
    assert_refused(cut, r"with fedthorn 0\..*, since 9.0 may read a table differently")


def test_edited_settings_are_refused(cut, whole):
    for path in (cut, whole):
        edit_text(path / "settings.json", '"seed": 0', '"seed": 1')
        assert_refused(path, "settings.json does not match its checksum")


@pytest.mark.parametrize(
    ("table", "change", "cause"),
    [
        ("rounds", lambda rows: rows.assign(accuracy=0.99), "other values of accuracy"),
        ("rounds", lambda rows: rows[1:], "lacks some of the 2 rounds"),
        ("rounds", lambda rows: rows.drop(columns="tpr"), "has no column tpr"),
        ("rounds", lambda rows: rows.assign(fpr="12%"), "row 1 of .* has '12%' for fpr"),
        ("clients", lambda rows: rows[rows.flagged == 0], "clients.csv has other rows"),
    ],
)
def test_edited_rows_never_reach_a_summary(cut, table, change, cause):
    edit_table(cut / f"{table}.csv", change)
    assert_refused(cut, cause)


def save_again(path):
    """Sorted otherwise, with an index, quotes, a byte order mark, CRLF and no last newline."""
    for table in path.glob("*.csv"):
        edit_table(
            table,
            lambda rows: rows.sort_values("round", ascending=False, kind="stable").astype(
                {"dropped": float, "round": float}
            ),
            index=True,
            quoting=1,
            encoding="utf-8-sig",
            lineterminator="\r\n",
        )
        table.write_bytes(table.read_bytes().rstrip())
    for file in path.glob("*.json"):
        text = json.dumps(json.loads(file.read_text()), sort_keys=file.stem == "summary")
        file.write_text(text.replace(".0,", ","), "utf-8-sig")


def test_files_that_were_only_saved_again_give_the_same(cut, whole):
    expected, page = untimed(OutputFolder(whole)), (whole / "report.html").read_text()
    save_again(cut)
    save_again(whole)
    assert untimed(run(out=cut, resume=True)) == expected
    redrawn = redraw_stored(OutputFolder(whole)).read_text()
    assert redrawn.partition("<h2>Settings")[0] == page.partition("<h2>Settings")[0]


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("rounds.csv", ",", ";", "has no column round.*commas"),
        ("rounds.csv", "round,", "My results\nround,", "under a header of 1"),
        ("rounds.csv", "\n1,", "\nNaN,", "has 'NaN' for round"),
        ("summary.json", '"dropped": 0', '"dropped": NaN', "has nan for dropped"),
        ("summary.json", '"status"', '"state"', "no valid 'status'"),
        ("summary.json", '"completed"', '"done"', "status 'done'"),
        ("summary.json", '"rounds": 4', '"rounds": "4"', "has '4' for rounds"),
        ("summary.json", '"rounds": 4', '"rounds": 5', "has 4 rounds, and summary.json has 5"),
        ("summary.json", "}", "", "cannot read .*summary.json"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(whole, file, old, new, cause):
    edit_text(whole / file, old, new)
    with pytest.raises(FedthornError, match=cause):
        redraw_stored(OutputFolder(whole))


def test_other_kinds_of_folder_name_what_is_missing(tmp_path):
    folder = OutputFolder.create(tmp_path, "study", {})
    folder.append("trials", [{"dataset": "adult"}])
    with pytest.raises(FedthornError, match="it lacks 'setting'"):
        redraw_stored(folder)


def test_a_finished_run_that_lost_its_summary_is_not_played_over(whole):
    (whole / "summary.json").unlink()
    assert_refused(whole, "has ended, but its summary.json")


def test_a_run_stays_on_the_cpu_that_began_it(cut):
    assert choose_settings({"out": cut, "resume": True}).device == "cpu"
    with pytest.raises(FedthornError, match="was on a CPU, so resume it with device = cpu"):
        Progress(OutputFolder(cut), ()).restore({}, torch.device("cuda"))


def test_a_zeroed_recording_is_not_taken_for_a_harmless_one(tmp_path):
    model = {"weight": torch.ones(2048), "steps": torch.tensor(3), "none": torch.ones(0, 2)}
    recorder = Recorder(tmp_path)
    recorder.open(1)
    recorder.add([Capture(1, [0], [1], model, model)])
    assert next(Recording(tmp_path).captures()).sent["steps"] == 3
    zero_the_end(tmp_path / "000000.safetensors")
    with pytest.raises(FedthornError, match="does not match its checksum"):
        next(Recording(tmp_path).captures())
