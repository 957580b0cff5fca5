"""Training round a ring: each peer starts from the last one's weights, and nothing is averaged."""

from collections.abc import Mapping

from torch import Tensor

from fedthorn.aggregation.aggregator import PATIENCE, Decision, Outcome
from fedthorn.aggregation.screening import screen
from fedthorn.aggregation.updates import Updates
from fedthorn.core.layout import Model
from fedthorn.core.state import Stateful
from fedthorn.errors import require
from fedthorn.runs.recorder import Recorder
from fedthorn.runs.recording import Capture


class Relay(Stateful):
    """Carries the model from peer to peer, one lap a round.

    The `curious` peer records what it can see: the model as it last passed it on (at first, the
    initial model), and as it comes back. Their difference is the work of all the peers between.
    """

    remembers = ("known", "between", "failures")

    def __init__(
        self,
        curious: int | None = None,
        recorder: Recorder | None = None,
        patience: float = PATIENCE,
    ) -> None:
        self.patience = patience
        self.curious = curious
        self.recorder = recorder
        self.known: dict[str, Tensor] | None = None
        self.between: dict[int, float] = {}
        """The sample count of each peer that has trained since `known`."""
        self.failures = 0

    def begin(self, round: int, model: Model) -> None:
        self.round, self.model = round, dict(model)
        self.decisions: list[Decision] = []
        if self.recorder:
            self.recorder.open(round)
            self.known = self.known or self.model

    def pass_on(self, peer: int, updates: Updates, dropped: Mapping[int, str]) -> None:
        """Apply the update that `peer` made from `model`. One that is unsound is skipped."""
        if peer == self.curious:
            self._observe()
        if len(updates):
            updates, dropped = screen(updates)
        if len(updates):
            self.model = updates.layout.add(self.model, updates.values[0])
            self.model |= {name: stack[0] for name, stack in updates.buffers.items()}
            self.between[peer] = updates.counts.item()
            self.decisions.append(Decision(peer))
        else:
            self.decisions.append(Decision(peer, dropped=True, reason=dropped[peer]))
        if peer == self.curious:
            self.known, self.between = self.model, {}

    def finish(self) -> Outcome:
        if not all(decision.dropped for decision in self.decisions):
            self.failures = 0
            return Outcome(self.model, self.decisions)
        self.failures += 1
        cause = f"every peer skipped, the last because {self.decisions[-1].reason}"
        require(
            self.failures < self.patience,
            f"{self.failures} laps in a row failed, the last with {cause}",
        )
        return Outcome(None, self.decisions, cause)

    def _observe(self) -> None:
        if self.recorder and self.known and self.between and self.recorder.wants(self.round):
            peers, counts = list(self.between), list(self.between.values())
            self.recorder.add([Capture(self.round, peers, counts, self.known, self.model, "ring")])
