import logging

import numpy as np
import pytest
import torch

from fedthorn.errors import FedthornError
from fedthorn.federation.site_files import FileContract, form_of, held_out
from fedthorn.settings.tables import TableOptions
from fedthorn.tables import read_table
from fedthorn.tables.encoder import TableEncoder

TEST = "age,job,sick\n20,nurse,no\n30,cook,yes\n40,nurse,no\n50,cook,yes\n"


@pytest.fixture
def read_at_site(tmp_path):
    (tmp_path / "test.csv").write_text(TEST)
    server = held_out(tmp_path / "test.csv", "sick")

    def read(text, **config):
        (tmp_path / "own.csv").write_text(text)
        own = (
            FileContract.from_json(form_of(server))
            .task({"data": tmp_path / "own.csv", **config})
            .train
        )
        return TableEncoder.from_dict(server.form.table["schema"]).decode(
            own.x
        ).to_numpy().tolist(), own.y.tolist()

    return read


def test_a_site_need_not_spell_or_order_its_table_as_the_server_does(read_at_site):
    text = "Ward 3\nSICK;Job;Name;Age\nYes;COOK;a;41,0\n\nyes;Nurse;b;23,0\n;cook;c;30,0\n"
    assert read_at_site(text) == ([[41, "cook"], [23, "nurse"]], [1, 1])


def test_gaps_and_new_values_do_not_cost_a_site_its_rows(read_at_site):
    rows, classes = read_at_site("age,job,sick\n,pilot,no\n25,cook,yes\n")
    assert (rows, classes) == ([[25, "(other)"], [25, "cook"]], [0, 1])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("age,sick\n20,no\n", "no column 'job'"),
        ("age,job,sick\n20,cook,maybe\n", "a class that the server's test file lacks"),
        ("age,job,sick\n20,cook,no\nold,cook,no\n", "among numbers"),
        ("age,job,sick\n20,1,no\n30,2,no\n", "no value that the server's test file has"),
        ("age,job,sick\n2024-01-31,cook,no\n", "among numbers"),
        ("age,sick\nold,maybe\n", "3 problems"),
        ("age,job,sick\n,cook,no\n", "is empty"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(read_at_site, text, cause):
    with pytest.raises(FedthornError, match=cause):
        read_at_site(text)


def test_a_site_logs_how_many_cells_did_not_fit_and_none_of_their_values(read_at_site, caplog):
    with caplog.at_level(logging.INFO, "flwr.fedthorn"):
        read_at_site("age,job,sick\n21,pilot,no\n95,pilot,yes\n25,,no\n25,cook,no\n")
    assert "'job': 3 read as (other)" in caplog.text
    assert "'age': 1 outside" in caplog.text
    assert "pilot" not in caplog.text


def test_one_file_gives_one_reading_in_the_audit_at_the_server_and_at_a_site(tmp_path):
    path = tmp_path / "visits.csv"
    path.write_text(
        "age,smoker,gene,dip,ward_id,seen,income\n"
        "20,yes,AA,-,1,15/03/99,>50K\n"
        ",yes.,Aa,+,1.0,16/03/99,>50K.\n"
        "30,YES,aa,,18,17/03/99,<=50K\n"
        "90,no,Aa,-,18,18/03/99,<=50k.\n"
        "70,no,AA,+,1,19/03/99,?\n"
    )
    expected = {
        "age": [20, 30, 30, 90],
        "smoker": ["yes", "yes", "yes", "no"],
        "gene": ["AA", "Aa", "aa", "Aa"],
        "dip": ["-", "+", "(missing)", "-"],
        "ward_id": ["1", "1", "18", "18"],
        "seen": [10665, 10666, 10667, 10668],
    }
    audited = read_table(path, TableOptions(label="income"))
    assert (audited.features.to_dict("list"), audited.labels.tolist()) == (expected, [1, 1, 0, 0])
    server = held_out(path, "income")
    site = FileContract.from_json(form_of(server)).task({"data": path})
    for rows in (server.test, site.train):
        decoded = TableEncoder.from_dict(server.form.table["schema"]).decode(rows.x)
        assert (decoded.to_dict("list"), rows.y.tolist()) == (expected, [1, 1, 0, 0])


def test_numbered_classes_keep_the_order_that_stored_models_have(tmp_path):
    (tmp_path / "test.csv").write_text("age,grade\n1,9\n2,10\n3,1.5\n4,9\n5,10\n6,1.5\n")
    (tmp_path / "own.csv").write_text("age;grade\n1;9,0\n2;10\n3;1,50\n")
    server = held_out(tmp_path / "test.csv", "grade")
    site = server.form.task({"data": tmp_path / "own.csv"})
    assert server.test.y.tolist()[:3] == site.train.y.tolist() == [2, 1, 0]


def test_arrays_are_used_as_they_are(tmp_path):
    np.savez(tmp_path / "test.npz", x=np.zeros((3, 1, 2)), y=[0, 2, 1])
    np.savez(tmp_path / "own.npz", x=[[[1, 2]]], y=[1.0])
    task = FileContract.from_json(form_of(held_out(tmp_path / "test.npz"))).task(
        {"data": tmp_path / "own.npz"}
    )
    assert torch.equal(task.train.x, torch.tensor([[[1.0, 2.0]]]))
    assert (task.train.y.tolist(), task.classes) == ([1], 3)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": [[1, 2, 3]], "y": [0]}, "shape"),
        ({"x": [[1, 2]], "y": [2]}, "a class beyond"),
        ({"x": [[1, 2]], "y": [-1]}, "class number"),
        ({"x": [[1, np.nan]], "y": [0]}, "NaN"),
        ({"x": np.array([[{}, {}]]), "y": [0]}, "cannot read"),
        ({"inputs": [[1, 2]]}, "cannot read"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(tmp_path, arrays, cause):
    np.savez(tmp_path / "own.npz", **arrays)
    with pytest.raises(FedthornError, match=cause):
        FileContract([2], 2).task({"data": tmp_path / "own.npz"})
