"""The loop over rounds, the same on every engine: sample, play, evaluate, record, checkpoint."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from filelock import FileLock, Timeout

from fedthorn.aggregation.aggregator import Decision, Outcome
from fedthorn.catalog import ORACLE, Spec
from fedthorn.core.layout import Model
from fedthorn.errors import DivergedError, FedthornError
from fedthorn.federation.federation import Federation
from fedthorn.federation.limits import explaining_memory, require_feasible
from fedthorn.federation.scoring import SCORES, SETTLED_ROUNDS, score_round, summarise
from fedthorn.runs import checkpoint
from fedthorn.runs.folder import OutputFolder, Row
from fedthorn.runs.progress import MODEL_FILE, Progress
from fedthorn.runs.resuming import open_folder

OnRound = Callable[[Row], None]

LOCK_NAME = ".lock"
LESS_MEMORY = "lower per-round or batch-size, or choose a smaller model"


class Engine(Protocol):
    """Gets clients to train, and takes their updates to the next model."""

    checkpoint_share: float
    """The share of the run's time that checkpoints may take. At 1, every round has one."""

    def play(self, round: int, clients: Sequence[int], model: Model) -> Outcome: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Run:
    """One run and its folder, which is written as rounds finish.

    Args:
        sample: picks a round's clients, in place of the federation's seeded draw.
    """

    def __init__(
        self,
        federation: Federation,
        engine: Engine,
        sample: Callable[[int], Sequence[int]] | None = None,
    ) -> None:
        self.federation = federation
        self.settings = federation.settings
        self.engine = engine
        self.sample = sample or federation.sample
        require_feasible(federation)
        self.folder = open_folder(self.settings)
        self._lock = _locked(self.folder)
        self.model: Model = federation.initial_model
        self.round = 0
        self._oracle = Spec.parse_all(self.settings.defense)[-1].name == ORACLE
        train, test = federation.task.train, federation.task.test
        self._progress = Progress(self.folder, (train.x, train.y, test.x, test.y))
        self._checkpoint_due = 0.0

    def play(self, on_round: OnRound | None = None) -> OutputFolder:
        """Play the remaining rounds. The summary says how the run ended, whatever ends it."""
        try:
            if not self.folder.finished:
                if self.settings.resume:
                    self._restore()
                self._play_rounds(on_round)
        finally:
            self._lock.release()
        (self.folder.path / LOCK_NAME).unlink(missing_ok=True)  # no one writes to a finished run
        return self.folder

    def _play_rounds(self, on_round: OnRound | None) -> None:
        try:
            while self.round < self.settings.rounds:
                with explaining_memory(f"round {self.round + 1}", LESS_MEMORY):
                    row = self._play_round(self.round + 1)
                    self.round += 1
                    self._save_if_due()
                if on_round:
                    on_round(row)
        except BaseException as error:
            # A model that an attack has blown up is the experiment's result, not a fault in it.
            if not (isinstance(error, DivergedError) and self.settings.attackers):
                with suppress(OSError):  # on a full disk, the first error is the one to report
                    self._summarise("failed", cause=str(error) or type(error).__name__)
                raise
            final = self.federation.evaluate(self.model)
            self._finish("collapsed", cause=str(error), **final, settled_accuracy=final["accuracy"])
        else:
            self._finish("completed")

    def _play_round(self, round: int) -> Row:
        sampled = self.sample(round)
        started = time.perf_counter()
        adversary = self.federation.adversary
        left_out = [client for client in sampled if self._oracle and adversary.controls(client)]
        playing = [client for client in sampled if client not in left_out]
        outcome = self.engine.play(round, playing, self.model) if playing else Outcome(None, [])
        self.model = outcome.model or self.model

        behind = {adversary.alias(client, round): client for client in playing}
        decisions = {behind[decision.client]: decision for decision in outcome.decisions}
        decisions |= {c: Decision(c, 0.0, True, reason="known to the oracle") for c in left_out}
        clients = [self._client_row(round, c, decisions.get(c, Decision(c))) for c in sampled]
        row = {
            "round": round,
            **self._evaluate(round),
            **score_round(clients),
            "failure": outcome.failure,
            "defense_seconds": outcome.seconds,
            "seconds": time.perf_counter() - started,
        }
        self._progress.add(row, clients)
        return row

    def _client_row(self, round: int, client: int, decision: Decision) -> Row:
        adversary = self.federation.adversary
        return {
            "round": round,
            "client": client,
            "malicious": int(adversary.controls(client)),
            "attacking": int(adversary.attacking(client, round)),
            "weight": decision.weight,
            "flagged": None if decision.flagged is None else int(decision.flagged),
            "dropped": int(decision.dropped),
            "reason": decision.reason,
        }

    def _evaluate(self, round: int) -> Row:
        settling = round > self.settings.rounds - SETTLED_ROUNDS
        if settling or round % self.settings.evaluate_every == 0:
            return self.federation.evaluate(self.model)
        return dict.fromkeys(SCORES)

    def _save_if_due(self) -> None:
        started = time.monotonic()
        if started >= self._checkpoint_due:
            engine = self.engine.state_dict()
            self._progress.save({"round": self.round, "model": dict(self.model), "engine": engine})
            took = time.monotonic() - started
            self._checkpoint_due = started + took / self.engine.checkpoint_share

    def _restore(self) -> None:
        if state := self._progress.restore(self.model, self.federation.device):
            self.round, self.model = state["round"], state["model"]
            self.engine.load_state_dict(state["engine"])

    def _finish(self, status: str, **extra: Any) -> None:
        model = {name: array.cpu().contiguous().clone() for name, array in self.model.items()}
        checkpoint.write_tensors(self.folder.path / MODEL_FILE, model)
        self._summarise(status, **extra)
        self._progress.path.unlink(missing_ok=True)

    def _summarise(self, status: str, **extra: Any) -> None:
        self.folder.write_summary({"status": status, **summarise(self.folder), **extra})


def _locked(folder: OutputFolder) -> FileLock:
    """A lock that the system releases if this process is killed."""
    lock = FileLock(folder.path / LOCK_NAME, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise FedthornError(
            f"another process is still running {folder.path}: stop it first"
        ) from None
    return lock
