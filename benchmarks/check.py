"""One clean play of `fedthorn check` against `flwr run`, on the same small app with ten nodes.

Each side is a whole command. Flower's SuperLink is already up, and its start is not counted.

    python -m benchmarks.check [ROUNDS]
"""

import os
import re
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.flower import ROOT, measure
from fedthorn.core.offline import offline_environment
from fedthorn.runs.folder import OutputFolder

PROJECT = ROOT / "tests" / "projects" / "convnet"
FEDERATION = "num-supernodes=10 client-resources-num-cpus=1"
EVALUATION = re.compile(r"round \d+: accuracy (\S+), loss (\S+)")
ROUNDS, TARGET = 4, 3
ROUNDING = 1e-4
"""Flower sums replies in the order of their arrival."""


@contextmanager
def superlink(home: Path, environment: dict[str, str]) -> Iterator[psutil.Popen]:
    """One on loopback, which `flwr run` takes for its local one in the updated `environment`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    environment |= {"FLWR_HOME": str(home), "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": port}
    command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    link = psutil.Popen([*command, "--port", port], env=environment, cwd=home, **quiet)
    try:
        while not any(each.status == psutil.CONN_LISTEN for each in link.net_connections()):
            if link.poll() is not None:
                sys.exit("the SuperLink did not start")
            time.sleep(0.2)
        yield link
    finally:
        for process in [*link.children(recursive=True), link]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        link.wait()


def cpu_seconds(*roots: psutil.Process) -> dict[int, float]:
    found = {}
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            for process in [root, *root.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    found[process.pid] = sum(process.cpu_times()[:2])
    return found


def flwr_run(config: str, scratch: Path) -> tuple[float, float, str]:
    """Its seconds, its CPU seconds and its log."""
    command = ["flwr", "run", PROJECT, "--stream", "-c", config, "--federation-config", FEDERATION]
    with offline_environment() as environment, (scratch / "flwr.log").open("w+") as log:
        environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), environment["PATH"]])
        environment |= {"PYTHONPATH": str(ROOT), "RAY_worker_niceness": "0"}
        with superlink(scratch, environment) as link:
            used = cpu_seconds(link)
            before, started = sum(used.values()), time.perf_counter()
            run = psutil.Popen(command, env=environment, stdout=log, stderr=log)
            while run.poll() is None:
                used |= cpu_seconds(link, run)
                time.sleep(0.25)
            seconds = time.perf_counter() - started
        log.seek(0)
        return seconds, sum(used.values()) - before, log.read()


def main(arguments: Sequence[str] = ()) -> None:
    rounds = int(arguments[0]) if arguments else ROUNDS
    config = f"num-server-rounds={rounds}"
    with tempfile.TemporaryDirectory() as name:
        folder = OutputFolder(Path(name, "check"))
        flags = ("--attack", "none", "--defense", "project", "--run-config", config)
        ours = measure("-m", "fedthorn", "check", PROJECT, *flags, "--out", folder.path)
        (play,) = folder.summary["findings"]
        our_log = (folder.path / "logs" / play["log"]).read_text()
        seconds, cpu, their_log = flwr_run(config, Path(name))
    here, there = (
        [float(number) for line in EVALUATION.findall(log) for number in line]
        for log in (our_log, their_log)
    )
    if len(here) != len(there):
        sys.exit(their_log)
    gap = max(abs(a - b) for a, b in zip(here, there, strict=True))
    print(f"{rounds} rounds under flwr run: {seconds:.1f} s ({cpu:.0f} CPU s)")
    print(f"in a check: {ours}, {seconds / ours.seconds:.1f}x (target {TARGET}x),", end=" ")
    print(f"{cpu / ours.cpu_seconds:.1f}x by CPU time")
    print(f"last accuracy {there[-2]} and {here[-2]}; no round's figures differ by over {gap:.0e}")
    if gap > ROUNDING:
        sys.exit("the results differ")


if __name__ == "__main__":
    main(sys.argv[1:])
