"""Each command and task at its usual size and at ten times that, in CPU seconds on one thread.

Tasks other than `digits` are read from FEDTHORN_DATA_DIR, and are never downloaded.

    python -m benchmarks.scaling [commands] [tasks]
"""

import logging
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from fedthorn.catalog import TASKS
from fedthorn.errors import FedthornError
from fedthorn.experiments import run, sweep
from fedthorn.federation.federation import Federation
from fedthorn.federation.local_engine import LocalEngine
from fedthorn.runs.folder import Row
from fedthorn.settings.federation import RunSettings

Times = dict[str, float]

CLIENTS, PER_ROUND, ROUNDS, SEEDS = 128, 32, 60, 25
CONTEST = {"defense": "median", "attack": "lie", "device": "cpu"}
GRID = {"defense": ["oracle", "median"], "attack": ["none", "lie"], "device": "cpu"}
BRIEF = {"clients": 8, "rounds": 1, "client_rows": 8}


def timed(work: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    def used() -> float:
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    before = used()
    work(*arguments, **keywords)
    return used() - before


def command(*words: object, **settings: object) -> float:
    line = [sys.executable, "-m", "fedthorn", *map(str, words)]
    for name, value in settings.items():
        flag, text = name.replace("_", "-"), ",".join(value) if isinstance(value, list) else value
        if isinstance(value, bool):
            line.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            line.append(f"--{flag}={text}")
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return timed(subprocess.run, line, env=environment, check=True, stdout=subprocess.DEVNULL)


def time_run(scratch: Path, clients: int = 1, rounds: int = 1) -> Times:
    """The run from Python is stopped after its last round, which leaves one to resume."""
    size = {"clients": clients * CLIENTS, "per_round": clients * PER_ROUND}
    settings = {**CONTEST, **size, "rounds": rounds * ROUNDS}

    def stop_at_last(row: Row) -> None:
        if row["round"] == settings["rounds"]:
            raise InterruptedError

    def stopped() -> None:
        with suppress(InterruptedError):
            run(settings, stop_at_last, out=scratch / "stopped")

    return {
        "run()": timed(stopped),
        "fedthorn run": command("run", out=scratch / "whole", **settings),
        "fedthorn run --resume": command("run", "--resume", out=scratch / "stopped"),
        "fedthorn report": command("report", scratch / "whole"),
    }


def time_sweep(scratch: Path, scale: int) -> Times:
    """Runs so brief that the sweep's own work shows. The command finds them all played."""
    grid = {**GRID, **BRIEF, "seeds": scale * SEEDS, "out": scratch}
    return {
        "sweep()": timed(sweep, serial=True, **grid),
        "fedthorn sweep, resumed": command("sweep", "--serial", **grid),
        "fedthorn report": command("report", scratch),
    }


def time_task(scratch: Path, task: str, scale: int) -> Times:
    """An `mlp` plays a whole round. A larger network trains 1 or 10 clients for one step each."""
    data = os.environ.get("FEDTHORN_DATA_DIR", scratch)
    given = {"task": task, "clients": scale * CLIENTS, "defense": "fedavg", "device": "cpu"}
    if "mlp" in TASKS.build(task, data_dir=Path(data)).recipes:  # which also fills the cache
        size, tested = {"model": "mlp", "per_round": scale * PER_ROUND}, 10_000
    else:
        size, tested = {"per_round": scale, "client_rows": 16, "local_epochs": 1}, 32
    settings = RunSettings.of(given, size, {"data_dir": data})
    federation = Federation(settings)
    engine, model = LocalEngine(federation), federation.initial_model
    test = federation.task.test
    rows = torch.arange(scale * tested) % len(test)
    x, y = federation.task.prepare(test.x[rows]), test.y[rows]
    return {
        "load and partition": timed(Federation, settings),
        "round": min(timed(engine.play, 1, federation.sample(1), model) for _ in range(2)),
        "test": min(timed(federation.trainer.accuracy, model, x, y) for _ in range(2)),
    }


def compare(title: str, measure: Callable[[Path, int], Times]) -> None:
    try:
        with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
            usual, tenfold = measure(Path(small), 1), measure(Path(large), 10)
    except FedthornError as error:
        print(f"{title}: not measured, as {error}")
        return
    for name, seconds in usual.items():
        ratio = tenfold[name] / seconds
        print(f"{title}, {name}: {seconds:.3f} s, {tenfold[name]:.3f} s, {ratio:.1f}x", flush=True)


def main(parts: Sequence[str]) -> None:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # That large networks train one client at a time.
    if "commands" in parts:
        print(f"fedthorn list: {command('list'):.3f} s")
        with tempfile.TemporaryDirectory() as scratch:  # Leaves imports out of Python's timings.
            sweep(out=scratch, serial=True, seeds=2, **GRID, **BRIEF)
        compare("10x the clients", lambda scratch, scale: time_run(scratch, clients=scale))
        compare("10x the rounds", lambda scratch, scale: time_run(scratch, rounds=scale))
        compare("10x the runs", time_sweep)
    for task in TASKS.entries if "tasks" in parts else ():
        compare(task, lambda scratch, scale, task=task: time_task(scratch, task, scale))


if __name__ == "__main__":
    main(sys.argv[1:] or ["commands", "tasks"])
