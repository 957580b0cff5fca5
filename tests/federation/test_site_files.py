import numpy as np
import pytest
import torch

from fedthorn.errors import FedthornError
from fedthorn.federation.site_files import FileContract, form_of, held_out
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
        ("age,job,sick\n,cook,no\n", "is empty"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(read_at_site, text, cause):
    with pytest.raises(FedthornError, match=cause):
        read_at_site(text)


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
