"""Clients' metrics made safe to average, and a round's decisions as metrics."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from statistics import median_low

from flwr.app import MetricRecord, MetricRecordValues, RecordDict

from fedthorn.aggregation.aggregator import Decision
from fedthorn.strategies.replies.records import quote, read_count

LARGEST_METRIC = 1e100
ABSURD_COUNT = 1000
"""Times the median count. Counts are not capped, which would skew honest clients' averages."""

FileContract = tuple[str, int | None]
"""A metric's name, and its length if it is a list."""


def agreeing(
    contents: Mapping[int, RecordDict], key: str
) -> tuple[dict[int, RecordDict], dict[int, str]]:
    """Copies of the replies that no averaging can trip over, and why the others are left out.

    The copies have one MetricRecord, with the metrics that most replies give in the same form and
    with finite values. `key` names the sample count, which every reply is known to have.
    """
    if not contents:
        return {}, {}
    sound = {node: _sound_metrics(content) for node, content in contents.items()}
    times = Counter(form for each in sound.values() for form in each)
    usual = [form for form, count in times.items() if 2 * count > len(contents)]
    counts = {node: read_count(content, key) for node, content in contents.items()}
    most = ABSURD_COUNT * median_low(counts.values())
    homes = Counter(name for content in contents.values() for name in content.metric_records)
    ((home, _),) = homes.most_common(1)

    copies, odd = {}, {}
    for node, content in contents.items():
        if lacking := [form for form in usual if form not in sound[node]]:
            odd[node] = f"its metric {quote(lacking[0][0])} is missing, not finite or misshapen"
        elif counts[node] > most:
            odd[node] = f"it claims over {ABSURD_COUNT} times the median sample count"
        else:
            metrics = MetricRecord({form[0]: sound[node][form] for form in usual})
            others = {k: v for k, v in content.items() if not isinstance(v, MetricRecord)}
            copies[node] = RecordDict({**others, home: metrics})
    return copies, odd


def _sound_metrics(content: RecordDict) -> dict[FileContract, MetricRecordValues]:
    """A reply's finite metrics. Of two with one name, the first counts."""
    named: dict[str, MetricRecordValues] = {}
    for record in content.metric_records.values():
        named = {**record, **named}
    return {
        (name, len(value) if isinstance(value, list) else None): value
        for name, value in named.items()
        if all(abs(x) <= LARGEST_METRIC for x in (value if isinstance(value, list) else [value]))
    }


def describe(decisions: Iterable[Decision]) -> Mapping[str, int | list[int]]:
    """Who was flagged or dropped. A metric cannot be text, so each reason becomes a name."""
    nodes: dict[str, list[int]] = defaultdict(list, {"flagged-nodes": [], "dropped-nodes": []})
    for decision in decisions:
        if decision.flagged or decision.dropped:
            kind = "dropped" if decision.dropped else "flagged"
            nodes[f"{kind}-nodes"].append(decision.client)
            nodes[f"{kind}: {decision.reason}"].append(decision.client)
    totals = {f"num-{kind}": len(nodes[f"{kind}-nodes"]) for kind in ("flagged", "dropped")}
    return {**totals, **nodes}
