"""Rounds of synthetic updates, and adversaries to set on them."""

import numpy as np
import torch

from fedthorn.aggregation import Updates
from fedthorn.attacks import Adversary
from fedthorn.catalog import ATTACKS

SHAPES = {"hidden.weight": (12, 20), "hidden.bias": (12,), "out.weight": (4, 12), "out.bias": (4,)}
SIZE = 304
SPANS = [slice(0, 240), slice(240, 252), slice(252, 300), slice(300, 304)]
LAST_WEIGHT = SPANS[2]

BACKDOORS = [name for name, path in ATTACKS.entries.items() if ".backdoor." in path]
ON_TRAINING = ["label-flip", "unscaled-inputs", "swapped-columns", *BACKDOORS]
ON_UPDATES = [name for name in ATTACKS.entries if name not in ["none", *ON_TRAINING]]


def model(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def honest_round(clients=20, round=1, scale=1.0, seed=0, weights=None):
    """A common signal under each client's own noise, with uneven norms and sample counts."""
    signal = np.random.default_rng(seed).normal(size=SIZE)
    rng = np.random.default_rng([seed, round, 1])
    values = 0.5 * signal + rng.normal(size=(clients, SIZE)) * rng.uniform(0.8, 1.2, (clients, 1))
    return Updates(
        torch.from_numpy(0.01 * scale * values).float(),
        model(round) if weights is None else weights,
        counts=rng.integers(20, 40, clients).tolist(),
        round=round,
    )


def adversary(attack, attackers=5, knowledge="partial", seed=0):
    return Adversary.named(attack, range(attackers), knowledge).seed(seed)


def exact(tensor):
    return tensor.double().numpy()


def forge(attack, updates, attackers=5, knowledge="partial", defense=None):
    """What the attackers send, as float64 rows."""
    if isinstance(attack, str):
        attack = adversary(attack, attackers, knowledge)
    forged = attack.forge(updates, len(updates), defense)
    return exact(torch.stack([forgery.update for forgery in forged.values()]))


def as_sent(updates, rows):
    """The round with its first rows replaced."""
    values = updates.values.clone()
    values[: len(rows)] = torch.as_tensor(rows)
    return updates.select(range(len(updates)), values)


def cos(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def assert_close(found, expected, tolerance=1e-5):
    expected = np.broadcast_to(expected, found.shape)
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)
