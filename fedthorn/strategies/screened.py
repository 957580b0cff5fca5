"""What every strategy here shares: no reply, however bad, can end a run."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from logging import INFO, WARNING, getLogger
from typing import TypedDict, Unpack

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

from fedthorn.aggregation.aggregator import Outcome
from fedthorn.aggregation.kernels.linear import RowPool
from fedthorn.core.layout import Model
from fedthorn.strategies.replies import metrics, records

logger = getLogger("flwr.fedthorn")

MetricsAverage = Callable[[list[RecordDict], str], MetricRecord]


class FedAvgKeywords(TypedDict, total=False):
    fraction_train: float
    fraction_evaluate: float
    min_train_nodes: int
    min_evaluate_nodes: int
    min_available_nodes: int
    weighted_by_key: str
    arrayrecord_key: str
    configrecord_key: str
    train_metrics_aggr_fn: MetricsAverage | None
    evaluate_metrics_aggr_fn: MetricsAverage | None


class Screened(FedAvg):
    """Flower's `FedAvg`, with the means to check replies and to report what became of them.

    Attributes:
        outcome: the last round's decision on each node.
        times_flagged: how often each node has been flagged so far.
    """

    def __init__(self, **keywords: Unpack[FedAvgKeywords]) -> None:
        super().__init__(**keywords)
        self.outcome = Outcome(None, [])
        self.times_flagged: Counter[int] = Counter()
        self._pool = RowPool()

    @property
    def flagged(self) -> dict[int, str]:
        """The nodes flagged in the last round, each with the reason."""
        return {each.client: each.reason for each in self.outcome.decisions if each.flagged}

    @property
    def dropped(self) -> dict[int, str]:
        """The nodes whose reply was unusable in the last round, each with the reason."""
        return {each.client: each.reason for each in self.outcome.decisions if each.dropped}

    def receive(
        self, round: int, replies: Iterable[Message], model: Model, asked: Sequence[int]
    ) -> records.Received:
        """The well-formed replies, and why each other node that was asked has none."""
        # The SuperLink answers for a dead node under its own id, which is no client's.
        nodes = set(asked)
        replies = [r for r in replies if r.has_content() or r.metadata.src_node_id in nodes]
        received = records.receive(replies, model, self.weighted_by_key, round, self._pool)
        for node in sorted(nodes - {reply.metadata.src_node_id for reply in replies}):
            received.dropped[node] = "it did not reply in time"
        return received

    def conclude(
        self, round: int, outcome: Outcome, contents: Mapping[int, RecordDict]
    ) -> tuple[ArrayRecord | None, MetricRecord]:
        """Keep and log a round's outcome, and put it in the form that Flower expects."""
        self.outcome = outcome
        self.times_flagged.update(self.flagged.keys())
        _log(WARNING, round, "dropped", self.dropped)
        _log(INFO, round, "flagged", self.flagged)

        suspect = self.flagged | self.dropped
        trusted = {node: content for node, content in contents.items() if node not in suspect}
        averages = self._average(trusted, self.train_metrics_aggr_fn) or MetricRecord()
        round_metrics = MetricRecord({**averages, **metrics.describe(outcome.decisions)})
        if outcome.model is None:
            logger.warning("Round %d changes nothing: %s", round, outcome.failure)
            return None, round_metrics
        return records.to_record(outcome.model), round_metrics

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        contents, dropped = records.by_node(replies)
        for node, content in contents.items():
            try:
                records.read_count(content, self.weighted_by_key)
            except records.BadReply as fault:
                dropped[node] = str(fault)
        _log(WARNING, server_round, "left out of evaluation", dropped)
        sound = {node: content for node, content in contents.items() if node not in dropped}
        return self._average(sound, self.evaluate_metrics_aggr_fn)

    def _average(
        self, contents: Mapping[int, RecordDict], average: MetricsAverage
    ) -> MetricRecord | None:
        agreeing, odd = metrics.agreeing(contents, self.weighted_by_key)
        for node, reason in odd.items():
            logger.warning("The metrics of node %d are left out: %s", node, reason)
        return average(list(agreeing.values()), self.weighted_by_key) if agreeing else None


def _log(level: int, round: int, verb: str, reasons: Mapping[int, str]) -> None:
    for node, reason in reasons.items():
        logger.log(level, "Round %d: node %d %s: %s", round, node, verb, reason)
