"""A strategy's time and memory beside Flower's FedAvg, for a large model and for many clients.

    python -m benchmarks.strategy_scale [DEFENSE ...] [--shape CLIENTS LAYERS VALUES_PER_LAYER]

Times are processor seconds, on Linux. The defence `fedavg` shows the Flower shell's own cost.
"""

import argparse
import ctypes
import logging
import math
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.aggregation import peak_growth
from fedthorn.aggregation.thorn.rule import Thorn
from fedthorn.core.offline import SWITCHES

SHAPES = [(10, 200, 550_000), (2000, 300, 256)]
FIRST = (64, 784)
"""The smallest first layer: that of an MLP for MNIST."""
UPDATE_SIZE = 1e-3
MOST_TIME, MOST_MODELS, MOST_SPARE = 4, 4, 0.4 * 2**30


def dense_shapes(layers: int, values: int) -> dict[str, tuple[int, ...]]:
    """Weights and biases in turn, about `values` an array. The trigger test reads the first."""
    side = math.isqrt(2 * values)
    matrices = [(max(side, FIRST[0]), max(side, FIRST[1]))] + [(side, side)] * (layers // 2 - 1)
    return {
        f"{n}.{name}": shape
        for n, matrix in enumerate(matrices)
        for name, shape in (("weight", matrix), ("bias", matrix[:1]))
    }


def one_round(clients: int, shapes: dict[str, tuple[int, ...]]) -> tuple[Any, list[Any]]:
    """A global model, and replies that share a direction and differ by noise."""
    from flwr.app import Array, ArrayRecord, Message, Metadata, MetricRecord, RecordDict

    rng = np.random.default_rng(0)
    model = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    start = ArrayRecord({name: Array(array) for name, array in model.items()})

    def trained(name: str) -> Array:
        array, like = model[name], start[name]
        moved = array + UPDATE_SIZE * (rng.random(array.shape, np.float32) - 0.25)
        return Array(
            like.dtype, like.shape, like.stype, like.data[: -array.nbytes] + moved.tobytes()
        )

    replies = []
    for node in range(2, clients + 2):
        arrays = ArrayRecord({name: trained(name) for name in model})
        metrics = MetricRecord({"num-examples": 100})
        content = RecordDict({"arrays": arrays, "metrics": metrics})
        metadata = Metadata(1, "", node, 1, "", "", time.time(), 3600, "train")
        replies.append(Message(content=content, metadata=metadata))
    return start, replies


def seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def measure(defenses: list[str], clients: int, layers: int, values: int) -> None:
    from flwr.serverapp.strategy import FedAvg

    from fedthorn.strategies import Defended

    logging.getLogger("flwr").setLevel(logging.ERROR)
    shapes = dense_shapes(layers, values)
    arrays, replies = one_round(clients, shapes)
    total = sum(map(math.prod, shapes.values()))
    size = 4 * total
    peer = seconds(lambda: FedAvg().aggregate_train(1, replies))
    print(
        f"{clients:,} clients x {total:,} values in {len(shapes)} arrays: "
        f"Flower's FedAvg {peer:.2f} s "
        f"(targets: {MOST_TIME}x, {(MOST_MODELS * size + MOST_SPARE) / 2**30:.2f} GiB and tables)"
    )
    for name in defenses:

        def play(name: str = name) -> None:
            strategy = Defended(name)
            strategy.expect(1, arrays, range(2, clients + 2))
            model, _ = strategy.aggregate_train(1, replies)
            assert model, strategy.outcome.failure
            if isinstance(rule := strategy.aggregator.defense, Thorn):
                assert rule.trigger_test.records, "the trigger test read nothing"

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
