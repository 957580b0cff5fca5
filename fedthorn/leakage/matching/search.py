"""Gradient matching for what the exact search cannot reach: wide batches, noise, many steps.

It differs from TabLeak in five ways: ReLUs have a usable second derivative, errors are whitened,
rows move on their simplices instead of through a softmax that saturates, absent levels are
dropped, and labels are searched for with the rows.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedthorn.leakage.descent import Coordinates, Descent, possible_inputs
from fedthorn.leakage.matching.labels import class_shares, known_or_estimated
from fedthorn.leakage.matching.metric import Metric
from fedthorn.leakage.matching.pooling import align, entropy_confidence
from fedthorn.leakage.matching.priors import Codes, Marginals, recentre
from fedthorn.leakage.matching.surrogates import surrogate_for
from fedthorn.leakage.problem import Guess, Problem

#: The search is annealed this many times, each time from where the last one ended...
CYCLES, STEPS = 4, 400
#: ...with this share of the rows, the least settled, drawn afresh.
REDRAWN = 0.15
#: Step sizes of one-hot entries and bits, of numbers, of other codes, and of labels.
SWITCH_RATE, NUMBER_RATE, CODE_RATE, LABEL_RATE = 0.1, 0.1, 0.25, 0.03
#: Labels wait for this share of a cycle, or rows would fade out instead of finding their place.
LABEL_DELAY = 0.1
#: A numeric label's first guesses are spread over about this share of its range.
LABEL_SPREAD = 0.2
#: The last quarter of a cycle cools to a standstill.
COOLING = 4
#: Final strength of the pushes towards valid categories, labels and codes.
PUSH, LABEL_PUSH, ATTRACTION = 1.0, 1.0, 0.1
FAST, SLOW = 0.85, 0.9
#: From the start of a cycle to its end.
SOFTNESS, BLUR = (0.15, 0.05), (0.5, 0.1)
#: Step size and final push of dropout masks.
MASK_RATE, MASK_PUSH = 0.1, 0.4
#: At exactly zero, a mask in front of a ReLU would have no gradient to come back by.
LEAST_MASK = 1e-3
#: Weight of the marginals under noise. At 1 the errors would count as independent.
PRIOR = 1.5
#: A distance that only the true rows reach.
SOLVED = 1e-3
#: Cycles that end within this multiple of the best distance are pooled.
POOLED = 1.5
#: Noise is allowed the energy that it passes in one update of e to this power.
RARITY = 7


@dataclass(frozen=True)
class _Cycle:
    variables: Tensor
    distance: float
    unexplained: float | None


def match(problem: Problem) -> Guess:
    """Move a whole batch of relaxed rows and labels until its update is the observed one."""
    matcher = _Matcher(problem)
    cycles = [matcher.anneal(matcher.draw(matcher.first_labels()))]
    # A second cycle is always run, since confidence comes from their agreement.
    for _ in range(max(2, problem.budget(CYCLES)) - 1):
        cycles.append(matcher.anneal(matcher.redraw(cycles[-1].variables)))
        if cycles[-1].distance < SOLVED and not problem.training.distorted:
            break
    cycles.sort(key=lambda cycle: cycle.distance)
    best = cycles[0]
    rows = torch.stack([matcher.coordinates.rows(cycle.variables) for cycle in cycles])
    ensemble = align(recentre(problem, rows), 0, problem.encoder)
    close = max(1, sum(cycle.distance <= POOLED * best.distance for cycle in cycles))
    return Guess.unproved(
        rows=ensemble[:close].quantile(0.5, dim=0),
        labels=matcher.decided(best.variables),
        confidence=entropy_confidence(ensemble, problem.encoder),
        method="matching",
        unexplained=best.unexplained,
    )


class _Matcher:
    def __init__(self, problem: Problem) -> None:
        space, classes = problem.space, len(problem.network.targets)
        self.problem = problem
        self.coordinates = coordinates = Coordinates(space, possible_inputs(problem), classes)
        self.surrogate = surrogate_for(problem)
        self.marginals = Marginals(coordinates)
        self.codes = None if all(block.one_hot for block in space.blocks) else Codes(space)
        # Below two cycles' worth of effort, the cycles get shorter instead of fewer.
        self.steps = max(2, min(STEPS, problem.budget(CYCLES * STEPS // 2)))
        rates = torch.where(space.numeric, NUMBER_RATE, CODE_RATE)
        rates = torch.where(space.switches, SWITCH_RATE, rates)[coordinates.kept]
        label_rate = LABEL_RATE if problem.labels is None else 0
        self.early_rates = functional.pad(rates, (0, classes))
        self.late_rates = functional.pad(rates, (0, classes), value=label_rate)
        # A numeric label is a mixture of its range's two ends, and stays one.
        label_push = 0 if problem.network.regression else LABEL_PUSH
        self.push = functional.pad(torch.full_like(rates, PUSH), (0, classes), value=label_push)

    def labels(self, variables: Tensor) -> Tensor:
        return variables[:, self.coordinates.size :]

    def first_labels(self) -> Tensor:
        problem = self.problem
        if not problem.network.regression:
            return functional.one_hot(known_or_estimated(problem), self.coordinates.classes)
        share = class_shares(problem, published=False)[1].float()
        high = (share + LABEL_SPREAD * problem.space.normal(problem.rows)).clamp(0, 1)
        return torch.stack([1 - high, high], dim=1)

    def decided(self, variables: Tensor) -> Tensor:
        network, labels = self.problem.network, self.labels(variables)
        return labels @ network.targets[:, 0] if network.regression else labels.argmax(1)

    def draw(self, labels: Tensor) -> Tensor:
        rows = self.coordinates.draw(len(labels), power=1.0, spread=0.5)
        return self.coordinates.project(torch.cat([rows, labels], dim=1))

    def redraw(self, variables: Tensor) -> Tensor:
        doubt = (variables * (1 - variables) * self.coordinates.switches).sum(1)
        worst = doubt.topk(round(REDRAWN * len(variables))).indices
        labels = self.labels(variables)
        if not self.problem.network.regression:
            labels = functional.one_hot(labels.argmax(1), self.coordinates.classes)
        fresh = self.draw(labels)
        return variables.index_copy(0, worst, fresh[worst])

    def anneal(self, variables: Tensor) -> _Cycle:
        problem, coordinates = self.problem, self.coordinates
        descent = Descent(coordinates, variables, FAST, SLOW)
        masks = self.surrogate.masks
        mask_descent = torch.optim.Adam(masks, betas=(FAST, SLOW), eps=1e-20) if masks else None
        for step in range(self.steps):
            progress = step / self.steps
            rows = coordinates.rows(descent.variables).requires_grad_()
            labels = self.labels(descent.variables).clone().requires_grad_()
            predicted, residual = self.surrogate.compare(
                rows, labels @ problem.network.targets, _between(SOFTNESS, progress)
            )
            if step == 0:
                # This is the observed gradient, with any entries that were not sent filled in.
                filled = [a.detach() - b for a, b in zip(predicted, residual, strict=True)]
                metric = Metric(problem, filled)
            distance, pulls = metric(residual)
            of_rows, of_labels, *of_masks = _pull_back(predicted, pulls, (rows, labels, *masks))
            gradient = torch.cat([coordinates.gradient(of_rows), of_labels], dim=1)
            if problem.training.distorted:
                # The distance left is the noise's size, so it sets how much the prior counts.
                weight = PRIOR * distance / metric.entries
                gradient.addcmul_(self.marginals.gradient(descent.variables), weight)
            rates = self.late_rates if progress > LABEL_DELAY else self.early_rates
            heat = min(1, COOLING * (1 - progress))
            descent.step(gradient, rates * heat, self.push * progress)
            if mask_descent:
                _step_masks(mask_descent, of_masks, MASK_RATE * heat, MASK_PUSH * progress)
            if self.codes:
                self._attract(descent.variables, self.codes, progress)
        return _Cycle(descent.variables, float(distance), self._unexplained(residual))

    def _attract(self, variables: Tensor, codes: Codes, progress: float) -> None:
        coordinates = self.coordinates
        expected = codes.expected(coordinates.rows(variables), _between(BLUR, progress))
        variables[:, : coordinates.size].lerp_(
            coordinates.variables(expected), ATTRACTION * progress
        )

    def _unexplained(self, residual: list[Tensor]) -> float | None:
        """Return the share of the update's energy that neither the rows nor noise account for."""
        problem = self.problem
        if not problem.linear and problem.training.distorted:
            return None  # Noise that has been through Adam has no known size.
        left = sum(float(part.square().sum()) for part in residual)
        noise = _most_noise([part.numel() for part in residual], problem.noise)
        return (left - noise) / sum(float(part.square().sum()) for part in self.surrogate.observed)


