"""Each loader, on small files in its source's format."""

import gzip
import io
import shutil
import zipfile

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from sklearn.datasets import load_digits

from fedthorn.catalog import TASKS
from fedthorn.errors import FedthornError
from fedthorn.tasks.datasets import fashion_mnist
from fedthorn.tasks.datasets.shakespeare import ALPHABET

pytestmark = pytest.mark.usefixtures("cache")


def test_digits_are_scikit_learns():
    task, expected = TASKS.build("digits"), load_digits()
    assert np.array_equal((task.test.x[:, 0] + 1) * 8, expected.images[::5])
    assert np.array_equal(task.test.y, expected.target[::5])
    assert len(task.train) + len(task.test) == len(expected.target)


def test_fashion_mnist(tmp_path):
    images = b"\0\0\x08\x03" + b"\0\0\0\x02\0\0\0\x01\0\0\0\x02" + bytes([0, 255, 7, 8])
    labels = b"\0\0\x08\x01" + b"\0\0\0\x02" + bytes([9, 3])
    for name in fashion_mnist.FILES.values():
        (tmp_path / name).write_bytes(gzip.compress(images if "images" in name else labels))
    task = TASKS.build("fashion-mnist", data_dir=tmp_path)
    assert (task.shape, task.train.y.tolist()) == ((1, 1, 2), [9, 3])
    expected = [-0.1307 / 0.3081, 0.8693 / 0.3081]
    assert task.prepare(task.train.x)[0].flatten().tolist() == pytest.approx(expected)


def write_cifar(path, label, number):
    image = io.BytesIO()
    Image.new("RGB", (32, 32), (255, 0, number)).save(image, "PNG")
    table = {"img": [{"bytes": image.getvalue(), "path": None}], label: [number]}
    parquet.write_table(pa.table(table), path)


@pytest.mark.parametrize(
    ("name", "label", "red"), [("cifar10", "label", 0.5086 / 0.2023), ("cifar100", "fine_label", 1)]
)
def test_cifar_joins_its_shards_and_misses_none(name, label, red, tmp_path):
    write_cifar(tmp_path / "test-00000-of-00001.parquet", label, 9)
    write_cifar(tmp_path / "train-00001-of-00002.parquet", label, 5)
    with pytest.raises(FedthornError, match="train-00000-of-00002"):
        TASKS.build(name, data_dir=tmp_path)
    write_cifar(tmp_path / "train-00000-of-00002.parquet", label, 4)
    task = TASKS.build(name, data_dir=tmp_path)
    assert task.train.x[:, :, 0, 0].tolist() == [[255, 0, 4], [255, 0, 5]]
    assert (task.train.y.tolist(), task.test.y.tolist()) == ([4, 5], [9])
    assert task.prepare(task.test.x)[0, 0, 0, 0].item() == pytest.approx(red)


def play(lines_by_role):
    speeches = [
        f"  {role}. {first} [Aside]\n    {second}        Exit\n\n               Enter GHOST\n"
        for role, lines in lines_by_role.items()
        for first, second in zip(lines[::2], lines[1::2], strict=True)
    ]
    return f"A PLAY\n\nby William Shakespeare\n\nACT I. SCENE 1.\n{''.join(speeches)}THE END\n"


