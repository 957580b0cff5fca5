"""How a client trains."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """A client's local training: SGD whose momentum starts afresh each round."""

    local_epochs: int = 1
    batch_size: int = 32
    learning_rate: float = 0.05
    momentum: float = 0.9
    weight_decay: float = 1e-5
    lr_decay: float = 0.97
    """The learning rate is multiplied by this after each round."""
    max_grad_norm: float = 10.0
    """Each step's gradient is clipped to this norm; 0 for no clipping."""

    @property
    def step_rule(self) -> tuple[float, ...]:
        """What shapes a step, apart from its learning rate."""
        return self.batch_size, self.momentum, self.weight_decay, self.max_grad_norm
