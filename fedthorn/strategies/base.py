"""The Flower shell round a defence."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any, Unpack

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedthorn.aggregation import Chain, Defense, build_defense
from fedthorn.aggregation.aggregator import Aggregator, Decision, Outcome
from fedthorn.aggregation.chain import chained
from fedthorn.aggregation.optimizers import ServerOptimizer
from fedthorn.aggregation.streamed import subtracted
from fedthorn.core.state import Stateful
from fedthorn.errors import FedthornError, require
from fedthorn.strategies.grid import wait_for_nodes
from fedthorn.strategies.replies import records
from fedthorn.strategies.replies.arrays import decode_all
from fedthorn.strategies.replies.reader import Reader
from fedthorn.strategies.screened import Screened, ScreenedKeywords, logger

Configure = Callable[..., Iterable[Message]]


class Keywords(ScreenedKeywords, total=False):
    """What every strategy takes besides its rule's own options. See `Defended`."""

    enforce: bool
    sizes: Mapping[Any, float] | None
    published: bool
    server_optimizer: ServerOptimizer | str
    proximal_mu: float | None
    min_replies: int | None
    seed: int | None


def _noted(configure: Configure) -> Configure:
    """`configure_train`, after which the strategy knows what went out and to whom."""

    @wraps(configure)
    def configure_train(
        self: "Defended",
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        grid: Grid,
        *args: Any,
        **kwargs: Any,
    ) -> Iterable[Message]:
        messages = list(configure(self, server_round, arrays, config, grid, *args, **kwargs))
        self.meet(grid)
        self.expect(server_round, arrays, [message.metadata.dst_node_id for message in messages])
        return messages

    return configure_train


