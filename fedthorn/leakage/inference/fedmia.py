"""The published baseline for membership inference.

Zhu et al., FedMIA: An Effective Membership Inference Attack Exploiting "All for One" Principle in
Federated Learning, CVPR 2025; variant II. In each round, take the cosine between a candidate's
gradient and each site's descent, fit N(μ, σ²) to the other sites', and average Φ((cos − μ)/σ).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedthorn.leakage.inference.gradients import Candidates, factors
from fedthorn.leakage.inference.transcript import Transcript
from fedthorn.leakage.inference.whitening import TINY, total
from fedthorn.training.functional.model import FunctionalModel

FEWEST_OTHERS = 2


@torch.no_grad()
def fedmia_scores(
    network: FunctionalModel, site: Transcript, others: Sequence[Transcript], rows: Candidates
) -> Tensor | None:
    """A score for each candidate, over the dense layers. None without other sites to compare."""
    if len(others) < FEWEST_OTHERS:
        return None
    scores = []
    for samples in zip(*(each.samples for each in (site, *others)), strict=True):
        layers = factors(network, samples[0][0], rows)
        lengths = total([layer.squares() for layer in layers]).sqrt()
        cosines = []
        for _, update in samples:
            parts = [layer.layer.joined(update) for layer in layers]
            products = [
                torch.linalg.vecdot(layer.inputs @ part.T, layer.errors)
                for layer, part in zip(layers, parts, strict=True)
            ]
            length = total([part.square().sum() for part in parts]).sqrt()
            cosines.append(-total(products) / (lengths * length + TINY))
        spread, mean = torch.std_mean(torch.stack(cosines[1:]), dim=0, correction=0)
        scores.append(torch.special.ndtr(((cosines[0] - mean) / (spread + TINY)).double()))
    return (total(scores) / len(scores)).nan_to_num(0.5)
