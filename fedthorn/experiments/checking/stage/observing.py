"""A project's metrics, from its strategy's results or else from its clients' replies."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message
from flwr.server import History
from flwr.serverapp.strategy import Result

from fedthorn.experiments.checking.plays import Curve
from fedthorn.experiments.checking.stage.rounds import COUNT_KEYS
from fedthorn.strategies.replies.arrays import BadReply, decode

Point = tuple[str, int, Any]
"""A metric's `SOURCE:NAME`, a round and a value."""


def curves(results: Sequence[Result | History]) -> dict[str, Curve]:
    """Where a ServerApp starts a strategy several times, the rounds count on."""
    found: dict[str, Curve] = defaultdict(dict)
    played = 0
    for result in results:
        points = list(_of_result(result) if isinstance(result, Result) else _of_history(result))
        for key, round, value in points:
            if _is_number(value):
                found[key][played + round] = _finite(float(value))
        played += max((round for _, round, _ in points), default=0)
    return found


def means(replies: Iterable[Message]) -> dict[str, float | None]:
    """Each number that the replies report, weighted by their sample counts as FedAvg does."""
    sums: dict[str, float] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    for content in (reply.content for reply in replies if reply.has_content()):
        older = [each for name, each in content.config_records.items() if name.endswith(".metrics")]
        homes: list[Mapping[str, Any]] = [*content.metric_records.values(), *older]
        numbers = {key: value for home in homes for key, value in home.items() if _is_number(value)}
        count = next((numbers.pop(key) for key in COUNT_KEYS if key in numbers), 1)
        for name, value in numbers.items():
            sums[name] += count * value
            counts[name] += count
    return {name: _finite(sums[name] / counts[name]) for name in sums if counts[name]}


def all_finite(models: Iterable[ArrayRecord]) -> bool:
    try:
        return all(np.isfinite(decode(each)).all() for m in models for each in m.values())
    except BadReply:  # not numbers, so nothing to overflow
        return True


def _of_result(result: Result) -> Iterator[Point]:
    sources = {
        "server": result.evaluate_metrics_serverapp,
        "evaluate": result.evaluate_metrics_clientapp,
        "train": result.train_metrics_clientapp,
    }
    for source, rounds in sources.items():
        for round, metrics in rounds.items():
            yield from ((f"{source}:{name}", round, value) for name, value in metrics.items())


def _of_history(history: History) -> Iterator[Point]:
    sources: dict[str, Mapping[str, Sequence[tuple[int, Any]]]] = {
        "server": {"loss": history.losses_centralized, **history.metrics_centralized},
        "evaluate": {"loss": history.losses_distributed, **history.metrics_distributed},
        "train": history.metrics_distributed_fit,
    }
    for source, metrics in sources.items():
        for name, points in metrics.items():
            yield from ((f"{source}:{name}", round, value) for round, value in points)


def _is_number(value: Any) -> bool:
    """The older API lets a tensor of no dimensions through."""
    return isinstance(value, Real) or getattr(value, "ndim", None) == 0


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