def _most_noise(sizes: list[int], deviations: list[float]) -> float:
    """Σσ² + 2√(x·Σσ⁴) + 2x·max σ², which noise exceeds with a chance under e⁻ˣ.

    The bound is Laurent and Massart's. On a few weights, noise is often well above its mean.
    """
    variances = [std**2 for std in deviations]
    mean, squares = (
        sum(size * variance**power for size, variance in zip(sizes, variances, strict=True))
        for power in (1, 2)
    )
    return mean + 2 * math.sqrt(RARITY * squares) + 2 * RARITY * max(variances)


def _pull_back(
    outputs: list[Tensor], pulls: list[Tensor], inputs: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """Back-propagate ``pulls``, past any parameter that the model never uses."""
    used = [index for index, output in enumerate(outputs) if output.requires_grad]
    return torch.autograd.grad([outputs[i] for i in used], inputs, [pulls[i] for i in used])


def _step_masks(adam: torch.optim.Adam, gradients: list[Tensor], rate: float, push: float) -> None:
    (group,) = adam.param_groups
    group["lr"] = rate
    for mask, gradient in zip(group["params"], gradients, strict=True):
        mask.grad = gradient
    adam.step()
    for mask in group["params"]:
        mask.detach().add_(mask.detach() - 0.5, alpha=rate * push).clamp_(LEAST_MASK, 1)


def _between(ends: tuple[float, float], progress: float) -> float:
    return ends[0] * (ends[1] / ends[0]) ** progress
