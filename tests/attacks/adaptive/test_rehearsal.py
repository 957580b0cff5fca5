import copy
import pickle
import threading

import numpy as np
import pytest
import torch
from numpy.linalg import norm

from fedthorn.aggregation import Defense, Verdict, build_defense
from fedthorn.aggregation.kernels import linear
from fedthorn.attacks import Rehearsal, View, detached
from fedthorn.attacks.adaptive.rehearsal import most_damaging
from fedthorn.catalog import DEFENSES
from fedthorn.errors import FedthornError
from fedthorn.runs import checkpoint
from tests.attacks.support import (
    SIZE,
    adversary,
    as_sent,
    assert_close,
    exact,
    forge,
    honest_round,
)

RULES = [*DEFENSES.entries, "arc+nnm+trimmed-mean", "bucketing+median"]


class Server:
    """Like a server with its data, it can be neither copied nor pickled."""

    def __init__(self):
        self.lock = threading.Lock()
        self.calls = 0

    def update(self, updates):
        self.calls += 1
        return honest_round(round=updates.round).mean()


def seasoned(rule, server=None):
    """A defence that has some history."""
    defense = build_defense(rule, server_update=(server or Server()).update).seed(0)
    for round in (1, 2):
        defense.aggregate(honest_round(round=round))
    return defense


def stored(defense, path):
    checkpoint.save(path, defense.state_dict())
    return checkpoint.load(path)


def same(a, b):
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list):
        return len(a) == len(b) and all(map(same, a, b))
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b


@pytest.mark.parametrize("rule", RULES)
def test_a_rehearsal_predicts_the_verdict_and_leaves_the_defence_alone(rule, tmp_path):
    defense, updates = seasoned(rule), honest_round(round=3)
    before = stored(defense, tmp_path / "before")
    view = View(updates.select(range(15, 20)), updates, 20, defense)
    rehearsal = Rehearsal(view, [*view.own.values, view.std], seed=7)
    rehearsal.play([0, 0, 0, 0, 0, 50])
    predicted = rehearsal.play(torch.cat([torch.eye(5), torch.full((5, 1), -2)], dim=1))
    assert same(stored(defense, tmp_path / "after"), before)

    values = updates.values.clone()
    values[15:] -= 2 * view.std
    verdict = defense.seed(7).aggregate(updates.select(range(20), values))
    assert_close(exact(predicted.aggregate), exact(verdict.aggregate), 1e-4)
    assert predicted.flagged == verdict.flagged


@pytest.mark.parametrize("rule", RULES)
def test_a_detached_defence_can_be_sent_to_another_process(rule):
    defense, updates = seasoned(rule), honest_round(round=3)
    arrived = pickle.loads(pickle.dumps(detached(defense, updates.model, updates.round)))
    assert torch.equal(arrived.aggregate(updates).aggregate, defense.aggregate(updates).aggregate)


def test_the_server_trains_once_for_all_candidates():
    server = Server()
    defense = seasoned("fltrust", server)
    server.calls = 0
    forge("optimized-lie", honest_round(round=3), defense=defense)
    assert server.calls == 1


def test_candidates_share_one_gram_matrix(monkeypatch):
    widths, gram = [], linear.gram
    monkeypatch.setattr(linear, "gram", lambda block: widths.append(block.shape[1]) or gram(block))
    forge("optimized-lie", honest_round(), 5, "full", build_defense("multi-krum"))
    assert sum(widths) == SIZE


class Spy(Defense):
    """Notes what each copy of it is shown."""

    def __init__(self):
        self.shown = []

    def __deepcopy__(self, memo):
        return copy.copy(self)

    def aggregate(self, updates):
        self.shown.append((updates.clients, updates.values.clone(), self.rng.random()))
        return Verdict(updates.mean())


def test_the_copy_does_not_know_the_servers_random_choices():
    spy = Spy().seed(0)
    forge("optimized-ipm", honest_round(), defense=spy)
    assert spy.rng.random() not in {draw for _, _, draw in spy.shown}


def test_candidates_are_tried_as_modifiers_will_send_them():
    spy, attack = Spy(), adversary("optimized-ipm(layer=-2, noise=0.5, rejoin=true)", 5, "full")
    sent = forge(attack, honest_round(), defense=spy)
    assert any((exact(values[15:]) == sent).all() for _, values, _ in spy.shown)
    assert spy.shown[0][0] == (*range(5, 20), *(attack.alias(client, 1) for client in range(5)))


def test_stand_ins_fill_the_round_under_partial_knowledge():
    spy, updates = Spy(), honest_round()
    forge("optimized-ipm", updates, defense=spy)
    clients, values, _ = spy.shown[0]
    own, stand_ins = exact(updates.values[:5]), exact(values[:15])
    assert len(set(clients)) == 20 and len(np.unique(stand_ins, axis=0)) == 15
    assert_close(np.square(stand_ins - own.mean(0)).mean(0), own.var(0))


@pytest.mark.parametrize("rule", ["multi-krum", "trimmed-mean", "geometric-median"])
@pytest.mark.parametrize(("name", "option"), [("lie", "z"), ("ipm", "epsilon")])
def test_optimised_attacks_come_close_to_an_exhaustive_search(name, option, rule):
    updates = honest_round()

    def damage(attack):
        sent = as_sent(updates, forge(attack, updates, 5, "full", build_defense(rule)))
        return norm(build_defense(rule).aggregate(sent).aggregate - updates.values[5:].mean(0))

    strengths = np.geomspace(0.05, 100, 50)
    best = max(damage(f"{name}({option}={strength})") for strength in strengths)
    assert damage(f"optimized-{name}") >= 0.93 * best


def test_the_search_finds_the_edge_of_detection():
    found = most_damaging(lambda x: x if x < 7 else np.nan, [100, 10, 1], step=10)
    assert 7 / 10 ** (1 / 16) < found < 7


def test_no_defence_to_study():
    with pytest.raises(FedthornError, match="has none"):
        forge("optimized-lie", honest_round())
