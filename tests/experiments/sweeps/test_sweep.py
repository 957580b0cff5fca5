import csv
import socket
import sys

import pytest
from typer.testing import CliRunner

from fedthorn.aggregation.rules.estimators.trimmed_mean import Median
from fedthorn.catalog import SWEEPS
from fedthorn.cli import app
from fedthorn.errors import FedthornError
from fedthorn.experiments import run, sweep
from fedthorn.experiments.reporting import redraw
from fedthorn.experiments.sweeps import cluster
from fedthorn.experiments.sweeps.worker import PlannedRun
from fedthorn.runs.folder import OutputFolder
from fedthorn.runs.sweep_folder import SweepFolder
from fedthorn.settings.placement import Placement


def stamps(folder):
    return {f.parent.name: f.stat().st_mtime_ns for f in folder.path.glob("runs/*/summary.json")}


def test_shared_runs_give_what_each_cell_gives_alone(tmp_path, tiny):
    grid = {"defense": ["oracle", "fedavg"], "attack": ["none", "lie", "label-flip", "badnets"]}
    folder = sweep(out=tmp_path / "all", serial=True, **grid, **tiny)
    # The oracle is FedAvg with no attack, and cannot tell lie from label-flip.
    assert (folder.summary["cells"], folder.summary["runs"]) == (8, 6)
    for number, cell in enumerate(folder.cells):
        alone = run(cell.values, out=tmp_path / str(number)).summary
        for score in ("settled_accuracy", "backdoor_success", "fpr", "tpr"):
            assert folder.result(cell.run)[score] == alone[score]


def test_shards_add_up_to_the_serial_sweep(tmp_path, tiny, scores):
    grid = {"defense": ["oracle", "median"], "attack": "ipm", "seeds": 2, **tiny}
    first = sweep(out=tmp_path / "shards", shard="2/2", **grid)
    assert (first.summary["status"], first.summary["pending"]) == ("running", 2)
    assert "2 runs of 4 still to play" in first.report.read_text()
    both = sweep(out=tmp_path / "shards", shard="1/2", **grid)
    assert scores(both) == scores(sweep(out=tmp_path / "serial", serial=True, **grid))


def test_an_interrupted_sweep_has_whole_seeds_and_resumes(tmp_path, tiny):
    def interrupt(done, total):
        if done == 3:
            raise KeyboardInterrupt

    grid = {"defense": ["median", "oracle"], "attack": "ipm", "seed": [5, 1], **tiny}
    with pytest.raises(KeyboardInterrupt):
        sweep(out=tmp_path, serial=True, on_run=interrupt, **grid)
    folder = SweepFolder(tmp_path)
    waiting = [(r["defense"], r["seed"]) for r in folder.rows("results") if not r["accuracy"]]
    assert waiting == [("median", "1")]
    before = stamps(folder)
    assert sweep(out=tmp_path, serial=True, **grid).summary["status"] == "completed"
    assert before.items() < stamps(folder).items()


def test_a_folder_takes_a_larger_grid_but_not_a_different_one(tmp_path, tiny):
    before = stamps(sweep(out=tmp_path, serial=True, defense="median", **tiny))
    grown = sweep(out=tmp_path, serial=True, defense="median", add_defense=["krum"], **tiny)
    assert before.items() < stamps(grown).items()
    with pytest.raises(FedthornError, match=r"another sweep.*defense = krum"):
        sweep(out=tmp_path, serial=True, defense="median", **tiny)
    assert grown.summary["finished"] == 2


@pytest.mark.parametrize("beside", ["summary.json", ".lock", "plan.json"])
def test_a_folder_with_other_files_is_left_alone(tmp_path, tiny, beside):
    for name in ("results.csv", beside):
        (tmp_path / name).write_text("mine")
    with pytest.raises(FedthornError, match="not empty"):
        sweep(out=tmp_path, serial=True, **tiny)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine", "mine"]


