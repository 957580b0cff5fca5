"""What a run will need, worked out before it is allocated, so that too much is refused at once.

The estimates err on the low side, so as not to turn away a run that would fit. Rules that keep
more than a round's updates check that themselves.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from fedthorn.core.memory import available_bytes, require_memory
from fedthorn.errors import FedthornError, require
from fedthorn.training.batched.dense import stackable
from fedthorn.training.batched.stacked import MOST_CLIENTS, MOST_WEIGHTS_ON_CPU

if TYPE_CHECKING:
    from fedthorn.federation.federation import Federation

SMALLER_MODEL = "choose a smaller model"
SETUP_COPIES = 4
"""The network, the global model and the optimiser's moments, all there before the first round."""
ROUND_COPIES = 3
"""A gradient, the aggregate and the next model."""
STACKED_COPIES = 3
"""A stacked client's own weights and moments."""
BYTES_PER_SCHEDULED_ROW = 40
"""A round's batches are drawn ahead, as row numbers and labels."""
MOST_STEPS = 10_000_000
"""For one client in one round."""
QUICKEST_STEP_SECONDS = 1e-5


class Need(NamedTuple):
    size: int
    remedy: str


@contextmanager
def bounded_network(name: str, device: torch.device) -> Iterator[None]:
    """Stop building a network at the first parameter too many, before its memory is touched."""
    free, size = available_bytes(device), 0

    def count(module: nn.Module, key: str, parameter: Tensor) -> None:
        nonlocal size
        size += 0 if nn.parameter.is_lazy(parameter) else parameter.nbytes
        if SETUP_COPIES * size > free:
            require_memory(SETUP_COPIES * size, f"training {name}", SMALLER_MODEL, device)

    with (
        nn.modules.module.register_module_parameter_registration_hook(count),
        explaining_memory(name, SMALLER_MODEL),
    ):
        yield


@contextmanager
def explaining_memory(what: str, remedy: str) -> Iterator[None]:
    """For the allocation that no estimate foresaw."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        words = ("allocate memory", "not enough memory", "size calculation overflowed")
        exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if exhausted or any(each in str(error) for each in words):
            raise FedthornError(f"{what} ran out of memory: {remedy}") from error
        raise


def require_feasible(federation: "Federation") -> None:
    """Refuse a run whose rounds would not end, or would not fit in memory."""
    require_finite_rounds(federation)
    needs = _needs(federation)
    remedy = max(needs).remedy
    require_memory(sum(need.size for need in needs), "a round", remedy, federation.device)


def require_finite_rounds(federation: "Federation") -> None:
    recipe = federation.recipe
    steps = recipe.local_epochs * math.ceil(max(map(len, federation.shards)) / recipe.batch_size)
    hours = steps * federation.settings.rounds * QUICKEST_STEP_SECONDS / 3600
    require(
        steps <= MOST_STEPS,
        f"one client would take {steps:,} steps a round, and at least {hours:,.1f} hours in "
        f"all; the limit is {MOST_STEPS:,} steps: lower local-epochs, or raise batch-size",
    )


def _needs(federation: "Federation") -> list[Need]:
    """The bytes that a round adds to those held already, by the setting that each grows with."""
    settings, recipe, trainer = federation.settings, federation.recipe, federation.trainer
    sizes = [len(shard) for shard in federation.shards]
    clients = 1 if settings.topology == "ring" else settings.round_size
    typical, batch = sum(sizes) // len(sizes), min(recipe.batch_size, max(sizes))
    model = sum(array.nbytes for array in federation.initial_model.values())
    example = federation.task.prepare(federation.task.train.x[:2].to(federation.device))
    copies, together = ROUND_COPIES, 1
    if stackable(trainer.network) and settings.precision == "float32":
        copies += STACKED_COPIES
        together = max(1, min(clients, MOST_CLIENTS, MOST_WEIGHTS_ON_CPU // trainer.layout.size))
    scheduled = together * recipe.local_epochs * batch * max(1, typical // batch)
    return [
        Need(copies * model, SMALLER_MODEL),
        Need(
            clients * (model + typical * example[0].nbytes), f"lower per-round or {SMALLER_MODEL}"
        ),
        Need(scheduled * BYTES_PER_SCHEDULED_ROW, "lower local-epochs"),
        Need(batch * _activation_bytes(trainer.network, example), "lower batch-size"),
    ]


@torch.no_grad()
def _activation_bytes(network: nn.Module, x: Tensor) -> int:
    """What the layers with weights put out for one row, which the backward pass needs."""
    sizes = []

    def count(module: nn.Module, inputs: Any, output: Any) -> None:
        sizes.append(output.nbytes if isinstance(output, Tensor) else 0)

    with ExitStack() as hooks:
        for module in network.modules():
            if list(module.parameters(False)) and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(count))
        network.eval()(x)
    return sum(sizes) // len(x)
