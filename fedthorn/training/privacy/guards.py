"""Refuses what Opacus would let pass in silence: a void guarantee, or a dropped gradient."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from fedthorn.errors import require
from fedthorn.training.functional.model import flattened

UNCOVERED = (
    "the weights or buffers were changed outside DP-SGD, which voids the guarantee: inside dp_sgd, "
    "step only the optimizer that it gives, and load the server's weights before it"
)
OUTSIDE_LAYERS = (
    "the loss or its gradient uses a weight outside that weight's own layer, and DP-SGD would drop "
    "that part: give a proximal or regularisation term as dp_sgd(..., penalty=lambda: term), and "
    "share a weight by giving two layers the same Parameter"
)
COUPLED_ROWS = (
    "with class weights or ignored labels, this loss divides by a sum over the batch, so one row "
    "would change the others' gradients and void the guarantee: use reduction='none', then .mean()"
)


@contextmanager
def no_other_steps(model: nn.Module, optimizer: Optimizer) -> Iterator[None]:
    """Refuse a step of the bare `optimizer`, and any other change to weights or buffers."""

    def weights() -> torch.Tensor:
        return flattened(each.detach() for each in (*model.parameters(), *model.buffers()))

    covered = weights()

    def require_covered(*_: object) -> None:
        require(torch.allclose(weights(), covered, rtol=0, atol=0, equal_nan=True), UNCOVERED)

    def require_clipped(*_: object) -> None:
        # Opacus leaves the clipped sum on each weight before it steps the optimizer that it wraps.
        sums = (getattr(weight, "summed_grad", None) for weight in model.parameters())
        require(any(each is not None for each in sums), UNCOVERED)

    def require_ours(stepped: Optimizer, *_: object) -> None:
        theirs = {weight for group in stepped.param_groups for weight in group["params"]}
        require(stepped is optimizer or theirs.isdisjoint(model.parameters()), UNCOVERED)

    def cover(*_: object) -> None:
        nonlocal covered
        covered = weights()

    with (
        register_optimizer_step_pre_hook(require_ours),
        optimizer.register_step_pre_hook(require_clipped),
        optimizer.register_step_pre_hook(require_covered),
        optimizer.register_step_post_hook(cover),
    ):
        yield
    require_covered()


@contextmanager
def layer_gradients_apart(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Leave in each weight's `grad` only what reaches it from outside its layer.

    Opacus works out each row's gradient from a layer's inputs and outputs, and writes over `grad`.
    So each layer computes with stand-ins for its weights, and anything left in `grad` shows exactly
    what would be lost. It cannot be added back, since it may depend on the rows.
    """
    with ExitStack() as hooks:
        for layer in layers:
            stand_in, restore = _swaps(layer)
            hooks.enter_context(layer.register_forward_pre_hook(stand_in, prepend=True))
            hooks.enter_context(
                layer.register_forward_hook(restore, prepend=True, always_call=True)
            )
        yield


def require_no_outside_gradient(weights: Iterable[torch.Tensor]) -> None:
    gradients = [weight.grad.any() for weight in weights if weight.grad is not None]
    require(not gradients or not torch.stack(gradients).any(), OUTSIDE_LAYERS)


def _swaps(layer: nn.Module) -> tuple[Callable[..., None], Callable[..., None]]:
    places = [
        (module._parameters, name, weight)
        for module in layer.modules()
        for name, weight in module._parameters.items()
        if weight is not None and weight.requires_grad
    ]

    def stand_in(*_: object) -> None:
        for held, name, weight in places:
            held[name] = nn.Parameter(weight.detach())

    def restore(*_: object) -> None:
        for held, name, weight in places:
            held[name] = weight
            if weight.grad is None:  # so that an edit by hand, as SCAFFOLD's, shows too
                weight.grad = torch.zeros_like(weight)

    return stand_in, restore


class RowsApart(TorchFunctionMode):
    """Refuses the two usual losses whose mean is not over the number of rows."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        watched = func in (nn.functional.cross_entropy, nn.functional.nll_loss)
        if watched and kwargs["reduction"] == "mean" and args[0].requires_grad:
            labels = args[1]
            plain = kwargs["weight"] is None and (labels != kwargs["ignore_index"]).all()
            require(plain or labels.is_floating_point(), COUPLED_ROWS)
        return func(*args, **kwargs)
