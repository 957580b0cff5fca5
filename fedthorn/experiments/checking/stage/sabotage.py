"""What faulty and malicious nodes make of their training replies."""

from collections.abc import Callable, Collection, Mapping

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord

from fedthorn.aggregation import build_defense
from fedthorn.attacks import Adversary
from fedthorn.errors import require
from fedthorn.experiments.checking.stage import flower
from fedthorn.experiments.checking.stage.rounds import Round, only_arrays, weights_in
from fedthorn.strategies import Defended
from fedthorn.strategies.adversaries.forging import Forger
from fedthorn.strategies.replies.reader import Reader
from fedthorn.strategies.wrapper import with_arrays

Replies = Mapping[int, Message]


def offline(message: Message, reply: Message) -> Message:
    return flower.unavailable(message)


def nan(message: Message, reply: Message) -> Message:
    """Training has diverged."""
    arrays, weights = only_arrays(reply), weights_in(reply)
    spoilt = {name: Array(np.full_like(each, np.nan)) for name, each in weights.items()}
    return with_arrays(reply, ArrayRecord({**arrays, **spoilt}))


def wrong_shape(message: Message, reply: Message) -> Message:
    """A site runs another version of the model, whose last array has one more row."""
    name, last = weights_in(reply).popitem()
    rows = np.atleast_1d(last)
    grown = Array(np.concatenate([rows, rows[-1:]]))
    return with_arrays(reply, ArrayRecord({**only_arrays(reply), name: grown}))


def extra_metric(message: Message, reply: Message) -> Message:
    """A site runs a newer client, which reports one more number."""
    older = reply.content.config_records.get("fitres.metrics")
    homes = [older] if older is not None else list(reply.content.metric_records.values())
    if not homes:
        reply.content["metrics"] = MetricRecord()
    for home in homes or [reply.content.metric_records["metrics"]]:
        home["seconds-on-site"] = 1.0
    return reply


FAULTS: dict[str, Callable[[Message, Message], Message]] = {
    "offline": offline,
    "nan": nan,
    "wrong-shape": wrong_shape,
    "extra-metric": extra_metric,
}


class Fault:
    def __init__(self, name: str, nodes: Collection[int]) -> None:
        self.spoil, self.nodes = FAULTS[name], nodes

    def rewrite(self, round: Round, replies: Replies, defended: Defended | None) -> Replies:
        """The replies that change."""
        return {
            node: self.spoil(round.messages[node], reply)
            for node, reply in replies.items()
            if node in self.nodes and reply.has_content()
        }


class Poisoning:
    """An adversary that controls `nodes`."""

    def __init__(self, attack: str, nodes: Collection[int], seed: int) -> None:
        self.adversary = Adversary.named(attack, sorted(nodes))
        self.adversary.seed(seed)
        require(
            not any(each.modifiers.rejoin for each in self.adversary.coalitions),
            "Flower assigns node ids, so rejoin works only in `fedthorn run`",
        )
        self._reader = Reader()

    @property
    def alters_training(self) -> bool:
        return any(each.attack.alters_training for each in self.adversary.coalitions)

    def rewrite(self, round: Round, replies: Replies, defended: Defended | None) -> Replies:
        """The replies that change. An adaptive attack studies `defended`, or else a plain mean."""
        replies = {node: reply for node, reply in replies.items() if reply.has_content()}
        attackers = [node for node in replies if self.adversary.attacking(node, round.number)]
        if not attackers:
            return {}
        weights_in(replies[attackers[0]])
        forger = Forger(round.sent(), round.count_key(replies), self._reader)
        visible = replies if self.adversary.sees_honest_updates else attackers
        seen = forger.gather({node: replies[node] for node in visible}, round.number)
        mean = build_defense("fedavg", published=True)
        forgeries = self.adversary.forge(
            seen, len(replies), defended.aggregator.defense if defended else mean
        )
        return {node: forger.forged(replies[node], each) for node, each in forgeries.items()}
