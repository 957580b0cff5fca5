"""A run's tables and summary, checked: a spreadsheet or an editor may have saved them since."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from fedthorn.errors import FedthornError, require
from fedthorn.runs.folder import FINISHED, OutputFolder

STATUSES = ("running", "failed", *FINISHED)
SUMMARY_NUMBERS = (
    *("rounds", "accuracy", "settled_accuracy", "balanced_accuracy", "worst_recall"),
    *("relative_error", "backdoor_success", "fpr", "tpr", "attacker_weight", "dropped"),
    *("seconds", "defense_seconds"),
)


def _whole(cell: str) -> str:
    """pandas writes 1 as 1.0 in a column that has empty cells."""
    if cell.isdigit():
        return cell
    if (value := Decimal(cell)) % 1:
        raise ValueError(cell)
    return str(int(value))


def _real(cell: str) -> str:
    if not math.isfinite(float(cell)):
        raise ValueError(cell)
    return cell


COUNTS = ("honest_judged", "honest_flagged", "attackers_judged", "attackers_flagged", "dropped")
RATES = ("accuracy", "backdoor_success", "fpr", "tpr", "attacker_weight")
COLUMNS: dict[str, dict[str, Callable[[str], str]]] = {
    "rounds": {
        **dict.fromkeys(("round", *COUNTS), _whole),
        **dict.fromkeys((*RATES, "defense_seconds", "seconds"), _real),
        "failure": str,
    },
    "clients": {
        **dict.fromkeys(("round", "client", "malicious", "attacking", "flagged"), _whole),
        "dropped": _whole,
        "weight": _real,
        "reason": str,
    },
}
"""The columns that every release has written."""


def table(folder: OutputFolder, name: str) -> list[dict[str, str]]:
    """The rows of `rounds` or `clients`, in order of round, with numbers as a run spells them."""
    path, rows = folder.table(name), folder.rows(name)
    header = [column.strip().lower() for column in rows[0]] if rows else []
    rows = [dict(zip(header, row.values(), strict=True)) for row in rows]
    for column, spell in COLUMNS[name].items() if rows else ():
        require(
            column in rows[0],
            f"{path} has no column {column}: restore it, or save it with commas between cells",
        )
        for place, row in enumerate(rows, 1):
            cell = row[column].strip()
            try:
                row[column] = spell(cell) if cell or column in ("round", "client") else ""
            except (ArithmeticError, ValueError):
                raise FedthornError(
                    f"row {place} of {path} has {cell!r} for {column}: write a plain number, "
                    "or restore the file"
                ) from None
    return sorted(rows, key=lambda row: int(row["round"]))


def summary(folder: OutputFolder) -> dict[str, Any]:
    content, path = folder.summary, folder.path / "summary.json"
    require(
        content["status"] in STATUSES,
        f"{path} has the status {content['status']!r}, which no run has: restore the file",
    )
    for name in SUMMARY_NUMBERS:
        value = content.get(name)
        require(
            value is None or (type(value) in (int, float) and math.isfinite(value)),
            f"{path} has {value!r} for {name}: write a number, or restore the file",
        )
    return content
