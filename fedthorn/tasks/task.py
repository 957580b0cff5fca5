"""What a task is: labelled examples, and how clients train on them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedthorn.errors import FedthornError, require
from fedthorn.training.recipe import Recipe

STRATA = 5


@dataclass(frozen=True)
class Examples:
    """Inputs, class numbers from 0 and, where the data has owners, each example's owner.

    NumPy arrays are taken too. With `continuous`, `y` holds real targets for regression.
    """

    x: Tensor
    y: Tensor
    owners: Tensor | None = None
    continuous: bool = False

    def __post_init__(self) -> None:
        x, y = _numbers(self.x, "inputs"), _numbers(self.y, "labels")
        require(y.ndim == 1, f"labels must be one per example, not of shape {tuple(y.shape)}")
        require(len(y), "there are no labelled examples")
        require(x.ndim > 1, f"inputs need an axis for features, not the shape {tuple(x.shape)}")
        require(len(x) == len(y), f"{len(x)} inputs but {len(y)} labels")
        if self.continuous:
            require(y.isfinite().all(), "some targets are missing or infinite: drop their rows")
        else:
            require(
                (y == y.long()).all() and y.min() >= 0,
                "labels must be whole numbers from 0; for regression, pass continuous=True",
            )
        # The extremes show any NaN or infinity, without a mask the size of the data.
        finite = not x.is_floating_point() or torch.stack(x.aminmax()).isfinite().all()
        require(finite, "some inputs are missing or infinite: fill them in or drop their rows")
        object.__setattr__(self, "x", x)
        object.__setattr__(self, "y", y.float() if self.continuous else y.long())
        if self.owners is not None:
            object.__setattr__(self, "owners", _numbers(self.owners, "owners"))
            require(self.owners.shape == y.shape, "owners must be one per example")

    def __len__(self) -> int:
        return len(self.y)


@dataclass(frozen=True)
class Task:
    """A dataset for classification or, with continuous targets and 1 class, for regression."""

    train: Examples
    test: Examples
    classes: int
    recipes: Mapping[str, Recipe] = field(default_factory=lambda: {"mlp": Recipe()})
    """Training settings by model name. The first is the default, and serves other models too."""
    prepare: Callable[[Tensor], Tensor] = Tensor.float
    """Turns stored inputs, such as bytes, into what the model takes."""

    def __post_init__(self) -> None:
        require(
            self.train.continuous == self.test.continuous,
            "training and test examples must both be continuous, or neither",
        )
        if self.regression:
            require(self.classes == 1, "regression has one output: set classes to 1")
            require(self.test.y.min() < self.test.y.max(), "the test targets are all the same")
        else:
            last = int(max(self.train.y.max(), self.test.y.max()))
            require(last < self.classes, f"{self.classes} classes cannot have the label {last}")
        tested = tuple(self.test.x.shape[1:])
        require(tested == self.shape, f"inputs have shape {self.shape}, but test inputs {tested}")
        require(self.recipes, "a task needs at least one recipe, which names its default model")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return tuple(self.train.x.shape[1:])

    @property
    def regression(self) -> bool:
        return self.train.continuous

    @property
    def strata(self) -> Tensor:
        """What label skew goes by: each training row's class, or the quintile of its target."""
        y = self.train.y
        return y.argsort(stable=True).argsort() * STRATA // len(y) if self.regression else y


def _numbers(values: object, kind: str) -> Tensor:
    try:
        return torch.as_tensor(values).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise FedthornError(f"{kind} must be a tensor or an array of numbers: {error}") from error