class Defended(Screened):
    """Flower's `FedAvg`, with every reply screened and a defence in place of the mean.

    It takes the keywords of `Screened` too. A subclass may replace `configure_train`.

    Args:
        defense: a `Defense`, or a name such as "arc+nnm+trimmed-mean".
        enforce: if False, aggregate exactly as `FedAvg` does, and only record the decisions.
        sizes: true row counts, by node id or site name, which replace those that nodes claim.
        published: leave out the bound on one client's norm and sample count, as the paper does.
        server_optimizer: "fedavgm", "fedadam", or either with options or as an object.
        proximal_mu: sent to clients as Flower's `FedProx` sends it.
        min_replies: the sound replies a round needs to change the model. Default: 2.
        seed: for a defence that draws at random; keep it from clients. Default: system entropy.
    """

    proximal_mu: float | None = None

    def __init__(
        self,
        defense: Defense | str,
        *,
        enforce: bool = True,
        sizes: Mapping[Any, float] | None = None,
        published: bool = False,
        server_optimizer: ServerOptimizer | str = "sgd",
        proximal_mu: float | None = None,
        min_replies: int | None = None,
        seed: int | None = None,
        **keywords: Unpack[ScreenedKeywords],
    ) -> None:
        super().__init__(sizes=sizes, **keywords)
        if isinstance(defense, str):
            defense = build_defense(defense, published=published)
        else:
            require(isinstance(defense, Defense), f"{defense!r} is not an instance of Defense")
            defense = chained(defense, published=published)
        if seed is not None:
            defense.seed(seed)
        require(isinstance(enforce, bool), f"enforce is True or False, not {enforce!r}")
        if not enforce and server_optimizer != "sgd":
            logger.warning("With enforce=False the model takes FedAvg's step, not the optimizer's")
        self.enforce = enforce
        if proximal_mu is not None:  # or else FedProx, as a second base class, may have set it
            self.proximal_mu = proximal_mu
        self.aggregator = Aggregator(defense, server_optimizer, min_replies, patience=math.inf)
        self.reply_reader = Reader()
        self._blank_state = copy.deepcopy(self.aggregator.state_dict())
        self._sent_arrays: ArrayRecord | None = None
        self._asked_nodes: Sequence[int] = ()
        self._checked = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.configure_train is not Defended.configure_train:
            cls.configure_train = _noted(cls.configure_train)  # type: ignore[method-assign]

    def stateful_parts(self) -> Mapping[str, Stateful]:
        return {"aggregator": self.aggregator, "reader": self.reply_reader}

    def describe(self) -> dict[str, Any]:
        defense, optimizer = self.aggregator.defense, self.aggregator.optimizer
        steps: list[object] = [*defense.parts()] if isinstance(defense, Chain) else [defense]
        steps += [] if type(optimizer) is ServerOptimizer else [optimizer]
        method = " → ".join(type(step).__name__ for step in steps)
        own = {"min-replies": self.aggregator.min_replies, "proximal-mu": self.proximal_mu}
        return super().describe() | {"method": method, **own}

    def summary(self) -> None:
        watching = "" if self.enforce else " (watching only: the model is not protected)"
        logger.info("\t├──> Defence: %s%s", self.describe()["method"], watching)
        super().summary()

    @_noted
    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self.fraction_train:
            # FedAvg sizes its sample before it waits for nodes, which can make a first round tiny.
            wait_for_nodes(grid, max(self.min_available_nodes, self.min_train_nodes))
        if self.proximal_mu is not None:
            config["proximal-mu"] = self.proximal_mu
        return super().configure_train(server_round, arrays, config, grid)

    def expect(self, server_round: int, arrays: ArrayRecord, nodes: Sequence[int]) -> None:
        """Note what goes out and to whom. For callers that never call `configure_train`."""
        if nodes and not self._checked:
            _check_initial(arrays)
            self.aggregator.defense.check(len(nodes))
            self.site_registry.check(nodes)
            self._checked = True
        self.begin(server_round)
        self._sent_arrays, self._asked_nodes = ArrayRecord(dict(arrays)), nodes

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        if not replies and not self._asked_nodes:
            return None, None
        round = self.begin(server_round)
        contents, dropped = records.by_node(replies, self._asked_nodes)
        outcome, arrays = self._judge(round, contents, dropped)
        self._sent_arrays = None
        if self.enforce:
            self.conclude(round, outcome, arrays, contents)
            return arrays, self.train_metrics(server_round, contents)

        arrays, averages = None, None
        try:
            with self.surviving(f"FedAvg's round {round}"):
                arrays, averages = super().aggregate_train(server_round, replies)
        finally:
            self.conclude(round, outcome, arrays, contents)
        return arrays, self.with_totals(server_round, averages)

    def global_arrays(self) -> ArrayRecord:
        """The model that this round's clients were sent, as far as the strategy knows it."""
        sent = self._sent_arrays
        return (self.last_arrays or ArrayRecord()) if sent is None else sent

    def _judge(
        self, round: int, contents: Mapping[int, RecordDict], dropped: Mapping[int, str]
    ) -> tuple[Outcome, ArrayRecord | None]:
        """`_defend`, whose errors cost only the round if there is a model to lose."""
        try:
            return self._defend(round, contents, dropped)
        except Exception as error:
            if self.resumable or (self.enforce and self.last_arrays is None):
                raise
            logger.exception("The defence failed in round %d, and the run goes on", round)
            return _skipped(f"an error in the defence: {error!r}", contents, dropped), None

    def _defend(
        self, round: int, contents: Mapping[int, RecordDict], dropped: Mapping[int, str]
    ) -> tuple[Outcome, ArrayRecord | None]:
        reading = self.reply_reader.read(self.global_arrays(), contents, [*contents, *dropped])
        if reading.objection:
            return _skipped(reading.objection, contents, {**dropped, **reading.dropped}), None
        if reading.reshaped:
            logger.warning(
                "Round %d: the model has other arrays, so the defence starts anew", round
            )
            _forget(self.aggregator, self._blank_state)

        vouched = self.site_registry.vouched(contents)
        unvouched = {node: content for node, content in contents.items() if node not in vouched}
        counts, faults = records.read_counts(unvouched, self.weighted_by_key)
        counts |= vouched
        trained = {node: arrays for node, arrays in reading.trained.items() if node in counts}
        updates = subtracted(
            trained,
            reading.model,
            counts=[counts[node] for node in trained],
            vouched=[node in vouched for node in trained],
            round=round,
        )
        outcome = self.aggregator.step(updates, {**dropped, **faults, **reading.dropped})
        return outcome, None if outcome.model is None else reading.to_record(outcome.model)


def _skipped(cause: str, nodes: Iterable[int], dropped: Mapping[int, str]) -> Outcome:
    decisions = [Decision(node, 0.0, dropped=True, reason=why) for node, why in dropped.items()]
    return Outcome(None, decisions + [Decision(n) for n in nodes if n not in dropped], cause)


def _forget(part: Stateful, blank: Mapping[str, Any]) -> None:
    """Put back the memory of a blank state, but not its random generators."""
    vars(part).update(copy.deepcopy(blank["memory"]))
    for inner, saved in zip(part.parts(), blank["parts"], strict=True):
        _forget(inner, saved)


def _check_initial(arrays: ArrayRecord) -> None:
    try:
        dtypes = {array.dtype.name for array in decode_all(arrays).values()}
    except records.BadReply as fault:
        raise FedthornError(f"cannot defend the initial arrays, because {fault}") from None
    require(
        dtypes != {"uint8"},
        "the initial arrays hold bytes and no floating-point weights: a serialised model, such as "
        "XGBoost's trees, cannot be averaged or defended",
    )
