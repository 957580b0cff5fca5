"""DP-SGD through Opacus, and the noise that a privacy budget calls for.

Abadi et al., Deep Learning with Differential Privacy, CCS 2016. Each step takes every row with
probability q, clips each row's gradient to length C, and adds N(0, σ²C²) to their sum.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer
from torch.utils.data import Dataset

from fedthorn.errors import FedthornError, require
from fedthorn.training.privacy import guards
from fedthorn.training.privacy.batches import Collate, poisson_batches
from fedthorn.training.privacy.distortions import add_noise

DELTA_DIGITS = 5
ORDERS = (1.25, 1.5, 1.75, 2.5, 3.5, 4.5, *range(2, 33), 48, 64, 96, 128, 256, 512)
"""The Rényi orders tried. Every order gives a valid bound; whole ones are quick to compute."""
SLACK = 0.01
"""The noise is searched for until the budget is used to within this share."""


class Steps(NamedTuple):
    """A number of steps at one noise level and sampling rate, as Opacus's accountant lists them."""

    noise_multiplier: float
    sample_rate: float
    number: int


@dataclass(frozen=True)
class NoisePlan:
    """The noise with which a whole training run stays within a budget."""

    noise_multiplier: float
    sample_rate: float
    epsilon: float
    """What the run spends, which is just below the budget."""
    delta: float

    @classmethod
    def of(cls, epsilon: float, delta: float | None, rows: int, batch: int, steps: int) -> Self:
        require(
            0 < batch <= rows and steps > 0,
            f"DP-SGD cannot take {steps} batches of {batch} from {rows} rows: "
            "take at least one, no larger than the data",
        )
        delta = delta or 10.0 ** -max(DELTA_DIGITS, math.ceil(math.log10(rows)))
        planned = Steps(_noise_multiplier(epsilon, delta, batch / rows, steps), batch / rows, steps)
        return cls(planned.noise_multiplier, planned.sample_rate, spent([planned], delta), delta)


def spent(history: Sequence[Steps], delta: float) -> float:
    """The ε that these steps add up to."""
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    accountant.history = list(history)
    with warnings.catch_warnings(action="ignore"):  # that other orders might give a smaller ε
        return accountant.get_epsilon(delta, alphas=list(ORDERS))


@cache
def _noise_multiplier(epsilon: float, delta: float, sample_rate: float, steps: int) -> float:
    from opacus.accountants.utils import get_noise_multiplier

    try:
        with warnings.catch_warnings(action="ignore"):
            return get_noise_multiplier(
                target_epsilon=epsilon,
                target_delta=delta,
                sample_rate=sample_rate,
                steps=steps,
                epsilon_tolerance=SLACK * epsilon,
                alphas=list(ORDERS),
            )
    except ValueError:
        raise FedthornError(f"no noise is enough for epsilon = {epsilon:g}: raise it") from None


def check_model(model: nn.Module) -> None:
    """Refuse a model that Opacus cannot train, or whose layers mix rows and void the guarantee."""
    from opacus import GradSampleModule
    from opacus.validators import ModuleValidator

    # Opacus looks only at layers with trainable weights, but these mix rows without any.
    require(
        not any(isinstance(layer, _BatchNorm) for layer in model.modules()),
        "DP-SGD cannot train this model: BatchNorm mixes rows, so use LayerNorm or GroupNorm",
    )
    if faults := ModuleValidator.validate(model) + GradSampleModule.validate(model):
        raise FedthornError(f"DP-SGD cannot train this model: {' '.join(str(faults[0]).split())}")


@contextmanager
def private_steps(
    model: nn.Module,
    optimizer: Optimizer,
    dataset: Dataset[Any],
    steps: Steps,
    clip_norm: float,
    generator: torch.Generator,
    penalty: Callable[[], torch.Tensor] | None = None,
    collate_fn: Collate | None = None,
) -> Iterator[tuple[Optimizer, Iterator[Any]]]:
    """An optimiser that clips and adds noise, and the batches on which to take one step each."""
    from opacus import GradSampleModule
    from opacus.layers.dp_rnn import DPRNNBase
    from opacus.optimizers import DPOptimizer

    check_model(model.train())
    loader = poisson_batches(dataset, steps.sample_rate, steps.number, generator, collate_fn)
    unused = stepped = 0

    def batches() -> Iterator[Any]:
        nonlocal unused
        for batch in loader:
            unused = 1
            yield batch

    def add_step_noise(private: DPOptimizer) -> None:
        nonlocal unused, stepped
        require(unused, "the privacy budget covers one step on each batch that dp_sgd gives")
        unused, stepped = 0, 1
        # Opacus draws on the model's device, and a GPU's generator takes only a short seed.
        spread = steps.noise_multiplier * clip_norm / private.expected_batch_size
        noisy = add_noise([weight.grad for weight in private.params], spread, generator)
        for weight, gradient in zip(private.params, noisy, strict=True):
            weight.grad = gradient
        if penalty:
            with torch.enable_grad():
                penalty().backward(inputs=private.params)

    class Finite(DPOptimizer):  # type: ignore[misc]
        def clip_and_accumulate(self) -> None:
            guards.require_no_outside_gradient(self.params)
            # Clipping passes NaN on, and an update of NaN would show that one row was drawn.
            for weight in self.params:
                weight.grad_sample = weight.grad_sample.nan_to_num(0.0, 0.0, 0.0)
            super().clip_and_accumulate()

        def step(self, closure: Callable[[], float] | None = None) -> Any:
            if closure:
                with torch.enable_grad():
                    closure()
            with torch._C.DisableTorchFunction():  # RowsApart would slow each operation here
                return super().step()

    private = Finite(
        optimizer,
        noise_multiplier=0.0,
        max_grad_norm=clip_norm,
        expected_batch_size=round(steps.sample_rate * len(dataset)),  # type: ignore[arg-type]
    )
    private.attach_step_hook(add_step_noise)
    hooked = GradSampleModule(model)
    hooked.forbid_grad_accumulation()
    # A recurrent layer's weights are those of the linear layers inside it.
    layers = [each for each in hooked.iterate_submodules(model) if not isinstance(each, DPRNNBase)]
    model.zero_grad()
    try:
        with (
            guards.no_other_steps(model, optimizer),
            guards.layer_gradients_apart(layers),
            guards.RowsApart(),
            _out_of_place(model),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Full backward hook")
            yield private, batches()
        # Gradients that the private optimizer never took: a step by hand would find only zeros.
        pending = any(weight.grad_sample is not None for weight in private.params)
        require(stepped or not pending, guards.UNCOVERED)
    finally:
        hooked.cleanup()


@contextmanager
def _out_of_place(model: nn.Module) -> Iterator[None]:
    """Opacus's hooks fail on a layer such as `ReLU(inplace=True)`, so have it copy meanwhile."""
    layers: list[Any] = [layer for layer in model.modules() if getattr(layer, "inplace", False)]
    for layer in layers:
        layer.inplace = False
    try:
        yield
    finally:
        for layer in layers:
            layer.inplace = True
