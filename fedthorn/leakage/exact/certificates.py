"""Proves that a candidate row was in the batch, with its labels and how often it occurs."""

import torch
from torch import Tensor
from torch.nn import functional

from fedthorn.leakage.dense import DenseCall, inputs_of, trace
from fedthorn.leakage.exact.subspace import Subspace
from fedthorn.leakage.problem import Problem
from fedthorn.tables.columns import TOLERANCE

#: How many of the first dense layers are tested.
LAYERS = 2
#: A test passes up to this multiple of the miss that noise alone would give.
SLACK = 4.0
#: A test counts only if that tolerance is under this share of a random row's miss.
POWER = 0.05
#: A certified row's numbers are pinned to within this many standard deviations.
PRECISION = 0.05
#: The counts of a proved row meet their equations to within these bounds, whatever the noise.
LEAST_GAP, MAX_GAP = 1e-4, 0.05
#: The settings are in doubt if this share of a batch lies in the row spaces but fits no labels.
MISFIT_SHARE = 0.25
#: Gauss-Newton's steps, its finite difference, and the most shifted rows it runs at once.
NEWTON_STEPS, DIFFERENCE, POLISH_ROWS = 4, 1e-6, 4096
#: Candidates polished for each row still missing, and at least.
SHORTLIST, MIN_SHORTLIST = 2, 32
#: Candidates closer than this, in standard deviations, are polished only once.
NEIGHBOUR = 0.25
#: Polished rows closer than this are taken for one.
SAME_ROW = 0.02


