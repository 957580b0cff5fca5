"""Finds a model's dense layers from the shapes and order of its arrays alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from torch import Tensor

from fedthorn.aggregation.updates import Updates
from fedthorn.core.layout import Layer, Layout


@dataclass(frozen=True)
class Dense:
    """A weight matrix and its bias."""

    weight: Layer
    bias: Layer
    inputs_first: bool
    """As in Keras and scikit-learn's MLP. PyTorch has the outputs first."""

    @property
    def inputs(self) -> int:
        return self.weight.shape[0 if self.inputs_first else 1]

    @property
    def outputs(self) -> int:
        return self.bias.shape[0]

    def matrix(self, flat: Tensor) -> Tensor:
        """A view of this layer's weights in a flat vector, as outputs × inputs."""
        matrix = flat[self.weight.span].view(self.weight.shape)
        return matrix.T if self.inputs_first else matrix

    def read(self, updates: Updates, row: int) -> Tensor:
        """The same of one update, without making the rest of it."""
        matrix = updates.part(row, self.weight)
        return matrix.T if self.inputs_first else matrix


def dense_layers(layout: Layout) -> list[Dense]:
    """Each matrix that has a bias, in order. Embeddings and adapters have none.

    The last that is not square tells which axis holds the outputs, or else Keras's name does.
    """
    matrices = [layer for layer in layout.layers if len(layer.shape) == 2]
    vectors = [layer for layer in layout.layers if len(layer.shape) == 1]
    biases_last = len(matrices) == len(vectors) and layout.layers == (*matrices, *vectors)
    pairs = [
        (weight, bias)
        for weight, bias in (
            zip(matrices, vectors, strict=True) if biases_last else pairwise(layout.layers)
        )
        if len(weight.shape) == 2 and len(bias.shape) == 1 and bias.shape[0] in weight.shape
    ]
    inputs_first = next(
        (w.shape[1] == b.shape[0] for w, b in reversed(pairs) if w.shape[0] != w.shape[1]),
        any("kernel" in weight.name for weight, _ in pairs),
    )
    return [
        Dense(weight, bias, inputs_first)
        for weight, bias in pairs
        if weight.shape[inputs_first] == bias.shape[0]
    ]


def output_layers(layers: Sequence[Dense]) -> list[Dense]:
    """The last layer, and any just before it that read the same features: other tasks' heads."""
    width = layers[-1].inputs
    beside = takewhile(lambda layer: layer.inputs == width != layer.outputs, reversed(layers[:-1]))
    return [layers[-1], *beside]
