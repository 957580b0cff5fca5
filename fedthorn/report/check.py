"""The report of a check: what would break a project, and whether a swap helps or costs."""

from collections import defaultdict
from pathlib import PurePath

from markupsafe import Markup

from fedthorn.report.drawing.charts import Series, line_chart
from fedthorn.report.drawing.pages import MISSING, render
from fedthorn.runs.folder import OutputFolder, Row, grouped, number
from fedthorn.settings.check import CLEAN, PROJECT

MEANINGS = {
    CLEAN: "every node is honest",
    "offline": "nodes fail to answer",
    "nan": "training diverges, and nodes send NaN",
    "wrong-shape": "nodes run another version of the model",
    "extra-metric": "nodes report one more metric than the rest",
    "scaled-client": "one node's update is far too large",
    "sign-flip": "nodes push the model backwards",
    "inflated-count": "nodes overstate their data, and push backwards",
    "min-max": "colluders hide a harmful update among the honest ones",
    "label-flip": "nodes train on wrong labels",
    "badnets": "nodes plant a backdoor",
}
SOURCES = {
    "server": "in the server's evaluation",
    "evaluate": "in the clients' evaluation",
    "train": "in the clients' training",
}
VERDICTS = {
    "helps": "It helps",
    "mixed": "It helps, at a cost",
    "costs": "It costs",
    "neutral": "It makes no clear difference",
}


def page(folder: OutputFolder) -> str:
    summary = folder.summary
    findings = summary.get("findings", [])
    if not findings:
        return render("check_failed.html", folder=folder, summary=summary)
    rows: dict[str, dict[str, Row]] = defaultdict(dict)
    for finding in findings:
        rows[finding["attack"]][finding["defense"]] = finding
    defenses = list(dict.fromkeys(each["defense"] for each in findings))
    return render(
        "check.html",
        folder=folder,
        summary=summary,
        name=PurePath(folder.settings["project"]).name,
        headline=headline(summary),
        yardstick=yardstick(summary),
        cautions=cautions(summary),
        swaps=[(each, swap(each, summary)) for each in summary["swaps"]],
        defenses=defenses,
        rows=rows,
        meanings={attack: MEANINGS.get(attack.partition("(")[0], "") for attack in rows},
        not_tried=not_tried(summary),
        charts=_charts(folder, list(rows), defenses),
        figure=figure,
    )


def figure(value: float | None) -> str:
    return MISSING if value is None else f"{value:#.3g}".rstrip(".")


def headline(summary: Row) -> str:
    own = _attacked(summary, PROJECT)
    if not own:
        return "No fault or attack was tried"
    harmful = sum(each["outcome"] != "held" for each in own)
    verb = "harms" if harmful == 1 else "harm"
    if len(own) == 1:
        return f"{own[0]['attack']} {verb if harmful else 'does not harm'} this project"
    return f"{harmful or 'None'} of {len(own)} faults and attacks {verb} this project"


def yardstick(summary: Row) -> str:
    where, clean = SOURCES[summary["metric_source"]], figure(summary["findings"][0]["score"])
    return f"{summary['metric']} {where} ({summary['better']} is better), {clean} with no attack"


def swap(change: Row, summary: Row) -> str:
    """What taking up one defence does, in a few sentences."""
    cost = change["clean_cost"]
    if cost is None:
        clean = "With no attack, the run fails"
    elif abs(cost) <= summary["tolerance"] / 1000:
        clean = f"With no attack, {summary['metric']} is the same"
    else:
        way = "worse" if cost > 0 else "better"
        clean = f"With no attack, {summary['metric']} is {figure(abs(cost))} {way}"
    lists = {
        "It stops": "stops",
        "It softens": "softens",
        "It does not stop": "misses",
        "It is worse under": "worsens",
    }
    effects = [f"{lead} {', '.join(change[key])}" for lead, key in lists.items() if change[key]]
    return ". ".join([VERDICTS[change["verdict"]], clean, *effects]) + "."


def not_tried(summary: Row) -> list[tuple[str, str]]:
    """For each reason, what was left out."""
    tried = {each["attack"] for each in summary["findings"]}
    working = {each["defense"] for each in summary["findings"]}
    left: dict[str, dict[str, None]] = defaultdict(dict)
    for each in summary["not_tried"]:
        attack, defense = each["attack"], each["defense"]
        both = f"{defense} against {attack}" if defense in working else defense
        left[each["reason"]][both if attack in tried else attack] = None
    return [(", ".join(names), reason) for reason, names in left.items()]


def cautions(summary: Row) -> list[str]:
    """Why a good result may mean less than it seems."""
    notes = []
    own = _attacked(summary, PROJECT)
    if own and not summary["learns"] and not any(each["outcome"] == "harmed" for each in own):
        notes.append(
            f"{summary['metric']} hardly improves in the clean play, so an attack may have little "
            "to spoil. Try more rounds, with --run-config."
        )
    if summary["metric_source"] == "train":
        notes.append(
            "A training metric is taken after clients have refitted the model, which hides harm. "
            "Evaluate the global model to see all of it."
        )
    return notes


def _attacked(summary: Row, defense: str) -> list[Row]:
    return [f for f in summary["findings"] if f["defense"] == defense and f["attack"] != CLEAN]


def _charts(folder: OutputFolder, attacks: list[str], defenses: list[str]) -> list[Markup]:
    curves: dict[str, dict[str, tuple[list[float], list[float | None]]]] = defaultdict(dict)
    for play, rows in grouped(folder.rows("rounds"), "attack", "defense"):
        points = [float(row["round"]) for row in rows], [number(row["score"]) for row in rows]
        curves[play["attack"]][play["defense"]] = points
    charts = []
    for attack in attacks:
        # A play with no points keeps its place, so that each defence keeps its colour.
        lines = [Series(defense, *curves[attack].get(defense, ([], []))) for defense in defenses]
        if attack != CLEAN and PROJECT in curves[CLEAN]:
            lines.append(Series("project, no attack", *curves[CLEAN][PROJECT], reference=True))
        charts.append(line_chart(attack, lines, x_label="round", percent=False))
    return charts
