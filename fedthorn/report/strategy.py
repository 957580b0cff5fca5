"""The report of a strategy in a user's own project: which sites need a look, and why."""

import math
from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from fedthorn.report.drawing.charts import Series, line_chart
from fedthorn.report.drawing.pages import render
from fedthorn.runs.folder import OutputFolder, Row, grouped, number

MOST_EXPLAINED, MOST_LISTED = 12, 200
"""The most troubled sites get a card, and more of them a line. All are in `sites.csv`."""
LATEST_ROUNDS = 60
MOST_CHARTS = 6
SOURCES = {
    "server": "on the server",
    "evaluate": "clients' evaluation",
    "train": "clients' training",
}
FATES = {"accepted": "#c9cfd8", "flagged": "#d92d3a", "dropped": "#1b2330"}
NUMBERS = ("weight", "fedavg_weight", "score")
COUNTS = ("rounds", "flagged", "dropped", "named_itself")


def page(folder: OutputFolder) -> str:
    rounds, clients = folder.rows("rounds"), folder.rows("clients")
    sites = [_site(row) for row in folder.rows("sites")]
    latest = [row["round"] for row in rounds[-LATEST_ROUNDS:]]
    shown = {*latest}
    return render(
        "strategy.html",
        folder=folder,
        summary=folder.summary,
        method=folder.settings["method"],
        rounds=rounds,
        watched=sum(row["enforced"] == "0" for row in rounds),
        failures=[row for row in rounds if row["failure"]],
        judges=any(row["flagged"] for row in clients),
        sites=sites,
        troubled=[site for site in sites if site["finding"]],
        latest=latest,
        cells={(r["client"], r["round"]): _cell(r) for r in clients if r["round"] in shown},
        fates=FATES,
        charts=_charts(folder.rows("metrics")),
        most_explained=MOST_EXPLAINED,
        most_listed=MOST_LISTED,
    )


def _site(row: Row) -> dict[str, Any]:
    typed = {name: number(row[name]) for name in NUMBERS} | {
        name: int(row[name]) for name in COUNTS
    }
    return {**row, **typed, "label": row["site"] or f"node {row['client']}"}


def _cell(row: Row) -> tuple[str, str]:
    """What became of a site in one round, and why."""
    fate = next((fate for fate in ("dropped", "flagged") if row[fate] == "1"), "accepted")
    return fate, row["reason"]


def _charts(metrics: Sequence[Row]) -> list[Markup]:
    """A chart for each of the project's own metrics, with a line for each place that gives it."""
    charts = []
    for key, rows in grouped(metrics, "metric")[:MOST_CHARTS]:
        lines = [
            Series(
                SOURCES[where["source"]],
                [int(row["round"]) for row in own],
                [y if math.isfinite(y := float(row["value"])) else None for row in own],
            )
            for where, own in grouped(rows, "source")
        ]
        note = SOURCES[rows[0]["source"]].capitalize() + "." if len(lines) == 1 else ""
        charts.append(line_chart(key["metric"], lines, x_label="round", note=note, percent=False))
    return charts
