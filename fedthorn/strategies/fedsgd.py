"""FedSGD (McMahan et al., AISTATS 2017): clients send gradients, and the server takes the step."""

from collections.abc import Iterable

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedthorn.core.layout import Layout, Model
from fedthorn.errors import require
from fedthorn.strategies.replies import records
from fedthorn.strategies.wrapper import StrategyWrapper, with_arrays


class FedSGD(StrategyWrapper):
    """Lets any strategy serve clients that reply with a gradient g under the model's names.

    In round t, `strategy` sees each reply as the weights w − learning_rate·decay^(t−1)·g.
    """

    def __init__(self, strategy: Strategy, learning_rate: float, decay: float = 1.0) -> None:
        super().__init__(strategy)
        require(
            learning_rate > 0 and decay > 0, "FedSGD's learning rate and decay must be positive"
        )
        self.learning_rate, self.decay = learning_rate, decay
        self._model: Model = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._model = records.to_model(arrays)
        config = ConfigRecord({**config, "sends": "gradient"})
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        # After a restart Flower counts from 1 again, and our strategies count on.
        played = max(server_round - 1, getattr(self.innermost, "last_round", 0))
        rate = self.learning_rate * self.decay**played
        stepped = [self._step(reply, rate) if reply.has_content() else reply for reply in replies]
        return super().aggregate_train(server_round, stepped)

    def _step(self, reply: Message, rate: float) -> Message:
        try:
            arrays = records.read_arrays(reply.content, self._model)
        except records.BadReply as fault:
            # Passed on as it is, a gradient could be taken for weights.
            return records.to_error(reply.metadata, f"its gradient is unusable: {fault}")
        weights = {name: arrays[name] for name in self._model}
        for layer in Layout.of(self._model).layers:
            weights[layer.name] = self._model[layer.name] - rate * arrays[layer.name]
        return with_arrays(reply, records.to_record(weights))
