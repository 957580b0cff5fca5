"""The step of local training, which every way of running clients shares.

g ← g / max(1, ‖g‖ / max_grad_norm) + weight_decay·w, after zeroing g's frozen coordinates

SGD:   m ← momentum·m + g
       w ← w − learning_rate·m
Adam:  m ← β₁·m + (1 − β₁)·g,  v ← β₂·v + (1 − β₂)·g²
       w ← w − learning_rate·(m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + ε)
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedthorn.training.recipe import ADAM_BETAS, ADAM_EPSILON, Recipe

NORM_EPSILON = 1e-6
"""As in `torch.nn.utils.clip_grad_norm_`."""


class OptimizerState(NamedTuple):
    """The m, v and t of one tensor of weights."""

    first_moment: Tensor
    second_moment: Tensor
    steps: Tensor

    @classmethod
    def like(cls, weight: Tensor) -> Self:
        steps = torch.zeros((), device=weight.device)
        return cls(torch.zeros_like(weight), torch.zeros_like(weight), steps)

    def rows(self, part: slice) -> Self:
        """A view for some clients of a stack, which have all taken the same steps."""
        return type(self)(self.first_moment[part], self.second_moment[part], self.steps)

    def used_by(self, recipe: Recipe) -> list[Tensor]:
        """What has to be zero when a job begins."""
        return list(self) if recipe.local_optimizer == "adam" else [self.first_moment]


def excess(norm: Tensor, recipe: Recipe) -> Tensor:
    """What a gradient of this norm is divided by to clip it."""
    return norm.add(NORM_EPSILON).div_(recipe.max_grad_norm).clamp_(min=1)


def may_clip(norms: Tensor, recipe: Recipe) -> bool:
    """False if `excess` is 1 for all these norms, which is quicker to tell. A NaN hides others."""
    return not norms.max().item() + NORM_EPSILON <= recipe.max_grad_norm


@torch.no_grad()
def descend(
    weights: list[Tensor],
    gradients: list[Tensor],
    states: Sequence[OptimizerState],
    recipe: Recipe,
    rate: Tensor,
    divisor: Tensor | None = None,
) -> None:
    """Move weights and their states in one pass over memory.

    The learning rate is a tensor so that a captured graph follows it from round to round. These are
    the functions behind `torch.optim`'s classes, which spend seconds importing the compiler.
    """
    first_moments, second_moments, steps = map(list, zip(*states, strict=True))
    if recipe.local_optimizer == "adam":
        adam(
            weights,
            gradients,
            first_moments,
            second_moments,
            [],
            steps,
            fused=True,
            grad_scale=divisor,
            lr=rate,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            eps=ADAM_EPSILON,
            weight_decay=recipe.weight_decay,
            amsgrad=False,
            maximize=False,
        )
    else:
        sgd(
            weights,
            gradients,
            first_moments,
            fused=True,
            grad_scale=divisor,
            lr=rate,
            momentum=recipe.momentum,
            weight_decay=recipe.weight_decay,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )
