"""The report of one run."""

from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

from fedthorn.report.clients import STATES, client_map
from fedthorn.report.drawing.axes import Axis
from fedthorn.report.drawing.charts import Series, line_chart
from fedthorn.report.drawing.pages import render
from fedthorn.runs.folder import OutputFolder, Row, number

MOST_LISTED = 300
"""The table lists this many of the most flagged clients. The rest are in `clients.csv`."""
SCORES = ("accuracy", "settled_accuracy", "backdoor_success", "fpr", "tpr", "attacker_weight")


def page(folder: OutputFolder) -> str:
    rounds = folder.rows("rounds")
    # A run that is still going has no scores in its summary yet.
    tested = [float(row["accuracy"]) for row in rounds if row["accuracy"]]
    summary = {**dict.fromkeys(SCORES), "accuracy": tested[-1] if tested else None}
    summary |= {"dropped": 0, "seconds": None, **folder.summary, "rounds": len(rounds)}
    chart = client_map(folder.rows("clients"))
    noted = [client for client in chart.clients if client.last_reason] if chart else []
    noted.sort(key=lambda client: -(client.flagged + client.dropped) / client.sampled)
    return render(
        "run.html",
        folder=folder,
        settings=folder.settings,
        summary=summary,
        best=max(tested, default=None),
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

    def series(name: str, column: str) -> Series:
        return Series(name, x, [number(row[column]) for row in rounds])

    def chart(title: str, note: str, *lines: Series) -> Markup:
        return line_chart(title, lines, x_label="round", note=note, y_range=(0, 1))

    accuracy = chart(
        "Accuracy",
        "The global model on the test set.",
        series("accuracy", "accuracy"),
        series("backdoor success", "backdoor_success"),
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
