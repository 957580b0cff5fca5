"""State that is explicit, so that it can be saved and resumed."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch

from fedthorn.core.seeds import derive


class Stateful:
    """Something with a memory and a random generator of its own."""

    remembers: ClassVar[tuple[str, ...]] = ()
    """The attributes that change between rounds: tensors, numbers, and lists or dicts of them."""

    @cached_property
    def rng(self) -> np.random.Generator:
        """Draws from the system's entropy unless `seed` was called."""
        return np.random.default_rng()

    def parts(self) -> Sequence["Stateful"]:
        """The stateful objects inside this one, which are seeded and saved with it."""
        return ()

    def seed(self, seed: int) -> Self:
        self.rng = np.random.default_rng(seed)
        for index, part in enumerate(self.parts()):
            part.seed(derive(seed, "part", index))
        return self

    def torch_rng(self, device: torch.device) -> torch.Generator:
        """A fresh PyTorch generator on `device`, seeded from this object's own."""
        return torch.Generator(device).manual_seed(int(self.rng.integers(2**63)))

    def randn_like(self, like: torch.Tensor) -> torch.Tensor:
        """Standard normal noise from this object's generator, drawn on `like`'s device."""
        return torch.empty_like(like).normal_(generator=self.torch_rng(like.device))

    def state_dict(self) -> dict[str, Any]:
        """The current state. As in PyTorch, it refers to live objects: save it or copy it."""
        return {
            "memory": {name: getattr(self, name) for name in self.remembers},
            "rng": self.rng.bit_generator.state,
            "parts": [part.state_dict() for part in self.parts()],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self.remembers:
            setattr(self, name, state["memory"][name])
        self.rng.bit_generator.state = state["rng"]
        for part, saved in zip(self.parts(), state["parts"], strict=True):
            part.load_state_dict(saved)
