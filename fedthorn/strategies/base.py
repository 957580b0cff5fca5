"""The Flower shell round a defence."""

from collections.abc import Iterable, Sequence
from typing import Unpack

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from fedthorn.aggregation import Chain, Defense, build_defense
from fedthorn.aggregation.aggregator import Aggregator
from fedthorn.aggregation.chain import chained
from fedthorn.aggregation.optimizers import ServerOptimizer
from fedthorn.core.layout import Layout, Model
from fedthorn.errors import FedthornError, require
from fedthorn.strategies.grid import wait_for_nodes
from fedthorn.strategies.replies import records
from fedthorn.strategies.replies.unnamed import StatisticKeys
from fedthorn.strategies.screened import FedAvgKeywords, Screened, logger


class Keywords(FedAvgKeywords, total=False):
    """What every strategy takes besides its rule's own options. See `Defended`."""

    published: bool
    server_optimizer: ServerOptimizer | str
    min_replies: int | None
    seed: int | None


class Defended(Screened):
    """Flower's `FedAvg`, with every reply screened and a defence in place of the mean.

    Args:
        defense: a `Defense`, or a name such as "arc+nnm+trimmed-mean".
        published: leave out the bound on one client's norm and sample count, as the paper does.
        server_optimizer: "fedavgm", "fedadam", or either with options or as an object.
        min_replies: the sound replies a round needs to change the model. Default: 2.
        seed: for a defence that draws at random; keep it from clients. Default: system entropy.
    """

    def __init__(
        self,
        defense: Defense | str,
        *,
        published: bool = False,
        server_optimizer: ServerOptimizer | str = "sgd",
        min_replies: int | None = None,
        seed: int | None = None,
        **keywords: Unpack[FedAvgKeywords],
    ) -> None:
        super().__init__(**keywords)
        if isinstance(defense, str):
            defense = build_defense(defense, published=published)
        else:
            require(isinstance(defense, Defense), f"{defense!r} is not an instance of Defense")
            defense = chained(defense, published=published)
        if seed is not None:
            defense.seed(seed)
        self.aggregator = Aggregator(defense, server_optimizer, min_replies)
        self.names = StatisticKeys({})
        self._model: Model | None = None
        self._asked: Sequence[int] = ()

    def summary(self) -> None:
        defense = self.aggregator.defense
        steps = defense.parts() if isinstance(defense, Chain) else [defense]
        logger.info("\t├──> Defence: %s", " → ".join(type(step).__name__ for step in steps))
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self.fraction_train == 0:
            return []
        # FedAvg sizes its sample before it waits for nodes, which can make a first round tiny.
        wait_for_nodes(grid, max(self.min_available_nodes, self.min_train_nodes))
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self.expect(server_round, arrays, [message.metadata.dst_node_id for message in messages])
        return messages

    def expect(self, server_round: int, arrays: ArrayRecord, nodes: Sequence[int]) -> None:
        """Note what goes out and to whom. For callers that do their own `configure_train`."""
        if self._model is None:
            model = _read_global(arrays)
            self.aggregator.defense.check(len(nodes))
            self.names = StatisticKeys(model)
        self._model = records.to_model(self.names.inward(arrays))
        self._asked = nodes

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = [self.names.inward_reply(reply) for reply in replies]
        if not replies and not self._asked:
            return None, None
        if self._model is None:
            raise FedthornError("call configure_train first: replies are checked against its model")
        received = self.receive(server_round, replies, self._model, self._asked)
        outcome = self.aggregator.step(received.updates, received.dropped)
        arrays, round_metrics = self.conclude(server_round, outcome, received.contents)
        return arrays and self.names.outward(arrays), round_metrics


def _read_global(arrays: ArrayRecord) -> Model:
    try:
        model = records.to_model(arrays)
    except records.BadReply as fault:
        raise FedthornError(f"cannot defend the initial arrays, because {fault}") from None
    require(
        Layout.of(model).size,
        "the initial arrays hold no floating-point weights: a defence compares replies with them, "
        "so start from the model itself (trees, such as XGBoost's, cannot be defended)",
    )
    for name, array in model.items():
        require(
            array.isfinite().all(),
            f"the initial array {name!r} holds NaN or infinity, so every reply would be dropped: "
            "keep a constant mask out of the state dict, with register_buffer(persistent=False)",
        )
    return model
