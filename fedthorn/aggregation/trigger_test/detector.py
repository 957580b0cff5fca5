"""Who is teaching the model a trigger. docs/backdoors.md gives the test as equations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedthorn.aggregation.kernels.linear import unit
from fedthorn.aggregation.trigger_test import evidence
from fedthorn.aggregation.trigger_test.dense import Dense, dense_layers, output_layers
from fedthorn.aggregation.trigger_test.evidence import TINY, Sketch, Whitened, upper_median
from fedthorn.aggregation.trigger_test.labels import LabelRecord, Labels
from fedthorn.aggregation.updates import Updates
from fedthorn.core.state import Stateful

CONTRAST = 8.0
"""τ: the ratio of energies that counts as standing apart."""
NARROWEST = 4
"""The fewest inputs that a trigger spans. Fewer are taken for rare categories."""

# These only limit the work and the memory.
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


@dataclass(frozen=True)
class Cohort:
    """What the test reads of the clients that it compares with one another."""

    weights: Tensor
    biases: Tensor
    labels: Labels
    counts: Tensor

    def off_bias(self, responses: Tensor) -> Tensor:
        """The share of a response's energy that is not along the bias update.

        There is none for what all of a client's inputs have, such as its scanner's mark. That
        does not excuse a client that teaches one class alone, since the mark will mean that class.
        """
        along = (unit(responses) * unit(self.biases)).sum(-1).square()
        return 1 - along * ~self.labels.single

    def loud(self, responses: Tensor) -> Tensor:
        """For each direction, who has τ times the energy of the median client, and of two holders
        of the class in question. Without those, a class that few hold would be a trigger."""
        energy, labels = responses.square().sum(2), self.labels
        above = energy >= CONTRAST * upper_median(energy).clamp(min=TINY)
        below = CONTRAST * energy[:, None] <= energy[..., None]
        of_own = (below & labels.peers()).sum(2)
        of_common = (below & labels.holders(above)[:, None]).sum(2)
        energy = energy * above
        optional = CONTRAST * (energy * self.off_bias(responses)).sum(1) >= energy.sum(1)
        return above & optional[:, None] & (of_own.minimum(of_common) >= 2)


class TriggerTest(Stateful):
    """Reads the first dense layer's updates, for an input direction that a minority wires to one
    output while the others' data, even of that class, lacks it.

    Other clients can lower the bar for naming a client, but only its own update can clear it.
    """

    remembers = ("directions",)

    def __init__(self) -> None:
        self.directions: list[Tensor] = []
        """The latest directions for which a client was named, each as long as the layer's input."""
        self.record = LabelRecord()

    def parts(self) -> Sequence[Stateful]:
        return (self.record,)

    def examine(self, updates: Updates, among: Tensor | None = None) -> Findings:
        """Judge the clients in the mask `among`, by default all, against each other.

        Leave out any that are already accused: a reversed update seems to hold every class.
        """
        n = len(updates)
        scores, reasons, withheld = torch.zeros(n, dtype=torch.float64), [""] * n, {}
        layers = dense_layers(updates.layout)
        layer, active = _first_trained(layers, updates, among)
        if layer is None:
            return Findings(reasons, scores)
        self.directions = [each.cpu() for each in self.directions if len(each) == layer.inputs]
        outputs = self._shuffled(layer.outputs)[: min(ROWS, VALUES // layer.inputs)]
        sketch = self._sketch(layer.inputs)
        for rows in active[self._shuffled(len(active))].tensor_split(-(-len(active) // COHORT)):
            labels = self.record.read(updates, rows.tolist(), output_layers(layers), 1 / CONTRAST)
            cohort = Cohort(*_sample(updates, rows, layer, outputs), labels, updates.counts[rows])
            scores[rows], suspect = self._judge(cohort, sketch)
            for row, direction in zip(rows.tolist(), suspect, strict=True):
                if scores[row] >= 1:
                    reasons[row] = SHARED if direction.any() else ALONE
                elif direction.any():
                    matrix = layer.read(updates, row)
                    output = unit(matrix @ direction.to(matrix))
                    withheld[row] = output, output @ matrix
        return Findings(reasons, scores, layer, withheld)

    def _judge(self, cohort: Cohort, sketch: Sketch) -> tuple[Tensor, Tensor]:
        """Each client's score, and the first suspect direction in which it is loud, or zeros."""
        n, labels = len(cohort.weights), cohort.labels
        balanced, scales = evidence.balance(cohort.weights, cohort.biases, 1 / CONTRAST, NARROWEST)
        folded = sketch.fold(balanced)
        whitened = Whitened(folded, torch.ones(n, dtype=torch.bool))

        directions, responses = _suspect_directions(cohort, folded, whitened)
        directions = sketch.unfold(directions)
        if self.directions:
            known = torch.stack(self.directions) / scales
            directions = torch.cat([directions, known])
            responses = torch.cat([responses, (balanced @ known.T).permute(2, 0, 1)])
        loud = cohort.loud(responses)
        loud &= 2 * loud.any(0).sum() < n  # or having such a direction is the rule here

        quiet = ~loud.any(0)
        own = evidence.spikes(whitened if quiet.all() else Whitened(folded, quiet))
        excess = own.first / upper_median(own.first)
        # A trigger is one direction. Data of another kind stands out in its second one too.
        foreign = (own.second / upper_median(own.second)).clamp(min=1)
        witnessed = (labels.peers() & quiet).any(1)
        answerable = (excess > 1) & witnessed & (cohort.off_bias(own.outputs) >= CONTRAST**-2)
        strength = (excess * own.first / own.second / foreign).log().clamp(min=0) * answerable

        backed = loud & ((unit(responses) * own.outputs).sum(2).square() >= 1 / 2)
        alone = CONTRAST * (cohort.counts.sum() / cohort.counts).nan_to_num(n).clamp(min=n)
        bars = torch.where(backed.any(0), CONTRAST, alone) * CONTRAST ** (labels.rare() / 2)
        scores = strength / bars.log()
        named = scores >= 1
        self._remember(sketch.unfold(own.directions[named & quiet]) * scales)
        self._remember(directions[(backed & named).any(1)].flip(0) * scales)
        first = loud & (loud.cumsum(0) == 1) & (named | (foreign.square() < CONTRAST))
        return scores, first.T.to(directions) @ (directions * scales)

    def _remember(self, directions: Tensor) -> None:
        for new in unit(directions):
            distinct = [old for old in self.directions if (old @ new).abs() < 1 / 2]
            self.directions = [*distinct, new.clone()][-REMEMBERED:]

    def _shuffled(self, count: int) -> Tensor:
        return torch.from_numpy(self.rng.permutation(count))

    def _sketch(self, inputs: int) -> Sketch:
        signs = torch.from_numpy(self.rng.choice([-1.0, 1.0], inputs)).float()
        return Sketch(self._shuffled(inputs) % COLUMNS, signs, min(inputs, COLUMNS))


def _suspect_directions(
    cohort: Cohort, folded: Tensor, whitened: Whitened
) -> tuple[Tensor, Tensor]:
    """The shared directions that set a minority apart, widest gap first, and the responses."""
    directions, responses = evidence.shared_directions(folded, whitened)
    loud = cohort.loud(responses)
    gaps = _gaps(responses, loud)
    # The likeliest trigger has many loud clients, and many other holders of their class.
    holders = cohort.labels.holders(loud)
    most = loud[(loud.sum(1) * (holders & ~loud).sum(1)).argmax()]
    if most.sum() > 3:
        # Many colluders hide their trigger by making it usual, so the search is repeated without
        # them. That widens any group's gap, and so it counts for less.
        more, theirs = evidence.shared_directions(folded, Whitened(folded, ~most))
        directions, responses = torch.cat([directions, more]), torch.cat([responses, theirs])
        gaps = torch.cat([gaps, _gaps(theirs, cohort.loud(theirs)) / CONTRAST**0.5])
    widest = gaps.argsort(descending=True, stable=True)[: int((gaps >= CONTRAST).sum())]
    return directions[widest], responses[widest]


def _gaps(responses: Tensor, loud: Tensor) -> Tensor:
    """For each direction, the widest ratio between two neighbouring energies that has a minority
    above it, two or more of them loud."""
    energy, order = responses.square().sum(2).clamp(min=TINY).sort(descending=True)
    enough = loud.gather(1, order).cumsum(1) >= 2
    minority = (energy.size(1) - 1) // 2
    return (energy[:, :-1] / energy[:, 1:] * enough[:, :-1])[:, :minority].amax(1)


def _first_trained(
    layers: Sequence[Dense], updates: Updates, among: Tensor | None
) -> tuple[Dense | None, Tensor]:
    """The first dense layer that most of the clients who trained have moved, and their rows."""

    def movers(layer: Dense) -> Tensor:
        moved = updates.columns(layer.bias.span).any(1).cpu()
        return (moved if among is None else moved & among).nonzero().flatten()

    needed = max(FEWEST_CLIENTS, len(movers(layers[-1])) // 2 + 1) if layers else 0
    for layer in layers:
        readable = min(layer.outputs, VALUES // layer.inputs) >= FEWEST_ROWS
        if readable and len(rows := movers(layer)) >= needed:
            return layer, rows
    return None, torch.empty(0)


def _sample(updates: Updates, rows: Tensor, layer: Dense, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Some outputs' weights, at unit length, and biases, of some clients' updates, on the CPU."""
    clients, outputs = rows.tolist(), outputs.to(updates.device)
    weights = torch.stack([layer.read(updates, row)[outputs] for row in clients])
    biases = updates.columns(layer.bias.span)[clients][:, outputs]
    return evidence.unit_matrices(weights.cpu()), biases.cpu()
