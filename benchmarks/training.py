"""A round of federated averaging on the CPU, against pfl-research.

    python -m benchmarks.training [NETWORK ...] [--cpu-time]

The two take turns, a round each, on the same clients. Inputs are random, so nothing is downloaded.
`--cpu-time` counts processor seconds in place of the clock's, for one thread on a busy machine.
"""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from benchmarks._pfl import play_in_pfl
from fedthorn.federation.federation import Federation
from fedthorn.federation.local_engine import LocalEngine
from fedthorn.settings.federation import RunSettings
from fedthorn.tasks import Examples, Recipe, Task

CLASSES = 10
GREY, COLOUR, TABLE = (1, 28, 28), (3, 32, 32), (100,)
SGD = Recipe(learning_rate=0.01, lr_decay=1)
ADAM = Recipe(learning_rate=0.001, lr_decay=1, local_optimizer="adam")
COLUMNS = (
    "Network",
    "Optimiser",
    "Clients × rows",
    "pfl",
    "fedthorn",
    "Ratio",
    "Target",
    "Round 1",
)
OWN = "benchmarks._networks:"


class Case(NamedTuple):
    model: str
    shape: tuple[int, ...]
    target: int
    recipe: Recipe = SGD
    clients: int = 32
    rows: int = 470
    """A client's, on average."""
    rounds: int = 3
    """Timed, after one that warms both sides up."""


CASES = {
    "mlp": Case("mlp", GREY, 3),
    "mlp-adam": Case("mlp", GREY, 3, ADAM),
    "layer-norm-mlp": Case(OWN + "layer_norm_mlp", GREY, 2),
    "layer-norm-table": Case(OWN + "layer_norm_mlp", TABLE, 2, ADAM),
    "batch-norm-mlp": Case(OWN + "batch_norm_mlp", TABLE, 2, ADAM),
    "lora": Case(OWN + "lora", TABLE, 2, ADAM),
    "cnn": Case("cnn", GREY, 2, rows=300),
    "cnn-batch-norm": Case("cnn(batch_norm=true)", GREY, 2, rows=300),
    "cnn-colour": Case("cnn", COLOUR, 2, rows=300),
    "pooled-cnn": Case(OWN + "pooled_cnn", GREY, 2, ADAM, clients=16, rows=200),
    "quickstart": Case(OWN + "Quickstart", COLOUR, 2, clients=16, rows=300),
    "dnn": Case("dnn", (900,), 1, clients=8, rows=200),
    "alexnet": Case("alexnet", GREY, 1, clients=8, rows=64, rounds=1),
    "vgg11": Case("vgg11", COLOUR, 1, clients=4, rows=40, rounds=1),
    "resnet18": Case("resnet18", COLOUR, 1, clients=4, rows=24, rounds=1),
}


@lru_cache(1)
def random_task(case: str) -> Task:
    _, shape, _, recipe, clients, rows, _ = CASES[case]
    generator = torch.Generator().manual_seed(0)
    train, test = (
        Examples(
            torch.randn(size, *shape, generator=generator),
            torch.randint(CLASSES, (size,), generator=generator),
        )
        for size in (clients * rows, CLASSES)
    )
    return Task(train, test, CLASSES, {"mlp": recipe})


def federation_for(name: str) -> Federation:
    case = CASES[name]
    settings = RunSettings(
        task=f"benchmarks.training:random_task(case={name})",
        model=case.model,
        clients=case.clients,
        per_round=case.clients,
        rounds=1 + case.rounds,
        defense="fedavg",
        device="cpu",
    )
    return Federation(settings)


def race(name: str, clock: Callable[[], float]) -> tuple[list[float], list[float]]:
    """The seconds of each round in pfl-research, and in fedthorn."""
    federation = federation_for(name)
    engine, model = LocalEngine(federation), federation.initial_model
    theirs, ours, started = [], [], clock()

    def take_turn(round: int) -> None:
        nonlocal model, started
        middle = clock()
        model = engine.play(round, federation.sample(round), model).model or model
        theirs.append(middle - started)
        started = clock()
        ours.append(started - middle)

    play_in_pfl(federation, take_turn)
    return theirs, ours


def main(arguments: Sequence[str] = ()) -> None:
    clock = time.process_time if "--cpu-time" in arguments else time.perf_counter
    print(f"{torch.get_num_threads()} CPU threads\n")
    print(f"| {' | '.join(COLUMNS)} |")
    print("|---" * len(COLUMNS) + "|")
    for name in [name for name in arguments if name != "--cpu-time"] or CASES:
        case, (theirs, ours) = CASES[name], race(name, clock)
        peer, mine = (statistics.median(rounds[1:]) for rounds in (theirs, ours))
        work = f"`{name}` | {case.recipe.local_optimizer} | {case.clients} × {case.rows}"
        ratio = f"{peer / mine:.1f}× | {case.target}×"
        print(f"| {work} | {peer:.2f} s | {mine:.2f} s | {ratio} | {ours[0]:.2f} s |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
