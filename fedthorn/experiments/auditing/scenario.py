"""Training under one setting: its updates are attacked, and its accuracy is measured."""

import math
from dataclasses import replace
from statistics import fmean

import torch

from fedthorn.core.seeds import derive, stream
from fedthorn.errors import require
from fedthorn.experiments import tabular
from fedthorn.experiments.auditing.subject import Subject
from fedthorn.experiments.tabular import Trial
from fedthorn.leakage import Training, client_update
from fedthorn.settings.audit import AuditSettings
from fedthorn.training.functional.model import flattened
from fedthorn.training.privacy.dp_sgd import NoisePlan, check_model

EASY_ROWS = 4
CHECKPOINTS = 5
"""Accuracy is the mean of this many tests, spread over the last tenth of the rounds."""


class Scenario:
    """Building one raises FedthornError if this table and model cannot train that way."""

    def __init__(self, subject: Subject, settings: AuditSettings) -> None:
        require(
            settings.update_rows <= subject.most_rows,
            f"an update from {settings.update_rows:,} rows leaves too few for the control: this "
            f"table allows {subject.most_rows:,} (batch-size × local-steps × summed-clients)",
        )
        self.settings = settings
        self.rows, self.test_rows = subject.encoded(settings.encoding)
        self.model = subject.network(self.rows.encoder.width, settings.loss)
        self.plan = None
        if settings.epsilon:
            check_model(self.model)
            steps = settings.local_steps * settings.total_rounds
            own_rows = subject.client_rows // settings.summed_clients
            self.plan = NoisePlan.of(
                settings.epsilon, settings.delta, own_rows, settings.batch_size, steps
            )
        self.training = Training(sends="weights").with_settings(
            settings,
            local_optimizer=settings.optimizer,
            # A rate of zero is never trained with: its update's size is 0, which ends the audit.
            learning_rate=settings.rate or 1.0,
            classes=subject.dataset.classes,
            clients=settings.summed_clients,
            clip_norm=settings.clip_norm if self.plan else None,
            noise_multiplier=self.plan.noise_multiplier if self.plan else 0.0,
        )
        self.rounds_done = 0
        update = self._bare_update()
        self.entries = len(update)
        #: An unprotected update's length: the first round's, or the last one's if that is longer.
        self.update_norm = float(update.norm()) if settings.rate else 0.0

    @property
    def update_size(self) -> float:
        """The root mean square of that update's entries."""
        return self.update_norm / math.sqrt(self.entries)

    def attack(self, number: int) -> Trial:
        """Attack the model as it now is on one random batch. Every setting draws the same rows."""
        settings = self.settings
        self._train_until(settings.trained_rounds)
        batch, others = self.rows.split(
            settings.update_rows, stream(settings.seed, "batch", number)
        )
        seed = derive(settings.seed, "trial", number)
        return tabular.attack(
            self.model, batch, others, self.training, seed, effort=settings.effort
        )

    def attack_works(self) -> bool:
        """Whether the attack reads a few unprotected rows. If not, its failure means nothing."""
        settings = self.settings
        plain = Training(loss=settings.loss, classes=self.training.classes)
        batch, others = self.rows.split(EASY_ROWS, stream(settings.seed, "easy"))
        trial = tabular.attack(
            self.model, batch, others, plain, settings.seed, effort=settings.effort
        )
        return trial.score is not None and trial.score.excess > (1 - trial.score.control.cells) / 2

    def finish_training(self) -> float | None:
        """Train to the last round, and return the accuracy on rows held out."""
        last, tests = self.settings.total_rounds, []
        for remaining in reversed(range(CHECKPOINTS)):
            self._train_until(last - remaining * last // (10 * CHECKPOINTS))
            predicted = tabular.predict(self.model, self.test_rows, self.training)
            if predicted is None:
                return None
            tests.append((predicted == self.test_rows.labels).mean())
        self.update_norm = max(self.update_norm, float(self._bare_update().norm()))
        return fmean(tests)

    def _train_until(self, round: int) -> None:
        rounds, settings = range(self.rounds_done, round), self.settings
        tabular.train(
            self.model, self.rows, self.training, settings.update_rows, rounds, settings.seed
        )
        self.rounds_done = max(self.rounds_done, round)

    def _bare_update(self) -> torch.Tensor:
        settings = self.settings
        bare = replace(self.training, noise=0, noise_multiplier=0, top_k=None, quantize_bits=None)
        batch, _ = self.rows.split(settings.update_rows, stream(settings.seed, "size"))
        return flattened(client_update(self.model, batch.inputs, batch.labels, bare).values())
