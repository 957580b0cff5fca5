"""Every defence against every attack, on a task small enough to play them all."""

from functools import cache

import pytest
import torch

from fedthorn.catalog import ATTACKS
from fedthorn.federation.federation import Federation
from fedthorn.federation.local_engine import LocalEngine
from fedthorn.settings.federation import RunSettings
from fedthorn.tasks import Examples, Recipe, Task
from tests.aggregation.rounds import CHAINS, RULES

ROUNDS = 4
ON_TABLES = ["rare-combination"]
OPTIONS = {"fldetector": "fldetector(window=1)"}  # so that it starts scoring in time


@cache
def blobs(table: bool = False) -> Task:
    """Noisy copies of three 8×8 images, or of three rows."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(240) % 3
    x = torch.randn(3, 1, 8, 8, generator=generator)[y] + torch.randn(
        240, 1, 8, 8, generator=generator
    )
    x = x.flatten(1) if table else x
    recipes = {"mlp": Recipe(batch_size=16)}
    return Task(Examples(x[:180], y[:180]), Examples(x[180:], y[180:]), 3, recipes)


@pytest.mark.slow
@pytest.mark.parametrize("defense", [*RULES, *CHAINS])
def test_a_short_run_completes_under_every_attack(defense):
    for number, attack in enumerate(ATTACKS.entries):
        settings = RunSettings(
            task=f"{__name__}:blobs(table={attack in ON_TABLES})",
            model="mlp(hidden=6)",
            defense=OPTIONS.get(defense, defense),
            attack=attack,
            knowledge=("partial", "full")[number % 2],
            clients=12,
            per_round=9,
            partition="iid",
            device="cpu",
        )
        federation = Federation(settings)
        engine, model = LocalEngine(federation), federation.initial_model
        for round in range(1, ROUNDS + 1):
            outcome = engine.play(round, federation.sample(round), model)
            assert len(outcome.decisions) == 9, attack
            assert outcome.model or defense == "fedavg", f"{attack}: {outcome.failure}"
            model = outcome.model or model
        assert all(array.isfinite().all() for array in model.values()), attack
