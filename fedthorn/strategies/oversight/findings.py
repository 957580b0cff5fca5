"""Sums up a strategy's decisions by site, and picks the sites that need a look."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from fedthorn.runs.folder import OutputFolder, Row, grouped, number

OFTEN = 0.2
"""The share of its rounds in which a site may be flagged or dropped before it needs a look."""
STREAK = 3
"""Flags in a row, after which it needs one however long the run."""
MUTED = 0.5
"""The share of the weight that FedAvg would give it, under which a site needs a look."""


def by_site(folder: OutputFolder) -> list[dict[str, Any]]:
    """A row for each node that was ever asked to train, the most troubled first."""
    sites = [_site(rows) for _, rows in grouped(folder.rows("clients"), "client")]
    return sorted(sites, key=lambda site: (not site["finding"], -_trouble(site), site["site"]))


def _site(rows: Sequence[Row]) -> dict[str, Any]:
    named = next((row for row in reversed(rows) if row["site"]), rows[-1])
    flagged, dropped = (
        [row for row in rows if row[fate] == "1"] for fate in ("flagged", "dropped")
    )
    noted = flagged or dropped
    weighed = [row for row in rows if row["weight"] and row["fedavg_weight"]]
    site = {
        "client": named["client"],
        "site": named["site"],
        "named_itself": int(named["named_itself"]),
        "rounds": len(rows),
        "flagged": len(flagged),
        "dropped": len(dropped),
        "weight": _mean(weighed, "weight"),
        "fedavg_weight": _mean(weighed, "fedavg_weight"),
        "score": _mean(rows, "score"),
        "first_noted": int(noted[0]["round"]) if noted else None,
        "last_noted": int(noted[-1]["round"]) if noted else None,
        "flagged_because": flagged[-1]["reason"] if flagged else "",
        "dropped_because": dropped[-1]["reason"] if dropped else "",
    }
    return site | {"finding": _finding(site, rows)}


def _finding(site: Row, rows: Sequence[Row]) -> str:
    """Why a site needs a look, or "" if it does not."""
    flags = "".join(row["flagged"] for row in rows)
    lately = "1" in (rows[-1]["flagged"], rows[-1]["dropped"])
    if _trouble(site) >= OFTEN or lately or "1" * STREAK in flags:
        return "flagged" if site["flagged"] else "dropped"
    if site["weight"] is not None and site["weight"] < MUTED * site["fedavg_weight"]:
        return "muted"
    return ""


def _trouble(site: Row) -> float:
    return float((site["flagged"] + site["dropped"]) / site["rounds"])


def _mean(rows: Sequence[Row], column: str) -> float | None:
    values = [value for row in rows if (value := number(row[column])) is not None]
    return fmean(values) if values else None
