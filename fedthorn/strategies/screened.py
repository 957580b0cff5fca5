"""What every strategy here shares: it survives any reply, and keeps account of what it did."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from logging import INFO, WARNING, getLogger
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result

from fedthorn.aggregation.aggregator import Decision, Outcome
from fedthorn.core.state import Stateful
from fedthorn.errors import FedthornError, require
from fedthorn.strategies.oversight import rows
from fedthorn.strategies.oversight.sites import Sites
from fedthorn.strategies.replies import records
from fedthorn.strategies.replies.arrays import packed, unpacked
from fedthorn.strategies.replies.metrics import Reported

if TYPE_CHECKING:
    from fedthorn.strategies.oversight.journal import Journal

logger = getLogger("flwr.fedthorn")

MetricsAverage = Callable[[list[RecordDict], str], MetricRecord]

FLOWERS_AVERAGE = FedAvg().train_metrics_aggr_fn
STATE_FORMAT = 1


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


class ScreenedKeywords(FedAvgKeywords, total=False):
    """See `Screened`."""

    out: str | Path | None
    checkpoint: bool
    names: Mapping[Any, str] | None


class Screened(FedAvg):
    """Flower's `FedAvg`, with the means to check replies and to report what became of them.

    Args:
        out: a folder for every decision on every site, and a report. It gets no weights.
        checkpoint: keep `state_dict()`, model included, in that folder after every round.
        names: a site's name for each node id, where it is not registered under one.

    Attributes:
        outcome: the last round's decision on each node.
        times_flagged: how often each node has been flagged so far.
        last_round: the last round played. It counts on when Flower starts again from 1.
        last_arrays: the last good model, or None before the first.
    """

    def __init__(
        self,
        *,
        out: str | Path | None = None,
        checkpoint: bool = False,
        names: Mapping[Any, str] | None = None,
        sizes: Mapping[Any, float] | None = None,
        **keywords: Unpack[FedAvgKeywords],
    ) -> None:
        super().__init__(**keywords)
        require(out is not None or not checkpoint, "checkpoint=True needs a folder: give out too")
        self.outcome = Outcome(None, [])
        self.times_flagged: Counter[int] = Counter()
        self.last_round = 0
        self.last_arrays: ArrayRecord | None = None
        self.site_registry = Sites(names, sizes)
        self.enforce = True
        self.resumable = False
        """Whether the caller keeps the model and can resume, so that errors may end the run."""
        self._keeps_checkpoint = checkpoint
        self._round_offset = 0
        self._journal: Journal | None = None
        if out is not None:
            from fedthorn.strategies.oversight import journal  # brings in the report's libraries

            self._journal = journal.Journal(out)

    @property
    def flagged(self) -> dict[int, str]:
        """The nodes flagged in the last round, each with the reason."""
        return {each.client: each.reason for each in self.outcome.decisions if each.flagged}

    @property
    def dropped(self) -> dict[int, str]:
        """The nodes whose reply was unusable in the last round, each with the reason."""
        return {each.client: each.reason for each in self.outcome.decisions if each.dropped}

    def stateful_parts(self) -> Mapping[str, Stateful]:
        """Whatever a subclass remembers between rounds."""
        return {}

    def describe(self) -> dict[str, Any]:
        """The settings, for the folder. A saved state fits only a strategy of the same `method`."""
        shown = ("fraction_train", "min_train_nodes", "min_available_nodes", "weighted_by_key")
        own = {name.replace("_", "-"): getattr(self, name) for name in shown}
        return {"method": type(self).__name__, "enforce": self.enforce, **own}

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that a restart needs, as `fedthorn.runs.checkpoint.save` takes it."""
        parts = {name: part.state_dict() for name, part in self.stateful_parts().items()}
        return {
            "format": STATE_FORMAT,
            "method": self.describe()["method"],
            "run": self._journal.run if self._journal else "",
            "round": self.last_round,
            "times_flagged": dict(self.times_flagged),
            "decisions": [dict(vars(each)) for each in self.outcome.decisions],
            "arrays": self.last_arrays and {n: packed(a) for n, a in self.last_arrays.items()},
            "parts": copy.deepcopy(parts),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        require(
            isinstance(state, Mapping) and state.get("format") == STATE_FORMAT,
            "this is not what a fedthorn strategy's state_dict returns, or it is a later release's",
        )
        method = self.describe()["method"]
        require(state["method"] == method, f"this state is of {state['method']}, not of {method}")
        for name, part in self.stateful_parts().items():
            part.load_state_dict(copy.deepcopy(state["parts"][name]))
        self.last_round = state["round"]
        self.times_flagged = Counter(state["times_flagged"])
        self.outcome = Outcome(None, [Decision(**each) for each in state["decisions"]])
        arrays = state["arrays"]
        self.last_arrays = arrays and ArrayRecord({n: unpacked(a) for n, a in arrays.items()})
        if self._journal:
            self._journal.run = state["run"]

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *args: Any, **kwargs: Any) -> Result:
        """Flower's `start`, whose result always holds a model."""
        play = super().start
        return self.oversee(lambda: play(grid, initial_arrays, *args, **kwargs), initial_arrays)

    def oversee(self, play: Callable[[], Result], initial_arrays: ArrayRecord) -> Result:
        """Have `play` run the rounds, and close the record however they end."""
        try:
            result = play()
            if self.enforce and self.outcome.failure and self.last_arrays is None:
                raise FedthornError(
                    f"no round trained the model: the last had {self.outcome.failure}"
                )
        except BaseException as error:
            if self._journal:
                self._journal.close("failed", cause=str(error) or type(error).__name__)
            raise
        if self.enforce and not result.arrays:
            result.arrays = initial_arrays
        for server_round, metrics in result.evaluate_metrics_serverapp.items():
            if server_round or not self._round_offset:
                self.record_metrics(server_round, "server", metrics, redraw=False)
        if self._journal:
            self._journal.close("completed")
        return result

    def begin(self, server_round: int) -> int:
        """Open the record, if it is not open, and give the round's number over all restarts."""
        recorded = self._journal.open(self.describe()) if self._journal else 0
        round = max(server_round, self.last_round + 1, recorded + 1)
        self._round_offset = round - server_round
        return round

    def meet(self, grid: Grid) -> None:
        """Learn the names under which the grid's nodes are registered, if any will be used."""
        if self._journal or self.site_registry.vouches:
            # A stand-in for a grid may have only the ids.
            named = {node.node_id: node.name for node in getattr(grid, "get_nodes", list)()}
            self.site_registry.register(named or dict.fromkeys(grid.get_node_ids(), ""))

    @contextmanager
    def surviving(self, what: str) -> Iterator[None]:
        """Once there is a model to lose, an error in the block is logged and ends only that."""
        try:
            yield
        except Exception:
            if self.resumable or self.last_arrays is None:
                raise
            logger.exception("%s failed, and the run goes on", what)

    def conclude(
        self,
        round: int,
        outcome: Outcome,
        arrays: ArrayRecord | None,
        contents: Mapping[int, RecordDict],
    ) -> None:
        """Keep, log and record a round's outcome, and the `arrays` that it gave."""
        self.outcome, self.last_round = outcome, round
        self.times_flagged.update(self.flagged.keys())
        self.site_registry.listen(contents)
        mood = "" if self.enforce else "would be "
        self._log(WARNING, round, f"{mood}dropped", self.dropped)
        self._log(INFO, round, f"{mood}flagged", self.flagged)
        if outcome.failure:
            verb = "changes" if self.enforce else "would change"
            logger.warning("Round %d %s nothing: %s", round, verb, outcome.failure)
        if self._journal:
            claimed, _ = records.read_counts(contents, self.weighted_by_key)
            clients = rows.of_clients(round, outcome, self.site_registry, claimed)
            self._journal.add_round(rows.of_round(round, outcome, self.enforce), clients)
        self.keep(arrays)

    def keep(self, arrays: ArrayRecord | None) -> None:
        """Take `arrays`, if there are any, as the last good model."""
        if arrays:
            self.last_arrays = ArrayRecord(dict(arrays))  # a copy, since callers may empty theirs
        if self._journal and self._keeps_checkpoint:
            self._journal.save(self.state_dict())

    def train_metrics(self, server_round: int, contents: Mapping[int, RecordDict]) -> MetricRecord:
        """The averages of the nodes that were neither flagged nor dropped, and how many were."""
        suspect = self.flagged | self.dropped
        trusted = {node: content for node, content in contents.items() if node not in suspect}
        vouched = self.site_registry.vouched(trusted)
        counts = records.read_counts(trusted, self.weighted_by_key)[0] | vouched
        reported = Reported(trusted, counts, self.weighted_by_key, vouched)
        return self.with_totals(server_round, self._average(reported, self.train_metrics_aggr_fn))

    def with_totals(self, server_round: int, averages: MetricRecord | None) -> MetricRecord:
        self.record_metrics(server_round, "train", averages)
        return MetricRecord({**(averages or {}), **self.totals()})

    def totals(self) -> dict[str, int]:
        """Single numbers, since trackers such as TensorBoard take nothing else."""
        return {"num-flagged": len(self.flagged), "num-dropped": len(self.dropped)}

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        # A wrapper may have changed the model since it was aggregated, as by adding noise.
        if self.last_arrays and dict(arrays) != dict(self.last_arrays):
            self.keep(arrays)
        return super().configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        averages = None
        if self.enforce:
            contents, dropped = records.by_node(replies)
            counts, faults = records.read_counts(contents, self.weighted_by_key)
            self._log(WARNING, server_round, "left out of evaluation", dropped | faults)
            credible = self.site_registry.credible(counts)
            reported = Reported(contents, counts, self.weighted_by_key, credible)
            averages = self._average(reported, self.evaluate_metrics_aggr_fn)
        else:
            with self.surviving("FedAvg's average of the evaluations"):
                averages = super().aggregate_evaluate(server_round, replies)
        if averages:
            self.record_metrics(server_round, "evaluate", averages)
        return averages

    def record_metrics(
        self, server_round: int, source: str, metrics: Mapping[str, Any] | None, redraw: bool = True
    ) -> None:
        if self._journal and self._journal.is_open:
            self._journal.add_metrics(server_round + self._round_offset, source, metrics or {})
            if redraw:
                self._journal.redraw()

    def _average(self, reported: Reported, average: MetricsAverage) -> MetricRecord | None:
        reported.warn()
        if average is FLOWERS_AVERAGE:
            return reported.average() if reported.counts else None
        if complete := reported.complete():
            with self.surviving("Your function for the metrics"):
                return average(list(complete.values()), self.weighted_by_key)
        return None

    def _log(self, level: int, round: int, verb: str, reasons: Mapping[int, str]) -> None:
        for node, reason in reasons.items():
            logger.log(
                level, "Round %d: %s %s: %s", round, self.site_registry.label(node), verb, reason
            )
