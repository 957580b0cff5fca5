"""A run that is cut short anywhere resumes to exactly the uninterrupted result."""

import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fedthorn.catalog import ATTACKS, DEFENSES
from fedthorn.errors import FedthornError
from fedthorn.experiments import run
from fedthorn.federation.local_engine import LocalEngine, LocalRing
from fedthorn.runs import checkpoint
from fedthorn.runs.folder import OutputFolder

SMALL = {"clients": 16, "per-round": 8, "local-epochs": 1, "batch-size": 64, "device": "cpu"}
STATEFUL = {"defense": "fedrola-pcsi", "attack": "gaussian", "server-optimizer": "fedadam"}
FILE_EVENTS = ("open", "os.link", "os.mkdir", "os.remove", "os.rename")


class Interrupted(Exception):
    pass


def result(out):
    """All that a run leaves behind, but for its timings."""
    folder = OutputFolder(out)
    rows = [*folder.rows("rounds"), *folder.rows("clients"), folder.summary]
    untimed = [{k: v for k, v in row.items() if not k.endswith("seconds")} for row in rows]
    return (out / "model.safetensors").read_bytes(), untimed


def interrupt(settings, after):
    def on_round(row):
        if row["round"] == after:
            raise Interrupted

    with pytest.raises(Interrupted):
        run(settings, on_round)


@pytest.fixture(autouse=True)
def checkpoint_every_round(monkeypatch):
    for engine in (LocalEngine, LocalRing):
        monkeypatch.setattr(engine, "checkpoint_share", 1.0)


def check_resumes(tmp_path, settings, rounds=6):
    settings = {**SMALL, **settings, "rounds": rounds}
    run(settings, out=tmp_path / "whole")
    interrupt({**settings, "out": tmp_path / "cut"}, after=rounds // 2)
    assert checkpoint.load(tmp_path / "cut" / checkpoint.FILE_NAME)["round"] == rounds // 2
    run(out=tmp_path / "cut", resume=True)
    assert result(tmp_path / "cut") == result(tmp_path / "whole")


def test_defence_adversary_and_optimiser_all_resume(tmp_path):
    check_resumes(tmp_path, STATEFUL)


@pytest.mark.slow
@pytest.mark.parametrize("defense", DEFENSES.entries)
def test_every_defence_resumes(tmp_path, defense):
    check_resumes(tmp_path, {"defense": defense, "attack": "lie"}, rounds=24)


@pytest.mark.slow
@pytest.mark.parametrize("attack", ATTACKS.entries)
def test_every_attack_resumes(tmp_path, attack):
    task = "tests.fixtures.wards:task" if attack == "rare-combination" else "digits"
    check_resumes(tmp_path, {"task": task, "defense": "median", "attack": attack})


@pytest.mark.slow
def test_the_flower_engine_resumes(tmp_path):
    settings = {**SMALL, **STATEFUL, "engine": "flower", "rounds": 8}
    run(settings, out=tmp_path / "whole")
    interrupt({**settings, "out": tmp_path / "cut"}, after=2)
    assert len(OutputFolder(tmp_path / "cut").rows("rounds")) < 8
    run(out=tmp_path / "cut", resume=True)
    assert result(tmp_path / "cut") == result(tmp_path / "whole")


def test_a_run_killed_before_or_during_any_write_resumes(tmp_path):
    # In a process of one thread, which can safely fork a victim for each moment.
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, __file__, tmp_path], env=environment, timeout=600)
    assert done.returncode == 0


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs root, to mount a small disk")

    def fill_disk(row):
        if row["round"] == 2:
            (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free))

    settings = {**SMALL, **STATEFUL, "rounds": 4}
    try:
        with pytest.raises((FedthornError, OSError), match="No space left"):
            run(settings, fill_disk, out=disk / "cut")
        assert checkpoint.load(disk / "cut" / checkpoint.FILE_NAME)["round"] == 2
        (disk / "filler").unlink()
        run(out=disk / "cut", resume=True)
        assert result(disk / "cut") == result(run(settings, out=tmp_path / "whole").path)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_two_runs_cannot_share_a_folder(tmp_path):
    def resume_meanwhile(row):
        with pytest.raises(FedthornError, match="another process is still running"):
            run(out=tmp_path, resume=True)

    assert run(SMALL, resume_meanwhile, rounds=2, out=tmp_path).summary["rounds"] == 2


def test_resuming_with_another_setting_is_refused_even_once_the_run_has_ended(tmp_path):
    interrupt({**SMALL, "rounds": 3, "out": tmp_path}, after=1)
    for _ in ("interrupted", "finished"):
        with pytest.raises(FedthornError, match="cannot resume with rounds = 5"):
            run(out=tmp_path, resume=True, rounds=5)
        assert run(SMALL, out=tmp_path, resume=True).summary["rounds"] == 3


def test_a_damaged_checkpoint_is_reported_and_costs_no_row(tmp_path):
    interrupt({**SMALL, "rounds": 3, "out": tmp_path}, after=2)
    os.truncate(tmp_path / checkpoint.FILE_NAME, 1000)
    with pytest.raises(FedthornError, match="cannot read the checkpoint"):
        run(out=tmp_path, resume=True)
    assert len(OutputFolder(tmp_path).rows("rounds")) == 2


def test_a_checkpoint_keeps_keys_dtypes_and_big_numbers(tmp_path):
    counter = torch.tensor([3], dtype=torch.int16)
    checkpoint.save(tmp_path / "file", {2**63 + 1: [counter, None, 2**100], "tensor": float("inf")})
    loaded = checkpoint.load(tmp_path / "file")
    assert loaded == {2**63 + 1: [counter, None, 2**100], "tensor": float("inf")}
    assert loaded[2**63 + 1][0].dtype == torch.int16


def die_at_file_event(out, number):
    events = itertools.count()

    def hook(event, arguments):
        ours = event in FILE_EVENTS and str(arguments[0]).startswith(str(out))
        reading = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if ours and not reading and next(events) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def die_at_byte(size):
    """The kernel kills the process in the middle of the write that takes a file past `size`."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def kill_everywhere(folder):
    LocalEngine.checkpoint_share = 1.0
    settings = {**SMALL, **STATEFUL, "rounds": 3}
    expected = result(run(settings, out=folder / "whole").path)

    def killed(out, on_round=None, first=lambda: None):
        if (victim := os.fork()) == 0:
            first()
            run(settings, on_round, out=out)
            os._exit(0)
        ending = os.waitpid(victim, 0)[1]
        run(settings, out=out, resume=(out / "settings.json").exists())
        assert result(out) == expected, out
        assert not [*out.glob(".checkpoint*"), *out.glob(".tmp*")], out
        return os.WIFSIGNALED(ending)

    for number in itertools.count():
        out = folder / f"event-{number}"
        if not killed(out, first=lambda out=out, number=number: die_at_file_event(out, number)):
            break
    assert number > 20, "the hook saw too few of the run's writes"

    # Inside the settings and the first checkpoint, then a later row and a later checkpoint.
    for size in (100, 20_000):
        assert killed(folder / f"byte-{size}", first=lambda size=size: die_at_byte(size))
    for more in (25, 20_000):
        out = folder / f"later-byte-{more}"

        def limit(row, out=out, more=more):
            die_at_byte((out / "clients.csv").stat().st_size + more)

        assert killed(out, limit)


if __name__ == "__main__":
    kill_everywhere(Path(sys.argv[1]))