@pytest.mark.parametrize("name", ["100.txt", "pg100.txt.gz", "1994-01-100.zip"])
def test_shakespeare_splits_each_roles_text_in_two(name, tmp_path):
    roles = {role: [f"{role[0]}{i:08}" for i in range(200)] for role in ("KING", "Fool")}
    text = play(roles).replace("\n", "\r\n").encode()
    if name.endswith(".zip"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("100.txt", text)
    else:
        (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    task = TASKS.build("shakespeare(stride=1)", data_dir=tmp_path)

    def spoken(examples, owner):
        mine = examples.owners == owner
        return "".join(ALPHABET[c] for c in [*examples.x[mine][0], *examples.y[mine]])

    assert task.classes == len(set(ALPHABET)) == 80
    for owner, lines in enumerate(roles.values()):
        assert spoken(task.train, owner) + spoken(task.test, owner) == " ".join(lines)
        assert len(spoken(task.test, owner)) == 200


@pytest.fixture
def harbox_folder(tmp_path):
    """Row r of each file holds its time, then r in all nine channels."""
    folder = tmp_path / "large_scale_HARBox"
    for name, rows in {"1/Call": 550, "1/typing": 1000, "12/Wave": 500, "12/Hop": 0}.items():
        path = folder / f"{name}_train.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{1e9 + r}" + f" {r}" * 9 + "\n" for r in range(rows)))
    (folder / "1" / "._Call_train.txt").write_bytes(b"\xff")
    return folder


@pytest.mark.parametrize("form", ["folder", "zip", "commas"])
def test_harbox_cuts_disjoint_windows(form, harbox_folder, tmp_path):
    if form == "zip":
        shutil.make_archive(harbox_folder, "zip", tmp_path, harbox_folder.name)
        shutil.rmtree(harbox_folder)
    if form == "commas":
        path = harbox_folder / "1" / "Call_train.txt"
        path.write_text(path.read_text().replace(" ", ",").replace("\n", "\r\n\r\n"), "utf-8-sig")
    task = TASKS.build("harbox", data_dir=tmp_path)
    assert task.train.y.tolist() == [0] * 4 + [2] * 8 + [4] * 4
    assert task.test.owners.tolist() == [1, 1, 1, 12]
    assert task.test.x[:, 0].tolist() == [400, 800, 900, 400]
    assert torch.equal(task.train.x[1], torch.arange(100.0, 200).repeat_interleave(9))


@pytest.mark.parametrize("line", ["1 2 3", "0" + " nan" * 9, "0" + " x" * 9])
def test_harbox_names_a_faulty_recording(line, harbox_folder, tmp_path):
    (harbox_folder / "12" / "Walk_train.txt").write_text(line)
    with pytest.raises(FedthornError, match="12/Walk_train"):
        TASKS.build("harbox", data_dir=tmp_path)


def test_hapt_windows_stay_inside_segments_and_subjects_on_one_side(tmp_path):
    rng = np.random.default_rng(0)
    with zipfile.ZipFile(tmp_path / "hapt.zip", "w") as archive:
        archive.writestr("RawData/labels.txt", "1 1 5 1 256\n1 1 7 257 500\n2 2 1 11 201\n")
        for sensor in ("acc", "gyro"):
            for name in ("exp01_user01", "exp02_user02"):
                with archive.open(f"RawData/{sensor}_{name}.txt", "w") as file:
                    np.savetxt(file, rng.normal(size=(500, 3)))
    task = TASKS.build("hapt(raw=true)", data_dir=tmp_path)
    assert task.shape == (6, 128)
    assert (task.train.y.tolist(), task.train.owners.tolist()) == ([4, 4, 4], [1, 1, 1])
    assert (task.test.y.tolist(), task.test.owners.tolist()) == ([0], [2])
    assert TASKS.build("hapt", data_dir=tmp_path).shape == (6 + 6 * 32 + 15,)


FILES = {
    "fashion-mnist": list(fashion_mnist.FILES.values()),
    "cifar10": ["cifar-10-python.tar.gz"],
    "shakespeare": ["shakespeare.txt.gz"],
    "harbox": ["large_scale_HARBox.zip"],
    "hapt": ["hapt.zip"],
}


@pytest.mark.parametrize("name", FILES)
def test_missing_files_are_all_named_and_damaged_ones_refused(name, tmp_path):
    with pytest.raises(FedthornError) as error:
        TASKS.build(name, data_dir=tmp_path)
    for file in FILES[name]:
        assert file in str(error.value)
        (tmp_path / file).write_text("<html>Please log in</html>")
    with pytest.raises(FedthornError, match=f"cannot read {name} from"):
        TASKS.build(name, data_dir=tmp_path)
