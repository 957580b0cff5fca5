"""A strategy's time and memory beside Flower's FedAvg, for a large model and for many clients.

    python -m benchmarks.strategy_scale [DEFENSE ...] [--shape CLIENTS LAYERS VALUES_PER_LAYER]

Times are processor seconds, on Linux. The defence `fedavg` shows the Flower shell's own cost.
"""

import argparse
import ctypes
import logging
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.aggregation import peak_growth
from fedthorn.core.offline import SWITCHES

SHAPES = [(10, 200, 550_000), (2000, 300, 256)]
UPDATE_SIZE = 1e-3
MOST_TIME, MOST_MODELS, MOST_SPARE = 4, 4, 0.4 * 2**30


def one_round(clients: int, layers: int, values: int) -> tuple[Any, list[Any]]:
    """A global model, and replies that share a direction and differ by noise."""
    from flwr.app import Array, ArrayRecord, Message, Metadata, MetricRecord, RecordDict

    rng = np.random.default_rng(0)
    model = rng.random((layers, values), np.float32)
    template = Array(model[0])
    header = template.data[: -model[0].nbytes]

    def record(rows: Any) -> ArrayRecord:
        facts = (template.dtype, template.shape, template.stype)
        return ArrayRecord(
            {f"{n}.weight": Array(*facts, header + row.tobytes()) for n, row in enumerate(rows)}
        )

    replies = []
    for node in range(2, clients + 2):
        rows = (row + UPDATE_SIZE * (rng.random(values, np.float32) - 0.25) for row in model)
        metrics = MetricRecord({"num-examples": 100})
        content = RecordDict({"arrays": record(rows), "metrics": metrics})
        metadata = Metadata(1, "", node, 1, "", "", time.time(), 3600, "train")
        replies.append(Message(content=content, metadata=metadata))
    return record(model), replies


def seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def measure(defenses: list[str], clients: int, layers: int, values: int) -> None:
    from flwr.serverapp.strategy import FedAvg

    from fedthorn.strategies import Defended

    logging.getLogger("flwr").setLevel(logging.ERROR)
    arrays, replies = one_round(clients, layers, values)
    size = 4 * layers * values
    peer = seconds(lambda: FedAvg().aggregate_train(1, replies))
    print(
        f"{clients:,} clients x {layers} layers x {values:,} values: Flower's FedAvg {peer:.2f} s "
        f"(targets: {MOST_TIME}x, {(MOST_MODELS * size + MOST_SPARE) / 2**30:.2f} GiB and tables)"
    )
    for name in defenses:

        def play(name: str = name) -> None:
            strategy = Defended(name)
            strategy.expect(1, arrays, range(2, clients + 2))
            model, _ = strategy.aggregate_train(1, replies)
            assert model, strategy.outcome.failure

        ctypes.CDLL(None).malloc_trim(0)  # glibc would serve the round from pages freed earlier
        peak, ours = peak_growth(play), seconds(play)
        print(f"  {name:18}{ours:7.2f} s, {ours / peer:5.2f}x, {peak / 2**30:5.2f} GiB more")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("defenses", nargs="*", default=["fedavg", "thorn"])
    parser.add_argument("--shape", nargs=3, type=int, help="default: 10 x 110M, then 2,000 x 300")
    arguments = parser.parse_args()
    os.environ.update(SWITCHES)
    for shape in [arguments.shape] if arguments.shape else SHAPES:
        measure(arguments.defenses, *shape)


if __name__ == "__main__":
    main()
