"""The report of a leakage study: the thesis's figure, an unadapted TabLeak and our attacker."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from markupsafe import Markup

from fedthorn.core.estimates import Estimate
from fedthorn.report.drawing.charts import Bar, Series, bar_chart, line_chart
from fedthorn.report.drawing.pages import render
from fedthorn.runs.folder import OutputFolder, Row, number

OURS = "fedthorn"
NAMES = {OURS: "fedthorn", "tableak": "unadapted TabLeak"}
TRUE_ROWS = "true rows"
TRIAL_FIGURES = ("cell_accuracy", "control_accuracy", "excess", "exact_rows", "thesis", "rows")
RATES = ("accuracy", "precision", "recall", "specificity", "f1")
COUNTS = ("true_negatives", "false_positives", "false_negatives", "true_positives")


def results(folder: OutputFolder) -> dict[str, list[dict[str, Any]]]:
    """Each point and each model, as means over trials with their 95% intervals."""
    points, models = [], []
    for key, trials in _grouped(folder.rows("trials"), "dataset", "setting", "x", "attacker"):
        counts = {
            "trials": len(trials),
            "inconclusive": sum(bool(t["inconclusive"]) for t in trials),
        }
        points.append(key | {"x": int(key["x"])} | counts | _means(trials, TRIAL_FIGURES))
    for key, tests in _grouped(folder.rows("models"), "dataset", "model"):
        models.append(key | _means(tests, ("inputs", "majority_rate", *RATES, *COUNTS)))
    return {"points": points, "models": models}


def page(folder: OutputFolder) -> str:
    summary, found = folder.summary, results(folder)
    if not found["points"]:
        return render("unfinished.html", folder=folder)
    shares, sections = folder.rows("distributions"), []
    for key, points in _grouped(found["points"], "dataset"):
        name = key["dataset"]
        own = [row for row in shares if row["dataset"] == name]
        panels = [lines for _, lines in _grouped(points, "setting")]
        sections.append(
            {
                "name": name,
                "charts": [chart for each in panels for chart in _charts(each, summary["x_label"])],
                "points": [
                    {p["attacker"]: p for p in at} for _, at in _grouped(points, "setting", "x")
                ],
                "models": [model for model in found["models"] if model["dataset"] == name],
                "thesis_models": summary["thesis_models"][name],
                "classes": summary["classes"][name],
                "distances": _distances(own),
                "distributions": _distributions(own, summary["classes"][name]),
            }
        )
    context = {"names": NAMES, "ours": OURS, "rates": RATES, "counts": COUNTS}
    return render("study.html", folder=folder, summary=summary, sections=sections, **context)


def _charts(points: Sequence[Row], x_label: str) -> list[Markup]:
    """One setting's cells and whole rows: lines along x, or bars if there is only one x."""
    setting = points[0]["setting"]
    lines = {name: [p for p in points if p["attacker"] == name] for name in NAMES}
    x = [point["x"] for point in lines[OURS]]
    thesis = [point["thesis"] for point in lines[OURS]]
    if len(x) == 1:
        bars = [
            Bar(NAMES[name], p["cell_accuracy"], p["cell_accuracy_interval"], p["control_accuracy"])
            for name, (p,) in lines.items()
        ]
        bars += [Bar("the thesis", share) for share in thesis if share is not None]
        return [bar_chart(f"Cells recovered: {setting}", bars, note="The tick is the control.")]

    def measured(figure: str) -> list[Series]:
        return [
            Series(NAMES[name], x, [p[figure] for p in own], [p[f"{figure}_interval"] for p in own])
            for name, own in lines.items()
        ]

    control = Series(
        "control", x, [_control(at) for _, at in _grouped(points, "x")], reference=True
    )
    cells = [*measured("cell_accuracy"), Series("the thesis", x, thesis), control]
    axes: dict[str, Any] = {"x_label": x_label, "log_x": True, "y_range": (0, 1)}
    return [
        line_chart(f"Cells recovered: {setting}", cells, **axes),
        line_chart(f"Whole rows recovered: {setting}", measured("exact_rows"), **axes),
    ]


def _control(points: Sequence[Row]) -> float | None:
    return max((p["control_accuracy"] for p in points if p["control_accuracy"]), default=None)


def _distances(shares: Sequence[Row]) -> dict[str, dict[str, float]]:
    """By column and source: half the summed gap to the true shares, averaged over classes."""
    place = ("seed", "column", "label", "value")
    true = {tuple(map(r.get, place)): float(r["share"]) for r in shares if r["source"] == TRUE_ROWS}
    distances: dict[str, dict[str, float]] = defaultdict(dict)
    for key, rows in _grouped((r for r in shares if r["source"] != TRUE_ROWS), "column", "source"):
        gap = sum(abs(float(r["share"]) - true.get(tuple(map(r.get, place)), 0.0)) for r in rows)
        distances[key["column"]][key["source"]] = gap / 2 / len(_grouped(rows, "seed", "label"))
    return distances


def _distributions(shares: Sequence[Row], classes: Sequence[str]) -> list[Markup]:
    charts = []
    for key, rows in _grouped((r for r in shares if r["source"] in (TRUE_ROWS, OURS)), "column"):
        lines = []
        for line, own in _grouped(sorted(rows, key=lambda row: row["label"]), "label", "source"):
            bins = [(at["value"], _means(each, ["share"])) for at, each in _grouped(own, "value")]
            recovered = line["source"] == OURS
            name = f"{classes[int(line['label'])]}, {'recovered' if recovered else 'true'}"
            x, y = [value for value, _ in bins], [means["share"] for _, means in bins]
            lines.append(Series(name, x, y, twin=recovered))
        y_range = (0, max(share or 0 for line in lines for share in line.y))
        note = "The share of each class's rows."
        charts.append(line_chart(key["column"], lines, x_label="", note=note, y_range=y_range))
    return charts


def _grouped(rows: Iterable[Row], *names: str) -> list[tuple[dict[str, Any], list[Row]]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[name] for name in names)].append(row)
    return [(dict(zip(names, key, strict=True)), members) for key, members in groups.items()]


def _means(rows: Sequence[Row], names: Iterable[str]) -> dict[str, Any]:
    means = {}
    for name in names:
        estimate = Estimate.of(number(row[name]) for row in rows)
        means[name] = estimate.mean if estimate else None
        means[f"{name}_interval"] = estimate.interval if estimate else None
    return means
