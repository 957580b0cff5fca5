"""A round of federated averaging on the CPU, against pfl-research.

    python -m benchmarks.training [NETWORK ...] [--quick] [--cpu-time]

The two take turns, a round each, on the same clients. Inputs are random, so nothing is downloaded.
The targets are 3x on `mlp`, 1x from `dnn` on, and 2x on the rest.
`--quick` leaves out `vgg11` and `resnet18`, and takes about a minute.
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
GREY, COLOUR, SIGNAL, TABLE = (1, 28, 28), (3, 32, 32), (6, 128), (100,)
SGD = Recipe(learning_rate=0.01, lr_decay=1)
ADAM = Recipe(learning_rate=0.001, lr_decay=1, local_optimizer="adam")
OWN = "benchmarks._networks:"


class Case(NamedTuple):
    model: str
    shape: tuple[int, ...]
    recipe: Recipe = SGD
    clients: int = 32
    rows: int = 470
    """A client's, on average."""
    rounds: int = 9
    """Timed, after one that warms both sides up."""


CASES = {
    "mlp": Case("mlp", GREY),
    "mlp-adam": Case("mlp", GREY, ADAM),
    "layer-norm-mlp": Case(OWN + "layer_norm_mlp", GREY),
    "layer-norm-table-adam": Case(OWN + "layer_norm_mlp", TABLE, ADAM),
    "batch-norm-mlp-adam": Case(OWN + "batch_norm_mlp", TABLE, ADAM),
    "lora-adam": Case(OWN + "lora", TABLE, ADAM),
    "cnn": Case("cnn", GREY, rows=300),
    "cnn-batch-norm": Case("cnn(batch_norm=true)", GREY, rows=300),
    "cnn-colour": Case("cnn", COLOUR, rows=300),
    "pooled-cnn-adam": Case(OWN + "pooled_cnn", GREY, ADAM, clients=16, rows=200),
    "quickstart": Case(OWN + "Quickstart", COLOUR, clients=16, rows=300),
    "lenet-tanh": Case(OWN + "lenet_tanh", GREY, clients=16, rows=200),
    "group-norm-cnn-adam": Case(OWN + "group_norm_cnn", COLOUR, ADAM, clients=16, rows=200),
    "signal-cnn": Case(OWN + "signal_cnn", SIGNAL, clients=16, rows=300),
    "rms-norm-mlp": Case(OWN + "rms_norm_mlp", TABLE),
    "residual-cnn": Case(OWN + "residual_cnn", GREY, clients=16, rows=100),
    "digit-reader": Case(OWN + "DigitReader", GREY, clients=20, rows=250),
    "separable-cnn": Case(OWN + "separable_cnn", COLOUR, ADAM, clients=12, rows=250),
    "deep-signal-cnn": Case(OWN + "deep_signal_cnn", SIGNAL, ADAM, clients=24, rows=200),
    "dnn": Case("dnn", (900,), clients=8, rows=200),
    "alexnet": Case("alexnet", GREY, clients=8, rows=64, rounds=3),
    "transformer": Case(OWN + "PatchTransformer", COLOUR, ADAM, clients=5, rows=80, rounds=3),
    "vgg11": Case("vgg11", COLOUR, clients=4, rows=40, rounds=3),
    "resnet18": Case("resnet18", COLOUR, clients=4, rows=24, rounds=3),
}
SLOWEST = ("vgg11", "resnet18")


@lru_cache(1)
def random_task(case: str) -> Task:
    _, shape, recipe, clients, rows, _ = CASES[case]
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
    print("| Network | pfl | fedthorn | Ratio | First round |\n|---|---|---|---|---|")
    usual = [name for name in CASES if "--quick" not in arguments or name not in SLOWEST]
    for name in [name for name in arguments if not name.startswith("--")] or usual:
        theirs, ours = race(name, clock)
        peer, mine = (statistics.median(rounds[1:]) for rounds in (theirs, ours))
        cells = f"{peer:.2f} s | {mine:.2f} s | {peer / mine:.1f}× | {ours[0]:.2f} s"
        print(f"| `{name}` | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
