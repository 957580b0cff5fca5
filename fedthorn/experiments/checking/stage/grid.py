"""A Flower `Grid` whose nodes are in this process."""

import copy
import itertools
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from flwr.app import Message
from flwr.server.strategy import Strategy as OlderStrategy
from flwr.serverapp.strategy import Strategy

from fedthorn.experiments.checking.stage import flower
from fedthorn.experiments.checking.stage.stops import Crash
from fedthorn.strategies.grid import BaseGrid

LEAST_NODES = ("min_available_nodes", "min_train_nodes", "min_available_clients", "min_fit_clients")
MOST_POLLS, MOST_POLLING_SECONDS = 8, 5
"""A ServerApp that lists the nodes for longer, and sends nothing, is waiting for more."""

Exchange = Callable[[list[Message]], list[Message]]


class InProcessGrid(BaseGrid):
    """Hands `exchange` every message pushed so far, once a reply to any is pulled.

    Attributes:
        strategies: those that last asked for the nodes, from the innermost outwards.
    """

    def __init__(self, nodes: Sequence[int], exchange: Exchange) -> None:
        self.nodes, self.exchange = nodes, exchange
        self.strategies: list[Any] = []
        self._run = flower.begin_run()
        self._ids = map(str, itertools.count())
        self._pushed: list[Message] = []
        self._replies: dict[str, Message] = {}
        self._polls: list[float] = []
        self._lock = threading.RLock()

    def set_run(self, run: Any) -> None:
        self._run = run

    @property
    def run(self) -> Any:
        return self._run

    def get_node_ids(self) -> list[int]:
        # The older API also polls from a thread of its own, which waits for nothing.
        if threading.current_thread() is threading.main_thread():
            self.strategies = _calling_strategies() or self.strategies
            self._refuse_to_wait()
        return list(self.nodes)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        with self._lock:
            for message in messages:
                ids.append(next(self._ids))
                flower.identify(message, ids[-1])
                self._pushed.append(copy.deepcopy(message))
            self._polls.clear()
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        with self._lock:
            messages, self._pushed = self._pushed, []
            for message, reply in zip(messages, self.exchange(messages), strict=True):
                self._replies[message.metadata.message_id] = reply
            return [self._replies.pop(each) for each in message_ids if each in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

    def _refuse_to_wait(self) -> None:
        there = len(self.nodes)
        needs = [getattr(each, name, 0) for each in self.strategies for name in LEAST_NODES]
        if (least := max(needs, default=0)) > there:
            raise Crash(f"its strategy waits for {least} nodes, not {there}: add --nodes {least}")
        self._polls.append(time.monotonic())
        polling = self._polls[-1] - self._polls[0]
        if len(self._polls) > MOST_POLLS and polling > MOST_POLLING_SECONDS:
            raise Crash(f"its ServerApp is waiting for more than {there} nodes: raise --nodes")


def _calling_strategies() -> list[Any]:
    """A ServerApp keeps its strategy in a local variable, so only the stack shows it."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return [each for each in owners if isinstance(each, Strategy | OlderStrategy)]
