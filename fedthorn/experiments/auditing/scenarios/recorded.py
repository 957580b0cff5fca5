"""What a real site sent, from a recording, audited against that site's own table."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from fedthorn.core.seeds import derive, stream
from fedthorn.errors import require
from fedthorn.experiments import tabular
from fedthorn.experiments.auditing.scenarios.base import MOST_READ, Scenario, label_range
from fedthorn.experiments.auditing.scenarios.cohorts import Cohorts
from fedthorn.experiments.auditing.scenarios.subject import (
    MOST_WATCHED,
    OwnModel,
    own_name,
    require_room,
)
from fedthorn.experiments.auditing.scenarios.synthesis import look_alikes, without_copies
from fedthorn.experiments.reconstruction.attacker import CaptureAttacker
from fedthorn.experiments.reconstruction.recordings import settings_left
from fedthorn.experiments.tabular import Trial
from fedthorn.leakage import Reconstruction, TableEncoder
from fedthorn.leakage.inference.transcript import Transcript
from fedthorn.leakage.scoring import nearest_rows
from fedthorn.runs.recording import SCHEMA, Capture, Recording
from fedthorn.settings.audit import AuditSettings
from fedthorn.settings.reconstruction import ReconstructSettings
from fedthorn.tables import Table, read_by_schema
from fedthorn.training.functional.model import Weights, flattened
from fedthorn.training.privacy.dp_sgd import NoisePlan
from fedthorn.training.recipe import ALL_ROWS

LOOK_ALIKES = 2500
FEWEST_STRANGERS = 20
SHARED = (
    "model",
    "loss",
    "sends",
    "batch-size",
    "momentum",
    "weight-decay",
    "noise",
    "top-k",
    "quantize-bits",
    "effort",
    "seed",
    "device",
)
"""The settings that the attack on a recording has under the same names."""
NO_TRACE = (
    "These updates show no trace of this table, though no protection was stated. Check the table, "
    "the schema, --client and --label-order."
)
CUT_SHORT = "The recording ended before the training did, and later rounds may leak more."
TOO_LARGE = f"Rows are read only from updates of at most {MOST_READ:,}."


class Recorded(Scenario):
    """The control is another recorded client, or the site's own updates with their units mixed."""

    def __init__(
        self,
        source: str,
        table: Table,
        holdout: Table | None,
        recording: Recording,
        settings: AuditSettings,
        model: OwnModel,
        lr_decay: float,
    ) -> None:
        self.source, self.recording, self.own_model = source, recording, model
        self._captures = _by_client(recording)
        self.client = _choose_client(self._captures, settings.client, len(table))
        own = self._captures[self.client]
        loss = settings.loss or ("mse" if table.label_values is not None else "cross-entropy")
        settings = settings.model_copy(update={"loss": loss})
        known = _knowledge(settings, table, len(own), lr_decay)
        self.attacker = attacker = CaptureAttacker(known, table.encoder, model, label_range(table))
        attacker.check(own[0])
        attacker.load(own[0])
        device = next(attacker.network.parameters()).device
        require_room(attacker.network, min(len(self._captures) + 1, MOST_WATCHED), device)
        self.table = table = table.encoded(attacker.encoder)
        self.synthetic = holdout is None
        cohorts = _cohorts(table, holdout, settings.seed)
        super().__init__(settings, cohorts, attacker.network, attacker.training(own[0]), len(own))

    def play(self) -> None:
        own = self._captures[self.client]
        rounds = [capture.round for capture in own]
        others = [each for client, each in self._captures.items() if client != self.client]
        others.sort(key=lambda each: [capture.round for capture in each] != rounds)
        self.transcripts = [self._transcript(each) for each in (own, *others[: MOST_WATCHED - 1])]
        if not others:
            self.transcripts.append(self._transcript(own, mixed=True))
        exchanges = map(self._exchange, own)
        self.update_norms = [float(flattened(update).norm()) for _, update in exchanges]
        self.final = [self._exchange(own[-1])[0]]

    @property
    def peers(self) -> list[Transcript]:
        """The clients that were recorded in the same rounds."""
        rounds = [[each.round for each in captures] for captures in self._captures.values()]
        same = rounds.count([capture.round for capture in self._captures[self.client]])
        return self.transcripts[1:same]

    def read_rows(self, trials: int, effort: float, late: bool) -> tuple[list[Trial], int]:
        own, members = self._captures[self.client], self.cohorts.members
        chosen = own[trials:][-trials:] if late else own[:trials]
        if not chosen:
            return [], 0
        return [self._read(capture, members) for capture in chosen], chosen[0].round - 1

    def doubt(self, members_found: bool) -> str | None:
        """Unprotected updates show their members, unless the table or its labels are not theirs."""
        if not (members_found or self.training.distorted):
            return NO_TRACE
        return CUT_SHORT if self.recording.stopped else super().doubt(members_found)

    def stated(self) -> dict[str, Any]:
        resolved = {"learning-rate": self.settings.rate, "rounds": self.rounds, "sites": None}
        resolved |= {"site-rows": len(self.table), "client": self.client}
        named = {} if self.own_model is None else {"model": own_name(self.own_model)}
        sources = {"table": self.source, "recording": Path(self.recording.path).name}
        return sources | self.settings.to_dict() | resolved | named

    def facts(self) -> dict[str, Any]:
        return {
            "client": str(self.client),
            "clients": len(self._captures),
            "claimed_rows": self._captures[self.client][0].counts[0],
            "synthetic": self.synthetic,
            "stopped": self.recording.stopped,
        }

    def _read(self, capture: Capture, members: Table) -> Trial:
        if self.update_rows > MOST_READ:
            empty = members.features[:0]
            found = Reconstruction(empty, np.zeros(0, bool), members.labels[:0], empty, "", np.nan)
            return Trial(members, replace(found, inconclusive=TOO_LARGE), None)
        found = self.attacker.attack(capture)
        seed = derive(self.settings.seed, "trial", capture.round)
        if found.inconclusive or self.update_rows == len(members):
            return tabular.scored(found, members, self.strangers, seed)
        # Nobody knows which rows were drawn, so both sides offer those most like what was found.
        strangers = self.strangers.take(slice(len(members)))
        batch, control = (
            rows.take(nearest_rows(found.table, rows.features, self.encoder))
            for rows in (members, strangers)
        )
        return tabular.scored(found, batch, control, seed)

    def _transcript(self, captures: Sequence[Capture], mixed: bool = False) -> Transcript:
        training = replace(
            self.training, sends="weights", noise=self.training.noise * abs(self._scale)
        )
        transcript = Transcript(len(captures), training, self.steps)
        generator = torch.Generator().manual_seed(self.settings.seed)
        for capture in captures:
            weights, update = self._exchange(capture)
            if mixed:
                orders = (torch.randperm(part.numel(), generator=generator) for part in update)
                update = [p.flatten()[o].view_as(p) for p, o in zip(update, orders, strict=True)]
            transcript.add(weights, update)
        return transcript

    @property
    def _scale(self) -> float:
        """What turns a reply into a change of weights."""
        return -self.training.learning_rate * self.steps if self.training.sends == "gradient" else 1

    def _exchange(self, capture: Capture) -> tuple[Weights, Weights]:
        update, like = self.attacker.load(capture), self.network.targets
        weights = [self.model.get_parameter(name).detach().clone() for name in self.network.names]
        return weights, [self._scale * update[name].to(like) for name in self.network.names]


