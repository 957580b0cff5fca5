"""The adversary of a deployment, where no server stages the colluders' two phases."""

import hashlib
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from torch import Tensor

from fedthorn.aggregation import Updates
from fedthorn.attacks.adversary import Adversary
from fedthorn.attacks.base import Attack
from fedthorn.attacks.collusion.coordinator import Coordinator
from fedthorn.catalog import ATTACKS, Spec
from fedthorn.errors import require
from fedthorn.runs import checkpoint

PATIENCE_SECONDS = 30.0
"""How long the first colluder waits for others, which may not have been sampled at all."""
MOST_OPEN_ROUNDS = 4
KEPT_CHECKPOINTS = 2
"""The server replays at most the one round that it had not finished."""


@dataclass(frozen=True)
class AttackRound:
    """One round, as all its colluders describe it."""

    run: str
    """The run's name, which a resumed run keeps."""
    attempt: int
    """Flower's run id, which a resumed run does not keep."""
    round: int
    round_size: int
    attack: str
    members: int
    seed: int


def pack_deposit(attack_round: AttackRound, updates: Updates) -> bytes:
    """A deposit as it crosses the network: tensors and JSON, so that reading it runs no code."""
    parts = {
        "values": updates.values,
        "model": dict(updates.model),
        "clients": updates.clients,
        "counts": updates.counts,
        "buffers": dict(updates.buffers),
    }
    return checkpoint.to_bytes([asdict(attack_round), parts])


def unpack_deposit(data: bytes) -> tuple[AttackRound, Updates]:
    fields, parts = checkpoint.from_bytes(data)
    attack_round = AttackRound(**fields)
    for spec in Spec.parse_all(attack_round.attack):
        # What a name stands for is called with its options, so it must not be just any function.
        named = ATTACKS.load(spec.name)
        require(
            spec.name in ATTACKS.entries or (isinstance(named, type) and issubclass(named, Attack)),
            f"{spec.name} is not a subclass of fedthorn.attacks.Attack, as a deployed one must be",
        )
    return attack_round, Updates(**parts, round=attack_round.round)


class Rendezvous:
    """Colluders deposit, then poll until all have deposited or patience runs out.

    The adversary's state is checkpointed in `folder` after each round. A round starts from the
    last earlier one, so both this process and the server can be killed and resumed.
    """

    def __init__(self, folder: Path, patience: float = PATIENCE_SECONDS) -> None:
        self.folder = folder
        self.patience = patience
        self._open: dict[AttackRound, tuple[Coordinator, float]] = {}

    def deposit(self, attack_round: AttackRound, updates: Updates) -> None:
        """Hand in an update, whose client number is the colluder's place among the members."""
        if attack_round not in self._open:
            recent = list(self._open.items())[1 - MOST_OPEN_ROUNDS :]
            self._open = dict(recent)
            self._open[attack_round] = Coordinator(self._adversary(attack_round)), time.monotonic()
        self._open[attack_round][0].deposit(attack_round.round, updates)

    def fetch(
        self, attack_round: AttackRound, member: int
    ) -> tuple[dict[str, Tensor], float] | None:
        """The arrays and sample count to send, or None while others are awaited."""
        require(attack_round in self._open, "the adversary was restarted during this round")
        coordinator, opened = self._open[attack_round]
        first = coordinator.forged is None
        patient = time.monotonic() < opened + self.patience
        if first and patient and len(coordinator.deposits) < attack_round.members:
            return None
        forged = coordinator.fetch(attack_round.round, member, attack_round.round_size)
        if first:
            self._save(attack_round, coordinator.adversary)
        return forged

    def _adversary(self, attack_round: AttackRound) -> Adversary:
        adversary = Adversary.named(attack_round.attack, range(attack_round.members)).seed(
            attack_round.seed
        )
        earlier = [
            path for round, path in self._checkpoints(attack_round) if round < attack_round.round
        ]
        if earlier:
            adversary.load_state_dict(checkpoint.load(earlier[-1]))
        return adversary

    def _save(self, attack_round: AttackRound, adversary: Adversary) -> None:
        self._home(attack_round).mkdir(parents=True, exist_ok=True)
        checkpoint.save(
            self._home(attack_round) / f"{attack_round.round}.safetensors", adversary.state_dict()
        )
        for _, path in self._checkpoints(attack_round)[:-KEPT_CHECKPOINTS]:
            path.unlink()

    def _checkpoints(self, attack_round: AttackRound) -> list[tuple[int, Path]]:
        return sorted(
            (int(path.stem), path) for path in self._home(attack_round).glob("*.safetensors")
        )

    def _home(self, attack_round: AttackRound) -> Path:
        # Hashed, because the name comes from the server.
        return self.folder / hashlib.sha256(attack_round.run.encode()).hexdigest()
