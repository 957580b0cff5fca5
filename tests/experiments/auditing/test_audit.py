import csv
import html
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from fedthorn.cli import app
from fedthorn.errors import FedthornError
from fedthorn.experiments import audit
from fedthorn.leakage import TableEncoder
from fedthorn.report import draw
from fedthorn.report.audit_answers import QUESTIONS
from fedthorn.runs.folder import OutputFolder
from fedthorn.tasks.tables import load_table

QUICK = {"trials": 2, "effort": 0.02, "rounds": 20, "batch_size": 8, "local_steps": 1, "sites": 2}
SECRET, SECRET_NUMBER = "zq-planted-7f3", 918273645
MARKUP, FORMULA = "<script>alert(1)</script>", "=cmd|calc"
BUILT = nn.Linear(10, 2)


def people(rows=400):
    random = np.random.default_rng(0)
    age = random.integers(18, 90, rows)
    return pd.DataFrame(
        {
            "age": age,
            "pay": random.integers(10, 99, rows) * 1000,
            "job": random.choice(list("abcde"), rows),
            "town": random.choice(["north", "south", "east"], rows),
            "ill": np.where(age > 50, "yes", "no"),
        }
    )


def network(inputs, classes):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, classes))


def run_cli(*arguments):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in QUICK.items()]
    return CliRunner().invoke(app, ["audit", *flags, *map(str, arguments)])


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """A table with a planted value in every row of one column, and markup in its headers."""
    frame = people().rename(columns={"job": MARKUP, "pay": FORMULA})
    frame["town"] = frame["town"].replace(
        {"north": SECRET, "south": f"<b>{SECRET}", "east": "=1+1"}
    )
    frame["ill"] = frame["ill"].replace({"yes": f"{SECRET}-class"})
    frame.loc[::2, FORMULA] = SECRET_NUMBER
    path = tmp_path_factory.mktemp("table") / "people.csv"
    frame.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def audited(hostile):
    out = hostile.with_name("out")
    return run_cli(hostile, "--label", "ill", "--fail-above", 0.5, "--out", out), out


def test_a_small_batch_is_exposed_and_fails_the_gate(audited):
    result, out = audited
    summary = OutputFolder(out).summary
    assert result.exit_code == 3
    assert "whole records recovered: 100.0%" in result.stderr
    assert (summary["verdict"], summary["exact_rows"], summary["cell_accuracy"]) == (
        "exposed",
        1,
        1,
    )
    assert 0.3 < summary["control_accuracy"] < 0.9
    names = [finding["name"] for finding in summary["findings"]]
    assert names == ["stated", "larger-batches", "noise", "dp-sgd", "dp-sgd-3", "dp-sgd-8"]
    for finding, budget in zip(summary["findings"][3:], (1, 3, 8), strict=True):
        assert 0.98 * budget < finding["epsilon"] <= budget
        assert finding["canary_lower_bound"] < budget


def test_the_report_opens_with_the_four_answers_and_the_threat(audited):
    first_screen = OutputFolder(audited[1]).report.read_text("utf-8").partition("<section>")[0]
    for words in [*(each.text for each in QUESTIONS.values()), "a dishonest server"]:
        assert words in html.unescape(first_screen)


def test_a_budget_that_leaves_no_model_is_recommended_with_that_first(audited, tmp_path):
    folder = OutputFolder(shutil.copytree(audited[1], tmp_path / "copy"))
    summary = folder.summary
    advice = {"name": "dp-sgd", "changes": {"epsilon": 1}, "code": "", "useful": False}
    folder.write_summary(summary | {"recommended": advice})
    page = draw(folder).read_text("utf-8")
    assert page.index("learns nothing useful") < page.index("Switch to")


def test_an_audit_stored_by_the_first_release_is_redrawn(tmp_path):
    stored = Path(__file__).parents[2] / "fixtures" / "audit-0.1"
    copy = shutil.copytree(stored, tmp_path / "copy")
    assert CliRunner().invoke(app, ["report", str(copy)]).exit_code == 0
    page = (copy / "report.html").read_text("utf-8")
    for words in ("could read 100% of the records", "predates the question", "DP-SGD at ε = 1"):
        assert words in page


def test_with_neither_flag_a_step_and_an_epoch_stand_side_by_side(tmp_path):
    settings = QUICK | {"local_steps": None, "rounds": 8, "site_rows": 64}
    summary = audit(people(), "ill", mitigate=False, out=tmp_path, **settings).summary
    step, epoch = summary["findings"]
    assert (step["update_rows"], step["steps"]) == (8, 1)
    assert (epoch["update_rows"], epoch["steps"]) == (64, 8)
    assert summary["exact_rows"] == step["exact_rows"] == 1
    assert summary["membership_tpr"] == epoch["membership_tpr"] > 0.5
    assert summary["membership_control_tpr"] < 0.1


