"""Works out a sweep's results from the runs that it holds so far, and stores them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from fedthorn.core.estimates import Estimate
from fedthorn.experiments.sweeps import ranking
from fedthorn.experiments.sweeps.backdoors import backdoors
from fedthorn.experiments.sweeps.results import Result, conditions, estimate, levels, load, split
from fedthorn.runs.folder import OutputFolder, Row, grouped, number
from fedthorn.runs.sweep_figures import Contest, Group, LayerIndex, Standing, SweepFigures
from fedthorn.runs.sweep_folder import SweepFolder

USUAL_SCORES = (
    *("accuracy", "settled_accuracy", "backdoor_success", "fpr", "tpr", "attacker_weight"),
    *("dropped", "seconds", "defense_seconds"),
)
NOT_SCORES = ("format", "rounds")
CLIENTS = ("malicious", "honest")


def tally(given: OutputFolder) -> None:
    """Bring `results.csv`, `figures.json` and `summary.json` up to date."""
    folder = SweepFolder(given.path)
    results = load(folder)
    scores, names = _score_names(results), conditions(results)
    figures = SweepFigures(
        values={name: levels(results, name) for name in results[0].values},
        groups=[_group(folder, own, names, scores) for own in split(results, *names).values()],
        layers=list(_layers(folder, results)) if folder.settings.get("layer-indices") else [],
    )
    folder.replace_table("results", [_row(result, scores) for result in results])
    folder.write_figures(figures)
    folder.write_summary(_summary(results, figures.groups))


def _score_names(results: Sequence[Result]) -> list[str]:
    """The usual scores, then any other number that a run's summary has."""
    numbers = (
        name
        for result in results
        for name, value in result.summary.items()
        if type(value) in (int, float) and name not in NOT_SCORES and name not in result.values
    )
    return list(dict.fromkeys([*USUAL_SCORES, *numbers]))


def _group(
    folder: SweepFolder, results: Sequence[Result], names: Sequence[str], scores: Sequence[str]
) -> Group:
    whole = ranking.whole_seeds(results)
    losses = ranking.losses(whole)
    contests = [
        Contest(
            defense,
            attack,
            scores={name: found for name in scores if (found := estimate(own, name))},
            loss=losses.get((defense, attack)),
            collapsed=sum(result.status == "collapsed" for result in own),
            failed=sum(result.status == "failed" for result in own),
            run=next((result.run for result in own if result.finished), None),
        )
        for (defense, attack), own in split(results, "defense", "attack").items()
    ]
    return Group(
        where={name: results[0].values[name] for name in names},
        seeds=len(levels(results, "seed")),
        whole_seeds=len(levels(whole, "seed")),
        standings=ranking.rank(results),
        contests=contests,
        backdoors=backdoors(folder, results),
    )


def _layers(folder: SweepFolder, results: Sequence[Result]) -> Iterator[LayerIndex]:
    names = ["defense", "attack", *conditions(results)]
    for values, own in split(results, *names).items():
        rows = [row for r in own if r.finished for row in folder.run(r.run).rows("layers")]
        for key, scored in grouped(rows, "index"):
            layers = {int(at["layer"]): part for at, part in grouped(scored, "layer")}
            yield LayerIndex(
                where=dict(zip(names, values, strict=True)),
                index=key["index"],
                by_layer={who: _along(scored, "layer", who) for who in CLIENTS},
                by_round={
                    who: {layer: _course(part, who) for layer, part in layers.items()}
                    for who in CLIENTS
                },
            )


def _along(rows: Sequence[Row], axis: str, column: str) -> dict[int, Estimate | None]:
    return {
        int(at[axis]): Estimate.of(number(row[column]) for row in part)
        for at, part in grouped(rows, axis)
    }


def _course(rows: Sequence[Row], column: str) -> dict[int, float | None]:
    return {at: each.mean if each else None for at, each in _along(rows, "round", column).items()}


def _summary(results: Sequence[Result], groups: Sequence[Group]) -> dict[str, Any]:
    runs = list({result.run: result for result in results}.values())
    failures = [
        {"run": r.run, "cause": r.summary.get("cause")} for r in runs if r.status == "failed"
    ]
    pending = sum(run.status == "pending" for run in runs)
    return {
        "status": "running" if pending else "failed" if failures else "completed",
        "cells": len(results),
        "runs": len(runs),
        "finished": sum(run.finished for run in runs),
        "pending": pending,
        "releases": Counter(run.summary["fedthorn"] for run in runs if run.finished),
        "failures": failures,
        "seconds": sum(run.score("seconds") or 0 for run in runs),
        "rankings": [
            {"where": group.where, "standings": [_standing(each) for each in group.standings]}
            for group in groups
            if group.standings
        ],
    }


def _standing(standing: Standing) -> dict[str, Any]:
    means = {name: getattr(value, "mean", value) for name, value in vars(standing).items()}
    worst = standing.worst_loss
    return {**means, "worst_loss_interval": worst.interval, "seeds": worst.count}


def _row(result: Result, scores: Sequence[str]) -> dict[str, Any]:
    found = {name: result.score(name) for name in scores}
    origin = {"run": result.run, "fedthorn": result.summary.get("fedthorn")}
    return {**result.values, "status": result.status, **found, **origin}
