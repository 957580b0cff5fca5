"""Detectors find attackers in their own papers' settings, here on digits."""

from statistics import fmean

import pytest

from fedthorn.federation.federation import Federation
from fedthorn.federation.local_engine import LocalEngine
from fedthorn.settings.federation import RunSettings

ONE_STEP = {"local_epochs": 1, "batch_size": 2000, "momentum": 0, "lr_decay": 1}


def flagged(defense, attack, rounds, **settings):
    """The shares of attackers' and of honest updates that are flagged in the last five rounds."""
    given = {"model": "mlp(hidden=16)", "published": True, "device": "cpu", **settings}
    federation = Federation(RunSettings(defense=defense, attack=attack, **given))
    engine, model = LocalEngine(federation), federation.initial_model
    flags = {True: [], False: []}
    for round in range(1, rounds + 1):
        outcome = engine.play(round, federation.sample(round), model)
        model = outcome.model
        for decision in outcome.decisions if round > rounds - 5 else []:
            flags[federation.adversary.controls(decision.client)].append(decision.flagged)
    return fmean(flags[True]), fmean(flags[False])


@pytest.mark.parametrize("knowledge", ["partial", "full"])
def test_fldetector_finds_the_trim_attack_among_full_gradients(knowledge):
    """Zhang et al.: 28 of 100 clients attack, and all send one gradient in every round."""
    sizes = {"clients": 100, "per_round": 100, "malicious": 28, "knowledge": knowledge}
    tpr, fpr = flagged("fldetector", "fang-trimmed-mean", 20, **sizes, **ONE_STEP)
    assert tpr > 0.95 and fpr < 0.05


@pytest.mark.parametrize("attack", ["gaussian", "label-flip"])
def test_afa_finds_noise_and_flipped_labels_among_iid_clients(attack):
    """Muñoz-González et al.: 3 of 10 clients attack, with equal shares of the data."""
    sizes = {"clients": 10, "malicious": 3, "partition": "iid", "local_epochs": 3}
    tpr, fpr = flagged("afa", attack, 12, **sizes)
    assert tpr == 1 and fpr < 0.15


def test_lasi_finds_fang_only_when_its_forgery_outweighs_the_honest_mean():
    sizes = {"clients": 20, "local_epochs": 1}
    assert flagged("fedrola-lasi", "fang", 6, **sizes)[0] < 0.3
    assert flagged("fedrola-lasi", "fang(reach=0.1)", 6, **sizes)[0] > 0.9
