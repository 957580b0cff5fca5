"""The report of a privacy audit, for a reader who has never heard of a gradient."""

from collections.abc import Sequence

from markupsafe import Markup

from fedthorn.report import audit_answers
from fedthorn.report.audit_answers import QUESTIONS, VERDICTS, headline
from fedthorn.report.drawing.charts import Bar, Series, bar_chart, line_chart
from fedthorn.report.drawing.pages import render
from fedthorn.runs.folder import OutputFolder, Row

__all__ = ["VERDICTS", "flags", "headline", "page"]

PROTECTIONS = ("noise", "top-k", "quantize-bits", "epsilon", "momentum", "weight-decay")
"""Settings that the stated training names only if they are on."""


def flags(changes: Row) -> str:
    return " ".join(f"--{name} {value}" for name, value in changes.items())


def page(folder: OutputFolder) -> str:
    summary = folder.summary
    if "verdict" not in summary:
        return render("unfinished.html", folder=folder)
    findings, advice = summary["findings"], summary["recommended"]
    budgets = sorted(
        (each for each in findings if each.get("allowed_tpr")), key=lambda f: f["epsilon"]
    )
    return render(
        "audit.html",
        folder=folder,
        settings=folder.settings,
        summary=summary,
        headline=headline(summary),
        verdicts=VERDICTS,
        questions=QUESTIONS,
        answers=audit_answers.answers,
        explanation=audit_answers.explanation,
        stated=audit_answers.stated(summary),
        best=next((each for each in findings if advice and each["name"] == advice["name"]), None),
        flags=flags,
        protections=PROTECTIONS,
        metric="R²" if summary.get("metric") == "r2" else "accuracy",
        left_out=[each["name"] for each in summary["columns"] if each["kind"] == "left out"],
        exposure=_exposure(summary["columns"]),
        inferred=_inferred(audit_answers.stated(summary)),
        budgets=budgets,
        budget_charts=_budget_charts(budgets, summary),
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


def _inferred(findings: Sequence[Row]) -> list[Markup]:
    charts = []
    for finding in findings:
        columns = audit_answers.answers(finding)["attribute"].get("columns", ())
        bars = [
            Bar(c["column"], c["share"], (c["high"] - c["low"]) / 2, c["control"]) for c in columns
        ]
        note = "One column of a known member, inferred from all rounds. The tick is imputation."
        title = f"Inferred: {finding['title'].lower()}"
        charts += [bar_chart(title, bars, note=note)] if bars else []
    return charts


def _budget_charts(budgets: Sequence[Row], summary: Row) -> list[Markup]:
    if len(budgets) < 2:
        return []
    names = [f"{each['epsilon']:.2g}" for each in budgets]

    def line(name: str, key: str, reference: bool = False) -> Series:
        return Series(name, names, [each[key] for each in budgets], reference=reference)

    floor = Series(
        "one answer for everyone", names, [summary["majority_rate"]] * len(names), reference=True
    )
    found = [
        line("members found", "membership_tpr"),
        line("control", "membership_control_tpr", True),
    ]
    return [
        line_chart("What the model keeps", [line("the model", "accuracy"), floor], x_label="ε"),
        line_chart("What the server finds", found, x_label="ε"),
    ]
