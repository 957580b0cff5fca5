"""The Flower engine in Ray's simulation, where the server also stages the collusion."""

import time
from collections.abc import Mapping
from typing import Any

import ray
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedthorn.attacks import detached
from fedthorn.attacks.collusion.actor import AdversaryActor
from fedthorn.attacks.collusion.coordinator import Coordinator
from fedthorn.federation import orders
from fedthorn.server_app.dispatch import POLL_SECONDS, Dispatch
from fedthorn.server_app.engine import Answer, FlowerEngine, as_reply
from fedthorn.strategies.replies import records

DEPOSIT, FETCH = f"train.{orders.DEPOSIT}", f"train.{orders.FETCH}"


class SimulatedEngine(FlowerEngine):
    actor: AdversaryActor | None = None

    def connect(self, grid: Grid) -> None:
        # Flower starts the ServerApp first, then registers every node, then starts Ray.
        while not ray.is_initialized():
            time.sleep(POLL_SECONDS)
        self.grid = grid
        # Flower serves nodes in the order in which it registered them.
        registered = sorted(grid.get_nodes(), key=lambda node: node.registered_at)
        self.nodes = [node.node_id for node in registered]
        self.workers = int(ray.cluster_resources().get("CPU", 1))
        if self.settings.attackers:
            self.actor = AdversaryActor.start(self.run_name, Coordinator, self.adversary)

    def ask(self, messages: Mapping[int, Message]) -> dict[int, Answer]:
        """The colluders deposit first, and fetch while the honest clients are still training."""
        colluders = [client for client in messages if self.adversary.controls(client)]
        honest = [client for client in messages if not self.adversary.controls(client)]
        kinds = dict.fromkeys(colluders, DEPOSIT)
        kinds |= {client: messages[client].metadata.message_type for client in honest}
        dispatch = Dispatch(self.grid, self.nodes, self.workers)
        dispatch.send({c: (k, self.with_order(c, messages[c].content)) for c, k in kinds.items()})

        timeout = self.settings.round_timeout
        first = list(messages) if self.adversary.sees_honest_updates else colluders
        answers = dispatch.receive(first, timeout)
        deposited = [c for c in colluders if isinstance(answers.get(c), RecordDict)]
        if deposited:
            for client in deposited:
                del answers[client]
            self._brief_adversary({c: answers[c] for c in honest if c in answers}, messages)
            dispatch.send({c: (FETCH, self.with_order(c, RecordDict())) for c in deposited})
        rest = set(messages).difference(first).union(deposited)
        return answers | dispatch.receive(rest, timeout)

    def state_dict(self) -> dict[str, Any]:
        adversary = self.actor.call("state_dict") if self.actor else None
        return {**super().state_dict(), "adversary": adversary}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self.actor:
            self.actor.call("load_state_dict", state["adversary"])

    def _brief_adversary(self, honest: Mapping[int, Answer], asked: Mapping[int, Message]) -> None:
        """Tell the adversary what only a simulation can: honest updates, the defence's state."""
        assert self.actor is not None
        model = records.sent_model(next(iter(asked.values())))
        if self.adversary.sees_honest_updates and honest:
            replies = [as_reply(answer, asked[client]) for client, answer in honest.items()]
            seen = records.receive(replies, model, records.COUNT_KEY, self.round)
            self.actor.call("deposit", self.round, seen.updates)
        if self.adversary.studies_defense and self.server.defense:
            self.actor.call("study", detached(self.server.defense, model, self.round))
