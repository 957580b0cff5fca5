"""A sweep's curves: each score against each swept number, and FedRoLA's index by layer."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from markupsafe import Markup

from fedthorn.catalog import ORACLE
from fedthorn.core.estimates import Estimate
from fedthorn.report.drawing.charts import Series, line_chart
from fedthorn.report.sweeps import backdoors
from fedthorn.report.sweeps.comparisons import ACCURACY, SCORES, Score, describe
from fedthorn.runs.sweep_figures import Group, LayerIndex, SweepFigures

MOST_CHARTS = 48
LOG_RATIO = 50
"""Values that span more than this factor get a logarithmic axis."""
LAYERS_TRACED = 4

Points = dict[Any, Estimate | None]


@dataclass(frozen=True)
class ChartGroup:
    """Charts under one heading."""

    title: str
    charts: Sequence[Markup]
    leading: bool
    """Whether they come before the tables. The others are folded away after them."""


def galleries(figures: SweepFigures) -> list[ChartGroup]:
    drawn = [("Similarity index by layer", _layer_charts(figures.layers), True)]
    labelled = [(group, describe(group.where)) for group in figures.groups]
    scatters = (backdoors.against_accuracy(*each) for each in labelled)
    courses = (chart for each in labelled for chart in backdoors.by_round(*each))
    ranked = any(group.standings for group in figures.groups)
    drawn.append(("Backdoor success against accuracy", scatters, not ranked))
    drawn.append(("Backdoor success by round", courses, False))
    for name in figures.groups[0].where:
        values = figures.values[name]
        if all(type(value) in (int, float) for value in values):
            for score in SCORES:
                charts = _score_charts(figures.groups, name, score)
                leading = score is ACCURACY and len(values) > 2
                drawn.append((f"{score.title} by {name}", charts, leading))
    found = [_gallery(*each) for each in drawn]
    return [gallery for gallery in found if gallery.charts]


def _gallery(title: str, charts: Iterator[Markup], leading: bool) -> ChartGroup:
    shown = list(islice(filter(None, charts), MOST_CHARTS + 1))
    if len(shown) > MOST_CHARTS:
        title += f" (the first {MOST_CHARTS} charts)"
    return ChartGroup(title, shown[:MOST_CHARTS], leading)


def _score_charts(groups: Sequence[Group], name: str, score: Score) -> Iterator[Markup]:
    """A chart for each attack and each value of the other settings, with a line per defence."""
    places = [group.where for group in groups]
    values = sorted({at[name] for at in places})
    log = values[0] > 0 and values[-1] / values[0] >= LOG_RATIO
    # A setting that follows from this one, as per-round may from clients, is not held fixed.
    held = [each for each in places[0] if len({(p[name], p[each]) for p in places}) > len(values)]
    charts: dict[tuple[Any, ...], dict[str, Points]] = defaultdict(lambda: defaultdict(dict))
    for group in groups:
        for contest in group.contests:
            lines = charts[contest.attack, *(group.where[each] for each in held)]
            lines[contest.defense][group.where[name]] = contest.scores.get(score.key)
    for (attack, *rest), lines in charts.items():
        if len({value for points in lines.values() for value in points}) > 1:
            series = [_series(each, at, reference=each == ORACLE) for each, at in lines.items()]
            note = describe(dict(zip(held, rest, strict=True)))
            yield line_chart(attack, series, x_label=name, note=note, log_x=log)


def _layer_charts(indices: Sequence[LayerIndex]) -> Iterator[Markup]:
    """For each recorded index, its mean on each layer, and its course on a few layers."""
    for each in indices:
        common: dict[str, Any] = {"note": describe(each.where), "percent": False}
        both = [_series(who, points, twin=who == "honest") for who, points in each.by_layer.items()]
        yield line_chart(f"{each.index} by layer", both, x_label="layer", **common)
        layers = list(each.by_layer["honest"])
        traces = [
            Series(f"layer {at}, {who}", [*own[at]], [*own[at].values()], twin=who == "honest")
            for at in layers[:: math.ceil(len(layers) / LAYERS_TRACED)]
            for who, own in each.by_round.items()
        ]
        yield line_chart(f"{each.index} by round", traces, x_label="round", **common)


def _series(name: str, points: Mapping[Any, Estimate | None], **style: bool) -> Series:
    means = [point.mean if point else None for point in points.values()]
    spreads = [point.deviation if point else None for point in points.values()]
    return Series(name, list(points), means, spreads, **style)
