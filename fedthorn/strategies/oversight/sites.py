"""What is known of the site behind each node: its name, and how many rows it has."""

from collections.abc import Collection, Iterable, Mapping
from logging import getLogger
from numbers import Integral, Real
from typing import Any

from flwr.app import ConfigRecord, RecordDict

from fedthorn.aggregation.screening import count_fault
from fedthorn.errors import require
from fedthorn.strategies.replies.records import records_of

logger = getLogger("flwr.fedthorn")

NAME_KEYS = ("site", "site-name", "site_name")
"""The entries of a reply's ConfigRecord in which a site may say who it is."""
LONGEST_NAME = 80


class Sites:
    """Names come from the operator, else from the node's registration, else from its replies.

    What a node says of itself is only ever a label. It gets no vouched count by it.

    Args:
        names: a name for each node id.
        sizes: the true row count for each node id, or for each name of the first two kinds.
    """

    def __init__(
        self, names: Mapping[Any, str] | None = None, sizes: Mapping[Any, float] | None = None
    ) -> None:
        for keyword, given in (("names", names), ("sizes", sizes)):
            require(
                given is None or isinstance(given, Mapping),
                f"{keyword} must be a dict with an entry for each node, not {type(given).__name__}",
            )
        self._names = {_key(node): str(name) for node, name in (names or {}).items()}
        self._sizes = {_key(site): _rows(site, rows) for site, rows in (sizes or {}).items()}
        self._registered: dict[int, str] = {}
        self._claimed: dict[int, str] = {}

    @property
    def vouches(self) -> bool:
        return bool(self._sizes)

    def register(self, names: Mapping[int, str]) -> None:
        """Take the names that the server's own records give to connected nodes, "" if none."""
        self._registered |= names

    def listen(self, contents: Mapping[int, RecordDict]) -> None:
        """Take the first name that each node gives itself."""
        for node, content in contents.items():
            configs = records_of(content, ConfigRecord)
            said = (each.get(key) for each in configs for key in NAME_KEYS)
            if name := next((text for text in said if isinstance(text, str) and text), None):
                self._claimed.setdefault(node, name[:LONGEST_NAME])

    def name(self, node: int) -> str:
        """The site's name, or "" if it has none."""
        name = self._trusted_name(node) or self._claimed.get(node, "")
        return "".join(letter if letter.isprintable() else " " for letter in name).strip()

    def named_itself(self, node: int) -> bool:
        return node in self._claimed and not self._trusted_name(node)

    def label(self, node: int) -> str:
        return f"node {node} ({name})" if (name := self.name(node)) else f"node {node}"

    def vouched(self, nodes: Iterable[int]) -> dict[int, float]:
        """The row counts that the operator gave for any of these nodes."""
        found = (
            (n, self._sizes.get(str(n), self._sizes.get(self._trusted_name(n)))) for n in nodes
        )
        return {node: rows for node, rows in found if rows is not None}

    def credible(self, claims: Mapping[int, float]) -> dict[int, float]:
        """The claims, as of rows to evaluate on, that are within the operator's counts."""
        return {n: claims[n] for n, rows in self.vouched(claims).items() if 0 < claims[n] <= rows}

    def check(self, nodes: Collection[int]) -> None:
        """Refuse sizes that fit none of these nodes or the registered ones, and warn of a few."""
        known = {*nodes, *self._registered}
        strangers = self._sizes.keys() - {*map(str, known), *map(self._trusted_name, known)}
        if strangers:
            cause = (
                f"sizes has counts for {', '.join(sorted(strangers))}, but no node has such an id "
                "or name so far: take the ids from grid.get_node_ids(), not from partition ids"
            )
            require(len(strangers) < len(self._sizes), cause)
            logger.warning(cause)

    def _trusted_name(self, node: int) -> str:
        registered = self._registered.get(node, "")
        return self._names.get(str(node)) or self._names.get(registered) or registered


def _key(site: object) -> str:
    """Ids are kept as text, which is what they are in a JSON or TOML file."""
    require(
        isinstance(site, Integral) or (isinstance(site, str) and site),
        f"a site is given by its node id or its name, not by {site!r}",
    )
    return str(site)


def _rows(site: object, rows: Any) -> float:
    require(
        isinstance(rows, Real) and not count_fault(float(rows)),
        f"sizes must give each site a positive number of rows, but {site!r} has {rows!r}",
    )
    return float(rows)
