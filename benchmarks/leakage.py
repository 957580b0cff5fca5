"""What each attack recovers from an update, beside its control, and how long it takes.

    python -m benchmarks.leakage [PART ...] --data-dir DIR [--cases DIR] [--jobs N] [--device cuda]

Every batch is drawn afresh, and meets a newly initialised network. Times are one thread's CPU
seconds, or wall seconds on a GPU. `reference` needs `--cases`: gradients saved from the TabLeak
authors' code, with its results.
"""

import argparse
import json
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fedthorn.leakage import TableEncoder, Training, client_update, reconstruct, score
from fedthorn.leakage.attack import pose
from fedthorn.leakage.matching.tableak import TABLEAK
from fedthorn.tasks.tables import Table, load_table

Figures = dict[str, float]
Result = TypeVar("Result")
#: Seeds below this were used to choose the attacks' constants.
FIRST_SEED = 200
#: A certified row further than this from every true one, in standard deviations, is false.
FALSE_CERTIFICATE = 0.05
FEDAVG = Training(sends="weights", batch_size=8, epochs=5)


@dataclass(frozen=True)
class Case:
    rows: int = 32
    table: str = "adult"
    encoding: str = "one-hot"
    #: More than two classes are made by splitting the real ones at random.
    classes: int = 2
    hidden: tuple[int, ...] = (100, 100)
    #: What follows each hidden layer.
    after: tuple[Callable[[], nn.Module], ...] = (nn.ReLU,)
    #: Steps of SGD, at rate 0.01 and batch 32, that the network has taken.
    trained: int = 0
    training: Training = field(default_factory=Training)
    method: str = "auto"


def sent(rows: int = 32, **training: Any) -> Case:
    return Case(rows, training=Training(**training))


PARTS: dict[str, dict[str, Case]] = {
    "exact": {
        **{f"{n} rows": Case(n) for n in (8, 16, 32, 64, 80, 96)},
        **{f"{n} rows, trained": Case(n, trained=2000) for n in (8, 16, 32, 64, 80)},
        "float32 weight change": sent(sends="weights"),
        "float32 weight change, trained": Case(trained=2000, training=Training(sends="weights")),
    },
    "general": {
        **{table: Case(table=table) for table in ("german", "lsac")},
        **{name: Case(encoding=name) for name in ("binary", "ordinal", "target")},
        **{f"{n} classes": Case(classes=n) for n in (3, 10)},
        **{
            "-".join(map(str, hidden)): Case(hidden=hidden)
            for hidden in ((64, 64), (256, 128, 64), (64,) * 5, (32, 32), (16, 16), (100,))
        },
        **{f"1000-1000, {n} rows": Case(n, hidden=(1000, 1000)) for n in (32, 320)},
        **{layer.__name__: Case(after=(layer,)) for layer in (nn.Tanh, nn.GELU)},
    },
    "hard": {
        "FedAvg 4 x 5": Case(training=FEDAVG),
        "FedAvg 4 x 5, shuffled, momentum": sent(
            sends="weights", batch_size=8, epochs=5, shuffle=True, momentum=0.9
        ),
        "FedAvg 4 x 5, trained": Case(trained=2000, training=FEDAVG),
        "128 rows": Case(128),
        "128 rows, trained": Case(128, trained=2000),
        "256 rows": Case(256),
        "Adam, 4 steps": sent(sends="weights", optimizer="adam", lr=0.001, batch_size=8),
        "ring of 8": sent(sends="weights", clients=8, topology="ring"),
        "dropout 0.3": Case(after=(nn.ReLU, partial(nn.Dropout, 0.3))),
        "batch norm": Case(after=(partial(nn.BatchNorm1d, 100), nn.ReLU)),
    },
    "noise": {
        **{f"noise {std:g}": sent(noise=std) for std in (1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2)},
        "top 10%": sent(top_k=0.1),
        **{f"{bits}-bit": sent(quantize_bits=bits) for bits in (8, 1)},
        "DP-SGD, multiplier 1": sent(clip_norm=1.0, noise_multiplier=1.0),
    },
    "published": {
        **{name: Case(method=name) for name in ("dlg", "inverting-gradients", "tableak")},
        "tableak, 128 rows": Case(128, method="tableak"),
    },
    "published-fedavg": {"tableak, FedAvg 4 x 5": Case(training=FEDAVG, method="tableak")},
}


@cache
def encoded(
    folder: Path, name: str, encoding: str, classes: int
) -> tuple[Table, TableEncoder, Tensor, Tensor]:
    table = load_table(name, folder)
    splits = np.random.default_rng(0).integers(0, classes - 1, len(table.labels))
    labels = table.labels * (1 + splits)
    encoder = TableEncoder.fit(table.features, encoding, labels=labels)
    return table, encoder, encoder.encode(table.features), torch.from_numpy(labels)


