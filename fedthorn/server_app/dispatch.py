"""Carries one round's messages through Flower's simulation, a few at a time."""

import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from itertools import cycle

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from fedthorn.errors import require
from fedthorn.server_app.engine import Answer, answer_in

POLL_SECONDS = 0.02
SPARE_MESSAGES = 48
"""Handed to Flower beyond one per worker, so that none idles before Flower next looks."""

Request = tuple[str, RecordDict]
"""A message's type and content."""


class Dispatch:
    """Holds back the messages that no worker will need soon.

    Ten times a second, Flower searches every unanswered message for each of its nodes. With a
    round handed over at once, that search would grow with the square of the round's size.
    """

    def __init__(self, grid: Grid, nodes: Sequence[int], workers: int) -> None:
        self.grid = grid
        self._nodes = cycle(nodes)  # simulated nodes are interchangeable
        self._room = workers + SPARE_MESSAGES
        self._queued: deque[tuple[int, Request]] = deque()
        self._unanswered: dict[str, int] = {}
        self._answers: dict[int, Answer] = {}

    def send(self, requests: Mapping[int, Request]) -> None:
        """Queue a request for each client, in order, and ahead of those still held back."""
        self._queued.extendleft(reversed(list(requests.items())))

    def receive(self, clients: Collection[int], seconds: float) -> dict[int, Answer]:
        """These clients' answers, or as many of them as arrive in time."""
        deadline = time.monotonic() + seconds
        while not self._answers.keys() >= set(clients) and time.monotonic() < deadline:
            self._push()
            time.sleep(POLL_SECONDS)
            self._pull()
        return {client: self._answers.pop(client) for client in clients if client in self._answers}

    def _push(self) -> None:
        while self._queued and len(self._unanswered) < self._room:
            client, (kind, content) = self._queued.popleft()
            (message_id,) = self.grid.push_messages([Message(content, next(self._nodes), kind)])
            self._unanswered[message_id] = client

    def _pull(self) -> None:
        for reply in self.grid.pull_messages(list(self._unanswered)):
            answer = answer_in(reply)
            require(
                not (isinstance(answer, Error) and "ActorDiedError" in (answer.reason or "")),
                "a Ray worker died, perhaps out of memory, and Flower never replaces one",
            )
            self._answers[self._unanswered.pop(reply.metadata.reply_to_message_id)] = answer
