"""The Flower engine over real SuperNodes, any of which may be slow, absent or hostile."""

import json
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from logging import getLogger
from queue import Empty, SimpleQueue
from typing import Any

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from fedthorn.core.seeds import derive, stream
from fedthorn.errors import require
from fedthorn.federation.federation import Federation
from fedthorn.federation.orders import SERVER_ONLY, TrainInstruction
from fedthorn.federation.site_files import form_of
from fedthorn.runs.folder import OutputFolder
from fedthorn.server_app.engine import Answer, FlowerEngine, answer_in
from fedthorn.server_app.roster import Roster
from fedthorn.strategies import Defended

logger = getLogger("flwr.fedthorn")

GATHERING_SECONDS = 90.0
"""How long a run's first round waits for every node. Flower lets a killed one rejoin after 60."""
GRACE_SECONDS = 30.0
"""The least time that a node which missed its last deadline gets after the others are done."""
POLL_SECONDS = 0.5
MOST_POLLS_PER_SECOND = 10
SLOWING, LONGEST_SLOWED = 1.05, 5.0
"""Each poll costs the SuperLink a database query, so polls thin out as a round wears on."""
UNKNOWN_ERROR = 0


class DeployedEngine(FlowerEngine):
    """Never uses Ray, and treats every node alike but for naming the attack to colluders.

    Unless min-replies says otherwise, a round needs sound replies from most of its nodes.

    Args:
        private_seed: behind the sampling and the defence. No node is ever told it.
    """

    def __init__(self, federation: Federation, grid: Grid, private_seed: int) -> None:
        super().__init__(federation)
        adversary = self.adversary
        rejoins = any(adversary.alias(c, 1) != c for c in self.settings.attackers)
        require(
            not (adversary.sees_honest_updates or adversary.studies_defense or rejoins),
            f"{self.settings.attack} needs honest updates, the defence's state or new identities, "
            "which real colluders cannot get: use `fedthorn run` to simulate it",
        )
        self.grid = grid
        self.private_seed = private_seed
        self.quorum = self.settings.min_replies or self.settings.round_size // 2 + 1
        if isinstance(self.server.core, Defended):
            self.server.core.aggregator.min_replies = self.quorum
            self.server.core.aggregator.defense.seed(derive(private_seed, "defense"))
        self.nodes: dict[int, int] = {}
        self.silent: set[int] = set()
        self._form = form_of(federation.task)

    def enrol(self, folder: OutputFolder, invited: Sequence[str] = ()) -> None:
        self.roster = Roster(self.grid, folder, self.settings.clients, invited)

    def sample(self, round: int) -> list[int]:
        """Draw from the connected clients. With all of them there, it is the simulation's draw."""
        timeout = self.settings.round_timeout
        if not self.nodes:
            self._await_nodes(self.settings.clients, min(GATHERING_SECONDS, timeout))
        self._await_nodes(self.quorum, timeout)
        if len(self.nodes) < self.settings.clients:
            absent = ", ".join(self.roster.absent()) or "nodes that never connected"
            require(
                len(self.nodes) >= self.quorum,
                f"{len(self.nodes)} nodes are connected after {timeout:g} s and a round needs "
                f"{self.quorum}: bring back {absent}, then resume the run",
            )
            logger.warning("Round %d goes on without %s", round, absent)
        online = sorted(self.nodes)
        size = min(self.settings.round_size, len(online))
        drawn = stream(self.private_seed, "sample", round).choice(len(online), size, replace=False)
        return sorted(online[index] for index in drawn)

    def order(self, client: int) -> TrainInstruction:
        withheld = SERVER_ONLY | {"task"} if self._form else SERVER_ONLY
        settings = {k: v for k, v in self.settings.to_dict().items() if k not in withheld}
        attack = self.settings.attack if self.adversary.controls(client) else ""
        told = json.dumps(settings)
        return replace(super().order(client), settings=told, attack=attack, form=self._form)

    def ask(self, messages: Mapping[int, Message]) -> dict[int, Answer]:
        # With a time to live, a node that comes back is not handed the rounds it missed.
        life = self.settings.round_timeout + GRACE_SECONDS
        outgoing = [
            Message(self.with_order(c, m.content), self.nodes[c], m.metadata.message_type, ttl=life)
            for c, m in messages.items()
        ]
        # Flower gives no id for a message that it could not store, such as one to a revoked node.
        ids = zip(messages, self.grid.push_messages(outgoing), strict=False)
        answers = self._collect({client: id for client, id in ids if id})
        self.silent = (self.silent | messages.keys()) - answers.keys()
        return answers

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "private_seed": self.private_seed, "name": self.run_name}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        require("private_seed" in state, "this run was a simulation: resume it as one")
        super().load_state_dict(state)
        self.private_seed, self.run_name = state["private_seed"], state["name"]

    def _await_nodes(self, wanted: int, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self.nodes = self.roster.online()
        while len(self.nodes) < wanted and time.monotonic() < deadline:
            time.sleep(2 * POLL_SECONDS)
            self.nodes = self.roster.online()

    def _collect(self, message_ids: Mapping[int, str]) -> dict[int, Answer]:
        """Wait for answers until the deadline, which a node that stays silent costs only once."""
        started = time.monotonic()
        deadline = started + self.settings.round_timeout
        answers: dict[int, Answer] = {}
        inbox = Inbox(self.grid, message_ids)
        try:
            while waiting := message_ids.keys() - answers.keys():
                now = time.monotonic()
                sound = sum(isinstance(answer, RecordDict) for answer in answers.values())
                if waiting <= self.silent and sound >= self.quorum:
                    deadline = min(deadline, now + max(GRACE_SECONDS, now - started))
                client, answer = inbox.arrivals.get(timeout=max(0.0, deadline - now))
                answers[client] = answer
        except Empty:
            pass
        finally:
            inbox.closed.set()
        return answers


class Inbox:
    """Pulls each reply in a thread of its own.

    Flower pulls a batch as a whole, so one node that stops halfway through its upload, or sends
    bytes that do not decode, would hold up or lose the others' replies.
    """

    def __init__(self, grid: Grid, message_ids: Mapping[int, str]) -> None:
        self.grid = grid
        self.arrivals: SimpleQueue[tuple[int, Answer]] = SimpleQueue()
        self.closed = threading.Event()
        self._pause = max(POLL_SECONDS, len(message_ids) / MOST_POLLS_PER_SECOND)
        for pair in message_ids.items():
            threading.Thread(target=self._pull, args=pair, daemon=True).start()

    def _pull(self, client: int, message_id: str) -> None:
        replies: list[Message] = []
        pause = self._pause
        try:
            while not replies and not self.closed.wait(pause):
                pause = max(self._pause, min(SLOWING * pause, LONGEST_SLOWED))
                replies = list(self.grid.pull_messages([message_id]))
        except Exception as error:
            self.arrivals.put((client, Error(UNKNOWN_ERROR, f"its reply is unreadable: {error}")))
        if replies:
            self.arrivals.put((client, answer_in(replies[0])))
