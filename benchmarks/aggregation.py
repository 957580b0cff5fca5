"""Aggregation against Flower's strategies and ByzFL's rules, and its memory and growth.

    python -m benchmarks.aggregation [flower] [fedavg] [byzfl] [memory] [growth] [--cpu-time]

By default it runs the first two, in under a minute. The others take minutes.
`--cpu-time` counts processor seconds in place of the clock's, for a busy machine.
"""

import gc
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from fedthorn.aggregation import Updates, build_defense
from fedthorn.aggregation.kernels.linear import empty_rows
from fedthorn.catalog import DEFENSES, ORACLE, STAGES
from fedthorn.core.layout import Layout, Model
from fedthorn.core.offline import SWITCHES
from fedthorn.tasks import models

Clock = Callable[[], float]

CLIENTS = 32
ROUNDS = [(n, models.mlp) for n in (10, 40, 400)] + [(n, models.alexnet) for n in (10, 40)]
MOST_FOR_BULYAN = 2**28  # clients² × weights: Flower's takes minutes on more
UPDATE_SIZE = 1e-3
PROBE = 16  # ByzFL's quicker array type is found on this fraction of the coordinates
EVERY_RULE = [*(name for name in DEFENSES.entries if name != ORACLE), "arc+nnm+trimmed-mean"]


def best_time(clock: Clock, prepare: Callable[[], Callable[[], object]], repeats: int) -> float:
    """The shortest of several runs, each of a freshly prepared piece of work."""
    times = []
    for _ in range(repeats):
        work = prepare()
        gc.collect()  # or a full collection, which outlasts a small round, falls on either side
        started = clock()
        work()
        times.append(clock() - started)
    return min(times)


def peak_growth(work: Callable[[], object]) -> int:
    """The most bytes by which the process grows while it does `work`."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.002):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return max(sizes) - sizes[0]


def random_rows(n: int, d: int) -> Tensor:
    rows = empty_rows(n, d)
    np.random.default_rng(0).random(dtype=np.float32, out=rows.numpy())
    return rows.sub_(0.5).mul_(UPDATE_SIZE)


class Round:
    """One round's replies, to hand to any strategy's `aggregate_train`."""

    def __init__(self, model: Model, clients: int = CLIENTS) -> None:
        os.environ.update(SWITCHES)
        from fedthorn.strategies.replies.records import to_record

        logging.getLogger("flwr").setLevel(logging.ERROR)
        layout = Layout.of(model)
        self.arrays = to_record(model)
        self.sent = [to_record(layout.add(model, row)) for row in random_rows(clients, layout.size)]
        self.size = clients * layout.size * torch.float32.itemsize

    def prepare(self, strategy: Any) -> Callable[[], object]:
        """New replies each time, since some of Flower's strategies empty theirs."""
        from flwr.app import ArrayRecord, Message, Metadata, MetricRecord, RecordDict

        if hasattr(strategy, "expect"):  # Flower's own need not be told the global model.
            strategy.expect(1, self.arrays, range(2, len(self.sent) + 2))
        replies = []
        for node, arrays in enumerate(self.sent, start=2):
            metrics = MetricRecord({"num-examples": 100})
            content = RecordDict({"arrays": ArrayRecord(dict(arrays)), "metrics": metrics})
            metadata = Metadata(1, "", node, 1, "", "", time.time(), 3600, "train")
            replies.append(Message(content=content, metadata=metadata))
        return partial(strategy.aggregate_train, 1, replies)


