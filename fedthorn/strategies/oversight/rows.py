"""A round's outcome as the rows of a strategy's `rounds.csv` and `clients.csv`."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from fedthorn.aggregation.aggregator import Outcome
from fedthorn.strategies.oversight.sites import Sites


def of_round(round: int, outcome: Outcome, enforced: bool) -> dict[str, Any]:
    return {
        "round": round,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "enforced": int(enforced),
        "clients": len(outcome.decisions),
        "flagged": sum(bool(each.flagged) for each in outcome.decisions),
        "dropped": sum(each.dropped for each in outcome.decisions),
        "failure": outcome.failure,
        "defense_seconds": outcome.seconds,
    }


def of_clients(
    round: int, outcome: Outcome, sites: Sites, claimed: Mapping[int, float]
) -> list[dict[str, Any]]:
    """`fedavg_weight` is a client's share of the `claimed` sample counts."""
    total = sum(claimed.values())
    vouched = sites.vouched(each.client for each in outcome.decisions)
    return [
        {
            "round": round,
            "client": each.client,
            "site": sites.name(each.client),
            "named_itself": int(sites.named_itself(each.client)),
            "claimed_rows": claimed.get(each.client),
            "vouched_rows": vouched.get(each.client),
            "weight": each.weight,
            "fedavg_weight": claimed[each.client] / total if each.client in claimed else None,
            "score": each.score,
            "flagged": None if each.flagged is None else int(each.flagged),
            "dropped": int(each.dropped),
            "reason": each.reason,
        }
        for each in sorted(outcome.decisions, key=lambda each: each.client)
    ]
