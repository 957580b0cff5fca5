"""Tries a way of training against the plain one, on made-up clients and the network as built."""

import copy
import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor, nn

from fedthorn.core.layout import Model
from fedthorn.core.seeds import torch_seeded
from fedthorn.training.batched.cuda_graph import treats_rows_apart
from fedthorn.training.batched.threads import BatchTrainer
from fedthorn.training.job import Job, Trained
from fedthorn.training.plain import PlainTrainer
from fedthorn.training.recipe import Recipe

logger = logging.getLogger(__name__)

SIZES, BATCH = (14, 11), 7
"""Two steps each, and one batch is short."""
TOLERANCE = 1e-3

Way = Callable[[], BatchTrainer]


class Trial:
    """Takes only shapes and types from `example`, so every round would reach the same verdicts."""

    def __init__(self, plain: PlainTrainer, model: Model, example: Job) -> None:
        generator = torch.Generator().manual_seed(0)

        def made_up(rows: int, real: Tensor) -> Tensor:
            values = torch.rand(rows, *real.shape[1:], generator=generator)
            return (values if real.is_floating_point() else values.round()).to(real.dtype)

        recipe = Recipe(batch_size=BATCH, learning_rate=0.01, loss=example.recipe.loss)
        self.plain, self.model = plain, dict(model)
        for name in plain.weights:
            if not model[name].any():  # As in LoRA. It would hide the layers before it.
                self.model[name] = made_up(1, model[name][None])[0] / 10
        self.jobs = [Job(made_up(n, example.x), made_up(n, example.y), recipe, n) for n in SIZES]

    def passes(self, way: Way) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):
                # Where vmap has no rule for an operator, it warns and loops over the clients.
                warnings.filterwarnings("error", "There is a performance drop")
                expected = self._expected
                found = self._train(way())  # Copied after, so that state kept in Python shows.
        except Exception as error:  # The network is the user's, and may raise anything.
            logger.debug("%s failed its trial: %s", way, error)
            return False
        return all(map(_close, found, expected))

    def ignores_padding(self) -> bool:
        """Exactly, and so apart from `passes`. A stack keeps its padding from BatchNorm."""
        network = copy.deepcopy(self.plain.network)
        network.load_state_dict(self.model)
        for module in network.modules():
            if type(module) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
                vars(module)["forward"] = torch.clone
        with suppress(RuntimeError):  # as from a network that takes gradients in `forward`
            return treats_rows_apart(network, self.jobs[0].x)
        return False

    @cached_property
    def row_bytes(self) -> int:
        """What the forward pass keeps of one row for the backward pass."""
        return (self._kept_bytes(4) - self._kept_bytes(2)) // 2

    @cached_property
    def _expected(self) -> list[Tensor]:
        return self._train(self.plain)

    def _kept_bytes(self, rows: int) -> int:
        kept = {}

        def keep(tensor: Tensor) -> Tensor:
            kept[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        self.plain.load(self.model)
        with torch_seeded(0), torch.autograd.graph.saved_tensors_hooks(keep, lambda each: each):
            self.plain.network.train()(self.jobs[0].x[:rows])
        return sum(kept.values())

    def _train(self, trainer: BatchTrainer) -> list[Tensor]:
        trained = Trained.empty(len(SIZES), self.plain.layout, self.model, self.plain.device)
        train_apart(trainer, self.model, self.jobs, range(len(SIZES)), trained)
        return [trained.values, *trained.buffers.values()]


class SharedGeneratorError(RuntimeError):
    """The network drew from PyTorch's one generator, for which threads would race."""


def train_apart(
    trainer: BatchTrainer, model: Model, jobs: Sequence[Job], rows: Sequence[int], into: Trained
) -> None:
    """Train, and check that every random draw came from its job's own seed."""
    with torch_seeded(0):
        before = torch.get_rng_state()
        trainer.train(model, jobs, rows, into)
        if not torch.equal(torch.get_rng_state(), before):
            raise SharedGeneratorError("the network draws random numbers other than dropout's")


def _close(found: Tensor, expected: Tensor) -> bool:
    found, expected = found.float(), expected.float()
    return bool((found - expected).norm() <= TOLERANCE * expected.norm())
