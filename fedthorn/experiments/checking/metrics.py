"""Which of a project's metrics a check judges by, and which way is better."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fedthorn.errors import FedthornError, require
from fedthorn.experiments.checking.plays import SOURCES, Curve

ACCURACY = {"acc", "accuracy"}
HIGHER = {"auc", "auroc", "auprc", "bleu", "dice", "f1", "iou", "precision", "r2", "recall"}
LOWER = {"brier", "cer", "err", "error", "logloss", "loss", "mae", "mape", "mse", "nll"}
LOWER |= {"perplexity", "ppl", "rmse", "wer"}
WORD = re.compile(r"[A-Z]+\d*(?![a-z])|[A-Z]?[a-z]+\d*")


@dataclass(frozen=True)
class Metric:
    source: str
    name: str
    higher_is_better: bool

    @property
    def key(self) -> str:
        return f"{self.source}:{self.name}"

    def gain(self, start: float, end: float) -> float:
        return end - start if self.higher_is_better else start - end

    def counterpart(self, names: Iterable[str]) -> str | None:
        """The name that clients give this metric, as `eval_acc` for the server's `accuracy`."""
        kind = _kinds(self.name)
        alike = [name for name in names if name == self.name or kind & _kinds(name)]
        return min(alike, key=lambda name: (name != self.name, len(name)), default=None)


def choose(curves: Mapping[str, Curve], wanted: str | None, better: str | None) -> Metric:
    """The metric `NAME` or `SOURCE:NAME` of the clean play or, by default, the most telling."""
    require(
        curves,
        "the project reports no metric to judge by: return one from its ClientApp's evaluate, "
        "or give its strategy an evaluate_fn",
    )
    known = sorted((key.partition(":")[::2] for key in curves), key=_rank)
    if wanted:
        found = [(source, name) for source, name in known if wanted in (name, f"{source}:{name}")]
        found.sort(key=lambda each: SOURCES.index(each[0]))
    else:
        found = [each for each in known if _kinds(each[1]) or len(known) == 1]
    if not found:
        trouble = f"the project reports no metric {wanted!r}" if wanted else "name a --metric"
        raise FedthornError(f"{trouble}; it reports {', '.join(curves)}")
    source, name = found[0]
    values = list(curves[f"{source}:{name}"].values())
    require(values[-1] is not None, f"the project's {name} is not finite even with no attack")
    finite = [value for value in values if value is not None]
    return Metric(source, name, better == "higher" if better else _rises(name, finite))


def _rises(name: str, values: list[float]) -> bool:
    if kinds := _kinds(name):
        # A neg_log_loss is a loss upside down.
        return not kinds & LOWER or "neg" in _words(name)
    require(
        values[0] != values[-1],
        f"cannot tell which way {name} improves: add --better higher or --better lower",
    )
    return values[-1] > values[0]


def _rank(metric: tuple[str, str]) -> tuple[object, ...]:
    source, name = metric
    kinds = _kinds(name)
    preferences = (source == "train", "acc" not in kinds, bool(kinds & LOWER))
    return *preferences, SOURCES.index(source), len(name)


def _kinds(name: str) -> set[str]:
    words = {"acc" if word in ACCURACY else word for word in _words(name)}
    return words & (ACCURACY | HIGHER | LOWER)


def _words(name: str) -> set[str]:
    return {word.lower() for word in WORD.findall(name)}
