import csv
import html
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from fedthorn.cli import app
from fedthorn.errors import FedthornError
from fedthorn.experiments import audit
from fedthorn.experiments.auditing import verdict
from fedthorn.leakage import TableEncoder
from fedthorn.report import draw
from fedthorn.runs.folder import OutputFolder
from fedthorn.tasks.tables import load_table

QUICK = {"trials": 2, "effort": 0.02, "rounds": 20, "batch_size": 8}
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
    assert names == ["stated", "larger-batches", "noise", "dp-sgd"]
    assert 0.98 < summary["findings"][-1]["epsilon"] <= 1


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
    assert one["findings"] == other["findings"]


@pytest.mark.parametrize("first", ["attack-failed", "partly-exposed"])
def test_noise_that_hides_only_the_first_update_does_not_pass(tmp_path, monkeypatch, first):
    if first == "partly-exposed":
        monkeypatch.setattr(verdict, "leaking_column", lambda _: verdict.ColumnLeak("job", 0.04))

    def faint(inputs, classes):
        """The first layer's gradient goes through the last layer, which starts near zero."""
        model = network(inputs, classes)
        model[-1].weight.detach().mul_(1e-3)
        model[0].weight.detach().mul_(1e-1)
        return model

    settings = QUICK | {"effort": 0.2, "rounds": 100, "noise": 3e-4, "fail_above": 0.05}
    folder = audit(people(), "ill", model=faint, mitigate=False, out=tmp_path, **settings)
    assert folder.summary["verdict"] == "exposed"
    assert folder.summary["failure"]
    assert [row["trained_rounds"] for row in folder.rows("trials")] == ["0", "0", "100", "100"]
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


def test_the_full_audit_tries_every_mitigation(tmp_path):
    def normalised(inputs, classes):
        return nn.Sequential(nn.Linear(inputs, 16), nn.BatchNorm1d(16), nn.Linear(16, classes))

    frame = people().assign(ill=lambda rows: rows["age"] // 30)
    settings = QUICK | {"effort": 0.05, "rounds": 2, "batch_size": 4}
    folder = audit(frame, "ill", model=network, full=True, out=tmp_path / "a", **settings)
    findings = folder.summary["findings"]
    assert len(findings) == 12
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
        ({"batch_size": 200}, "leaves too few for the control"),
        ({"batch_size": 5000}, "above the limit of 2,048"),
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
    settings = {"mitigate": False, "trials": 3, "rounds": 200}
    assert audit(frame, "income", out=tmp_path / "a", **settings).summary["exact_rows"] > 0.95
    private = audit(frame, "income", epsilon=1, out=tmp_path / "b", **settings).summary
    assert private["verdict"] == "guaranteed"
    assert private["excess"] <= 0.01
