"""Both engines against the same run written as a stock Flower app on Ray.

128 clients, 32 a round, and an MLP on random inputs of Fashion-MNIST's shape and number. Each side
is a whole command, timed from its start to its exit.

    python -m benchmarks.flower [ROUNDS]
"""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fedthorn.core.offline import offline_environment
from fedthorn.runs.folder import OutputFolder

ROOT = Path(__file__).parents[1]
TASK = "benchmarks.plain_loop:random_task(model=mlp)"
ROUNDS = 60
RUN_TARGET, ROUND_TARGET = 8, 1.5
POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Cost:
    """What a command took, with every process that it started."""

    seconds: float
    cpu_seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        memory = f"peak {self.peak_bytes / 2**30:.1f} GiB"
        return f"{self.seconds:.1f} s ({self.cpu_seconds:.0f} CPU s, {memory})"


def measure(*arguments: object) -> Cost:
    """Run Python with these arguments. Memory is the sum of the processes' resident sizes."""
    cpu_seconds: dict[int, float] = {}
    peak = 0
    with offline_environment() as environment, tempfile.TemporaryFile("w+") as log:
        environment["PYTHONPATH"] = str(ROOT)
        started = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        child = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        status = None
        while status is None:
            resident = 0
            for process in [child, *child.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
                    resident += process.memory_info().rss
            peak = max(peak, resident)
            with suppress(psutil.TimeoutExpired):
                status = child.wait(POLL_SECONDS)
        seconds = time.perf_counter() - started
        if status:
            log.seek(0)
            sys.exit(log.read())
    return Cost(seconds, sum(cpu_seconds.values()), peak)


def stock_run(rounds: int, scratch: Path) -> tuple[Cost, float]:
    """The whole run's cost, and its median round in seconds."""
    times = scratch / "stock.json"
    # Imported and not run as a script, or Ray's workers could keep nothing between messages.
    code = f"import benchmarks._stock_app as app; app.simulate({rounds}, app.Path({str(times)!r}))"
    cost = measure("-c", code)
    moments = json.loads(times.read_text())
    return cost, statistics.median(end - start for start, end in itertools.pairwise(moments))


def our_run(rounds: int, out: Path, *flags: str) -> tuple[Cost, float]:
    """The same for `fedthorn run`. Its rounds' times leave out the checkpoint after each."""
    fixed = ("--task", TASK, "--device", "cpu", "--rounds", rounds, "--out", out)
    cost = measure("-m", "fedthorn", "run", *fixed, *flags)
    rows = OutputFolder(out).rows("rounds")
    return cost, statistics.median(float(row["seconds"]) for row in rows)


def main(arguments: Sequence[str] = ()) -> None:
    rounds = int(arguments[0]) if arguments else ROUNDS
    attacked = ("--engine", "flower", "--defense", "fedrola-pcsi", "--attack", "min-max")
    with tempfile.TemporaryDirectory() as name:
        # First, or the load that Ray leaves behind would make it choose sleeping threads.
        local, _ = our_run(rounds, Path(name, "local"), "--defense", "fedavg")
        stock, stock_round = stock_run(rounds, Path(name))
        flower, flower_round = our_run(rounds, Path(name, "flower"), *attacked)
    print(f"{rounds} rounds as a stock Flower app: {stock}")
    print(f"on the local engine: {local}, {stock.seconds / local.seconds:.1f}x", end=" ")
    print(f"(target {RUN_TARGET}x)")
    print(f"on the flower engine, with Min-Max and FedRoLA-PCSI: {flower}")
    print(
        f"its median round: stock {stock_round:.2f} s, fedthorn {flower_round:.2f} s, "
        f"{stock_round / flower_round:.1f}x (target {ROUND_TARGET}x)"
    )


if __name__ == "__main__":
    main(sys.argv[1:])
