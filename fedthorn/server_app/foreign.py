"""A user's own Flower strategy as a run's defence."""

from collections.abc import Iterable, Mapping
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedthorn.aggregation.aggregator import Decision, Outcome
from fedthorn.aggregation.screening import NOT_FINITE
from fedthorn.core.layout import Model
from fedthorn.errors import DivergedError, FedthornError, require
from fedthorn.strategies.replies import records
from fedthorn.strategies.wrapper import StrategyWrapper


class ObservedStrategy(StrategyWrapper):
    """Notes what a strategy makes of each round. It gets replies unscreened, as it would at home.

    A run can be resumed if the strategy has `state_dict` and `load_state_dict`.
    """

    def __init__(self, strategy: Strategy) -> None:
        super().__init__(strategy)
        self.outcome = Outcome(None, [])
        self._model: Model = {}
        self._asked: list[int] = []

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._model = records.to_model(arrays)
        if not all(array.isfinite().all() for array in self._model.values()):
            raise DivergedError(f"the strategy's model cannot be trained because {NOT_FINITE}")
        nodes = len(list(grid.get_node_ids()))
        for name in ("min_train_nodes", "min_available_nodes"):
            require(
                getattr(self.strategy, name, 0) <= nodes,
                f"the strategy would wait for ever: its {name} exceeds the {nodes} clients a round",
            )
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self._asked = [message.metadata.dst_node_id for message in messages]
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        # In a fixed order, so that one seed fixes the rounding too.
        replies = sorted(replies, key=lambda reply: reply.metadata.src_node_id)
        answered, faults = records.by_node(replies)
        decisions = [
            Decision(node, dropped=True, reason=faults.get(node, "it did not reply in time"))
            for node in self._asked
            if node not in answered
        ]
        arrays, metrics = super().aggregate_train(server_round, replies)
        if arrays is None:
            self.outcome = Outcome(None, decisions, "the strategy returned no model")
        else:
            self.outcome = Outcome(self._read(arrays), decisions)
        return arrays, metrics

    def state_dict(self) -> dict[str, Any]:
        return getattr(self.strategy, "state_dict", dict)()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        restore = getattr(self.strategy, "load_state_dict", None)
        if restore is None:
            raise FedthornError(
                f"cannot resume: {type(self.strategy).__name__} may remember earlier rounds, "
                "and has no state_dict and load_state_dict"
            )
        restore(state)

    def _read(self, arrays: ArrayRecord) -> dict[str, Any]:
        model = records.to_model(arrays)
        require(
            {n: a.shape for n, a in model.items()} == {n: a.shape for n, a in self._model.items()},
            f"{type(self.strategy).__name__} returned arrays whose names or shapes are new",
        )
        # Flower's own strategies return integer counters as floats.
        return {name: model[name].to(old.dtype, copy=True) for name, old in self._model.items()}
