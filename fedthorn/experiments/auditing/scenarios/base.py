"""One way of training, as the server saw it: simulated, or recorded from a real site."""

from abc import ABC, abstractmethod
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from statistics import fmean

import numpy as np
import pandas as pd
from torch import nn

from fedthorn.core.seeds import derive, stream
from fedthorn.errors import require
from fedthorn.experiments import tabular
from fedthorn.experiments.auditing.scenarios.cohorts import Cohorts
from fedthorn.experiments.tabular import Trial, labels_of
from fedthorn.leakage import TableEncoder, Training, reconstruct
from fedthorn.leakage.inference.gradients import Candidates
from fedthorn.leakage.inference.transcript import Transcript
from fedthorn.leakage.matching.dropout import with_unknown_dropout
from fedthorn.settings.audit import AuditSettings
from fedthorn.tables import Table
from fedthorn.training.functional.model import FunctionalModel, Weights
from fedthorn.training.privacy.dp_sgd import NoisePlan
from fedthorn.training.recipe import ALL_ROWS

MOST_READ = 2048
"""Rows are read from updates of at most this many."""
MOST_COMBINED, FEWEST_COMBINED_ROUNDS = 1024, 4
EASY_ROWS = (4, 1)
"""A linear model's gradient has room for one row only."""
DIVERGED = "Training overflowed, so its later rounds could not be attacked."


class Scenario(ABC):
    """What the four questions are asked of. Building one refuses a training that cannot be run.

    Attributes:
        transcripts: The audited site's, then the control's, then any others. `play` fills them.
        final: The global weights in some of the last rounds.
        update_norms: The length of each of the audited site's updates, before added noise.
    """

    def __init__(
        self,
        settings: AuditSettings,
        cohorts: Cohorts,
        model: nn.Module,
        training: Training,
        rounds: int,
        plan: NoisePlan | None = None,
    ) -> None:
        self.settings, self.cohorts, self.model = settings, cohorts, model
        self.training, self.rounds, self.plan = training, rounds, plan
        self.site_rows = len(cohorts.members) // training.clients
        self.steps = settings.round_steps(self.site_rows)
        self.update_rows = settings.round_rows(self.site_rows) * training.clients
        #: The attacker's copy of the model, with dropout at its mean.
        self.network = FunctionalModel(with_unknown_dropout(model), training, self.encoder.width)
        require(
            not 0
            < self.update_rows // training.clients % training.batch_size
            < self.network.least_batch,
            "the site's last batch has one row, which BatchNorm cannot train on: change "
            "--batch-size or --site-rows",
        )
        self.transcripts: list[Transcript] = []
        self.final: list[Weights] = []
        self.update_norms: list[float] = []

    @abstractmethod
    def play(self) -> None:
        """Go through every round."""

    @abstractmethod
    def read_rows(self, trials: int, effort: float, late: bool) -> tuple[list[Trial], int]:
        """Attacks on single updates, early or late, and the rounds of training before them."""

    def doubt(self, members_found: bool) -> str | None:
        """Why finding no leak would say nothing, if that is so."""
        return None if self.finite else DIVERGED

    @property
    def encoder(self) -> TableEncoder:
        return self.cohorts.members.encoder

    @property
    def peers(self) -> list[Transcript]:
        """The other sites that took part in the same rounds as the audited one."""
        return self.transcripts[1:]

    @property
    def finite(self) -> bool:
        """Whether training never overflowed."""
        return all(part.isfinite().all() for part in self.transcripts[0].late.update)

    def candidates(self, rows: Table) -> Candidates:
        network = self.network
        targets = network.targets_of(network.classes(labels_of(rows), len(rows)))
        return Candidates(rows.inputs.to(targets), targets)

    def model_at(self, weights: Weights) -> nn.Module:
        """The model, which is changed in place."""
        for name, weight in zip(self.network.names, weights, strict=True):
            self.model.get_parameter(name).detach().copy_(weight)
        return self.model

    @cached_property
    def strangers(self) -> Table:
        """The control for reading rows."""
        held_out, public = self.cohorts.held_out, self.cohorts.public
        if len(held_out) >= MOST_READ:
            return held_out
        features = pd.concat([held_out.features, public.features], ignore_index=True)
        labels = np.concatenate([held_out.labels, public.labels])
        return replace(held_out, features=features, labels=labels, persons=None)

    def read_combined(self) -> Trial | None:
        """Attack the mean update of the run's second half, in which noise has averaged out."""
        late, members, training = self.transcripts[0].late, self.cohorts.members, self.training
        fits = len(members) <= min(MOST_COMBINED, len(self.strangers))
        if not (fits and self.rounds >= FEWEST_COMBINED_ROUNDS and self.finite):
            return None
        count = len(late.rounds)
        mean = replace(
            self.transcripts[0].training,
            noise=self.transcripts[0].training.noise / count**0.5,
            noise_multiplier=training.noise_multiplier / count**0.5,
            top_k=None,
            quantize_bits=None,
        )
        if self.update_rows < len(members) or self.steps > MOST_COMBINED:
            # On average, steps on random rows are one long step on them all.
            rate = training.learning_rate * self.steps
            mean = replace(mean, batch_size=ALL_ROWS, local_epochs=1, learning_rate=rate)
        update = {n: part / count for n, part in zip(self.network.names, late.update, strict=True)}
        seed, effort = derive(self.settings.seed, "combined"), self.settings.effort
        model = self.model_at(late.path[0])
        found = reconstruct(
            model, update, self.encoder, len(members), training=mean, effort=effort, seed=seed
        )
        if found.table.empty:
            return None
        # The mean of many rounds fits any rows only roughly, which is no fault in the settings.
        return tabular.scored(replace(found, inconclusive=None), members, self.strangers, seed)

    def attack_works(self) -> bool:
        """Whether the attack reads a few unprotected rows. If not, its failure means nothing."""
        settings, training = self.settings, self.training
        model = self.model_at(self.transcripts[0].samples[0][0])
        plain = Training(
            loss=training.loss, classes=training.classes, label_range=training.label_range
        )
        for rows in (count for count in EASY_ROWS if count >= self.network.least_batch):
            batch, _ = self.cohorts.members.draw(rows, 0, stream(settings.seed, "easy"))
            marks = tabular.attack(
                model, batch, self.strangers, plain, settings.seed, effort=settings.effort
            ).score
            if marks and marks.excess > (1 - marks.control.cells) / 2:
                return True
        return False

    def accuracy(self) -> float | None:
        """On held-out rows, over the last rounds; R² for a number. None if training diverged."""
        rows, tests = self.cohorts.held_out, []
        truth = labels_of(rows)
        for weights in self.final:
            predicted = tabular.predict(deepcopy(self.model_at(weights)), rows, self.training)
            if predicted is None:
                return None
            if self.training.label_range:
                tests.append(1 - np.square(predicted - truth).mean() / (truth.var() or 1))
            else:
                tests.append((predicted == truth).mean())
        return fmean(tests)

    def majority_rate(self) -> float:
        """The accuracy of one answer for everyone, which for a number is an R² of 0."""
        if self.training.label_range:
            return 0.0
        return tabular.majority_rate(self.cohorts.members.labels, self.cohorts.held_out.labels)


def label_range(table: Table) -> tuple[float, float] | None:
    values = table.label_values
    return None if values is None else (float(values[0]), float(values[-1]))
