"""Each attack hurts the rule, as published, that it was designed to beat."""

from contextlib import suppress
from functools import cache
from statistics import fmean

import pytest
from numpy.linalg import norm

from fedthorn.aggregation import build_defense
from fedthorn.errors import DivergedError
from fedthorn.federation.federation import Federation
from fedthorn.federation.local_engine import LocalEngine
from fedthorn.settings.federation import RunSettings
from tests.attacks.support import as_sent, exact, forge, honest_round

FEW = {"clients": 20, "per_round": 20, "rounds": 15, "local_epochs": 1}
MANY = {"clients": 128, "per_round": 32, "rounds": 40}


@cache
def play(defense, attack, **settings):
    """Each score's mean over three seeds."""
    runs = [play_once(defense, attack, seed=seed, **settings) for seed in range(3)]
    return {score: fmean(run[score] or 0 for run in runs) for score in runs[0]}


def play_once(defense, attack, **settings):
    """The scores after a run on digits in which a quarter of the clients attack."""
    federation = Federation(
        RunSettings(
            defense=defense,
            attack=attack,
            model="mlp(hidden=32)",
            published=True,
            device="cpu",
            **settings,
        )
    )
    engine, model, caught = LocalEngine(federation), federation.initial_model, []
    with suppress(DivergedError):
        for round in range(1, settings["rounds"] + 1):
            outcome = engine.play(round, federation.sample(round), model)
            model = outcome.model or model
            attacking = federation.adversary.attacking
            caught += [bool(d.flagged) for d in outcome.decisions if attacking(d.client, round)]
    return {**federation.evaluate(model), "tpr": fmean(caught or [0])}


@pytest.mark.parametrize(
    ("attack", "rule", "size", "least_loss"),
    [
        ("sign-flip(scale=4)", "fedavg", FEW, 0.5),
        ("gaussian", "fedavg", FEW, 0.1),
        ("label-flip", "fedavg", FEW, 0.04),
        ("mpaf", "fedavg", FEW, 0.5),
        ("mpaf", "trimmed-mean", FEW, 0.1),
        ("ipm", "median", FEW, 0.1),
        ("fang", "krum", MANY, 0.3),
        ("fang(knowledge=full)", "krum", MANY, 0.3),
        ("fang-trimmed-mean", "trimmed-mean", FEW, 0.1),
        ("fang-trimmed-mean(knowledge=full)", "median", FEW, 0.1),
        ("min-max(direction=mean, knowledge=full)", "trimmed-mean", FEW, 0.1),
        ("min-sum(direction=mean, knowledge=full)", "multi-krum", FEW, 0.3),
        ("mphm", "multi-krum", FEW, 0.05),
        ("mimic(knowledge=full)", "median", MANY, 0.02),
        ("poisonedfl", "trimmed-mean", MANY, 0.05),
        ("optimized-lie", "multi-krum", MANY, 0.3),
        ("optimized-ipm", "multi-krum", FEW, 0.15),
        ("simattack(knowledge=full)", "fedrola-lasi", FEW, 0.005),
        ("shift", "fedrola-pcsi", FEW, 0.05),
        ("scaled-client", "fedrola-pcsi", FEW, 0.5),
        ("inflated-count", "fedrola-pcsi", FEW, 0.5),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_accuracy_falls(attack, rule, size, least_loss):
    clean = play(rule, "none", **size)["accuracy"]
    assert play(rule, attack, **size)["accuracy"] <= clean - least_loss


@pytest.mark.parametrize("attack", ["lie(z=1)", "min-max", "min-sum"])
@pytest.mark.parametrize("rule", ["multi-krum", "trimmed-mean", "bulyan"])
def test_hidden_shifts_move_the_aggregate_their_way(attack, rule):
    updates, defense = honest_round(24), build_defense(rule, assumed_malicious=5)
    rows = exact(updates.values)
    forged = forge(attack, updates, 5, "full")
    shift = forged[0] - rows.mean(0)
    moved = (
        defense.aggregate(as_sent(updates, forged)).aggregate - defense.aggregate(updates).aggregate
    )
    # A plain mean would move by 5/24 of the shift. The rule is to do hardly any better.
    assert exact(moved) @ shift / norm(shift) ** 2 > 0.8 * 5 / 24


@pytest.mark.parametrize("attack", ["badnets", "model-replacement", "dba", "neurotoxin"])
def test_backdoors_work_and_leave_accuracy_alone(attack):
    scores = play("fedavg", attack, **MANY)
    assert scores["backdoor_success"] > 0.8
    assert scores["accuracy"] > play("fedavg", "none", **MANY)["accuracy"] - 0.06


def test_a_trigger_does_nothing_until_it_is_trained_in():
    assert play("fedavg", "badnets(start=99)", **MANY)["backdoor_success"] < 0.1


def test_simattack_mostly_escapes_the_index_that_catches_lie():
    assert play("fedrola-lasi", "lie(knowledge=full)", **FEW)["tpr"] > 0.9
    assert play("fedrola-lasi", "simattack(knowledge=full)", **FEW)["tpr"] < 0.5


@pytest.mark.parametrize("modifier", ["noise=2", "layer=-2"])
def test_modifiers_hide_colluders_from_fedrola(modifier):
    assert play("fedrola-pcsi", "min-max", **MANY)["tpr"] > 0.9
    assert play("fedrola-pcsi", f"min-max({modifier})", **MANY)["tpr"] < 0.5
