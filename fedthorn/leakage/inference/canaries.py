"""A check of a stated ε from one run of the real DP-SGD code, with canaries for rows.

Each canary's gradient lies along a weight of its own and is far longer than the clipping norm.
A coin decides whether it is trained on. So a fault in clipping, sampling, noise or accounting
shows in how well the final weights tell the coins.

Steinke, Nasr and Jagielski, Privacy Auditing with One (1) Training Run, NeurIPS 2023, give the
bound. Andrew et al., One-shot Empirical Privacy Estimation, ICLR 2024, give the estimate.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import optimize, special, stats
from torch import nn
from torch.utils.data import TensorDataset

from fedthorn.tables.encodings import Floats
from fedthorn.training.privacy.dp_sgd import Steps, private_steps

CANARIES = 1000
GUESSES = 100
"""Fixed beforehand: half on the highest scores and half on the lowest."""
LENGTH = 100.0
SIGNIFICANCE = 0.05
LARGEST = 100.0


@dataclass(frozen=True)
class CanaryEpsilon:
    estimate: float
    """The ε of a Gaussian mechanism that separates the canaries as well."""
    lower_bound: float
    """The true ε is above this, with 95% confidence."""


def canary_epsilon(steps: Steps, clip_norm: float, delta: float, seed: int) -> CanaryEpsilon:
    generator = torch.Generator().manual_seed(seed)
    included = torch.rand(CANARIES, generator=generator) < 0.5
    model = nn.utils.skip_init(nn.Linear, CANARIES, 1, bias=False)
    weight = nn.init.zeros_(model.get_parameter("weight"))
    rows = TensorDataset(-LENGTH * clip_norm * torch.eye(CANARIES)[included])
    plain = torch.optim.SGD([weight], lr=1.0)
    with private_steps(model, plain, rows, steps, clip_norm, generator) as (optimizer, batches):
        for (inputs,) in batches:
            optimizer.zero_grad()
            model(inputs).mean().backward()
            optimizer.step()
    scores, coins = weight.detach()[0].double().numpy(), included.numpy()
    ranked = coins[np.argsort(scores)]
    right = int(ranked[-GUESSES // 2 :].sum() + (~ranked[: GUESSES // 2]).sum())
    return CanaryEpsilon(
        gaussian_epsilon(_separation(scores[coins], scores[~coins]), delta),
        one_run_bound(right, GUESSES, CANARIES, delta),
    )


def one_run_bound(right: int, guesses: int, canaries: int, delta: float) -> float:
    """The largest ε under which so many right guesses have a chance of at most 5%.

    With B ~ Binomial(r, eᵋ/(1 + eᵋ)), it is P(B ≥ v) + 2mδ · maxᵢ P(v − i ≤ B < v) / i.
    """
    gaps = np.arange(1, right + 1)

    def slack(epsilon: float) -> float:
        guessed = stats.binom(guesses, special.expit(epsilon))
        near = (guessed.cdf(right - 1) - guessed.cdf(right - gaps - 1)) / gaps
        chance = guessed.sf(right - 1) + 2 * canaries * delta * near.max(initial=0)
        return float(SIGNIFICANCE - chance)

    return _root(slack)


def gaussian_epsilon(separation: float, delta: float) -> float:
    """The ε at which δ = Φ(μ/2 − ε/μ) − eᵋ Φ(−μ/2 − ε/μ), for means μ deviations apart."""

    def excess(epsilon: float) -> float:
        half, ratio = separation / 2, epsilon / separation
        beyond = np.exp(epsilon + special.log_ndtr(-half - ratio))
        return float(special.ndtr(half - ratio) - beyond - delta)

    return _root(excess) if separation > 0 else 0.0


def _separation(inside: Floats, outside: Floats) -> float:
    spread = np.sqrt((inside.var(ddof=1) + outside.var(ddof=1)) / 2)
    return float((inside.mean() - outside.mean()) / spread) if spread else LARGEST


def _root(falling: Callable[[float], float]) -> float:
    """Where a falling function crosses zero, within 0 to `LARGEST`."""
    if falling(0.0) <= 0 or falling(LARGEST) >= 0:
        return 0.0 if falling(0.0) <= 0 else LARGEST
    return float(optimize.brentq(falling, 0.0, LARGEST, xtol=1e-4))
