import json
import subprocess
import sys

import pytest

from fedthorn import __version__
from fedthorn.cli import main
from fedthorn.runs.folder import OutputFolder

HEAVY = {"flwr", "jinja2", "numpy", "pandas", "ray", "scipy", "sklearn", "torch"}


@pytest.fixture
def fedthorn(tmp_path, monkeypatch, capsys):
    """Types a command in an empty folder, and gives its exit status or last words, and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(line):
        monkeypatch.setattr(sys, "argv", ["fedthorn", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().out

    return call


@pytest.mark.parametrize("line", ["--help", "list", "run --help", "run --defense medain"])
def test_answers_that_need_no_training_load_no_heavy_library(line):
    command = [sys.executable, "-X", "importtime", "-m", "fedthorn", *line.split()]
    log = subprocess.run(command, capture_output=True, text=True).stderr
    loaded = {entry.rpartition("|")[2].strip() for entry in log.splitlines()}
    assert "typer" in loaded
    assert not loaded & HEAVY


def test_help_is_plain_text(fedthorn):
    assert "FOLDER  [required]" in fedthorn("report --help")[1]


def test_the_version(fedthorn):
    assert fedthorn("--version") == (0, f"fedthorn {__version__}\n")


def test_both_forms_of_the_list_name_the_same(fedthorn):
    names = json.loads(fedthorn("list --json")[1])
    assert {"defenses", "attacks", "tasks", "studies"} <= names.keys()
    assert "fedrola-pcsi" in names["defenses"]
    words = fedthorn("list")[1].replace(",", " ").replace(":", " ").split()
    assert words == [word for kind, listed in names.items() for word in (kind, *listed)]


def test_flags_override_the_file_and_the_result_is_printed(fedthorn, tmp_path):
    file = 'Rounds = 9\nper_round = 4\npublished = true\nattack = "ipm"'
    (tmp_path / "run.toml").write_text(file)
    status, printed = fedthorn("run run.toml --rounds 2 --per-round 8 --no-published --out a")
    folder = OutputFolder(tmp_path / "a")
    expected = {"rounds": 2, "per-round": 8, "published": False, "attack": "ipm"}
    assert status == 0
    assert expected.items() <= folder.settings.items()
    assert f"{folder.summary['accuracy']:.1%}" in printed
    assert "ipm by 32 of 128 clients" in printed
    assert printed.split()[-1] == str(folder.report)
    assert folder.report.exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run --defense medain", "did you mean 'median'"),
        ("run --attack minmax", "did you mean 'min-max'"),
        ("run --task fashion", "did you mean 'fashion-mnist' or 'fashion-pairs'"),
        ("run --model mpl", "did you mean 'mlp'"),
        ("run --attack lie(zz=1)", "no option 'zz'"),
        ("run --defense absent:Rule", "cannot load"),
        ("run --clients 8 --per-round 9", "per-round (9) cannot exceed clients (8)"),
        ("run --attack lie --malicious 128", "must be fewer than clients"),
        ("run --clients 5000", "too few for 5000 clients"),
        ("run --rounds many", "rounds = 'many'"),
        ("run --device cuda:99", "no device 'cuda:99'"),
        ("run --resume", "resume needs out"),
        ("run --resume --out absent", "not a fedthorn output folder"),
        ("run absent.toml", "cannot read absent.toml"),
        ("run --task fashion-mnist --data-dir absent", "absent does not exist"),
        ("run --task fashion-mnist --data-dir .", "train-images-idx3-ubyte.gz"),
        ("report absent", "not a fedthorn output folder"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(fedthorn, tmp_path, line, cause):
    message, printed = fedthorn(line)
    assert message.startswith("error: ")
    assert cause in message
    assert "\n" not in message
    assert not printed
    assert not list(tmp_path.iterdir())


def test_an_earlier_run_is_never_written_over(fedthorn, tmp_path):
    OutputFolder.create(tmp_path / "a", "run", {"seed": 5})
    assert "choose another --out" in fedthorn("run --out a")[0]
    assert OutputFolder(tmp_path / "a").settings == {"seed": 5}
