"""The report of one run."""

from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

from fedthorn.errors import require
from fedthorn.report.clients import STATES, client_map
from fedthorn.report.drawing.axes import Axis
from fedthorn.report.drawing.charts import Series, line_chart
from fedthorn.report.drawing.pages import render
from fedthorn.runs import run_files
from fedthorn.runs.folder import OutputFolder, Row, number

MOST_LISTED = 300
"""The table lists this many of the most flagged clients. The rest are in `clients.csv`."""


def page(folder: OutputFolder) -> str:
    rounds, stored = run_files.table(folder, "rounds"), run_files.summary(folder)
    require(
        not folder.finished or stored.get("rounds") in (len(rounds), None),
        f"{folder.table('rounds')} has {len(rounds)} rounds, and summary.json has "
        f"{stored.get('rounds')}: restore the one that was edited",
    )
    accuracy, error = (
        [float(row[name]) for row in rounds if row.get(name)]
        for name in ("accuracy", "relative_error")
    )
    # A run that is still going has no scores in its summary yet.
    summary = {
        **dict.fromkeys(run_files.SUMMARY_NUMBERS),
        "accuracy": accuracy[-1] if accuracy else None,
        "relative_error": error[-1] if error else None,
        **stored,
        "rounds": len(rounds),
    }
    chart = client_map(run_files.table(folder, "clients"))
    noted = [client for client in chart.clients if client.last_reason] if chart else []
    noted.sort(key=lambda client: -(client.flagged + client.dropped) / client.sampled)
    return render(
        "run.html",
        folder=folder,
        settings=folder.settings,
        summary=summary,
        best=max(accuracy, default=None),
        failures=[row for row in rounds if row["failure"]],
        charts=_charts(rounds, folder.settings),
        map=chart,
        round_axis=_round_axis(chart.rounds if chart else 1),
        states=STATES,
        noted=noted,
        most_listed=MOST_LISTED,
    )


def _charts(rounds: Sequence[Row], settings: Mapping[str, Any]) -> list[Markup]:
    x = [int(row["round"]) for row in rounds]

    def series(name: str, column: str, twin: bool = False) -> Series:
        return Series(name, x, [number(row.get(column)) for row in rounds], twin=twin)

    def chart(title: str, note: str, *lines: Series) -> Markup:
        return line_chart(title, lines, x_label="round", note=note, y_range=(0, 1))

    accuracy = chart(
        "Accuracy",
        "The global model on the test set.",
        series("accuracy", "accuracy"),
        series("balanced accuracy", "balanced_accuracy", twin=True),
        series("backdoor success", "backdoor_success"),
        series("worst class's recall", "worst_recall"),
    ) or line_chart(
        "Relative error",
        [series("relative error", "relative_error")],
        x_label="round",
        note="The global model on the test set. Always predicting the mean scores 1.",
        percent=False,
    )
    detection = chart(
        "Detection",
        "The share of updates that were flagged.",
        series("attackers (TPR)", "tpr"),
        series("honest clients (FPR)", "fpr"),
    )
    weight = series("share of the weight", "attacker_weight")
    if not settings["malicious"] or all(share is None for share in weight.y):
        return [accuracy, detection]
    by_number = [settings["malicious"] / settings["clients"]] * len(x)
    influence = chart(
        "The attackers' weight",
        "Their part in each round's aggregate.",
        weight,
        Series("share of the clients", x, by_number, reference=True),
    )
    return [accuracy, detection, influence]


def _round_axis(rounds: int) -> Axis:
    """Ticks at the middle of the map's columns."""
    return Axis(0.5, rounds + 0.5, Axis.along(range(1, rounds + 1)).ticks)