def test_a_killed_run_is_no_sweep(tmp_path, tiny):
    killed = OutputFolder.create(tmp_path, "run", {"rounds": 3})
    (tmp_path / ".lock").touch()
    with pytest.raises(FedthornError, match="holds no sweep"):
        sweep(out=tmp_path, serial=True, **tiny)
    assert killed.settings == {"rounds": 3}


def test_a_damaged_run_is_named_and_played_again(tmp_path, tiny, scores):
    folder = sweep(out=tmp_path, serial=True, defense="median", **tiny)
    before, summary = scores(folder), folder.run(folder.cells[0].run).path / "summary.json"
    summary.write_text('{"format": 1, "status": "completed", "accuracy": "93%"}')
    assert "has &#39;93%&#39; for accuracy" in redraw(folder).read_text()
    assert scores(sweep(out=tmp_path, serial=True, defense="median", **tiny)) == before


def test_a_failed_run_is_reported_and_tried_again(own_code, tiny):
    grid = {"defense": ["mine:Broken", "median"], "out": "out", "serial": True, **tiny}
    folder = sweep(**grid)
    assert (folder.summary["status"], folder.summary["finished"]) == ("failed", 1)
    (failure,) = folder.summary["failures"]
    assert "RuntimeError: &lt;b&gt;no luck" in folder.report.read_text()
    assert "mine.py" in (folder.run(failure["run"]).path / "error.txt").read_text()
    (own_code / "mended").touch()
    assert sweep(**grid).summary["status"] == "completed"
    assert not (folder.run(failure["run"]).path / "error.txt").exists()


@pytest.mark.parametrize("edited", ["mine.py", "helpers/__init__.py", "helpers/scales.py"])
def test_editing_own_code_replays_its_runs_only(own_code, tiny, edited):
    (own_code / "helpers").mkdir()
    (own_code / "helpers" / "__init__.py").write_text("from .scales import SCALE\n")
    (own_code / "helpers" / "scales.py").write_text("import mine\nSCALE = 1\n")
    with (own_code / "mine.py").open("a") as file:
        file.write("def later():\n    import helpers\n")
    grid = {"defense": ["mine:Mean", "median"], "out": "out", "serial": True, **tiny}
    own, builtin = sweep(**grid).cells
    with (own_code / edited).open("a") as file:
        file.write("# edited\n")
    folder = sweep(**grid)
    assert [cell.run in (own.run, builtin.run) for cell in folder.cells] == [False, True]
    assert folder.summary["finished"] == 2


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"defense": ["median", "afa(ix=2)"]}, "afa has no option 'ix'"),
        ({"defense": ["median", "bulyan"], "assumed_malicious": 2}, "withstands at most"),
        ({"defense": ["median", "absent:Rule"]}, "cannot load"),
        ({"attack": ["lie", "lie(start=0)"]}, "cannot start at 0"),
        ({"attack": ["lie", "lie(layer=99)"]}, "no layer 99"),
        ({"task": ["digits", "hapt"], "data_dir": "."}, "hapt is missing"),
        ({"model": ["mlp", "lstm"]}, "lstm"),
        ({"device": "cuda:99"}, "no device"),
        ({"layer_indices": ["median"]}, "FedRoLA's variants"),
    ],
)
def test_every_cell_is_checked_before_any_work(own_code, tiny, grid, message):
    with pytest.raises(FedthornError, match=message):
        sweep(out="out", serial=True, **grid, **tiny)
    assert not (own_code / "out").exists()


def test_an_address_where_nothing_listens_is_refused(tmp_path, tiny):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(FedthornError, match="no Ray cluster answers"):
            sweep(out=tmp_path, address=f"127.0.0.1:{silent.getsockname()[1]}", **tiny)


def test_a_notebooks_own_class_is_played_in_its_process(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "Mine", Median, raising=False)
    folder = sweep(out=tmp_path, defense="__main__:Mine", seeds=2, **tiny)
    assert folder.summary["finished"] == 2


def test_an_address_is_a_host_and_port_or_auto():
    assert Placement.of({"address": "auto"}).address == "auto"
    with pytest.raises(FedthornError, match="HOST:PORT"):
        Placement.of({"address": "local"})


