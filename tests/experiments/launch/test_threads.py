import os
import subprocess
import sys

import psutil
import pytest
import torch

from fedthorn.experiments.launch import threads

CASES = {
    "idle": ("0.05 0.05 0.00 1/412 9876", None, None),
    "just after a run": ("2.10 1.05 0.50 1/412 9876", None, None),
    "busy now": ("0.05 0.05 0.00 2/412 9876", None, "PASSIVE"),
    "a lull": ("8.30 8.40 8.80 1/412 9876", None, "PASSIVE"),
    "the user's choice": ("8.30 8.40 8.80 9/412 9876", "ACTIVE", "ACTIVE"),
    "not Linux": (None, None, None),
}


@pytest.mark.parametrize(("load", "chosen", "expected"), CASES.values(), ids=CASES)
def test_threads_sleep_only_on_a_busy_machine(load, chosen, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(os, "environ", {"OMP_WAIT_POLICY": chosen} if chosen else {})
    monkeypatch.setattr(threads, "LOAD", tmp_path / "loadavg")
    if load:
        threads.LOAD.write_text(load)
    threads.yield_if_busy()
    assert os.environ.get("OMP_WAIT_POLICY") == expected


@pytest.mark.parametrize(("running", "crowded"), [(1, False), (5, True)])
def test_a_call_from_python_outnumbers_the_cores_only_on_a_busy_machine(
    running, crowded, tmp_path, monkeypatch
):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.setattr(threads, "LOAD", tmp_path / "loadavg")
    threads.LOAD.write_text(f"0.05 0.05 0.00 {running}/412 9876")
    torch.set_num_threads(2)
    try:
        before, environment = psutil.Process().num_threads(), dict(os.environ)
        with threads.sharing_cores():
            assert (psutil.Process().num_threads() - before > os.cpu_count()) == crowded
            assert (torch.get_num_threads(), os.environ) == (2, environment)
    finally:
        torch.set_num_threads(1)


def test_a_command_can_choose_before_pytorch_loads():
    code = "import sys, fedthorn.cli; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
