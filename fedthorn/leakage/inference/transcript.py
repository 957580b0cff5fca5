"""What a server keeps of one site's updates, in memory that does not grow with the rounds."""

import math
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch

from fedthorn.training.functional.model import Weights
from fedthorn.training.functional.training import Training

SPANS = 8
POINTS = 6
"""The places on a span's path at which a row's gradient is taken."""
SAMPLES = 10
MODELS_KEPT = SPANS * (POINTS + 1) + 2 * SAMPLES + 2
"""How many copies of the model a transcript holds."""
GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass
class Span:
    """The sum of a site's updates over some rounds, and weights that it passed through in them."""

    rounds: range
    update: Weights = field(default_factory=list)
    path: list[Weights] = field(default_factory=list)

    def add(self, update: Weights) -> None:
        self.update = self.update or [torch.zeros_like(part) for part in update]
        for total, part in zip(self.update, update, strict=True):
            total.add_(part)


class Transcript:
    """One site's updates over `rounds` rounds, each the weights that it returned minus those sent.

    Summing rounds averages out noise and the order of the batches. Spans start short and lengthen,
    because gradients change fastest at first, when even the rows that are easy to predict have one.

    Attributes:
        training: How the site trains, in `steps` steps a round.
        samples: The weights sent and the update, in evenly spaced rounds.
        late: The second half of the run, if asked for. Its path is the mean of its weights.
    """

    def __init__(self, rounds: int, training: Training, steps: int, late: bool = True) -> None:
        self.training, self.steps = training, steps
        edges = [0]
        while edges[-1] < rounds:
            edges.append(max(edges[-1] + 1, round(rounds * (len(edges) / SPANS) ** 2)))
        self.spans = [Span(range(*ends)) for ends in pairwise(edges)]
        self.late = Span(range(rounds // 2 if late else rounds, rounds))
        self.samples: list[tuple[Weights, Weights]] = []
        self._sampled = set(np.linspace(0, rounds - 1, SAMPLES).round().astype(int).tolist())
        self._round = 0

    def add(self, weights: Weights, update: Weights) -> None:
        """Take in the next round."""
        round, self._round = self._round, self._round + 1
        if round in self._sampled:
            self.samples.append((weights, update))
        span = next(span for span in self.spans if round in span.rounds)
        span.add(update)
        for point in range(POINTS):
            if span.rounds[int((point + 0.5) / POINTS * len(span.rounds))] == round:
                span.path.append(self._along(weights, update, (point + 0.25) * GOLDEN % 1))
        if round in self.late.rounds:
            self.late.add(update)
            share = 1 / (round - self.late.rounds.start + 1)
            mean = self.late.path[0] if self.late.path else weights
            self.late.path = [[a.lerp(b, share) for a, b in zip(mean, weights, strict=True)]]

    @property
    def noise(self) -> float:
        """The deviation of the noise that the site leaves on one entry of one round's update."""
        training = self.training
        private = training.noise_multiplier * (training.clip_norm or 0) / training.batch_size
        # Adam takes steps of one size, however loud the noise.
        step = bool(private) if training.optimizer == "adam" else private / (1 - training.momentum)
        variance = training.noise**2 + self.steps * (training.learning_rate * step) ** 2
        return math.sqrt(variance / training.clients)

    def _along(self, weights: Weights, update: Weights, progress: float) -> Weights:
        """The weights part of the way through a round. The last step starts short of its end."""
        progress *= 1 - 1 / self.steps
        return [weight + progress * part for weight, part in zip(weights, update, strict=True)]