def open_recorded(
    source: str,
    table: str | Path | pd.DataFrame,
    holdout: str | Path | pd.DataFrame | None,
    path: str | Path,
    schema: TableEncoder | None,
    model: OwnModel,
    given: Mapping[str, Any],
) -> Recorded:
    """Read the tables by the site's schema. `given` settings override those that a run left."""
    recording = Recording(path)
    left = settings_left(recording)
    stored = {
        name: left[name] for name in (*SHARED, "learning-rate", "local-epochs") if name in left
    }
    stored["optimizer"] = left.get("local-optimizer")
    if "batch-size" in left and not left["batch-size"]:
        stored["batch-size"] = ALL_ROWS
    settings = AuditSettings.of(stored, {k: v for k, v in given.items() if v is not None})
    require(
        model is not None or given["model"] or "model" in left,
        "name the network that the site trained with --model package.module:name",
    )
    if schema is None:
        beside = recording.path / SCHEMA
        require(beside.exists(), "name the table's schema, from TableEncoder.save, with --schema")
        schema = TableEncoder.load(beside)
    own = read_by_schema(table, schema, settings)
    others = None if holdout is None else read_by_schema(holdout, schema, settings, own.classes)
    return Recorded(source, own, others, recording, settings, model, left.get("lr-decay", 1.0))


def _by_client(recording: Recording) -> dict[int, list[Capture]]:
    captures = defaultdict(list)
    for capture in recording.captures():
        if len(capture.clients) == 1:
            captures[capture.clients[0]].append(capture)
    require(captures, f"{recording.path} holds no update of a single client: record at the server")
    return dict(captures)


def _choose_client(captures: dict[int, list[Capture]], named: int | None, rows: int) -> int:
    counts = {client: each[0].counts[0] for client, each in captures.items()}
    fitting = [client for client, count in counts.items() if count == rows or len(counts) == 1]
    if named is None and len(fitting) == 1:
        return fitting[0]
    listed = ", ".join(
        f"{client} ({count or 0:g} rows)" for client, count in list(counts.items())[:20]
    )
    require(
        named in counts, f"say with --client which of the recorded clients is the site: {listed}"
    )
    return int(named or 0)


def _knowledge(
    settings: AuditSettings, table: Table, rounds: int, lr_decay: float
) -> ReconstructSettings:
    """What the attacker is told of the site's training."""
    require(settings.summed_clients == 1, "a recording holds single updates: drop --summed-clients")
    rows, told = len(table), settings.to_dict()
    known = {name: told[name] for name in SHARED} | {
        "classes": max(2, len(table.classes)),
        "local-optimizer": settings.optimizer,
        "local-epochs": settings.epochs,
        "shuffle": settings.local_steps is None and settings.epochs > 1,
        "learning-rate": settings.rate,
        "lr-decay": lr_decay,
        "client-rows": settings.round_rows(rows),
    }
    if settings.epsilon:
        steps = settings.round_steps(rows) * (settings.rounds or rounds)
        batch = min(settings.batch_size, rows)
        plan = NoisePlan.of(settings.epsilon, settings.delta, rows, batch, steps)
        known |= {"clip-norm": settings.clip_norm, "noise-multiplier": plan.noise_multiplier}
    return ReconstructSettings.of(known)


def _cohorts(table: Table, holdout: Table | None, seed: int) -> Cohorts:
    random = stream(seed, "split")
    members, _ = table.draw(len(table), 0, random)
    public = look_alikes(table, LOOK_ALIKES, random)
    if holdout is None:
        # Look-alikes are single rows, so members are compared with them row by row.
        members, held_out = replace(members, persons=None), look_alikes(table, LOOK_ALIKES, random)
    else:
        held_out, _ = without_copies(holdout.encoded(table.encoder), table).draw(
            len(holdout), 0, random
        )
    require(
        min(len(held_out), len(public)) >= FEWEST_STRANGERS,
        f"an audit needs {FEWEST_STRANGERS} rows that differ from the site's: give rows that it "
        "did not train on with --holdout",
    )
    return Cohorts(members, held_out, public)
