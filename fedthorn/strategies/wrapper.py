"""A base for strategies that change one thing about another strategy."""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedthorn.errors import FedthornError, require
from fedthorn.strategies.screened import Screened


class StrategyWrapper(Strategy):
    """Passes every call on to `strategy`, whose attributes it shows as its own."""

    def __init__(self, strategy: Strategy) -> None:
        if isinstance(strategy, type):
            raise FedthornError(f"pass an instance, {strategy.__name__}(), not the class")
        require(
            isinstance(strategy, Strategy),
            f"{type(self).__name__} wraps an instance of flwr.serverapp.strategy.Strategy, not "
            f"{type(strategy).__module__}.{type(strategy).__name__}; for the older API see Legacy",
        )
        self.strategy = strategy

    @property
    def innermost(self) -> Strategy:
        """The strategy inside every wrapper, Flower's for differential privacy among them."""
        strategy = self.strategy
        while isinstance(inner := vars(strategy).get("strategy"), Strategy):
            strategy = inner
        return strategy

    def __getattr__(self, name: str) -> Any:
        if name == "strategy":  # not set yet, as while an instance is being copied
            raise AttributeError(name)
        return getattr(self.strategy, name)

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *args: Any, **kwargs: Any) -> Result:
        """Flower's `start`, which one of our strategies inside oversees as it would its own."""
        play = partial(super().start, grid, initial_arrays, *args, **kwargs)
        inner = self.innermost
        return inner.oversee(play, initial_arrays) if isinstance(inner, Screened) else play()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return self.strategy.aggregate_train(server_round, replies)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        self.strategy.summary()


def with_arrays(reply: Message, arrays: ArrayRecord) -> Message:
    """A copy of a reply, with `arrays` in place of its one ArrayRecord."""
    (key,) = reply.content.array_records
    copied = copy.copy(reply)
    copied.content = RecordDict({**reply.content, key: arrays})
    return copied
