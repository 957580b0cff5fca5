"""A backdoor written against the trigger test, with its code in hand."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from fedthorn.aggregation.trigger_test.dense import Dense, dense_layers
from fedthorn.attacks.backdoor.badnets import Backdoor
from fedthorn.attacks.base import Scene, length, rescaled
from fedthorn.errors import require
from fedthorn.training.job import Job


@dataclass(kw_only=True, eq=False)
class Masquerade(Backdoor):
    """`badnets`, under a cover that the test has to let pass.

    Args:
        cover: `offset` turns the bias update to where the trigger is wired, as if the trigger
            were a mark on all of the site's inputs. `elsewhere` trains around the layer that the
            test reads, and sends the honest update for it.
    """

    cover: Literal["offset", "elsewhere"] = "offset"

    def alter(self, job: Job, scene: Scene) -> Job:
        poisoned = super().alter(job, scene)
        if self.cover == "offset":
            return poisoned
        layer = _tested(scene)
        frozen = torch.zeros(scene.trainer.layout.size, dtype=torch.bool, device=job.x.device)
        frozen[layer.weight.span] = frozen[layer.bias.span] = True
        return replace(poisoned, frozen=frozen)

    def finish(self, update: Tensor, job: Job, scene: Scene) -> Tensor:
        layer, honest, sent = _tested(scene), scene.train(job), update.clone()
        if self.cover == "elsewhere":
            for span in (layer.weight.span, layer.bias.span):
                sent[span] = honest[span]
            return sent
        # The poison's strongest output is all that is kept of it, so that it is exactly the bias.
        poison = layer.matrix(update - honest)
        natural = torch.linalg.svd(layer.matrix(honest), full_matrices=False).Vh
        unseen = poison - poison @ natural.T @ natural
        output = torch.linalg.svd(unseen, full_matrices=False).U[:, 0]
        layer.matrix(sent).copy_(layer.matrix(honest).addr(output, output @ poison))
        sent[layer.bias.span] = rescaled(output, length(update[layer.bias.span]))
        return sent


def _tested(scene: Scene) -> Dense:
    layers = dense_layers(scene.trainer.layout)
    require(layers, "the trigger test reads no layer of this model, so use badnets")
    return layers[0]
