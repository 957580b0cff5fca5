"""Who is teaching the model a trigger. docs/backdoors.md gives the test as equations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedthorn.aggregation.trigger_test import evidence
from fedthorn.aggregation.trigger_test.dense import Dense, dense_layers
from fedthorn.aggregation.trigger_test.evidence import TINY, Sketch, Whitened, unit, upper_median
from fedthorn.aggregation.updates import Updates
from fedthorn.core.state import Stateful

CONTRAST = 8.0
"""τ: the ratio of energies that counts as standing apart."""
NARROWEST = 4
"""The fewest inputs that a trigger spans. Fewer are taken for rare categories."""

# These only limit the work.
COHORT, ROWS, COLUMNS, VALUES, REMEMBERED = 64, 32, 384, 2**18, 8
FEWEST_CLIENTS, FEWEST_ROWS = 3, 3

ALONE = "it wires an input pattern that no other client has to one output, as a backdoor does"
SHARED = "it wires an input pattern that most clients lack to one output, as a backdoor does"


@dataclass(frozen=True)
class Findings:
    """What the test found in one round, in the updates' order."""

    reasons: Sequence[str]
    """Why each client is to be left out, or ""."""
    scores: Tensor
    """Each client's evidence, on a scale on which it is named from 1."""
    layer: Dense | None = None
    withheld: Mapping[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """By row, the output u and the pattern Dᵀu of a client that shares a suspect direction, but
    whose own update is ordinary. Colluders may have copied it, so it loses only u·uᵀD."""

    def withhold(self, step: Tensor, factors: Tensor) -> Tensor:
        """Take the withheld parts out of `step` = Σ factors[i]·update[i], in place."""
        if self.layer is not None:
            for row, (output, pattern) in self.withheld.items():
                if factor := float(factors[row]):
                    self.layer.matrix(step).addr_(output, pattern, alpha=-factor)
        return step


class TriggerTest(Stateful):
    """Reads the first dense layer's updates, for an input direction that a minority wires to one
    output while the others' data, even of that class, lacks it.

    Other clients can lower the bar for naming a client, but only its own update can clear it.
    """

    remembers = ("directions",)

    def __init__(self) -> None:
        self.directions: list[Tensor] = []
        """The latest suspect directions, each as long as the layer's input."""

    def examine(self, updates: Updates) -> Findings:
        n = len(updates)
        scores, reasons, withheld = torch.zeros(n, dtype=torch.float64), [""] * n, {}
        layers = dense_layers(updates.layout)
        layer, active = _first_trained(layers, updates)
        if layer is None:
            return Findings(reasons, scores)
        self.directions = [each.cpu() for each in self.directions if len(each) == layer.inputs]
        classes = layers[-1] if layers[-1].bias == updates.layout.layers[-1] else None
        rows = self._shuffled(layer.outputs)[: min(ROWS, VALUES // layer.inputs)].sort().values
        sketch = self._sketch(layer.inputs)
        for cohort in active[self._shuffled(len(active))].tensor_split(-(-len(active) // COHORT)):
            members = cohort.tolist()
            sample = _read(updates, members, layer, rows, classes)
            scores[cohort], suspect = self._judge(*sample, updates.counts[cohort], sketch)
            for row, direction in zip(members, suspect, strict=True):
                if scores[row] >= 1:
                    reasons[row] = SHARED if direction.any() else ALONE
                elif direction.any():
                    matrix = layer.matrix(updates.row(row))
                    output = unit(matrix @ direction.to(matrix))
                    withheld[row] = output, output @ matrix
        return Findings(reasons, scores, layer, withheld)

    def _judge(
        self, weights: Tensor, biases: Tensor, pushes: Tensor, counts: Tensor, sketch: Sketch
    ) -> tuple[Tensor, Tensor]:
        """Each client's score, and the suspect direction that it holds, or zeros."""
        n = len(weights)
        balanced, scales = evidence.balance(weights, biases, 1 / CONTRAST, NARROWEST)
        folded = sketch.fold(balanced)
        whitened = Whitened(folded, torch.ones(n, dtype=torch.bool))

        found, responses = evidence.shared_directions(folded, whitened)
        gaps, loud = _gaps(responses, pushes, biases)
        order = [row for row in gaps.argsort(descending=True).tolist() if gaps[row] >= CONTRAST]
        found, responses, loud = sketch.unfold(found[order]) * scales, responses[order], loud[order]
        if self.directions:
            known = torch.stack(self.directions)
            recalled = (balanced @ (known / scales).T).permute(2, 0, 1)
            loud = torch.cat([loud, _loud(recalled, pushes, biases)])
            found, responses = torch.cat([found, known]), torch.cat([responses, recalled])

        quiet = ~loud.any(0)
        if n / 2 < quiet.sum() < n:
            whitened = Whitened(folded, quiet)
        own = evidence.spikes(whitened)
        excess = own.first / upper_median(own.first)
        others = (_witnesses(pushes, pushes) & quiet).fill_diagonal_(False)
        optional = _off_bias(own.outputs, biases) >= CONTRAST**-2
        answerable = (excess > 1) & others.any(1) & optional
        strength = (excess * own.first / own.second).log() * answerable

        same_output = (unit(responses) * own.outputs).sum(2).square() >= 1 / 2
        alone = CONTRAST * (counts.sum() / counts).nan_to_num(n).clamp(min=n)
        scores = strength / torch.where((loud & same_output).any(0), CONTRAST, alone).log()
        self._remember((sketch.unfold(own.directions) * scales)[(scores >= 1) & quiet])
        convicting = (loud & same_output & (scores >= 1)).any(1)
        self._remember(found[convicting].flip(0))
        first = loud & (loud.cumsum(0) == 1)
        return scores, first.T.to(found) @ found

    def _remember(self, directions: Tensor) -> None:
        for new in unit(directions):
            distinct = [old for old in self.directions if (old @ new).abs() < 1 / 2]
            self.directions = [*distinct, new.clone()][-REMEMBERED:]

    def _shuffled(self, count: int) -> Tensor:
        return torch.from_numpy(self.rng.permutation(count))

    def _sketch(self, inputs: int) -> Sketch:
        signs = torch.from_numpy(self.rng.choice([-1.0, 1.0], inputs)).float()
        return Sketch(self._shuffled(inputs) % COLUMNS, signs, min(inputs, COLUMNS))


def _loud(responses: Tensor, pushes: Tensor, biases: Tensor) -> Tensor:
    """For each direction, who has τ times the energy of the median client and of two witnesses.

    Without the witnesses, any class that a minority holds would be a trigger.
    """
    energy = responses.square().sum(2)
    above = energy >= CONTRAST * upper_median(energy).clamp(min=TINY)
    below = CONTRAST * energy[:, None] <= energy[..., None]
    for_own = (below & _witnesses(pushes, pushes)).sum(2)
    for_common = (below & _witnesses(pushes, above.to(pushes) @ unit(pushes))[:, None]).sum(2)
    varying = (above * energy * _off_bias(responses, biases)).sum(1, keepdim=True)
    optional = CONTRAST * varying >= (above * energy).sum(1, keepdim=True)
    return above & optional & (for_own.minimum(for_common) >= 2)


def _witnesses(pushes: Tensor, suspects: Tensor) -> Tensor:
    """For each row of `suspects`, the clients who push up the class that it pushes up most."""
    return (pushes[:, suspects.argmax(1)] > 0).T


def _gaps(responses: Tensor, pushes: Tensor, biases: Tensor) -> tuple[Tensor, Tensor]:
    """For each direction, the widest ratio between neighbouring energies that has a minority
    above it, two or more of them loud. And who is loud."""
    loud = _loud(responses, pushes, biases)
    energy, order = responses.square().sum(2).clamp(min=TINY).sort(descending=True)
    minority = (energy.size(1) - 1) // 2
    enough = loud.gather(1, order).cumsum(1) >= 2
    return (energy[:, :-1] / energy[:, 1:] * enough[:, :-1])[:, :minority].amax(1), loud


def _off_bias(responses: Tensor, biases: Tensor) -> Tensor:
    """The share of a response's energy that is not along the bias update. There is none for
    what all of a client's inputs have, such as its scanner's mark or its sensor's offset."""
    return 1 - (unit(responses) * unit(biases)).sum(-1).square()


def _first_trained(layers: Sequence[Dense], updates: Updates) -> tuple[Dense | None, Tensor]:
    """The first layer that most of the clients who trained at all have moved, and their rows."""

    def movers(layer: Dense) -> Tensor:
        return updates.columns(layer.bias.span).any(1).nonzero().flatten().cpu()

    needed = max(FEWEST_CLIENTS, len(movers(layers[-1])) // 2 + 1) if layers else 0
    for layer in layers:
        readable = min(layer.outputs, VALUES // layer.inputs) >= FEWEST_ROWS
        if readable and len(rows := movers(layer)) >= needed:
            return layer, rows
    return None, torch.empty(0)


def _read(
    updates: Updates, clients: Sequence[int], layer: Dense, rows: Tensor, classes: Dense | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Some rows of the layer's weight and bias updates, and the pushes on each class's bias."""
    rows = rows.to(updates.device)
    weights, biases, pushes = [], [], []
    for update in map(updates.row, clients):
        weights.append(layer.matrix(update)[rows])
        biases.append(update[layer.bias.span][rows])
        pushes.append(update[classes.bias.span].clone() if classes else update.new_ones(1))
    pushed = torch.stack(pushes).cpu()
    if pushed.size(1) == 1:  # a single output stands for two classes
        pushed = torch.cat([pushed, -pushed], dim=1)
    return evidence.unit_matrices(torch.stack(weights).cpu()), torch.stack(biases).cpu(), pushed