class Prover:
    """Keeps the rows found so far, and the layers' gradients with those rows peeled off.

    A row is kept if it lies in the row spaces and its errors fit whole counts of labels. It is
    also certified if the noise leaves no doubt about any category, and little about any number.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.network = problem.network.converted(torch.float64)
        self.layers = _row_wise_layers(problem)[:LAYERS]
        self.rows = problem.probe.double()[:0]
        self.labels = self.network.classes([], 0)
        self.certified = self.labels.bool()
        self.peeled = [call.outputs.double()[:0] for call in self.layers]
        #: Whether many rows lay in the row spaces, but with errors that fit no labels.
        self.misfit = False
        # Invalid rows show how well a test rejects, even if the batch holds every valid one.
        invalid = problem.space.normal(*problem.probe.shape).double()
        self.strangers = self._features(invalid) if self.layers else []
        self._decompose()

    @property
    def missing(self) -> int:
        return self.problem.rows - len(self.rows)

    @property
    def can_prove(self) -> bool:
        return self.missing > 0 and self.witness is not None

    def tests(self) -> list[tuple[DenseCall, Subspace]]:
        """Return each layer that can reject a row, with its row space."""
        pairs = zip(self.layers, self.subspaces, strict=True)
        return [(call, space) for call, space in pairs if space.selective]

    def offer(self, candidates: Tensor) -> int:
        """Polish the most promising candidates, keep those that pass, and return how many."""
        assert self.witness is not None
        space = self.problem.space
        rows = self._shortlist(space.snap_categories(candidates).double())
        loose = ~space.switches & (space.high > space.low)
        rows, firmness = self._polish(rows, loose)
        if (loose & ~space.numeric).any():
            rows, _ = self._polish(space.snap_categories(rows), loose & space.numeric)
        doubt = self._doubt(rows, firmness, int(loose.sum()))
        passed = (doubt < TOLERANCE).nonzero()[:, 0]
        passed = passed[_first_of_each(rows[passed], SAME_ROW)]
        rows, doubt = rows[passed], doubt[passed]
        if not len(rows):
            return 0
        errors = self._errors(rows)
        if self.network.regression:
            mixture, counts = self._mixtures(rows, errors)
            errors = [mixture[:, None] @ error for error in errors]
        else:
            counts = self._counts(rows, errors)
        copies = (counts.sum(1) - 1).clamp_min(0)
        # Each direction of the gradient needs a row of its own, which limits the copies. An update
        # of the wrong scale would otherwise pass for one that is full of duplicates.
        rank = self.subspaces[self.witness].rank
        if copies.sum() > self.missing - rank:
            counts[copies > 0] = 0
        counts[counts.sum(1).cumsum(0) > self.missing] = 0
        kept = counts.any(dim=1)
        if not kept.any():
            self.misfit |= int((doubt < PRECISION).sum()) >= MISFIT_SHARE * rank
            return 0
        for layer, error in enumerate(errors):
            total = torch.einsum("rc,rco->ro", counts.double(), error)[kept]
            self.peeled[layer] = torch.cat([self.peeled[layer], total])
        entries = torch.repeat_interleave(counts.flatten())
        index, labels = entries // counts.shape[1], entries % counts.shape[1]
        if self.network.regression:
            labels = mixture[index] @ self.network.targets[:, 0]
        # Rounding to the nearest code, or to a number's decimals, can double an error.
        pinned = 2 * doubt < space.nearest_other_code(rows).clamp_max(PRECISION)
        # Two close rows that switch on the same units look like two copies of their weighted mean,
        # which shows only in having more decimals than its columns.
        off_grid = (rows - space.snap_numbers(rows)).norm(dim=1) > doubt
        pinned &= ~(off_grid & (copies > 0))
        self.rows = torch.cat([self.rows, rows[index]])
        self.labels = torch.cat([self.labels, labels])
        self.certified = torch.cat([self.certified, pinned[index]])
        self._decompose()
        return int(kept.sum())

    def _decompose(self) -> None:
        problem = self.problem
        self.subspaces = [
            Subspace.of(
                call.joined(problem.gradient), self.missing, problem.noise[call.weight or 0], peeled
            )
            for call, peeled in zip(self.layers, self.peeled, strict=True)
        ]
        #: The layer that gives proofs: of those precise enough, the one that sees most rows.
        self.witness: int | None = None
        self.typical = []
        for layer, (features, subspace) in enumerate(
            zip(self.strangers, self.subspaces, strict=True)
        ):
            self.typical.append(float(subspace.outside(features).norm(dim=1).median()))
            precise = subspace.selective and SLACK * subspace.usual_miss < POWER * self.typical[-1]
            if precise and subspace.rank >= max(each.rank for each in self.subspaces):
                self.witness = layer

    def _features(self, rows: Tensor) -> list[Tensor]:
        pairs = zip(self.layers, inputs_of(self.layers, self.network, rows), strict=True)
        return [layer.features(inputs) for layer, inputs in pairs]

    def _misses(self, rows: Tensor) -> Tensor:
        """Return the rows' parts outside the row spaces, scaled to the witness's noise."""
        noise = self.subspaces[self.witness or 0].usual_miss
        pairs = zip(self._features(rows), self.subspaces, strict=True)
        parts = [
            space.outside(features) * min(1, noise / space.usual_miss)
            for features, space in pairs
            if space.selective
        ]
        return torch.cat(parts, dim=1)

    def _shortlist(self, rows: Tensor) -> Tensor:
        ranked = rows[self._misses(rows).norm(dim=1).argsort()]
        size = max(SHORTLIST * self.missing, MIN_SHORTLIST)
        return ranked[_first_of_each(ranked, NEIGHBOUR)][:size]

    def _polish(self, rows: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
        """Solve the ``free`` inputs by Gauss-Newton.

        Also returns each row's firmness: the least miss that a unit move of those inputs causes.
        """
        if not free.any():
            return rows, torch.full_like(rows[:, 0], torch.inf)
        moves = functional.one_hot(free.nonzero()[:, 0], len(free)).to(rows)
        chunks = rows.split(max(1, POLISH_ROWS // len(moves)))
        solved, firmness = zip(*(self._newton(chunk, moves) for chunk in chunks), strict=True)
        return torch.cat(solved), torch.cat(firmness)

    def _newton(self, rows: Tensor, moves: Tensor) -> tuple[Tensor, Tensor]:
        space = self.problem.space
        shifts = torch.cat([0 * moves[:1], DIFFERENCE * moves])
        damping = DIFFERENCE**2 * torch.eye(len(moves)).to(rows)
        for _ in range(NEWTON_STEPS):
            shifted = rows[:, None] + shifts
            misses = self._misses(shifted.flatten(0, 1)).unflatten(0, shifted.shape[:2])
            slopes = (misses[:, 1:] - misses[:, :1]) / DIFFERENCE
            normal = slopes @ slopes.mT + damping
            step = torch.linalg.solve_ex(normal, slopes @ misses[:, 0, :, None]).result[..., 0]
            rows = (rows - step.nan_to_num() @ moves).clamp(space.low, space.high)
        return rows, torch.linalg.eigvalsh(normal)[:, 0].clamp_min(0).sqrt()

    def _doubt(self, rows: Tensor, firmness: Tensor, unknowns: int) -> Tensor:
        """Bound how far each row may be from a true one, in standard deviations.

        It is infinite for a row that fails a layer's test, or whose test is too blunt to count.
        """
        assert self.witness is not None
        features = self._features(rows)
        witness = self.subspaces[self.witness]
        tolerance = SLACK * witness.expected_miss(features[self.witness])
        passed = tolerance < POWER * self.typical[self.witness]
        for inputs, space in zip(features, self.subspaces, strict=True):
            if space.selective:
                passed &= space.outside(inputs).norm(dim=1) <= SLACK * space.expected_miss(inputs)
        # Only the part of the noise along the unknowns' own directions can move them.
        share = min(1, unknowns / witness.spare_inputs)
        return torch.where(passed, tolerance * share**0.5 / firmness, torch.inf)

    def _errors(self, rows: Tensor) -> list[Tensor]:
        """Return, for each layer, the ``(rows, classes, outputs)`` errors that each label gives."""
        network, classes = self.network, len(self.network.targets)
        inputs = rows.repeat_interleave(classes, 0)
        targets = network.targets.repeat(len(rows), 1)
        calls, outputs = trace(network, inputs.clone().requires_grad_())
        losses = network.loss.per_row(outputs, targets)
        if network.clip_norm is not None:
            chunks = network.row_gradients(network.weights, inputs, targets)
            losses = losses * torch.cat([factors for _, factors in chunks])
        errors = torch.autograd.grad(losses.sum(), [calls[c.position].outputs for c in self.layers])
        return [error.unflatten(0, (len(rows), classes)) for error in errors]

    def _equations(self, rows: Tensor, errors: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the equations ``counts @ system = (1, 0, ...)``, and two sizes for their noise.

        Taking a true row's term delta a^T out of the gradient G lowers its rank. By Wedderburn's
        formula that needs delta in G's column space and a^T G^+ delta = 1, which is linear in how
        often the row occurs with each label.
        """
        assert self.witness is not None
        subspace = self.subspaces[self.witness]
        basis = torch.linalg.qr(self.peeled[self.witness].T).Q
        error = errors[self.witness] / self.problem.rows
        error = error - error @ basis @ basis.T
        dual = subspace.dual(self._features(rows)[self.witness])
        size = dual.norm(dim=1)[:, None, None]
        inside = error @ subspace.left
        system = torch.cat([inside @ dual[..., None], size * (error - inside @ subspace.left.T)], 2)
        return system, inside, size[:, 0]

    def _solved(self, counts: Tensor, system: Tensor, inside: Tensor, size: Tensor) -> Tensor:
        """Mark the counts that meet their equations to within the noise."""
        subspace = self.subspaces[self.witness or 0]
        wanted = torch.zeros_like(system[:, :1])
        wanted[..., 0] = 1
        gaps = (counts @ system - wanted).norm(dim=2)
        reach = (counts @ inside / subspace.values).norm(dim=2) + size
        noise = subspace.noise * size * reach * subspace.spare_outputs**0.5
        return gaps <= (SLACK * (noise + LEAST_GAP)).clamp_max(MAX_GAP)

    def _mixtures(self, rows: Tensor, errors: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return each numeric label as a mixture of its range's ends, and a count of 1 or 0."""
        system, *sizes = self._equations(rows, errors)
        low, high = system[..., 0].T
        share = (1 - low) / (high - low)
        mixture = torch.stack([1 - share, share], dim=1).nan_to_num()
        fits = self._solved(mixture[:, None], system, *sizes)
        return mixture, (fits & (mixture > -MAX_GAP).all(1, keepdim=True)).long()

    def _counts(self, rows: Tensor, errors: list[Tensor]) -> Tensor:
        """Return how often each row occurs with each label; all zeros if no whole counts fit."""
        system, *sizes = self._equations(rows, errors)
        # The labels' errors are linearly dependent, so each possible total is tried in turn.
        totals = torch.arange(1, self.missing + 1).to(system)[:, None]
        inverse = torch.linalg.pinv(torch.cat([system, torch.ones_like(system[..., :1])], 2))
        counts = (inverse[:, :1] + totals * inverse[:, -1:]).round().clamp_min(0)
        fits = self._solved(counts, system, *sizes) & (counts.sum(2) == totals.T)
        chosen = counts[torch.arange(len(rows)), fits.int().argmax(1)]
        return chosen.long() * fits.any(dim=1, keepdim=True)


def _first_of_each(rows: Tensor, distance: float) -> Tensor:
    """Mark the rows that have no earlier one within ``distance``."""
    return ~(torch.cdist(rows, rows) < distance).tril(-1).any(dim=1)


def _row_wise_layers(problem: Problem) -> list[DenseCall]:
    """Return the dense layers, if the update is one gradient and rows do not affect each other."""
    network, half = problem.network, len(problem.probe) // 2
    together = network.outputs(network.weights, problem.probe)[:half]
    apart = network.outputs(network.weights, problem.probe[:half])
    independent = (together - apart).norm() <= 1e-4 * together.norm()
    return problem.dense_calls if independent and problem.one_point and problem.linear else []
