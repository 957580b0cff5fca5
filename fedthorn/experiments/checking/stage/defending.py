"""A defence in front of a project's own strategy.

The strategy is handed the defence's new model in every reply. Its mean, median or choice among
them is then that model, and its sampling, server optimiser and callbacks work as they did.
"""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from fedthorn.experiments.checking.stage import flower
from fedthorn.experiments.checking.stage.rounds import Round, only_arrays, weights_in
from fedthorn.experiments.checking.stage.stops import NotTried
from fedthorn.strategies import Defended
from fedthorn.strategies.wrapper import with_arrays


class Guard:
    def __init__(self, defense: str, seed: int) -> None:
        self.strategy = Defended(defense, seed=seed)

    @property
    def suspects(self) -> set[int]:
        return {*self.strategy.flagged, *self.strategy.dropped}

    def defend(self, round: Round, replies: Mapping[int, Message]) -> dict[int, Message]:
        sent = round.sent()
        self.strategy.weighted_by_key = key = round.count_key(replies)
        self.strategy.expect(round.number, sent, list(replies))
        counted = [_counted(reply, key) for reply in replies.values()]
        model = self.strategy.aggregate_train(round.number, counted)[0] or sent

        sound = {
            node: reply
            for node, reply in replies.items()
            if reply.has_content() and node not in self.strategy.dropped
        }
        if not sound:
            reasons = self.strategy.dropped
            return {n: flower.raised(each, reasons[n]) for n, each in round.messages.items()}
        # A dropped or unusual reply gives way to a usual one, for rules that need so many.
        ((usual, _),) = Counter(map(_form, sound.values())).most_common(1)
        fit = {node: reply for node, reply in sound.items() if _form(reply) == usual}
        handed = dict(replies)
        for node in (node for node, reply in replies.items() if reply.has_content()):
            like = fit.get(node) or next(iter(fit.values()))
            arrays = ArrayRecord({name: model[name] for name in only_arrays(like) if name in model})
            content = copy.deepcopy(with_arrays(like, arrays).content)
            handed[node] = Message(content, reply_to=round.messages[node])
        return handed


def require_comparable(replies: Mapping[int, Message]) -> None:
    if len(replies) == 1:
        raise NotTried("its ServerApp trains one node at a time, so a defence has none to compare")
    if answered := [reply for reply in replies.values() if reply.has_content()]:
        weights_in(answered[0])


@contextmanager
def own_strategies_rehearsing(seed: int, stand_down: bool) -> Iterator[None]:
    """Where a project already uses one of our strategies, seed it and keep it from recording.

    With `stand_down` it becomes a plain mean, since another defence takes its place.
    """
    original = Defended.__init__

    @wraps(original)
    def initialize(self: Defended, defense: Any, **keywords: Any) -> None:
        keywords.pop("out", None)
        keywords.pop("checkpoint", None)
        if keywords.get("seed") is None:
            keywords["seed"] = seed
        if stand_down:
            defense, keywords["published"] = "fedavg", True
        original(self, defense, **keywords)

    with patch.object(Defended, "__init__", initialize):
        yield


def _counted(reply: Message, key: str) -> Message:
    """A project that reports no sample count weighs its nodes alike."""
    if reply.has_error() or any(key in each for each in reply.content.metric_records.values()):
        return reply
    counted = copy.copy(reply)
    counted.content = RecordDict({**reply.content, "fedthorn.count": MetricRecord({key: 1})})
    return counted


def _form(reply: Message) -> frozenset[tuple[str, str]]:
    return frozenset((name, key) for name, record in reply.content.items() for key in record)
