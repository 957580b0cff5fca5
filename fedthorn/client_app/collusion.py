"""A real node that its own config makes a colluder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import httpx
from flwr.app import Context, Message, RecordDict

from fedthorn.attacks import Adversary
from fedthorn.attacks.collusion.rendezvous import AttackRound, pack_deposit
from fedthorn.core.seeds import derive
from fedthorn.errors import require
from fedthorn.federation.orders import TrainInstruction
from fedthorn.runs import checkpoint
from fedthorn.strategies.replies import records

KEYS = ("adversary", "adversary-token", "attack", "colluder", "colluders")
CALL_SECONDS = 120.0
CONNECT_RETRIES = 6
"""About 15 seconds' worth, for an adversary that is restarting."""


@dataclass(frozen=True)
class Colluder:
    address: str
    """The adversary service's host:port."""
    token: str
    member: int
    attack_round: AttackRound

    @classmethod
    def of(cls, order: TrainInstruction, context: Context) -> Self | None:
        """None for an honest node. The server may pick a colluder's attack, and nothing more."""
        config = context.node_config
        if "adversary" not in config:
            return None
        require(config.keys() >= set(KEYS), f"a colluder's node config needs {', '.join(KEYS)}")
        attack_round = AttackRound(
            run=order.adversary,
            attempt=context.run_id,
            round=order.round,
            round_size=order.round_size,
            attack=order.attack or str(config["attack"]),
            members=int(config["colluders"]),
            seed=derive(json.loads(order.settings)["seed"], "adversary"),
        )
        token = Path(str(config["adversary-token"])).read_text()
        return cls(str(config["adversary"]), token, int(config["colluder"]), attack_round)

    def adversary(self, client: int) -> Adversary:
        """The adversary that alters this node's training, in which it alone is a real client."""
        members = [-1 - place for place in range(self.attack_round.members)]
        members[self.member] = client
        return Adversary.named(self.attack_round.attack, members).seed(self.attack_round.seed)

    def forge(self, message: Message, trained: RecordDict) -> Message:
        """Trade what the node trained for what the adversary wants it to send."""
        model = records.sent_model(message)
        arrays = {self.member: records.read_arrays(trained, model)}
        counts = {self.member: records.read_count(trained, records.COUNT_KEY)}
        deposit = pack_deposit(
            self.attack_round, records.gather(arrays, counts, model, self.attack_round.round)
        )
        forged, count = checkpoint.from_bytes(self._post(deposit))
        return records.to_reply(message, forged, count)

    def _post(self, deposit: bytes) -> bytes:
        """The answer of `fedthorn.deployment.adversary`, once the other colluders have come."""
        transport = httpx.HTTPTransport(retries=CONNECT_RETRIES)
        with httpx.Client(transport=transport, timeout=CALL_SECONDS) as client:
            headers = {"Authorization": self.token}
            response = client.post(f"http://{self.address}", content=deposit, headers=headers)
        require(response.is_success, f"the adversary answered {response.status_code}: see its log")
        return response.content
