"""Evolve finds what each defence lets through, and spends the same on all of them."""

import numpy as np
import pytest

from fedthorn.aggregation import Defense, Verdict
from fedthorn.attacks.adaptive.rehearsal import Rehearsal
from tests.aggregation.rounds import build
from tests.attacks.support import adversary, as_sent, cos, exact, forge, honest_round


class Gate(Defense):
    """Leaves out and flags whatever is longer than `limit`."""

    def __init__(self, limit):
        self.limit = limit

    def aggregate(self, updates):
        passed = updates.norms() <= self.limit
        return Verdict.weighted(updates, passed, ["" if each else "long" for each in passed])


class Grudge(Defense):
    """Remembers client 0, and flags it whatever it sends."""

    tracks_clients = True

    def aggregate(self, updates):
        reasons = ["" if client else "known" for client in updates.clients]
        return Verdict.weighted(updates, [not reason for reason in reasons], reasons)


def settled(attack, defense, updates):
    attack = adversary(attack, knowledge="full")
    return [forge(attack, updates, defense=defense) for _ in range(15)][-1]


@pytest.mark.parametrize("limit", [0.3, 3.0])
def test_it_finds_a_limit_that_it_is_not_told(limit):
    """The best that can be sent is the goal itself, at the limit."""
    updates = honest_round()
    honest = exact(updates.values)[5:]
    goal = -(honest / np.linalg.norm(honest, axis=1, keepdims=True)).mean(0)
    sent = settled("evolve", Gate(limit), updates)
    assert np.linalg.norm(sent, axis=1).max() <= limit * 1.0001
    assert sent.mean(0) @ goal / np.linalg.norm(goal) > 0.7 * limit


def test_erasing_shrinks_the_weights_even_through_a_median():
    updates, median = honest_round(), build("median")
    sent = settled("evolve(goal=erase)", median, updates)
    shift = median.aggregate(as_sent(updates, sent)).aggregate - median.aggregate(updates).aggregate
    assert cos(exact(shift), -np.sign(exact(updates.global_weights))) > 0.6


def test_skewing_keeps_to_one_of_two_camps():
    attack, axis, sides = adversary("evolve(goal=skew)", knowledge="full"), np.ones(304), set()
    for round in range(1, 7):
        updates = honest_round(round=round)
        updates.values[round % 2 :: 2] += 0.02
        sent = forge(attack, updates, defense=Gate(10.0)).mean(0)
        assert abs(cos(sent, axis)) > 0.5
        sides.add(sent @ axis > 0)
    assert len(sides) == 1


def test_a_member_who_would_be_remembered_sends_its_honest_update():
    updates = honest_round()
    honest = (settled("evolve", Grudge(), updates) == exact(updates.values)[:5]).all(1)
    assert honest.tolist() == [True, False, False, False, False]


@pytest.mark.parametrize("defense", ["thorn", "caf", "dnc", "arc+nnm+trimmed-mean"])
def test_every_defence_is_played_equally_often(defense, monkeypatch):
    plays, play = [], Rehearsal.play
    monkeypatch.setattr(Rehearsal, "play", lambda *given: plays.append(1) or play(*given))
    attack = adversary("evolve(trials=4)", knowledge="full")
    for round in (1, 2):
        forge(attack, honest_round(round=round), defense=build(defense))
    assert len(plays) == 8 * 4 + 4
