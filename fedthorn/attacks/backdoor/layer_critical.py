"""Poison in the backdoor-critical layers alone (Zhuang et al., ICLR 2024)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedthorn.attacks.backdoor.badnets import Backdoor
from fedthorn.attacks.base import Scene
from fedthorn.core.layout import Layer
from fedthorn.errors import require
from fedthorn.training.job import Job

TRIAL_ROWS = 128


@dataclass(kw_only=True, eq=False)
class LayerCritical(Backdoor):
    """Layers are ranked by how much success the poisoned model loses with the honest layer in.
    They go into the honest update in that order, until it has `threshold` of that success."""

    threshold: float = 0.8

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.threshold <= 1, f"threshold is a share above 0, not {self.threshold}")

    def finish(self, update: Tensor, job: Job, scene: Scene) -> Tensor:
        layout, target = scene.trainer.layout, self.aim(scene.task.test.y)
        x = self.stamp(job.x, scene)[job.y != target][:TRIAL_ROWS]
        if not len(x):
            return update

        def success(candidate: Tensor) -> float:
            wanted = torch.full((len(x),), target, device=x.device)
            return scene.trainer.accuracy(layout.add(scene.model, candidate), x, wanted)

        sent = honest = scene.train(job)
        needed = self.threshold * success(update)
        for layer in sorted(layout.layers, key=lambda one: success(_swap(update, honest, one))):
            sent = _swap(sent, update, layer)
            if success(sent) >= needed:
                break
        return sent


def _swap(base: Tensor, donor: Tensor, layer: Layer) -> Tensor:
    return base.slice_scatter(donor[layer.span], start=layer.start, end=layer.stop)
