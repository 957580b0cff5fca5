"""The Flower strategy that a run's settings name."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from flwr.app import ConfigRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedthorn.aggregation import Defense
from fedthorn.aggregation.aggregator import PATIENCE, Outcome
from fedthorn.catalog import DEFENSES, Spec
from fedthorn.core.layout import Model
from fedthorn.core.seeds import derive
from fedthorn.core.state import Stateful
from fedthorn.errors import require
from fedthorn.federation.capture import build_recorder, recorder_options
from fedthorn.federation.federation import Federation
from fedthorn.server_app.foreign import ObservedStrategy
from fedthorn.strategies import Curious, Defended, FedSGD, Ring
from fedthorn.strategies.replies import records
from fedthorn.strategies.screened import FedAvgKeywords

EVERY_NODE = FedAvgKeywords(min_train_nodes=1, min_available_nodes=1)
"""A strategy takes every node that its grid offers, since the run does the seeded sampling."""


class Server:
    """Plays a run's rounds through its strategy, whichever kind that is."""

    def __init__(self, federation: Federation) -> None:
        self.federation = federation
        settings = federation.settings
        self.core = _ring(federation) if settings.topology == "ring" else _aggregating(federation)
        # A run knows its model and can be resumed, so a lasting fault is to end it.
        if isinstance(self.core, Defended):
            self.core.resumable = self.core.reply_reader.fixed = True
            self.core.aggregator.patience = PATIENCE
        elif isinstance(self.core, Ring):
            self.core.resumable, self.core.relay.patience = True, PATIENCE
        self.strategy: Strategy = self.core
        if settings.sends == "gradient":
            recipe = federation.recipe
            self.strategy = FedSGD(self.strategy, recipe.learning_rate, recipe.lr_decay)
        if settings.record and settings.topology == "star":
            self.strategy = Curious(self.strategy, settings.record, **recorder_options(federation))
        require(
            self.defense or not federation.adversary.studies_defense,
            f"{settings.attack} tunes itself on a copy of the defence, "
            "so it needs a fedthorn.aggregation.Defense, not a Flower strategy",
        )

    @property
    def defense(self) -> Defense | None:
        return self.core.aggregator.defense if isinstance(self.core, Defended) else None

    def play(self, round: int, model: Model, grid: Grid) -> Outcome:
        arrays = records.to_record(model)
        messages = self.strategy.configure_train(round, arrays, ConfigRecord(), grid)
        replies = grid.send_and_receive(messages, timeout=self.federation.settings.round_timeout)
        self.strategy.aggregate_train(round, replies)
        outcome = self.core.outcome
        if outcome.model is None:
            return outcome
        device = self.federation.device
        return replace(outcome, model={name: a.to(device) for name, a in outcome.model.items()})

    def state_dict(self) -> dict[str, Any]:
        return self._memory.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._memory.load_state_dict(state)

    @property
    def _memory(self) -> Stateful | ObservedStrategy:
        if isinstance(self.core, Defended):
            return self.core.aggregator
        return self.core.relay if isinstance(self.core, Ring) else self.core


def _ring(federation: Federation) -> Ring:
    ring = Ring(build_recorder(federation), **EVERY_NODE)
    ring.relay.curious = federation.settings.curious_peer  # by number, whoever else is absent
    return ring


def _aggregating(federation: Federation) -> Defended | ObservedStrategy:
    settings = federation.settings
    *stages, rule = Spec.parse_all(settings.defense)
    named = DEFENSES.load(rule.name)
    is_defense = isinstance(named, type) and issubclass(named, Defense)
    own = None if is_defense else DEFENSES.build(rule, **EVERY_NODE)
    if own is None or isinstance(own, Defense):
        return Defended(
            federation.build_defense(),
            published=True,  # any bound is in the defence already
            server_optimizer=settings.server_optimizer,
            min_replies=settings.min_replies,
            **EVERY_NODE,
        )
    require(
        isinstance(own, Strategy),
        f"{rule.name} is neither a fedthorn.aggregation.Defense nor a "
        "flwr.serverapp.strategy.Strategy (the older flwr.server.strategy cannot be named here)",
    )
    require(
        not stages and settings.server_optimizer == "sgd" and settings.min_replies is None,
        f"{rule.name} does its own aggregation: leave out stages, server-optimizer and min-replies",
    )
    if not isinstance(own, Defended):
        return ObservedStrategy(own)
    if "seed" not in rule.options:
        own.aggregator.defense.seed(derive(settings.seed, "defense"))
    return own
