"""The report of a leakage study: the thesis's figure, an unadapted TabLeak and our attacker."""

from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from fedthorn.report.drawing.charts import Bar, Series, bar_chart, line_chart
from fedthorn.report.drawing.pages import render
from fedthorn.runs.folder import OutputFolder, Row, grouped

OURS = "fedthorn"
NAMES = {OURS: "fedthorn", "tableak": "unadapted TabLeak"}
TRUE_ROWS = "true rows"
RATES = ("accuracy", "precision", "recall", "specificity", "f1")
COUNTS = ("true_negatives", "false_positives", "false_negatives", "true_positives")


def page(folder: OutputFolder) -> str:
    summary, found = folder.summary, folder.figures(dict)
    if not found["points"]:
        return render("unfinished.html", folder=folder)
    sections = []
    for key, points in grouped(found["points"], "dataset"):
        name = key["dataset"]
        models, distances, shares = (
            [row for row in found[part] if row["dataset"] == name]
            for part in ("models", "distances", "distributions")
        )
        panels = [lines for _, lines in grouped(points, "setting")]
        charts = [chart for each in panels for chart in _charts(each, summary["x_label"])]
        if members := [row for row in found.get("membership", []) if row["dataset"] == name]:
            charts.append(_membership(members, summary["x_label"]))
        sections.append(
            {
                "name": name,
                "charts": charts,
                "points": [
                    {p["attacker"]: p for p in at} for _, at in grouped(points, "setting", "x")
                ],
                "models": models,
                "thesis_models": summary["thesis_models"][name],
                "classes": summary["classes"][name],
                "distances": {
                    at["column"]: {row["source"]: row["distance"] for row in rows}
                    for at, rows in grouped(distances, "column")
                },
                "distributions": _distributions(shares, summary["classes"][name]),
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

    control = Series("control", x, [_control(at) for _, at in grouped(points, "x")], reference=True)
    cells = [*measured("cell_accuracy"), Series("the thesis", x, thesis), control]
    axes: dict[str, Any] = {"x_label": x_label, "log_x": True, "y_range": (0, 1)}
    return [
        line_chart(f"Cells recovered: {setting}", cells, **axes),
        line_chart(f"Whole rows recovered: {setting}", measured("exact_rows"), **axes),
    ]


def _membership(points: Sequence[Row], x_label: str) -> Markup:
    lines = [
        Series(
            key["setting"],
            [point["x"] for point in own],
            [point["membership_tpr"] for point in own],
            [point["membership_tpr_interval"] for point in own],
        )
        for key, own in grouped(points, "setting")
    ]
    note = "With 1% of non-members wrongly named, so guessing finds 1%."
    return line_chart(
        "Members found", lines, x_label=x_label, log_x=True, y_range=(0, 1), note=note
    )


def _control(points: Sequence[Row]) -> float | None:
    return max((p["control_accuracy"] for p in points if p["control_accuracy"]), default=None)


def _distributions(shares: Sequence[Row], classes: Sequence[str]) -> list[Markup]:
    charts = []
    for key, rows in grouped((r for r in shares if r["source"] in (TRUE_ROWS, OURS)), "column"):
        lines = []
        for line, own in grouped(sorted(rows, key=lambda row: row["label"]), "label", "source"):
            recovered = line["source"] == OURS
            name = f"{classes[int(line['label'])]}, {'recovered' if recovered else 'true'}"
            x, y = [row["value"] for row in own], [row["share"] for row in own]
            lines.append(Series(name, x, y, twin=recovered))
        y_range = (0, max(share or 0 for line in lines for share in line.y))
        note = "The share of each class's rows."
        charts.append(line_chart(key["column"], lines, x_label="", note=note, y_range=y_range))
    return charts
