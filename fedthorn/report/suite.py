"""The page of a suite: each defence's verdicts, and then its scenarios one by one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from fedthorn.report.drawing.pages import MISSING, plural, render
from fedthorn.report.drawing.table_files import write_tables
from fedthorn.report.drawing.tables import Entry, Table
from fedthorn.runs.folder import OutputFolder, Row

PARTS = {"tuning": "Tuning scenarios", "held-out": "Held-out scenarios"}
FAILED = 0.6
"""The shade of a cell that is past its limit."""
COLUMNS = {
    False: {
        "fedavg": "FedAvg",
        "score": "Score",
        "harm": "Loss",
        "worst_recall": "Worst class's recall",
        "false_flags": "False flags",
        "unexplained": "Low weights with no reason",
    },
    True: {
        "fedavg": "FedAvg",
        "oracle": "Oracle",
        "score": "Score",
        "under_fedavg": "Under FedAvg",
        "under_oracle": "Under the oracle",
        "backdoor_excess": "Backdoor over FedAvg's",
        "missed": "Costly fault unflagged",
        "fpr": "Honest flagged",
        "unexplained": "Low weights with no reason",
    },
}
"""By whether the scenarios have a fault."""


def page(folder: OutputFolder) -> str:
    """The page. The files in `tables/`, which it links to, are written with it."""
    summary = folder.summary
    verdicts = verdict_tables(summary)
    comparisons = _grouped(summary.get("comparisons", []), lambda row: row["defense"])
    details = {
        defense: _scenario_tables(place, rows)
        for place, (defense, rows) in enumerate(comparisons.items(), 1)
    }
    write_tables(folder.path / "tables", chain(verdicts, *details.values()))
    return render(
        "suite.html",
        folder=folder,
        summary=summary,
        judged=_grouped(summary.get("verdicts", []), lambda row: row["defense"]),
        verdicts=verdicts,
        details=details,
        refusals=_grouped(summary.get("refusals", []), lambda row: row["defense"]),
    )


def verdict_tables(summary: Row) -> list[Table]:
    """For each part of the suite, criteria by defences."""
    tables = []
    for part, title in PARTS.items():
        verdicts = [row for row in summary.get("verdicts", []) if row["part"] == part]
        if not verdicts:
            continue
        defenses = list(dict.fromkeys(row["defense"] for row in verdicts))
        played = {row["scenario"] for row in summary["comparisons"] if row["part"] == part}
        rows = []
        for criterion, found in _grouped(verdicts, lambda row: row["criterion"]).items():
            cells = {row["defense"]: _verdict(row) for row in found}
            limit = Entry(_figure(found[0]["limit"]))
            rows.append([Entry(criterion), limit, *(cells.get(each, Entry()) for each in defenses)])
        note = f"{plural(len(played), 'scenario')}. A figure past its limit names the worst."
        tables.append(Table(part, title, note, ["Criterion", "At most", *defenses], rows))
    return tables


def _verdict(row: Row) -> Entry:
    if row["met"]:
        return Entry(_figure(row["value"]))
    return Entry(_figure(row["value"]), harm=FAILED, note=f"fails: {row['worst']}")


def _scenario_tables(place: int, comparisons: Sequence[Row]) -> list[Table]:
    tables = []
    for part, title in PARTS.items():
        for fault, columns in COLUMNS.items():
            chosen = [row for row in comparisons if (row["part"], row["fault"]) == (part, fault)]
            if not chosen:
                continue
            filled = [name for name in columns if any(row[name] is not None for row in chosen)]
            shown = filled or ["score"]
            kind = "with a fault" if fault else "with no fault"
            tables.append(
                Table(
                    f"defense-{place}-{part}-{'faulty' if fault else 'clean'}",
                    f"{title} {kind}",
                    "Means over seeds. A shaded figure is past its limit.",
                    ["Scenario", *(columns[name] for name in shown)],
                    [_scenario_row(row, shown) for row in chosen],
                )
            )
    return tables


def _scenario_row(row: Row, columns: Sequence[str]) -> list[Entry]:
    fails = row["fails"].split()
    cells = [Entry(_figure(row[name]), harm=FAILED if name in fails else None) for name in columns]
    return [Entry(row["scenario"], note="refused" if row["refused"] else ""), *cells]


def _figure(value: float | None) -> str:
    """A count as it is, and a share in points."""
    if value is None:
        return MISSING
    return str(value) if isinstance(value, int) else f"{100 * value:z.1f}"


def _grouped(rows: Iterable[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups
