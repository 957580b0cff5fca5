"""The Flower engine: a strategy on the server, and messages to ClientApps."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from flwr.app import ConfigRecord, Error, Message, RecordDict
from flwr.serverapp import Grid

from fedthorn.aggregation.aggregator import Outcome
from fedthorn.core.layout import Model
from fedthorn.federation import orders
from fedthorn.federation.federation import Federation
from fedthorn.federation.orders import TrainInstruction
from fedthorn.server_app.strategy import Server
from fedthorn.strategies.grid import GridWrapper

Answer = RecordDict | Error


class FlowerEngine(ABC):
    """Plays rounds through a strategy. A subclass carries its messages to the nodes."""

    checkpoint_share = 1.0
    grid: Grid

    def __init__(self, federation: Federation) -> None:
        self.settings = federation.settings
        self.adversary = federation.adversary
        self.server = Server(federation)
        self.run_name = secrets.token_hex(8)
        self.round = 0
        self.round_size = 0

    def play(self, round: int, clients: Sequence[int], model: Model) -> Outcome:
        self.round, self.round_size = round, len(clients)
        grid = RoundGrid(self, {self.adversary.alias(client, round): client for client in clients})
        return self.server.play(round, model, grid)

    @abstractmethod
    def ask(self, messages: Mapping[int, Message]) -> dict[int, Answer]:
        """Deliver the strategy's message for each client. The silent ones get no entry."""

    def order(self, client: int) -> TrainInstruction:
        settings = json.dumps(self.settings.to_dict())
        return TrainInstruction(settings, self.round, client, self.round_size, self.run_name)

    def with_order(self, client: int, content: RecordDict) -> RecordDict:
        return RecordDict({**content, orders.RECORD: ConfigRecord(asdict(self.order(client)))})

    def state_dict(self) -> dict[str, Any]:
        return {"server": self.server.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.server.load_state_dict(state["server"])


class RoundGrid(GridWrapper):
    """One round as a strategy sees it: the sampled clients, under their own numbers.

    Node ids are random, so this is what lets one seed fix the run and a reputation outlive a
    restart. The run's own deadline takes the place of any timeout.
    """

    def __init__(self, engine: FlowerEngine, clients: Mapping[int, int]) -> None:
        super().__init__(engine.grid)
        self.engine = engine
        self.clients = clients

    def get_node_ids(self) -> Iterable[int]:
        return list(self.clients)

    def get_nodes(self) -> Iterable[Any]:
        return Grid.get_nodes(self)  # these ids alone, not the real nodes

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        asked = {self.clients[message.metadata.dst_node_id]: message for message in messages}
        answers = self.engine.ask(asked) if asked else {}
        return [as_reply(answer, asked[client]) for client, answer in answers.items()]


def answer_in(reply: Message) -> Answer:
    return reply.error if reply.has_error() else reply.content


def as_reply(answer: Answer, asked: Message) -> Message:
    """A node's answer as a reply to the strategy's own message."""
    return Message(answer, reply_to=asked)