def against_flower(clock: Clock) -> None:
    """Each strategy is new, so this is its first round. Flower's gets the best of three."""
    os.environ.update(SWITCHES)
    from flwr.serverapp import strategy as flower

    from fedthorn import strategies as ours

    print("| Clients × weights | Median | Trimmed mean | Krum | Multi-Krum | Bulyan |")
    print("|---" * 6 + "|")
    for n, network in ROUNDS:
        round = Round(network((1, 28, 28), 10).state_dict(), n)
        values, f = round.size // 4, {"num_malicious_nodes": (n - 3) // 4}
        cases = [
            (ours.Median, flower.FedMedian, {}),
            (ours.TrimmedMean, flower.FedTrimmedAvg, {"beta": 0.25}),
            (ours.Krum, flower.Krum, f),
            (ours.MultiKrum, flower.MultiKrum, f | {"num_nodes_to_select": n - n // 4}),
            (ours.Bulyan, flower.Bulyan, f),
        ]
        cells = []
        for *makers, options in cases:
            mine, theirs = (partial(round.prepare, make(**options)) for make in makers)
            if makers[0] is ours.Bulyan and n * values > MOST_FOR_BULYAN:
                cells.append("not run")
                continue
            first = best_time(clock, mine, 1)
            peer = best_time(clock, theirs, 1 if makers[0] is ours.Bulyan else 3)
            cells.append(f"{peer / first:.1f}×")
        print(f"| {n} × {values // n:,} | {' | '.join(cells)} |", flush=True)


def against_fedavg(clock: Clock) -> None:
    round = Round(models.alexnet((1, 28, 28), 10).state_dict())
    from flwr.serverapp import strategy as flower

    from fedthorn import strategies as ours

    fedavg = best_time(clock, partial(round.prepare, flower.FedAvg()), 5)
    print()
    print(f"aggregate_train, 32 x 2.5M, in units of Flower's FedAvg, {fedavg:.3f} s (target 4)")
    for name in (name for name in EVERY_RULE if name.startswith(("fedavg", "fedrola", "thorn"))):
        seconds = best_time(clock, partial(round.prepare, ours.Defended(name)), 5)
        print(f"  {name:22}{seconds:7.3f} s: {seconds / fedavg:5.1f}")


def byzfl_cases(f: int, radius: float) -> dict[str, Callable[[], list[Any]]]:
    """Each defence here, and the steps that do the same work in ByzFL."""
    import byzfl as peer

    return {
        "fedavg": lambda: [peer.Average()],
        "median": lambda: [peer.Median()],
        "trimmed-mean": lambda: [peer.TrMean(f)],
        "krum": lambda: [peer.Krum(f)],
        "multi-krum": lambda: [peer.MultiKrum(f)],
        "geometric-median(iterations=3)": lambda: [peer.GeometricMedian(1e-6, 3)],
        f"centered-clipping(iterations=1,tau={radius})": lambda: [
            peer.CenteredClipping(tau=radius)
        ],
        "caf": lambda: [peer.CAF(f)],
        f"clip(norm={radius})": lambda: [peer.Clipping(radius)],
        "arc": lambda: [peer.ARC(f)],
        "arc+fedavg": lambda: [peer.ARC(f), peer.Average()],
        "nnm+fedavg": lambda: [peer.NNM(f), peer.Average()],
        "bucketing+fedavg": lambda: [peer.Bucketing(2), peer.Average()],
    }


def time_byzfl(clock: Clock, make: Callable[[], list[Any]], rows: Tensor, whole: bool) -> float:
    """ByzFL's time on NumPy or PyTorch arrays, whichever suits it better."""

    def prepare(values: Tensor, as_numpy: bool) -> Callable[[], object]:
        copy = values.numpy().copy()  # Some of its steps overwrite their input.

        def work() -> None:
            vectors = copy if as_numpy else torch.from_numpy(copy)
            for step in make():
                vectors = step(vectors)

        return work

    part = rows[:, : rows.shape[1] // PROBE]
    probes = {kind: best_time(clock, partial(prepare, part, kind), 2) for kind in (True, False)}
    quicker = min(probes, key=probes.__getitem__)
    if not whole:
        return PROBE * probes[quicker]
    return best_time(clock, partial(prepare, rows, quicker), 2 if probes[quicker] > 0.02 else 3)


def prepare_rule(name: str, rows: Tensor) -> Callable[[], object]:
    if name.split("(")[0] in STAGES.entries:
        return partial(STAGES.build(name).apply, Updates(rows))
    defense = build_defense(name, published=True, server_update=lambda updates: rows[0]).seed(0)
    return lambda: defense.aggregate(Updates(rows))


def against_byzfl(clock: Clock) -> None:
    for n, d in ((CLIENTS, 2_500_000), (256, 100_000)):
        rows = random_rows(n, d)
        one_pass = best_time(clock, lambda rows=rows: rows.sum, 5)
        print(f"{n} x {d:,}, against ByzFL (target 2x, or 2 passes of {one_pass:.4f} s)")
        for name, make in byzfl_cases(n // 4, round(rows.norm(dim=1).median().item(), 7)).items():
            # ByzFL's NNM holds n − f copies of its input, 8 and 20 GB here, so it runs on a part.
            peer = time_byzfl(clock, make, rows, whole=not name.startswith("nnm"))
            seconds = best_time(clock, partial(prepare_rule, name, rows), 3)
            ratios = f"{peer / seconds:5.1f}x, {seconds / one_pass:4.1f} passes"
            print(f"  {name.split('(')[0]:22}{seconds:7.3f} s, ByzFL {peer:6.3f} s: {ratios}")


def memory(clock: Clock) -> None:
    round = Round(models.resnet18((3, 32, 32), 100).state_dict())
    from fedthorn import strategies

    print("aggregate_train, 32 x 11M: peak memory over the updates' size (target 1.5 + history)")
    for name in EVERY_RULE:
        trusting = strategies.FLTrust(lambda arrays: round.sent[0])
        work = round.prepare(trusting if name == "fltrust" else strategies.Defended(name))
        started = clock()
        peak = peak_growth(work)
        print(f"  {name:22}{peak / round.size:5.2f}, {clock() - started:5.2f} s")


def growth(clock: Clock) -> None:
    few, many = random_rows(CLIENTS, 100_000), random_rows(10 * CLIENTS, 100_000)
    print("From 32 to 320 clients a round, 100,000 values each: n·d is 10x and n²·d is 100x")
    for name in EVERY_RULE:
        small, large = (best_time(clock, partial(prepare_rule, name, r), 2) for r in (few, many))
        peak = peak_growth(prepare_rule(name, many)) / many.nbytes
        print(f"  {name:22}{large:7.3f} s, {large / small:5.1f}x, peak {peak:4.2f} of the updates")


PARTS = {
    "flower": against_flower,
    "fedavg": against_fedavg,
    "byzfl": against_byzfl,
    "memory": memory,
    "growth": growth,
}


def main(arguments: Sequence[str] = ()) -> None:
    clock = time.process_time if "--cpu-time" in arguments else time.perf_counter
    print(f"{torch.get_num_threads()} CPU threads\n")
    for name in [name for name in arguments if name != "--cpu-time"] or ["flower", "fedavg"]:
        PARTS[name](clock)


if __name__ == "__main__":
    main(sys.argv[1:])