def test_epochs_pass_over_the_whole_site_and_persons_stay_together(tmp_path):
    visits = people(600).assign(who=np.arange(600) // 3)
    settings = QUICK | {"local_steps": None, "local_epochs": 2, "rounds": 4, "site_rows": 60}
    summary = audit(visits, "ill", person="who", mitigate=False, out=tmp_path, **settings).summary
    (stated,) = summary["findings"]
    assert (stated["update_rows"], stated["steps"]) == (60, 16)
    assert summary["cohorts"]["persons"] == stated["questions"]["membership"]["cases"] == 20
    assert summary["verdict"] == "exposed"


@pytest.mark.parametrize(
    ("label", "model", "metric"),
    [("ill", "embeddings", "accuracy"), ("age", "mlp(hidden=64-64)", "r2")],
)
def test_embeddings_and_numeric_labels_are_read(tmp_path, label, model, metric):
    settings = QUICK | {"effort": 0.1, "learning_rate": 0.03, "rounds": 40}
    summary = audit(people(), label, model=model, mitigate=False, out=tmp_path, **settings).summary
    assert (summary["verdict"], summary["metric"]) == ("exposed", metric)
    assert summary["exact_rows"] > 0.8
    assert summary["findings"][0]["accuracy"] > summary["majority_rate"]


def test_logistic_regression_gets_an_answer(tmp_path):
    settings = QUICK | {"effort": 0.1, "batch_size": 32}
    stated = audit(people(), "ill", model="linear", mitigate=False, out=tmp_path, **settings)
    answers = stated.summary["findings"][0]["questions"]
    assert "inconclusive" not in {answer["verdict"] for answer in answers.values()}


def test_no_default_output_holds_a_value(audited):
    result, out = audited
    for text in [result.output, *(path.read_text("utf-8") for path in out.iterdir())]:
        assert SECRET not in text
        assert str(SECRET_NUMBER)[:6] not in text


def test_values_appear_when_asked_for_and_stay_text(hostile, tmp_path):
    tmp_path.chmod(0o755)
    folder = audit(hostile, "ill", show_values=True, mitigate=False, out=tmp_path, **QUICK)
    assert tmp_path.stat().st_mode & 0o777 == 0o700
    page = folder.report.read_text("utf-8")
    assert SECRET in page
    assert html.escape(MARKUP) in page
    assert "<script" not in page
    assert f"<b>{SECRET}" not in page
    tables = [csv.reader(path.read_text("utf-8").splitlines()) for path in tmp_path.glob("*.csv")]
    cells = [cell for table in tables for row in table for cell in row]
    assert f"'{FORMULA}" in cells
    assert not [cell for cell in cells if cell.startswith("=")]


def test_another_way_of_saving_gives_the_same_result(tmp_path):
    frame = people().assign(pay=lambda rows: rows["pay"] / 7000).round(2)
    path = tmp_path / "saved.csv"
    saved = frame.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    path.write_bytes(("Données\r\n\r\n" + saved.upper()).encode("cp1252"))
    one, other = (
        audit(table, "ill", mitigate=False, noise=0.001, out=tmp_path / name, **QUICK).summary
        for name, table in {"a": frame, "b": path}.items()
    )
    assert str(one["findings"]).lower() == str(other["findings"]).lower()


def test_noise_that_hides_only_the_first_update_does_not_pass(tmp_path):
    def faint(inputs, classes):
        """The first layer's gradient goes through the last layer, which starts near zero."""
        model = network(inputs, classes)
        model[-1].weight.detach().mul_(1e-3)
        model[0].weight.detach().mul_(1e-1)
        return model

    settings = QUICK | {"effort": 0.2, "rounds": 100, "noise": 3e-4, "fail_above": 0.05}
    folder = audit(people(), "ill", model=faint, mitigate=False, out=tmp_path, **settings)
    assert max(float(row["excess"]) for row in folder.rows("trials")[:2]) < 0.03
    assert "cells beyond the control" in folder.summary["failure"]
    assert [row["trained_rounds"] for row in folder.rows("trials")][:4] == ["0", "0", "100", "100"]
    assert "after 100 rounds" in folder.report.read_text("utf-8")


class Frozen(nn.Linear):
    def forward(self, inputs):
        return 0 * super().forward(inputs)


@pytest.mark.parametrize("how", [{"learning_rate": 0}, {"model": Frozen(10, 2), "noise": 1.0}])
def test_a_zero_update_is_inconclusive_and_fails_the_gate(tmp_path, how):
    folder = audit(people(), "ill", fail_above=1, out=tmp_path, **QUICK, **how)
    summary = folder.summary
    assert summary["verdict"] == "inconclusive"
    assert summary["cell_accuracy"] is summary["exact_rows"] is summary["recommended"] is None
    assert summary["failure"] == "the audit is inconclusive"
    assert "Inconclusive" in folder.report.read_text("utf-8")


def test_an_attack_that_is_never_wrong_on_too_few_rare_values_has_not_failed(tmp_path):
    frame = people()
    frame.loc[:1, "job"] = "astronaut"
    settings = QUICK | {"sensitive": "ill", "mitigate": False, "site_rows": 64, "local_steps": 8}
    (finding,) = audit(frame, "ill", out=tmp_path, **settings).summary["findings"]
    rare = finding["questions"]["rare"]
    assert (rare["verdict"], rare["share"], rare["cases"]) == ("inconclusive", 1, 2)


class Blind(nn.Linear):
    def forward(self, inputs):
        return super().forward(0 * inputs)


def test_an_attack_that_cannot_work_is_not_taken_for_a_defence(tmp_path):
    summary = audit(people(), "ill", model=Blind(10, 2), out=tmp_path, **QUICK).summary
    assert (summary["verdict"], summary["recommended"]) == ("inconclusive", None)


def test_a_users_network_is_attacked_as_it_is_and_left_alone(tmp_path):
    frame = people().rename(columns={"age": 7})
    encoder = TableEncoder.fit(frame.drop(columns="ill"), "binary")
    model = network(encoder.width, 2)
    before = [weight.clone() for weight in model.parameters()]
    settings = QUICK | {"effort": 0.5, "batch_size": 4}
    folder = audit(
        frame, "ill", model=model, encoder=encoder, mitigate=False, out=tmp_path, **settings
    )
    assert folder.summary["cell_accuracy"] > folder.summary["control_accuracy"]
    assert folder.settings["encoding"] == "binary"
    assert all(map(torch.equal, before, model.parameters()))


@pytest.mark.slow
def test_the_full_audit_tries_every_mitigation(tmp_path):
    def normalised(inputs, classes):
        return nn.Sequential(nn.Linear(inputs, 16), nn.BatchNorm1d(16), nn.Linear(16, classes))

    frame = people().assign(ill=lambda rows: rows["age"] // 30)
    settings = QUICK | {"effort": 0.05, "rounds": 2, "batch_size": 4}
    folder = audit(frame, "ill", model=network, full=True, out=tmp_path / "a", **settings)
    findings = folder.summary["findings"]
    assert len(findings) in (13, 14)
    assert "not-tried" not in {finding["verdict"] for finding in findings}
    with pytest.raises(FedthornError, match="BatchNorm"):
        audit(frame, "ill", model=normalised, epsilon=1, out=tmp_path / "b", **settings)


def test_the_bundled_table_needs_no_arguments_and_a_stopped_audit_can_be_drawn(tmp_path):
    folder = audit(mitigate=False, out=tmp_path, **QUICK)
    assert folder.summary["rows"] == 569
    assert folder.summary["findings"][0]["accuracy"] > folder.summary["majority_rate"]
    folder.write_summary({"status": "running"})
    assert "No results yet" in draw(folder).read_text("utf-8")


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"batch_size": 300}, "leaves too few for the control.*lower --batch-size"),
        ({"site_rows": 400}, "allows 280, so lower --site-rows"),
        ({"site_rows": 64, "local_steps": 3}, "lower --local-steps"),
        ({"local_epochs": 10**9}, "lower --local-epochs"),
        ({"rounds": 10**9}, "lower --rounds"),
        ({"model": "mlp(hidden=10000-10000)"}, "--model|smaller model"),
        ({"model": "mlp(hidden=1000000-1000000)"}, "model"),
        ({"sensitive": "jobs"}, "did you mean 'job'"),
        ({"loss": "ordinal"}, "label-order"),
        ({"ignore": "jobs"}, "did you mean 'job'"),
        ({"model": f"{__name__}:BUILT"}, "tied to its inputs' order"),
        ({"model": nn.Linear(3, 2)}, "does not take rows of 10 inputs"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_no_folder(tmp_path, settings, fault):
    with pytest.raises(FedthornError, match=fault):
        audit(people(), "ill", out=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_importing_the_entry_points_loads_no_heavy_library():
    code = "import sys; from fedthorn.experiments import audit, study; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "pydantic" in loaded.split()
    assert not {"torch", "pandas", "flwr"} & set(loaded.split())


@pytest.mark.slow
def test_adult_is_exposed_at_batch_32_and_not_under_dp_sgd(data_dir, tmp_path):
    table = load_table("adult", data_dir)
    frame = table.features.assign(income=table.labels)
    settings = {"mitigate": False, "trials": 3, "rounds": 200, "local_steps": 1}
    assert audit(frame, "income", out=tmp_path / "a", **settings).summary["exact_rows"] > 0.95
    private = audit(frame, "income", epsilon=1, out=tmp_path / "b", **settings).summary
    assert private["verdict"] == "guaranteed"
    assert private["excess"] <= 0.01
