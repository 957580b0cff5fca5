"""Each feature at a small size and at ten times that, in CPU seconds on one thread.

    python -m benchmarks.features [FEATURE ...]

A command is timed whole, and a Python call after its imports. Every input is made up or bundled.
"""

import logging
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from benchmarks.aggregation import Round
from benchmarks.flower import ROOT
from benchmarks.scaling import Times, command, compare, timed
from fedthorn.experiments import audit, check, run, sweep
from fedthorn.experiments.reconstruction.recordings import reconstruct_recording
from fedthorn.experiments.suite import run_suite
from fedthorn.federation.tabular import TableTask
from fedthorn.leakage import TableEncoder
from fedthorn.tasks import Examples, Recipe, Task
from fedthorn.tasks.models import mlp

DIGITS = {"task": "digits", "model": "mlp(hidden=32)", "device": "cpu"}
SCENARIO = """
[scenario.flipped]
task = "digits"
model = "mlp(hidden=32)"
clients = 8
rounds = 5
attack = "label-flip"
"""


def both(name: str, call: Callable[..., object], scratch: Path, *words: Any, **given: Any) -> Times:
    """The same work from Python and as a command, and its report drawn again."""
    return {
        "Python": timed(call, *words, out=scratch / "python", **given),
        "command": command(name, *words, out=scratch / "command", **given),
        "report": command("report", scratch / "command"),
    }


def time_suite(scratch: Path, scale: int) -> Times:
    (scenarios := scratch / "scenarios.toml").write_text(SCENARIO)
    return both("suite", run_suite, scratch, scenarios=scenarios, seeds=2 * scale, workers=1)


def time_check(scratch: Path, scale: int) -> Times:
    project = ROOT / "tests" / "projects" / "convnet"
    plays = {"attack": "sign-flip", "defense": "median", "run_config": "num-server-rounds=2"}
    return both("check", check, scratch, project, nodes=10 * scale, **plays)


def made_up_table(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, 6)).round(2)).add_prefix("measure")
    table["kind"] = rng.choice([*"abcdefgh"], rows)
    table["label"] = table["measure0"] + rng.normal(size=rows) > 0
    return table


def table_task() -> Task:
    table = made_up_table(2000)
    labels, encoder = table.pop("label").to_numpy(int), TableEncoder.fit(table)
    examples = Examples(encoder.encode(table), labels)
    return TableTask(examples, examples, 2, {"mlp": Recipe(max_grad_norm=0)}, encoder=encoder)


def time_audit(scratch: Path, scale: int) -> Times:
    made_up_table(rows := 2000 * scale).to_csv(path := scratch / "table.csv", index=False)
    training = {"site_rows": rows // 10, "local_epochs": 1, "rounds": 10}
    effort = {"trials": 2, "effort": 0.1, "mitigate": False}
    return both("audit", audit, scratch, path, label="label", **training, **effort)


def time_arena(scratch: Path, scale: int) -> Times:
    grid = {"defense": ["oracle", "thorn"], "attack": "badnets", "clients": 16, "per_round": 16}
    return both("sweep", sweep, scratch, **DIGITS, **grid, rounds=5, seeds=2 * scale, serial=True)


def time_trigger_test(scratch: Path, scale: int) -> Times:
    size = {"clients": 32 * scale, "per_round": 32 * scale, "rounds": 5}
    contest = {"defense": "trigger-test+fedavg", "attack": "badnets"}
    return both("run", run, scratch, **DIGITS, **size, **contest)


def time_recording(scratch: Path, scale: int) -> Times:
    from fedthorn.strategies import Curious, Defended

    settings = {**DIGITS, "clients": 8, "per_round": 8, "defense": "fedavg", "rounds": 20 * scale}
    strategy = Curious(Defended("fedavg"), scratch / "strategy")
    return {
        "Python": timed(run, record=scratch / "first", out=scratch / "python", **settings),
        "command": command("run", record=scratch / "second", out=scratch / "command", **settings),
        "strategy": play(strategy, nodes=8, rounds=20 * scale),
    }


def time_reconstruct(scratch: Path, scale: int) -> Times:
    sites = {"task": "benchmarks.features:table_task", "clients": 4, "client_rows": 16}
    run(**sites, sends="gradient", rounds=scale, record=scratch / "seen", out=scratch / "run")
    return both("reconstruct", reconstruct_recording, scratch, scratch / "seen")


def time_shadow_mode(scratch: Path, scale: int, grown: str) -> Times:
    from fedthorn.strategies import Thorn

    size = {"nodes": 10, "rounds": 20}
    size[grown] *= scale
    return {
        "without a folder": play(Thorn(enforce=False), **size),
        "strategy": play(Thorn(enforce=False, out=scratch / "watched"), **size),
        "report": command("report", scratch / "watched"),
    }


def play(strategy: Any, nodes: int, rounds: int) -> float:
    """The server's time for rounds in which the same replies come back."""
    round = Round(mlp((64,), 10, "32").state_dict(), nodes)
    return sum(timed(round.prepare(strategy)) for _ in range(rounds))


FEATURES: dict[str, tuple[str, Callable[[Path, int], Times]]] = {
    "suite": ("2 → 20 seeds", time_suite),
    "check": ("10 → 100 nodes", time_check),
    "audit": ("200 → 2,000 rows a site", time_audit),
    "arena": ("2 → 20 seeds", time_arena),
    "trigger-test": ("32 → 320 clients", time_trigger_test),
    "recording": ("20 → 200 rounds", time_recording),
    "reconstruct": ("4 → 40 updates", time_reconstruct),
    "shadow-rounds": ("20 → 200 rounds", partial(time_shadow_mode, grown="rounds")),
    "shadow-nodes": ("10 → 100 nodes", partial(time_shadow_mode, grown="nodes")),
}


def main(names: Sequence[str]) -> None:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:  # Leaves imports out of Python's timings.
        run(**DIGITS, rounds=1, out=scratch)
    for name in names:
        growth, measure = FEATURES[name]
        compare(f"{name}, {growth}", measure)


if __name__ == "__main__":
    main(sys.argv[1:] or list(FEATURES))
