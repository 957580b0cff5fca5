import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from fedthorn.catalog import STUDIES
from fedthorn.cli import app
from fedthorn.errors import FedthornError
from fedthorn.experiments import study
from fedthorn.experiments.studies.metrics import Confusion, confusion, rates
from fedthorn.runs.folder import OutputFolder


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    """Settings for a short study of random rows in the LSAC file's layout."""
    random = np.random.default_rng(0)
    codes = {name: random.integers(0, 3, 700) for name in ("fulltime", "fam_inc", "male", "tier")}
    frame = pd.DataFrame({"lsat": random.integers(10, 48, 700), **codes})
    folder = tmp_path_factory.mktemp("data") / "lsac_bar_passage"
    folder.mkdir()
    frame.assign(pass_bar=(frame["lsat"] > 25) * 1).to_csv(
        folder / "law_school_clean.csv", index=False
    )
    return {"datasets": "lsac", "data_dir": folder.parent, "seeds": 1, "effort": 0.01}


def test_rates_match_the_thesis_table():
    found = rates(Confusion(885, 401, 229, 3756))
    names = ("accuracy", "precision", "recall", "specificity", "f1")
    assert [round(100 * found[name], 2) for name in names] == [88.05, 90.35, 94.25, 68.82, 92.26]
    counts = confusion(np.array([0, 0, 0, 1, 1, 1]), np.array([0, 1, 1, 1, 1, 1]))
    assert counts == (1, 2, 0, 3)
    assert rates(Confusion(3, 0, 1, 0))["precision"] is None


def test_the_full_forms_have_the_thesis_sizes():
    def sizes(name):
        return {(c.x, c.rows, c.training.steps(c.rows)) for c in STUDIES.load(name).cases(True)}

    assert {(1, 1024, 1), (8, 1024, 8), (16, 1024, 16), (64, 1024, 64)} <= sizes("batches")
    assert {(8, 1024, 40), (64, 1024, 640)} <= sizes("epochs")
    assert {(2, 8, 1), (4, 12, 1), (8, 14, 1), (16, 15, 1), (16, 240, 1)} <= sizes("ring")


def test_the_encoding_study_sets_both_attackers_beside_the_thesis(made_up, tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in made_up.items()]
    result = CliRunner().invoke(app, ["study", "encoding", *flags, f"--out={tmp_path}"])
    assert result.exit_code == 0, result.exception
    summary = OutputFolder(tmp_path).summary
    points = {(p["setting"], p["x"], p["attacker"]): p for p in summary["points"]}
    assert len(points) == 2 * 6 * 2
    assert points["binary encoding", 4, "tableak"]["thesis"] == pytest.approx(0.393)
    assert points["one-hot encoding", 4, "fedthorn"]["exact_rows"] == 1
    # One number and four columns of three levels.
    assert [model["inputs"] for model in summary["models"]] == [13, 9, 5, 5]
    assert "unadapted TabLeak" in (tmp_path / "report.html").read_text("utf-8")


def test_a_model_of_true_rows_beats_one_of_no_information(made_up, tmp_path):
    folder = study("model-reconstruction", out=tmp_path, **made_up)
    accuracy = {model["model"]: model["accuracy"] for model in folder.summary["models"]}
    assert accuracy["true rows"] > 0.95 > accuracy["no information"]
    shares = pd.read_csv(folder.table("distributions")).groupby(["source", "column", "label"])
    assert shares["share"].sum().tolist() == pytest.approx([1] * len(shares))
    assert "Distributions by column and class" in folder.report.read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batches", "epochs"])
def test_the_local_training_studies_run(made_up, tmp_path, name):
    points = study(name, out=tmp_path, **made_up).summary["points"]
    assert {point["x"] for point in points} == {1, 8, 16, 64}


@pytest.mark.slow
def test_several_processes_give_the_result_of_one(made_up, tmp_path):
    one, two = (study("ring", jobs=n, out=tmp_path / str(n), **made_up).summary for n in (1, 2))
    assert len(one["models"]) == 8
    assert [m["accuracy"] for m in one["models"]] == [m["accuracy"] for m in two["models"]]


def test_an_unknown_name_leaves_no_folder(tmp_path):
    with pytest.raises(FedthornError, match="did you mean 'ring'"):
        study("rings", out=tmp_path / "out")
    with pytest.raises(FedthornError, match="table 'iris'"):
        study("ring", datasets="iris", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
