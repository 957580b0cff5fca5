import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedthorn.core import files
from fedthorn.errors import FedthornError
from fedthorn.runs.folder import OutputFolder


@pytest.fixture
def folder(tmp_path):
    return OutputFolder.create(tmp_path / "out", "run", {"rounds": 3})


def names_in(path):
    return sorted(each.name for each in path.iterdir())


def test_a_new_folder_says_what_it_is(folder):
    assert names_in(folder.path) == ["settings.json", "summary.json"]
    assert (folder.kind, folder.settings) == ("run", {"rounds": 3})
    assert folder.summary == {"format": 1, "kind": "run", "status": "running"}
    assert {"fedthorn", "python", "torch", "flwr"} <= folder.versions.keys()


def test_unnamed_folders_go_under_runs_and_never_collide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = {OutputFolder.create(None, "run", {}).path for _ in range(3)}
    assert [path.parent for path in paths] == [tmp_path / "runs"] * 3


@pytest.mark.parametrize("target", [".", "notes.txt"])
def test_nothing_of_the_users_is_written_over(tmp_path, target):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FedthornError, match="not empty"):
        OutputFolder.create(tmp_path / target, "run", {})
    assert names_in(tmp_path) == ["notes.txt"]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_of_many_runs_aimed_at_one_folder_one_gets_it(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        tries = [pool.submit(OutputFolder.create, tmp_path, "run", {"n": n}) for n in range(8)]
    (winner,) = (n for n, each in enumerate(tries) if not each.exception())
    assert all(isinstance(each.exception(), FedthornError | None) for each in tries)
    assert OutputFolder(tmp_path).settings == {"n": winner}


def test_a_kill_before_the_settings_are_whole_leaves_the_folder_free(tmp_path):
    (tmp_path / ".lock.partial").touch()
    (tmp_path / ".settings.json.0a1b2c3d.partial").write_text('{"form')
    assert OutputFolder.create(tmp_path, "run", {"rounds": 1}).settings == {"rounds": 1}


def test_a_kill_before_the_first_summary_leaves_a_run_to_resume(folder):
    (folder.path / "summary.json").unlink()
    assert folder.summary["status"] == "running"


def test_rows_come_back_as_written(folder):
    folder.append("t", [{"round": 1, "reason": 'far, "very"\nfar', "weight": None}])
    folder.append("t", [])
    folder.append("t", [{"round": 2, "reason": "naïve", "weight": -0.5}])
    assert folder.rows("t") == [
        {"round": "1", "reason": 'far, "very"\nfar', "weight": ""},
        {"round": "2", "reason": "naïve", "weight": "-0.5"},
    ]
    assert folder.rows("absent") == []


def test_a_table_takes_new_columns_and_keys_in_any_order(folder):
    folder.append("t", [{"round": 1, "weight": -0.5}])
    folder.append("t", [{"recall": 0.25, "weight": 1.0, "round": 2}])
    folder.append("t", [{"round": 3}])
    assert folder.table("t").read_text() == "round,weight,recall\n1,-0.5,\n2,1.0,0.25\n3,,\n"


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)"])
def test_text_is_never_a_formula(folder, text):
    folder.append("t", [{text: text}])
    assert folder.table("t").read_text() == f"'{text}\n'{text}\n"


@pytest.mark.parametrize("cut", [b"3,ha", "3,é".encode()[:-1]])
def test_a_line_that_a_crash_cut_short_is_left_out(folder, cut):
    folder.append("t", [{"round": 1, "note": "a"}, {"round": 2, "note": "b"}])
    folder.table("t").write_bytes(folder.table("t").read_bytes() + cut)
    assert len(folder.rows("t")) == 2
    folder.keep_rows("t", lambda row: row["round"] == "1")
    assert folder.table("t").read_text() == "round,note\n1,a\n"


def test_rows_that_are_kept_stay_as_they_were(folder):
    folder.append("t", [{"weight": -0.5, "reason": "=1"}])
    folder.keep_rows("t", lambda row: True)
    assert folder.table("t").read_text() == "weight,reason\n-0.5,'=1\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "cannot read"), ("[]", "did not write it"), ('{"format": 2}', "upgrade fedthorn")],
)
def test_another_kind_of_folder_is_refused(tmp_path, content, cause):
    (tmp_path / "settings.json").write_text(content)
    with pytest.raises(FedthornError, match=cause):
        _ = OutputFolder(tmp_path).settings


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "summary.json"
    files.write_json(path, {"accuracy": 0.5})
    with pytest.raises(OSError, match="full"), files.replacing(path) as partial:
        partial.write_text("{")
        raise OSError("full")
    assert json.loads(path.read_text()) == {"accuracy": 0.5}
    assert names_in(tmp_path) == ["summary.json"]


def test_a_private_file_stays_private_when_replaced(tmp_path):
    path = tmp_path / "report.html"
    path.touch(mode=0o600)
    files.write_text(path, "rows")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