def test_a_run_must_fit_on_a_node_that_has_a_gpu():
    order = PlannedRun("run", {"device": "cuda"}, (), threads=8)
    with pytest.raises(FedthornError, match="4 CPUs of the largest node with a GPU"):
        cluster._needs(order, [{"CPU": 64}, {"CPU": 4, "GPU": 1}], Placement())
    nodes = [{"CPU": 4}, {"CPU": 8, "GPU": 1}]
    assert cluster._needs(order, nodes, Placement()) == {"num_cpus": 8, "num_gpus": 0.25}


def test_a_folder_may_start_at_home_and_is_no_run_to_resume(tmp_path, tiny, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert sweep(out="~/grid", defense="median", **tiny).path == tmp_path / "grid"
    with pytest.raises(FedthornError, match="folder of `fedthorn sweep`"):
        run(out="~/grid", resume=True)


def test_recording_layers_shows_colluders_and_leaves_the_run_as_it_was(tmp_path):
    settings = {"defense": "median", "attack": "ipm", "clients": 16, "rounds": 2}
    folder = sweep(out=tmp_path / "a", serial=True, layer_indices=["fedrola-pcsi"], **settings)
    recorded = folder.run(folder.cells[0].run)
    # Four identical updates: each has three peers at a cosine of 1, in every layer.
    assert {row["malicious"] for row in recorded.rows("layers")} == {"1.0"}
    assert all(float(row["honest"]) < 1 for row in recorded.rows("layers"))
    assert recorded.summary["accuracy"] == run(settings, out=tmp_path / "b").summary["accuracy"]
    assert "fedrola-pcsi by layer" in folder.report.read_text()


def test_the_command_takes_lists_and_prints_the_ranking(own_code):
    flags = "--clients 8 --rounds 2 --seeds 2 --serial --out out --add-defense mine:Mean"
    lists = "--defense oracle --attack 'lie(z=1, start=2), ipm'"
    result = CliRunner().invoke(app, f"sweep {flags} {lists}")
    assert result.exit_code == 0, result.exception
    assert "1. mine:Mean" in result.output
    with (own_code / "out" / "tables" / "accuracy.csv").open(encoding="utf-8") as file:
        assert next(csv.reader(file))[1::2] == ["lie(z=1, start=2)", "ipm"]


def test_added_defences_and_attacks_may_be_lists_too(own_code):
    flags = "--clients 8 --rounds 1 --serial --out out --defense median --attack ipm"
    added = "--add-defense oracle,krum --add-defense fedavg --add-attack 'lie(z=1, start=1), fang'"
    result = CliRunner().invoke(app, f"sweep {flags} {added}")
    assert result.exit_code == 0, result.exception
    with (own_code / "out" / "results.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert {row["defense"] for row in rows} == {"median", "oracle", "krum", "fedavg"}
    assert {row["attack"] for row in rows} == {"ipm", "lie(z=1, start=1)", "fang"}


def test_the_command_fails_if_a_run_does(own_code):
    flags = ["--clients", "8", "--rounds", "2", "--serial", "--defense", "mine:Broken,median"]
    result = CliRunner().invoke(app, ["sweep", *flags])
    assert "1 of 2 runs failed" in str(result.exception)
    assert "report.html" in result.output


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(SWEEPS.entries) - {"arena", "backdoor-arena"}))
def test_bundled_sweeps_run(tmp_path, name):
    small = {"task": "digits", "model": "mlp", "rounds": 1, "seeds": 1}
    folder = sweep(name, tmp_path, serial=True, **small)
    assert folder.summary["status"] == "completed", folder.summary["failures"]


@pytest.mark.slow
def test_the_backdoor_arena_runs_on_its_own_data(tmp_path, data_dir):
    """Its triggers and partitions are made for its tasks, so digits cannot stand in for them."""
    small = {"defense": "thorn", "train_rows": 2000, "rounds": 1, "seeds": 1}
    folder = sweep("backdoor-arena", tmp_path, serial=True, data_dir=data_dir, **small)
    assert folder.summary["status"] == "completed", folder.summary["failures"]
