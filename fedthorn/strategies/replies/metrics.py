"""Clients' metrics made safe to average, each on its own."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from logging import getLogger
from statistics import median_low

import numpy as np
from flwr.app import MetricRecord, MetricRecordValues, RecordDict

from fedthorn.strategies.replies.arrays import quote
from fedthorn.strategies.replies.records import records_of

logger = getLogger("flwr.fedthorn")

LARGEST_METRIC = 1e100
ABSURD_COUNT = 1000
"""Times the median count. Counts are not capped, which would skew honest clients' averages."""

MetricForm = tuple[str, int | None]
"""A metric's name, and its length if it is a list."""


class Reported:
    """The metrics that most replies give in one form, from the nodes whose count is believable.

    Args:
        counts: the sample count of each node whose metrics are to be used.
        key: the metric that holds the count.
        vouched: the nodes whose count is the operator's.

    Attributes:
        notes: what a user should be told about the averages.
    """

    def __init__(
        self,
        contents: Mapping[int, RecordDict],
        counts: Mapping[int, float],
        key: str,
        vouched: Mapping[int, float] | None = None,
    ) -> None:
        self.contents, self.key = contents, key
        most = ABSURD_COUNT * median_low(counts.values() or [0])
        self.counts = {n: c for n, c in counts.items() if c <= most or n in (vouched or ())}
        self.notes = [
            f"node {node} is left out: it claims over {ABSURD_COUNT} times the median sample count"
            for node in counts
            if node not in self.counts
        ]
        self._given = {node: _by_form(contents[node], key) for node in self.counts}
        times = Counter(form for given in self._given.values() for form in given)
        self._usual = [form for form, count in times.items() if 2 * count > len(self._given)]
        if rare := sorted({name for name, _ in times} - {name for name, _ in self._usual}):
            self.notes.append(f"those that most nodes lack are left out: {quote(', '.join(rare))}")
        for form in self._usual:
            if odd := [node for node, given in self._given.items() if not _finite(given.get(form))]:
                where = f"node {odd[0]}" if len(odd) == 1 else f"{len(odd)} of {len(counts)} nodes"
                self.notes.append(
                    f"{quote(form[0])} is missing, misshapen or not finite at {where}"
                )

    def warn(self) -> None:
        for note in self.notes:
            logger.warning("In the clients' metrics, %s", note)

    def average(self) -> MetricRecord:
        """Σ count·value / Σ count, over the finite values of each metric. NaN if it has none."""
        averages = MetricRecord()
        for form in self._usual:
            nodes = [node for node, given in self._given.items() if form in given]
            values = np.array([_floats(self._given[node][form]) for node in nodes])
            finite = np.isfinite(values)
            weights = np.array([self.counts[node] for node in nodes])
            with np.errstate(invalid="ignore"):
                means = weights @ np.where(finite, values, 0) / (weights @ finite)
            averages[form[0]] = means.item() if form[1] is None else means.tolist()
        return averages

    def complete(self) -> dict[int, RecordDict]:
        """Copies of the replies that give every usual metric, with those alone, as FedAvg needs."""
        homes = Counter(name for n in self._given for name in self.contents[n].metric_records)
        copies = {}
        for node, given in self._given.items():
            if all(form in given for form in self._usual):
                count = self.counts[node]
                metrics = MetricRecord({form[0]: given[form] for form in self._usual})
                metrics[self.key] = int(count) if float(count).is_integer() else count
                content = self.contents[node]
                others = {k: v for k, v in content.items() if not isinstance(v, MetricRecord)}
                copies[node] = RecordDict({**others, homes.most_common(1)[0][0]: metrics})
        return copies


def _by_form(content: RecordDict, key: str) -> dict[MetricForm, MetricRecordValues]:
    """A reply's metrics, without its count. Of two with one name, the first counts."""
    named: dict[str, MetricRecordValues] = {}
    for record in records_of(content, MetricRecord):
        named = {**record, **named}
    named.pop(key, None)
    return {(n, len(v) if isinstance(v, list) else None): v for n, v in named.items()}


def _floats(value: MetricRecordValues) -> Sequence[float]:
    """A metric's values, with NaN for any so large that a weighted sum could overflow."""
    values = value if isinstance(value, list) else [value]
    return [float(each) if abs(each) <= LARGEST_METRIC else math.nan for each in values]


def _finite(value: MetricRecordValues | None) -> bool:
    return value is not None and not any(map(math.isnan, _floats(value)))
