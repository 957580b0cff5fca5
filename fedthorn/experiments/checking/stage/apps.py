"""A project's two apps, freshly imported, and the nodes that run its ClientApp."""

import copy
import importlib
import os
import pkgutil
import random
import sys
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from flwr.app import Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from fedthorn.core.seeds import derive, torch_seeded
from fedthorn.experiments.checking.project import Copy
from fedthorn.experiments.checking.stage import flower
from fedthorn.experiments.checking.stage.stops import Crash, describe

FIRST_NODE = 1000
"""The node id of partition 0."""

T = TypeVar("T")


def enter_afresh(folder: Copy) -> None:
    """Undo what the last play left in the project's files and modules. Libraries stay loaded."""
    os.chdir(folder.path.parent)
    folder.restore()
    os.chdir(folder.path)
    for name in modules_from(folder.path):
        del sys.modules[name]
    sys.path[:] = [str(folder.path), *(entry for entry in sys.path if entry != str(folder.path))]
    importlib.invalidate_caches()


def modules_from(folder: Path) -> list[str]:
    """Those loaded from it, with the namespace packages round them."""
    files = {
        name: getattr(module, "__dict__", {}).get("__file__")
        for name, module in dict(sys.modules).items()
    }
    own = [name for name, file in files.items() if str(file).startswith(f"{folder}{os.sep}")]
    parents = {name.rsplit(".", cut)[0] for name in own for cut in range(name.count(".") + 1)}
    return [name for name in parents if name in own or (name in files and files[name] is None)]


def load(reference: str, kind: type[T], folder: Path) -> T:
    try:
        app = pkgutil.resolve_name(reference)
    except Exception as error:
        traceback.print_exc()
        missing = isinstance(error, ModuleNotFoundError)
        advice = "; install the project's dependencies beside fedthorn" if missing else ""
        raise Crash(f"cannot load {reference}: {describe(error, folder)}{advice}") from None
    if not isinstance(app, kind):
        raise Crash(f"{reference} is not a {kind.__name__}")
    return app


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch, and put them back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with torch_seeded(seed, torch.device("cuda") if torch.cuda.is_initialized() else None):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def category(message: Message) -> str:
    return message.metadata.message_type.partition(".")[0]


class Nodes:
    """Each call has random numbers of its own, so that plays differ by their attack alone."""

    def __init__(
        self,
        app: ClientApp,
        home: Path,
        configs: Sequence[Mapping[str, Any]],
        run_config: Mapping[str, Any],
        seed: int,
    ) -> None:
        self.app, self.home, self.seed = app, home, seed
        self.contexts = {
            node: Context(flower.RUN_ID, node, dict(config), RecordDict(), dict(run_config))
            for node, config in enumerate(configs, FIRST_NODE)
        }
        self._calls: Counter[int] = Counter()

    def call(self, message: Message) -> Message:
        """The reply. Both are copied, as they would be between processes."""
        node = message.metadata.dst_node_id
        if node not in self.contexts:
            return flower.unavailable(message)
        self._calls[node] += 1
        try:
            with seeded(derive(self.seed, "node", node, self._calls[node])):
                reply = self.app(copy.deepcopy(message), self.contexts[node])
        except ValueError as error:
            # A project with no federated evaluation still runs under FedAvg's defaults.
            if category(message) != MessageType.TRAIN and flower.NO_HANDLER in str(error):
                return flower.raised(message, str(error))
            raise
        if not isinstance(reply, Message):
            raise TypeError(f"the ClientApp returned {type(reply).__name__}, not a Message")
        return copy.deepcopy(reply)
