"""A sweep's curves: each score against each swept number, and FedRoLA's index by layer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from markupsafe import Markup

from fedthorn.catalog import ORACLE
from fedthorn.report.drawing.charts import Series, line_chart
from fedthorn.report.drawing.pages import number
from fedthorn.report.results import Estimate, Result, conditions, describe, estimate, levels, split
from fedthorn.report.sweeps.comparisons import ACCURACY, SCORES, Score
from fedthorn.runs.folder import Row
from fedthorn.runs.sweep_folder import SweepFolder

MOST_CHARTS = 48
LOG_RATIO = 50
"""Values that span more than this factor get a logarithmic axis."""
LAYERS_TRACED = 4


@dataclass(frozen=True)
class ChartGroup:
    """Charts under one heading."""

    title: str
    charts: Sequence[Markup]
    leading: bool
    """Whether they come before the tables. The others are folded away after them."""


def galleries(folder: SweepFolder, results: Sequence[Result]) -> list[ChartGroup]:
    drawn = [("Similarity index by layer", _layer_charts(folder, results), True)]
    for name in conditions(results):
        if all(type(value) in (int, float) for value in levels(results, name)):
            for score in SCORES:
                charts = _score_charts(results, name, score)
                leading = score is ACCURACY and len(levels(results, name)) > 2
                drawn.append((f"{score.title} by {name}", charts, leading))
    found = [_gallery(*each) for each in drawn]
    return [gallery for gallery in found if gallery.charts]


def _gallery(title: str, charts: Iterator[Markup], leading: bool) -> ChartGroup:
    shown = list(islice(filter(None, charts), MOST_CHARTS + 1))
    if len(shown) > MOST_CHARTS:
        title += f" (the first {MOST_CHARTS} charts)"
    return ChartGroup(title, shown[:MOST_CHARTS], leading)


def _score_charts(results: Sequence[Result], name: str, score: Score) -> Iterator[Markup]:
    """A chart for each attack and each value of the other settings, with a line per defence."""
    values = sorted(levels(results, name))
    # A setting that follows from this one, as per-round may from clients, is not held fixed.
    held = [each for each in conditions(results) if len(split(results, name, each)) > len(values)]
    for (attack, *rest), own in split(results, "attack", *held).items():
        lines = []
        for (defense,), line in split(own, "defense").items():
            by_value = split(line, name)
            points = [estimate(by_value.get((value,), []), score.key) for value in values]
            lines.append(_series(defense, values, points, reference=defense == ORACLE))
        if len(levels(own, name)) > 1:
            log = values[0] > 0 and values[-1] / values[0] >= LOG_RATIO
            yield line_chart(attack, lines, x_label=name, note=describe(held, rest), log_x=log)


def _layer_charts(folder: SweepFolder, results: Sequence[Result]) -> Iterator[Markup]:
    """For each recorded index, its mean on each layer, and its course on a few layers."""
    if not folder.settings.get("layer-indices"):
        return
    names = ["defense", "attack", *conditions(results)]
    for values, own in split(results, *names).items():
        rows = [row for r in own if r.finished for row in folder.run(r.run).rows("layers")]
        note = describe(names, values)
        for index, scored in _by(rows, "index").items():
            both = [_trace(who, scored, "layer", who) for who in ("malicious", "honest")]
            yield line_chart(f"{index} by layer", both, x_label="layer", note=note, percent=False)
            by_layer = list(_by(scored, "layer").items())
            traces = [
                _trace(f"layer {layer}, {who}", course, "round", who, banded=False)
                for layer, course in by_layer[:: math.ceil(len(by_layer) / LAYERS_TRACED)]
                for who in ("malicious", "honest")
            ]
            yield line_chart(f"{index} by round", traces, x_label="round", note=note, percent=False)


def _trace(name: str, rows: Sequence[Row], along: str, who: str, banded: bool = True) -> Series:
    parts = _by(rows, along)
    points = [Estimate.of(number(row[who]) for row in part) for part in parts.values()]
    line = _series(name, [int(x) for x in parts], points)
    return Series(name, line.x, line.y, line.spread if banded else None, twin=who == "honest")


def _series(
    name: str, x: Sequence[float], points: Sequence[Estimate | None], reference: bool = False
) -> Series:
    means = [point.mean if point else None for point in points]
    return Series(name, x, means, [p.deviation if p else None for p in points], reference)


def _by(rows: Sequence[Row], column: str) -> dict[str, list[Row]]:
    parts: dict[str, list[Row]] = {}
    for row in rows:
        parts.setdefault(row[column], []).append(row)
    return parts
