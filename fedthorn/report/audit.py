"""The report of a privacy audit, for a reader who has never heard of a gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

from fedthorn.report.drawing.axes import Axis
from fedthorn.report.drawing.charts import Bar, bar_chart
from fedthorn.report.drawing.pages import render
from fedthorn.runs.folder import OutputFolder, Row

CROWDED = (9.0, 9.0)
"""Two points nearer than this, in hundredths of the chart, would have labels that overlap."""
TRAINING = ("batch-size", "local-steps", "local-epochs", "optimizer", "learning-rate", "model")
"""The settings that a verdict depends on most, which a reader may have left at their defaults."""


@dataclass(frozen=True)
class Wording:
    short: str
    tone: str
    headline: str


VERDICTS = {
    "exposed": Wording("Records exposed", "bad", "The server could read {share} of these records"),
    "partly-exposed": Wording("Partly exposed", "warn", "The server could read part of this data"),
    "attack-failed": Wording(
        "This attack failed", "", "This attack failed, but nothing guarantees that others would"
    ),
    "guaranteed": Wording(
        "Guarantee", "good", "The attack failed, and DP-SGD limits what any other could learn"
    ),
    "inconclusive": Wording(
        "Inconclusive", "warn", "Inconclusive: this audit says nothing about privacy"
    ),
    "not-tried": Wording("Not tried", "", ""),
}


def headline(summary: Row) -> str:
    """The verdict on the stated training, in one sentence."""
    share = summary["exact_rows"] or 0
    # Rounding must not turn nearly all into all.
    rounded = "100%" if share == 1 else f"{min(share, 0.99):.0%}"
    return VERDICTS[summary["verdict"]].headline.format(share=rounded)


def flags(changes: Row) -> str:
    return " ".join(f"--{name} {value}" for name, value in changes.items())


def page(folder: OutputFolder) -> str:
    summary = folder.summary
    if "verdict" not in summary:
        return render("unfinished.html", folder=folder)
    findings, advice = summary["findings"], summary["recommended"]
    return render(
        "audit.html",
        folder=folder,
        settings=folder.settings,
        summary=summary,
        headline=headline(summary),
        verdicts=VERDICTS,
        stated=findings[0],
        best=next((each for each in findings if advice and each["name"] == advice["name"]), None),
        flags=flags,
        training=TRAINING,
        left_out=[each["name"] for each in summary["columns"] if each["kind"] == "left out"],
        exposure=_exposure(summary["columns"]),
        tradeoff=_tradeoff(findings, summary["majority_rate"]),
    )


def _exposure(columns: Sequence[Row]) -> Markup:
    scored = sorted((c for c in columns if c["excess"] is not None), key=lambda c: -c["excess"])
    bars = [
        Bar(f"{c['name']} ({100 * c['excess']:+.0f})", c["recovered"], c["interval"], c["control"])
        for c in scored
    ]
    note = (
        "The bar is the share of a column's values that the attack got right. The orange tick is "
        "what guessing gets. In brackets is the gap between them, in points: that is what leaked."
    )
    return bar_chart("Values recovered, by column", bars, note=note) if bars else Markup()


def _tradeoff(findings: Sequence[Row], majority: float) -> dict[str, Any] | None:
    """Each setting as a numbered point: accuracy across, leakage up."""
    measured = {
        number: finding
        for number, finding in enumerate(findings, start=1)
        if finding["accuracy"] is not None and finding["excess"] is not None
    }
    if not measured:
        return None
    across = Axis.around([majority, *(each["accuracy"] for each in measured.values())], True)
    up = Axis.around([0.0, 0.01, *(each["excess"] for each in measured.values())], True)
    points: list[dict[str, Any]] = []
    for number, finding in measured.items():
        left, bottom = across.place(finding["accuracy"]), up.place(finding["excess"])
        label = bottom
        while any(
            abs(left - other["left"]) < CROWDED[0] and abs(label - other["label"]) < CROWDED[1]
            for other in points
        ):
            label += CROWDED[1] / 3
        place = {"left": left, "bottom": bottom, "label": label}
        points.append({"number": number, "finding": finding, **place})
    return {"x": across, "y": up, "points": points}
