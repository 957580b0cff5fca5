"""The local engine: one process, and tensors that never leave the device."""

from collections.abc import Sequence

from fedthorn.aggregation import Updates
from fedthorn.aggregation.aggregator import Aggregator, Outcome
from fedthorn.aggregation.relay import Relay
from fedthorn.core.layout import Model
from fedthorn.core.state import Stateful
from fedthorn.federation.capture import build_recorder
from fedthorn.federation.federation import Federation
from fedthorn.federation.rounds import OnRound, Run
from fedthorn.runs.folder import OutputFolder
from fedthorn.runs.recorder import Recorder
from fedthorn.runs.recording import Capture
from fedthorn.settings.federation import RunSettings

CHECKPOINT_SHARE = 0.02
"""Rounds since the last checkpoint are replayed exactly, so not every one needs its own."""


class LocalEngine(Stateful):
    checkpoint_share = CHECKPOINT_SHARE

    def __init__(self, federation: Federation) -> None:
        settings = federation.settings
        self.federation = federation
        self.adversary = federation.adversary
        self.aggregator = Aggregator(
            federation.build_defense(), settings.server_optimizer, settings.min_replies
        )
        self.recorder = build_recorder(federation)

    def parts(self) -> Sequence[Stateful]:
        return (self.aggregator, self.adversary)

    def play(self, round: int, clients: Sequence[int], model: Model) -> Outcome:
        trained = self.federation.train(round, clients, model)
        forged = self.adversary.forge(trained, len(clients), self.aggregator.defense)
        # A fresh view of the same rows, since the adversary's holds statistics of the old values.
        sent = trained.select(range(len(clients)), trained.values)
        for row, client in enumerate(clients):
            if client in forged:
                sent.values[row], sent.counts[row] = forged[client]
        sent.clients = tuple(self.adversary.alias(client, round) for client in clients)
        if self.recorder:
            self._record(self.recorder, sent)
        return self.aggregator.step(sent)

    def _record(self, recorder: Recorder, sent: Updates) -> None:
        """Keep what `Curious` would, had these updates travelled through Flower."""
        recorder.open(sent.round)
        with recorder.guarded():
            counts, reply = sent.counts.tolist(), self.federation.reply
            captures = [
                Capture(sent.round, [client], [counts[row]], sent.model, reply(sent, row))
                for row, client in enumerate(sent.clients)
                if recorder.wants(sent.round, client)
            ]
            recorder.add(captures)


class LocalRing(Stateful):
    checkpoint_share = CHECKPOINT_SHARE

    def __init__(self, federation: Federation) -> None:
        self.federation = federation
        self.relay = Relay(federation.settings.curious_peer, build_recorder(federation))

    def parts(self) -> Sequence[Stateful]:
        return (self.relay,)

    def play(self, round: int, clients: Sequence[int], model: Model) -> Outcome:
        self.relay.begin(round, model)
        for peer in clients:
            self.relay.pass_on(peer, self.federation.train(round, [peer], self.relay.model), {})
        return self.relay.finish()


def run_locally(settings: RunSettings, on_round: OnRound | None = None) -> OutputFolder:
    federation = Federation(settings)
    engine = LocalRing(federation) if settings.topology == "ring" else LocalEngine(federation)
    return Run(federation, engine).play(on_round)