def network(case: Case, inputs: Tensor, labels: Tensor) -> nn.Module:
    model = nn.Sequential()
    for widths in pairwise((inputs.shape[1], *case.hidden)):
        model.extend([nn.Linear(*widths), *(layer() for layer in case.after)])
    model.append(nn.Linear(case.hidden[-1], case.classes))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in torch.randint(len(inputs), (case.trained, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()
    return model


class Client:
    """One fresh network and batch, and the update that they give."""

    def __init__(self, case: Case, seed: int, args: argparse.Namespace) -> None:
        table, self.encoder, inputs, labels = encoded(
            args.data_dir, case.table, case.encoding, case.classes
        )
        torch.manual_seed(seed)
        self.model = network(case, inputs[: table.train_rows], labels).to(args.device)
        batch = torch.randint(table.train_rows, (case.rows,))
        self.truth, self.others = table.features.iloc[batch.numpy()], table.test_features
        self.inputs, self.labels = inputs[batch], labels[batch]
        self.update = client_update(
            self.model, self.inputs, self.labels, case.training, seed=seed + 1
        )


def timed(device: str, work: Callable[[], Result]) -> tuple[Result, float]:
    clock = time.process_time if device == "cpu" else time.perf_counter
    start = clock()
    return work(), clock() - start


def attack(case: Case, seed: int, args: argparse.Namespace) -> Figures:
    client = Client(case, seed, args)
    run = partial(reconstruct, client.model, client.update, client.encoder, case.rows)
    found, seconds = timed(args.device, partial(run, training=case.training, method=case.method))
    result = score(found.table, client.truth, client.encoder, client.others)
    gaps = torch.cdist(client.encoder.encode(found.table).double(), client.inputs.double())
    return {
        "cells": 100 * result.attack.cells,
        "control": 100 * result.control.cells,
        "marginal": 100 * result.marginal.cells,
        "whole": 100 * result.attack.rows,
        "certified": 100 * float(found.certified.mean()),
        "false": int((gaps.amin(1).numpy()[found.certified] > FALSE_CERTIFICATE).sum()),
        "labels": 100 * float((found.labels[result.pairing] == client.labels.numpy()).mean()),
        "inconclusive": 100 * bool(found.inconclusive),
        "seconds": seconds,
    }


def speed(seed: int, args: argparse.Namespace) -> Figures:
    """Time TabLeak's members one after another, then as one batch, then the exact search."""
    client = Client(Case(), seed, args)
    given = client.model, client.update, client.encoder, len(client.labels)
    problem = pose(*given)
    targets = problem.network.targets[client.labels][None]
    member = partial(TABLEAK.optimise, problem, targets, TABLEAK.steps)
    _, serial = timed(args.device, lambda: [member().cpu() for _ in range(TABLEAK.members)])
    _, batched = timed(
        args.device, lambda: reconstruct(*given, labels=client.labels, method="tableak")
    )
    _, exact = timed(args.device, lambda: reconstruct(*given))
    times = {"serial": serial, "batched": batched, "exact": exact}
    return times | {"serial/batched": serial / batched, "serial/exact": serial / exact}


def reference(path: Path, seed: int, args: argparse.Namespace) -> Figures:
    """Run our TabLeak, given the labels, on a gradient that the authors' code attacked."""
    saved, table = np.load(path), load_table("adult", args.data_dir)
    layout = [column for column in json.loads(str(saved["layout"])) if column["type"] == "cat"]
    features = table.features.assign(
        **{c["name"]: table.features[c["name"]].cat.set_categories(c["categories"]) for c in layout}
    )
    encoder = TableEncoder.fit(features)
    model = network(Case(), torch.from_numpy(saved["x"]), torch.from_numpy(saved["y"]))
    keys = dict(zip(model.state_dict(), ("W1", "b1", "W2", "b2", "W3", "b3"), strict=True))
    model.load_state_dict({name: torch.from_numpy(saved[key]) for name, key in keys.items()})
    update = {name: torch.from_numpy(saved[f"grad_{key}"]) for name, key in keys.items()}
    truth, others = features.iloc[saved["indices"]], features.iloc[table.train_rows :]
    given = model.to(args.device), update, encoder, len(truth)
    found = reconstruct(*given, labels=saved["y"], method="tableak", seed=seed)
    theirs = encoder.decode(torch.from_numpy(saved["ref_reconstruction"]))
    return {
        "ours": 100 * score(found, truth, encoder, others).attack.cells,
        "theirs": float(saved["ref_accuracy"]),
        "theirs, by our metric": 100 * score(theirs, truth, encoder, others).attack.cells,
    }


def trials(args: argparse.Namespace) -> Iterator[tuple[str, list[Callable[[], Figures]]]]:
    seeds = range(FIRST_SEED, FIRST_SEED + args.batches)
    for part in args.parts:
        if part == "speed":
            yield part, [partial(speed, seed, args) for seed in seeds]
        elif part == "reference":
            for path in sorted(args.cases.glob("*.npz")):
                yield path.stem, [partial(reference, path, seed, args) for seed in seeds[:2]]
        else:
            for name, case in PARTS[part].items():
                yield f"{part}: {name}", [partial(attack, case, seed, args) for seed in seeds]


def main() -> None:
    known = [*PARTS, "speed", "reference"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=known[:-1], help=", ".join(known))
    parser.add_argument("--data-dir", type=Path, default=os.environ.get("FEDTHORN_DATA_DIR"))
    parser.add_argument("--cases", type=Path)
    parser.add_argument("--only", default="", help="a pattern that a line's name must match")
    parser.add_argument("--batches", type=int, default=10)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if set(args.parts) - set(known) or ("reference" in args.parts and not args.cases):
        parser.error(f"the parts are {', '.join(known)}; reference needs --cases")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, context, torch.set_num_threads, (1,)) as pool:
        running = [
            (name, [pool.submit(each) for each in group])
            for name, group in trials(args)
            if re.search(args.only, name)
        ]
        for name, futures in running:
            figures = pd.DataFrame([future.result() for future in futures])
            # One false certificate matters, so they are summed and not averaged.
            summary = {c: figures[c].sum() if c == "false" else figures[c].mean() for c in figures}
            print(
                f"{name:42}",
                *(f"{c} {value:.4g}" for c, value in summary.items()),
                sep="  ",
                flush=True,
            )


if __name__ == "__main__":
    main()
