import numpy as np
import pytest
import torch
from numpy.linalg import norm

from fedthorn.aggregation import Updates
from fedthorn.attacks import Adversary, Attack
from fedthorn.errors import FedthornError
from fedthorn.settings.federation import MOST_CLIENTS
from tests.attacks.support import (
    LAST_WEIGHT,
    SPANS,
    adversary,
    assert_close,
    cos,
    exact,
    forge,
    honest_round,
)


@pytest.mark.parametrize(
    ("options", "rounds"),
    [
        ("start=9", [9, 10, 11, 12]),
        ("start=3, stop=4", [3, 4]),
        ("on=2, off=3", [1, 2, 6, 7, 11, 12]),
        ("start=4, on=3, off=1, stop=9", [4, 5, 6, 8, 9]),
    ],
)
def test_schedules(options, rounds):
    attack = adversary(f"ipm({options})")
    assert [r for r in range(1, 13) if attack.attacking(0, r)] == rounds
    assert [r for r in range(1, 13) if attack.forge(honest_round(round=r), 20)] == rounds
    assert attack.controls(0) and not attack.attacking(5, rounds[0])


def test_training_is_honest_before_the_start():
    job = object()
    attack = adversary("label-flip(start=2)")
    assert attack.alter(0, job, round=1, task=None, model=None, trainer=None) is job


def test_noise_is_relative_to_the_update_in_every_layer():
    updates = honest_round()
    plain = forge("lie", updates)
    noise = forge("lie(noise=0.5)", updates) - plain
    for span in [*SPANS, slice(None)]:
        assert_close(norm(noise[:, span], axis=1), 0.5 * norm(plain[0, span]))


def test_noise_is_independent_between_colluders_and_rounds():
    attack, updates = adversary("ipm(noise=2)"), Updates(torch.ones(5, 50_000))
    first, second = forge(attack, updates), forge(attack, updates)
    assert cos(first[0], first[1]) == pytest.approx(1 / (1 + 2**2), abs=0.02)
    assert cos(first[0], second[0]) == pytest.approx(1 / (1 + 2**2), abs=0.02)


@pytest.mark.parametrize("layer", ["-2", "2", "out.weight"])
def test_poison_confined_to_one_layer(layer):
    updates = honest_round()
    expected = exact(updates.values[:5])
    expected[:, LAST_WEIGHT] = -2 * expected[:, LAST_WEIGHT].mean(0)
    assert_close(forge(f"ipm(layer={layer})", updates), expected)


def test_noise_stays_in_the_poisoned_layer():
    updates = honest_round()
    changed = (forge("ipm(layer=-2, noise=1)", updates) != exact(updates.values[:5])).any(0)
    assert np.flatnonzero(changed).tolist() == list(range(252, 300))


def test_a_wrong_layer_is_refused_before_a_late_start():
    with pytest.raises(FedthornError, match="no layer 4: give an index from -4 to 3"):
        adversary("ipm(layer=4, start=50)").forge(honest_round(), 20)


def test_knowledge_is_set_per_attack():
    updates, attack = honest_round(), adversary("ipm(knowledge=full)+ipm", 2)
    rows, sent = exact(updates.values), forge(attack, updates)
    assert attack.sees_honest_updates
    assert_close(sent, -2 * np.stack([rows.mean(0), rows[1]]))


def test_aliases_are_new_every_round_and_never_a_real_clients():
    spec, members = "lie(rejoin=true)+ipm(rejoin=true)", [0, 1, 2, MOST_CLIENTS - 1]
    attack = Adversary.named(spec, members)
    pairs = [(client, round) for client in members for round in (1, 2, 3, 10**9)]
    aliases = [attack.alias(*pair) for pair in pairs]
    assert len(set(aliases)) == len(pairs)
    assert all(MOST_CLIENTS < alias < 2**63 for alias in aliases)
    assert aliases == [Adversary.named(spec, members).alias(*pair) for pair in pairs]
    assert attack.alias(7, 1) == 7 and adversary("lie").alias(0, 1) == 0


class Constant(Attack):
    def __init__(self, noise: float = 0.0):
        self.noise = noise

    def craft(self, view):
        return torch.full_like(view.mean, self.noise)


def test_a_users_attack_takes_modifiers_and_keeps_its_own_options():
    attack = adversary(f"{__name__}:Constant(noise=3, start=2)")
    assert not attack.attacking(0, 1)
    assert (forge(attack, honest_round(round=2)) == 3).all()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("lie(nois=1)", "no option 'nois'; did you mean 'noise'"),
        ("mimic(warmup=1)", "did you mean 'warm-up'"),
        ("lie(noise=-1)", "cannot be negative"),
        ("lie(noise=nan)", "finite"),
        ("lie(start=0)", "count from 1"),
        ("lie(start=5, stop=4)", "before it starts"),
        ("lie(on=5)", "needs off"),
        ("lie(on=0, off=2)", "on >= 1"),
        ("lie(knowledge=some)", "'partial' or 'full'"),
        ("dba(layer=-2)", "poisons training itself"),
        ("label-flip(source=1)", "source and target together"),
        ("collections:Counter", "is not a fedthorn.attacks.Attack"),
    ],
)
def test_impossible_options_are_refused(spec, message):
    with pytest.raises(FedthornError, match=message):
        adversary(spec)
