"""Attacks on a project whose arrays are a plain list with BatchNorm in it, as Keras's are."""

import numpy as np
import pytest
from flwr.clientapp import ClientApp

from fedthorn.client_app.malicious_mod import malicious_mod
from fedthorn.strategies import FLAIR, Attacked, Median
from tests.flower_grid import LocalGrid
from tests.strategies.support import honest, initial, record

NODES = 8
FLIP = "sign-flip(scale=1000)"  # which would take a variance of 1 far below zero


def play(strategy, *mods, rounds=1):
    app = ClientApp(mods=list(mods))
    app.train()(honest)
    app.evaluate()(honest)
    grid = LocalGrid(app, NODES)
    arrays = record({str(position): array for position, array in enumerate(initial().values())})
    strategy.start(grid, arrays, rounds)
    return grid


def test_the_wrapper_leaves_statistics_alone_so_the_rule_meets_the_attack():
    strategy = Attacked(Median(), FLIP, malicious=2)
    play(strategy)
    assert len(strategy.attackers[1]) == 2 and not strategy.dropped


def test_so_does_the_mod_and_it_names_its_nodes(caplog):
    strategy = Median()
    grid = play(strategy, malicious_mod(FLIP, np.array([1, 5])))
    assert not strategy.dropped
    told = [message for message in caplog.messages if "attacks with" in message]
    assert sorted(told) == [f"Round 1: node {grid.nodes[n]} attacks with {FLIP}" for n in (1, 5)]


@pytest.mark.parametrize("attack", ["optimized-ipm", "stealth"])
def test_an_attack_can_rehearse_on_a_rule_that_remembers_its_last_step(attack):
    strategy = Attacked(FLAIR(), attack, malicious=2)
    play(strategy, rounds=2)
    assert strategy.attackers[2] == strategy.malicious and not strategy.dropped
