"""Which of a table's rows play which part in an audit."""

from dataclasses import dataclass

import numpy as np

from fedthorn.core.seeds import stream
from fedthorn.errors import require
from fedthorn.tables import Table
from fedthorn.tables.encodings import Integers

MOST_HELD_OUT = 10_000
LEAST_SPARE_SHARE, ENOUGH_SPARE_ROWS = 0.3, 4000
"""The audited site leaves this share of the table, or this many rows, for the other parts."""


@dataclass(frozen=True, eq=False)
class Cohorts:
    """No person is in two of `members`, `held_out` and `public`.

    Attributes:
        members: The audited site's rows.
        held_out: Rows that nobody trains on: the non-members, and the test of accuracy.
        public: Rows that the attacker has. The other sites draw theirs from these.
        others: The other sites' rows.
    """

    members: Table
    held_out: Table
    public: Table
    others: tuple[Table, ...] = ()

    def counts(self) -> dict[str, int | None]:
        persons = self.members.persons
        return {
            "members": len(self.members),
            "persons": None if persons is None else len(np.unique(persons)),
            "held_out": len(self.held_out),
            "public": len(self.public),
            "other_sites": len(self.others),
            "other_site_rows": len(self.others[0]) if self.others else None,
        }


def most_site_rows(rows: int) -> int:
    return rows - min(round(LEAST_SPARE_SHARE * rows), ENOUGH_SPARE_ROWS)


def split(table: Table, site_rows: int, sites: int, seed: int) -> Cohorts:
    """Draw whole persons for each part. Other sites are as large as the first, if rows allow."""
    persons = np.arange(len(table)) if table.persons is None else table.persons
    turns = stream(seed, "split").permutation(persons.max() + 1)[persons]
    order = np.argsort(turns, kind="stable")
    ends = np.append(np.flatnonzero(np.diff(turns[order])) + 1, len(order))
    members = _nearest(ends, site_rows)
    held_out = _nearest(ends, members + min((len(table) - members) // 2, MOST_HELD_OUT))
    each = min(members, (len(table) - held_out) // (sites - 1))
    require(
        members < held_out and each > 1,
        f"the table's rows or persons are too few for {sites} sites and for non-members: "
        "lower --site-rows or --sites",
    )
    public = order[held_out : held_out + max(each * (sites - 1), MOST_HELD_OUT)]
    return Cohorts(
        table.take(order[:members]),
        table.take(order[members:held_out]),
        table.take(public),
        tuple(table.take(public[site * each :][:each]) for site in range(sites - 1)),
    )


def _nearest(ends: Integers, wanted: int) -> int:
    return int(ends[np.abs(ends - wanted).argmin()])
