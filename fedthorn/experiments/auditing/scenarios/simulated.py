"""A federation of several sites under FedAvg, simulated for all its rounds."""

from dataclasses import replace

from fedthorn.core.seeds import derive, stream, torch_seeded
from fedthorn.errors import require
from fedthorn.experiments import tabular
from fedthorn.experiments.auditing.scenarios.base import MOST_READ, Scenario, label_range
from fedthorn.experiments.auditing.scenarios.sites import Site
from fedthorn.experiments.auditing.scenarios.subject import MOST_WATCHED, Subject
from fedthorn.experiments.tabular import Trial
from fedthorn.leakage import Training
from fedthorn.leakage.dense import DenseStack
from fedthorn.leakage.inference.transcript import Transcript
from fedthorn.leakage.problem import PROBE_ROWS
from fedthorn.settings.audit import AuditSettings
from fedthorn.tables import Table
from fedthorn.training.functional.model import FunctionalModel, Weights, flattened
from fedthorn.training.privacy.dp_sgd import NoisePlan, check_model

CHECKPOINTS = 5
"""Accuracy is the mean of this many tests, spread over the last tenth of the rounds."""
MOST_READ_STEPS = 2048


class Simulated(Scenario):
    def __init__(self, subject: Subject, settings: AuditSettings) -> None:
        cohorts, model = subject.cohorts(settings), subject.network(settings)
        clients = settings.summed_clients
        require(
            len(cohorts.others[0]) >= clients,
            f"the table has too few rows for sums of {clients} sites: lower --summed-clients",
        )
        rounds = settings.total_rounds(len(cohorts.members) // clients)
        if settings.epsilon:
            check_model(model)
        training, plan = _training(settings, cohorts.members, rounds)
        super().__init__(settings, cohorts, model, training, rounds, plan)
        self._trainee = FunctionalModel(model, training, self.encoder.width)
        self._first: Weights = self._trainee.weights

    def play(self) -> None:
        tables = (self.cohorts.members, *self.cohorts.others)
        sites = self._sites(tables)
        self.transcripts = [
            Transcript(self.rounds, site.training, site.steps, late=site is sites[0])
            for site in sites[:MOST_WATCHED]
        ]
        shares = [len(table) / sum(map(len, tables)) for table in tables]
        tested = {self.rounds - n * self.rounds // (10 * CHECKPOINTS) for n in range(CHECKPOINTS)}
        weights, layers = flattened(self._trainee.weights), self._trainee.layers
        with torch_seeded(derive(self.settings.seed, "dropout"), weights.device):
            for round in range(self.rounds):
                start, sent = weights, layers(weights)
                if round == self.settings.trained_rounds:
                    self._first = sent
                for number, (site, share) in enumerate(zip(sites, shares, strict=True)):
                    update = site.update(start)
                    if number < MOST_WATCHED:
                        self.transcripts[number].add(sent, layers(update))
                    weights = weights.add(update, alpha=share)
                if round + 1 in tested:
                    self.final.append(layers(weights))
        self.update_norms = sites[0].norms if self.settings.rate else [0.0]

    def read_rows(self, trials: int, effort: float, late: bool) -> tuple[list[Trial], int]:
        """Of an update too large to attack, a smaller one is read, which as a rule leaks more."""
        settings, training = self.settings, self.training
        batches = MOST_READ_STEPS // training.epochs
        rows = min(self.update_rows, MOST_READ, len(self.strangers), batches * training.batch_size)
        if training.batch_size < rows < self.update_rows:
            rows -= rows % training.batch_size
        model, found = self.model_at(self.final[-1] if late else self._first), []
        for number in range(late * trials, (late + 1) * trials):
            batch, _ = self.cohorts.members.draw(rows, 0, stream(settings.seed, "batch", number))
            seed = derive(settings.seed, "trial", number)
            found.append(
                tabular.attack(model, batch, self.strangers, training, seed, effort=effort)
            )
        return found, self.rounds if late else settings.trained_rounds

    def _sites(self, tables: tuple[Table, ...]) -> list[Site]:
        settings, network, sites = self.settings, self._trainee, []
        probe = self.candidates(self.cohorts.held_out).inputs[:PROBE_ROWS]
        with torch_seeded(settings.seed, probe.device):
            stack = DenseStack.find(network, probe)
        for number, table in enumerate(tables):
            training, _ = _training(settings, table, self.rounds)
            drawn = settings.round_rows(-(-len(table) // training.clients))
            seed = derive(settings.seed, "site", number)
            sites.append(Site(network, stack, self.candidates(table), training, drawn, seed))
        return sites


def _training(
    settings: AuditSettings, table: Table, rounds: int
) -> tuple[Training, NoisePlan | None]:
    """How a site with these rows trains, and the noise that its budget calls for."""
    rows = len(table) // settings.summed_clients
    training = Training(sends="weights").with_settings(
        settings,
        batch_size=min(settings.batch_size, rows),
        local_optimizer=settings.optimizer,
        # A rate of zero is never judged: its update's size is 0, which ends the audit.
        learning_rate=settings.rate or 1.0,
        shuffle=settings.local_steps is None and settings.epochs > 1,
        classes=max(2, len(table.classes)),
        label_range=label_range(table),
        clients=settings.summed_clients,
        clip_norm=None,
    )
    if not settings.epsilon:
        return training, None
    steps = settings.round_steps(rows) * rounds
    plan = NoisePlan.of(settings.epsilon, settings.delta, rows, training.batch_size, steps)
    private = replace(
        training, clip_norm=settings.clip_norm, noise_multiplier=plan.noise_multiplier
    )
    return private, plan
