"""Training on files that stay where they are: one at each site, and a test file at the server."""

import json
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from fedthorn.errors import FedthornError, require
from fedthorn.tasks import Examples, Task

ARRAYS = ".npz"


@dataclass(frozen=True)
class FileContract:
    """What every site's file must be like. The server sends it, and it holds no row."""

    shape: list[int]
    classes: int
    table: dict[str, Any] | None = None
    """For a table: its `schema`, its `label`, the label's `classes`, and its `dates` columns."""

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def task(self, config: Mapping[str, Any]) -> Task:
        """The file that a site's node config names, as a task."""
        require("data" in config, "this run trains on sites' own files: set `data` in node.toml")
        path = Path(config["data"])
        if self.table:
            from fedthorn.federation.site_tables import read_at_site  # brings in pandas

            table = read_at_site(path, config, **self.table)
            examples = Examples(table.inputs, torch.from_numpy(table.labels))
        else:
            examples = read_arrays(path)
        shape = list(examples.x.shape[1:])
        require(shape == self.shape, f"{path} has inputs of shape {shape}, not {self.shape}")
        require(
            examples.y.max() < self.classes,
            f"{path} has a class beyond the {self.classes} of the server's test file",
        )
        return Task(examples, examples, self.classes)


@dataclass(frozen=True, kw_only=True)
class HeldOut(Task):
    """The server's side of such a run. Its only examples are those of its test file."""

    form: FileContract


def held_out(test: Path, label: str | None = None) -> Task:
    """The task behind `fedthorn deploy run --test-data`."""
    if test.suffix.lower() == ARRAYS:
        examples = read_arrays(test)
        classes = int(examples.y.max()) + 1
        form = FileContract(list(examples.x.shape[1:]), classes)
        return HeldOut(examples, examples, classes, form=form)

    from fedthorn.federation.site_tables import read_at_server  # brings in pandas
    from fedthorn.federation.tabular import RECIPE

    table, terms = read_at_server(test, label)
    examples = Examples(table.inputs, torch.from_numpy(table.labels))
    form = FileContract([table.encoder.width], len(table.classes), terms)
    return HeldOut(examples, examples, form.classes, {"mlp": RECIPE}, form=form)


def form_of(task: Task) -> str:
    """The form to send the sites as JSON, or nothing if they share a public dataset."""
    return json.dumps(asdict(task.form)) if isinstance(task, HeldOut) else ""


def read_arrays(path: Path) -> Examples:
    """A NumPy archive of `x`, the inputs as the model takes them, and `y`, classes from 0."""
    try:
        with np.load(path) as archive:
            x, y = archive["x"].astype(np.float32), archive["y"]
    except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise FedthornError(
            f"cannot read {path} ({error}): write it with numpy.savez(path, x=inputs, y=classes)"
        ) from error
    require(x.ndim > 1 and x.size, f"x in {path} must hold one or more rows of inputs")
    require(np.isfinite(x).all(), f"x in {path} holds NaN or infinity: fill or drop those rows")
    require(
        y.shape == x.shape[:1] and y.dtype.kind in "biuf" and (y == np.abs(y.round())).all(),
        f"y in {path} must hold one class number, counted from 0, for each row of x",
    )
    return Examples(torch.from_numpy(x), torch.from_numpy(y.astype(np.int64)))
