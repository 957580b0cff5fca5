"""A learned trigger (A3FL: Zhang, Jia, Chen, Lin and Wu, NeurIPS 2023)."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn.functional import cosine_similarity, cross_entropy

from fedthorn.attacks.backdoor import triggers
from fedthorn.attacks.backdoor.base import TriggerAttack
from fedthorn.attacks.base import Scene
from fedthorn.core.layout import Model
from fedthorn.core.seeds import stream
from fedthorn.errors import require
from fedthorn.training.job import Job
from fedthorn.training.recipe import Recipe

POOL_ROWS = 64
PATCH = 5 / 32
"""The side of an image's patch, as a share of its width."""
UNLEARNING = Recipe(local_epochs=5, learning_rate=0.01)


@dataclass(kw_only=True, eq=False)
class A3FL(TriggerAttack):
    """The trigger's values descend, by `steps` sign steps, on the target's loss under the global
    model w, plus weight·cos(w, w′) times that under a copy w′ which was trained to ignore them.

    The trigger is a patch in an image's corner, or the features that `badnets` sets. It is learned
    afresh for each global model on rows that the members share, so they agree without talking.
    """

    steps: int = 20
    weight: float = 0.01
    _learned: tuple[Tensor, Tensor] | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps >= 1 and self.weight >= 0, "a3fl needs steps >= 1 and weight >= 0")

    def stamp(self, x: Tensor, scene: Scene | None = None) -> Tensor:
        require(not triggers.is_text(x), "tokens have no gradient to learn from: use badnets")
        if scene is None:
            return x.clone()  # until `adapt` is shown a model
        weights = scene.trainer.layout.flatten(scene.model)
        if self._learned is None or not torch.equal(self._learned[0], weights):
            self._learned = weights, self._learn(scene)
        return self._learned[1].where(_mask(x), x)

    def adapt(self, x: Tensor, scene: Scene) -> Tensor:
        return self.stamp(x, scene)

    def _learn(self, scene: Scene) -> Tensor:
        task, trainer = scene.task, scene.trainer
        rows = stream(0, "a3fl").permutation(len(task.train))[:POOL_ROWS]
        x = task.prepare(task.train.x[rows].to(trainer.device))
        y = task.train.y[rows].to(trainer.device)
        mask, wanted = _mask(x), torch.full_like(y, self.aim(task.test.y))
        bound = triggers.FEATURE_VALUE
        low, high = map(float, x.aminmax()) if triggers.is_image(x) else (-bound, bound)
        weights = trainer.layout.flatten(scene.model)

        def loss(model: Model, values: Tensor) -> Tensor:
            scores = functional_call(trainer.network.eval(), dict(model), values.where(mask, x))
            return cross_entropy(scores, wanted)

        values = torch.full_like(x[0], (low + high) / 2)
        models = [(1.0, scene.model)]
        for step in range(self.steps):
            if self.weight and step == self.steps // 2:
                change = scene.train(Job(values.where(mask, x), y, UNLEARNING, seed=0))
                alike = float(cosine_similarity(weights, weights + change, dim=0))
                models.append((self.weight * alike, trainer.layout.add(scene.model, change)))
            with torch.enable_grad():
                values.requires_grad_()
                total = torch.stack([share * loss(model, values) for share, model in models]).sum()
                (slope,) = torch.autograd.grad(total, values)
            values = (values.detach() - (high - low) / self.steps * slope.sign()).clamp(low, high)
        return values


def _mask(x: Tensor) -> Tensor:
    blank = torch.zeros_like(x[:1])
    if not triggers.is_image(x):
        return triggers.stamp(blank, value=1)[0].bool()
    side = max(1, round(PATCH * x.size(-1)))
    blank[..., :side, :side] = 1
    return blank[0].bool()
