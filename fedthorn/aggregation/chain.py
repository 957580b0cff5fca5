"""Stages composed with a rule, and how a defence is built from its name."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fedthorn.aggregation.base import Defense, Stage, Step, Verdict
from fedthorn.aggregation.rules.fedavg import FedAvg
from fedthorn.aggregation.stages.bound import Bound
from fedthorn.aggregation.updates import Updates
from fedthorn.catalog import DEFENSES, STAGES
from fedthorn.catalog.defenses import parse_defense
from fedthorn.errors import require


class Chain(Defense):
    """Stages applied in order, then a rule."""

    def __init__(self, stages: Sequence[Stage], rule: Defense) -> None:
        if isinstance(rule, Chain):
            stages, rule = [*stages, *rule.stages], rule.rule
        for stage in stages:
            require(
                not (stage.merges_clients and rule.tracks_clients),
                f"{type(rule).__name__} keeps a history of each client, but {type(stage).__name__} "
                "merges clients anew every round: use the stage nnm, or a rule without history",
            )
        self.stages: tuple[Stage, ...] = tuple(stages)
        self.rule: Defense = rule

    def parts(self) -> Sequence[Step]:
        return (*self.stages, self.rule)

    def check(self, clients: int) -> None:
        for stage in self.stages:
            stage.check(clients)
            clients = stage.output_size(clients)
        self.rule.check(clients)

    def prepare(self, updates: Updates) -> None:
        if any(step.reads_gram for step in self.parts()):
            updates.layer_grams()

    def aggregate(self, updates: Updates) -> Verdict:
        clients = updates.clients
        for stage in self.stages:
            updates = stage.apply(updates)
        verdict = self.rule.judge(updates)
        if updates.makeup is not None:
            verdict = _unmixed(verdict, updates.makeup)
        removed = {client: why for stage in self.stages for client, why in stage.removed.items()}
        return _reordered(verdict, updates.senders, clients, removed)

    def merge_statistic(self, sent: Tensor, verdict: Verdict) -> Tensor:
        # Stages do not reach buffers, so FedAvg's mean of them would be the one undefended part.
        if isinstance(self.rule, FedAvg):
            return super().merge_statistic(sent, verdict)
        return self.rule.merge_statistic(sent, verdict)


def _unmixed(verdict: Verdict, makeup: Tensor) -> Verdict:
    """Carry a verdict on mixtures back to their senders, who are flagged if all of theirs are."""
    weights = None if verdict.weights is None else verdict.weights.to(makeup) @ makeup
    if verdict.reasons is None:
        return Verdict(verdict.aggregate, weights)
    flagged = zip(verdict.reasons, verdict.flagged or (), strict=True)
    charges, reasons = [reason * flag for reason, flag in flagged], []
    for shares in makeup.T.tolist():
        found = [charge for charge, share in zip(charges, shares, strict=True) if share]
        reasons.append(f"mixed with others, {found[0]}" if found and all(found) else "")
    return Verdict(verdict.aggregate, weights, reasons)


def _reordered(
    verdict: Verdict, judged: Sequence[int], clients: Sequence[int], removed: Mapping[int, str]
) -> Verdict:
    """The verdict for all `clients`, of whom a stage may have passed on only the `judged`."""
    if judged == clients:
        return verdict

    def spread(values: Sequence[Any], otherwise: Any) -> list[Any]:
        found = dict(zip(judged, values, strict=True))
        return [found.get(client, otherwise) for client in clients]

    def spread_tensor(values: Tensor | None, otherwise: float) -> Tensor | None:
        return None if values is None else values.new_tensor(spread(values.tolist(), otherwise))

    reasons = spread(verdict.reasons or [""] * len(judged), "removed before the rule")
    return Verdict(
        verdict.aggregate,
        spread_tensor(verdict.weights, 0.0),
        [removed.get(client, reason) for client, reason in zip(clients, reasons, strict=True)],
        spread_tensor(verdict.scores, math.nan),
        spread(verdict.flagged or [False] * len(judged), True),
    )


def chained(rule: Defense, stages: Sequence[Stage] = (), *, published: bool = False) -> Defense:
    """`rule` behind `stages`, and behind a bound if it needs one and is not to be as published."""
    if isinstance(rule, Chain):
        stages, rule = [*stages, *rule.stages], rule.rule
    if not (published or any(isinstance(stage, Bound) for stage in stages)):
        if rule.needs_bound:
            stages = [Bound(), *stages]
        elif stages and isinstance(rule, FedAvg):
            # The stages are the defence here, and none of them looks at the claimed counts.
            stages = [Bound(norm=math.inf), *stages]
    return Chain(stages, rule) if stages else rule


def build_defense(text: str, *, published: bool = False, **offered: Any) -> Defense:
    """The defence that `text` names, such as `arc+nnm+trimmed-mean` or `package.module:Class`.

    Each part receives those of the `offered` keywords that it takes.
    """
    stage_specs, rule_spec = parse_defense(text)
    stages = [STAGES.build(spec, **offered) for spec in stage_specs]
    for spec, stage in zip(stage_specs, stages, strict=True):
        require(isinstance(stage, Stage), f"{spec.name} is not a fedthorn.aggregation.Stage")
    rule = DEFENSES.build(rule_spec, **offered)
    require(
        isinstance(rule, Defense),
        f"{rule_spec.name} is not a fedthorn.aggregation.Defense; "
        "a Flower strategy runs only with --engine flower",
    )
    return chained(rule, stages, published=published)
