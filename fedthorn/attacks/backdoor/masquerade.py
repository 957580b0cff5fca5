"""A backdoor written against the trigger test, with its code in hand."""

import torch
from torch import Tensor

from fedthorn.aggregation.trigger_test.dense import dense_layers
from fedthorn.attacks.backdoor.badnets import Backdoor
from fedthorn.attacks.base import Scene, length, rescaled
from fedthorn.errors import require
from fedthorn.training.job import Job


class Masquerade(Backdoor):
    """`badnets`, passed off as a mark on all of the site's inputs, which keeps it its vote.

    In the layer that the test reads, only the poison's strongest new output u is kept, and the
    bias update is turned to u. The output biases move as they honestly would.
    """

    def finish(self, update: Tensor, job: Job, scene: Scene) -> Tensor:
        layers = dense_layers(scene.trainer.layout)
        require(len(layers) > 1, "masquerade needs two dense layers: use badnets")
        layer, classes = layers[0], layers[-1].bias.span
        honest, sent = scene.train(job), update.clone()
        poison = layer.matrix(update - honest)
        natural = torch.linalg.svd(layer.matrix(honest), full_matrices=False).Vh
        unseen = poison - poison @ natural.T @ natural
        output = torch.linalg.svd(unseen, full_matrices=False).U[:, 0]
        layer.matrix(sent).copy_(layer.matrix(honest).addr(output, output @ poison))
        sent[layer.bias.span] = rescaled(output, length(update[layer.bias.span]))
        sent[classes] = honest[classes]
        return sent
