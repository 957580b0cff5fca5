"""What Thorn measures about each client, layer by layer, to set beside the other clients.

Honest updates differ far more than a careful attacker needs to, so distances show little. These
measures ask instead how a client relates to its peers and to the model. None depends on an
update's length, and on each a high value is the suspicious one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.aggregation.updates import Updates, cosine

SAMPLE = 2048
"""Coordinates per layer on which signs are compared, drawn afresh and in secret each round."""
WHOLE_SAMPLE = 16 * SAMPLE
"""A model of many layers shares this many out among them, down to `FULL_VOICE` each."""
FULL_VOICE = 256
"""A layer with fewer values than this is a noisier witness, and counts for less."""
MANY = 16
"""Fewer clients often fall into two camps, or stand out in one layer, by chance alone."""
LONE_LAYER = 1.0
"""Deviations taken off a client's worst layer, since some layer is always the worst."""
TELLING = 2.0
"""The onset of a measure on which an attack shows far out, perhaps in one layer alone."""
RIDGE = 0.02  # per client: above their own noise, below the directions that they share
OPPOSED = 0.25  # of the usual agreement of signs, reversed
HEFT_LIMIT = 2.0  # in median counts and norms
HEFT_POWER = 3
LEAST_SPREAD = 1e-3  # of one round's measures
LEAST_RECORD_SPREAD = 0.05
SAMENESS = 2.5  # added to that for updates that all lie on one line
TINY = 1e-30


class Evidence:
    """One round's measures of the given rows, each as a `(layers, rows)` tensor.

    `say` is how much each row counts in what is taken to be usual, by its earlier rounds. So a
    coalition that has begun to look suspect can no longer vouch for its members.
    """

    def __init__(
        self, updates: Updates, rows: Tensor, say: Tensor, rng: np.random.Generator
    ) -> None:
        self.updates, self.rows, self.say, self.rng = updates, rows, say, rng
        self.grams = updates.layer_grams()[:, rows][:, :, rows]
        self.norms = self.grams.diagonal(dim1=1, dim2=2).sqrt()
        self.cosines = cosine(self.grams, self.norms[:, :, None] * self.norms[:, None])
        self.with_peers = self.cosines * (1 - torch.eye(len(rows)))
        self.many = len(rows) >= MANY

        sizes = torch.tensor([layer.stop - layer.start for layer in updates.layout.layers])
        self.reliability = (sizes.double() / sizes.max().clamp(max=FULL_VOICE)).clamp(max=1)
        # A frozen layer has no voice, or it would dilute the rest.
        moved = self.norms.median(1).values > 0
        self.voices = normalize(self.reliability * (moved | ~moved.any()), p=1, dim=0)

    def deviations(self) -> Tensor:
        """How far each row stands out on each measure, as a `(measures, rows)` tensor."""
        return torch.stack([self.deviation(measure) for measure in MEASURES])

    def deviation(self, measure: "Measure") -> Tensor:
        if measure.takes_sides and not self.many:
            return torch.zeros_like(self.say)
        values = measure.take(self)
        above = values - _weighted_median(values, self.say)
        if measure.onset < TELLING:
            spread = 1.4826 * _weighted_median(above.abs(), self.say)
            return self.voices @ (above / (spread + LEAST_SPREAD))
        by_layer = above / (low_spread(values) + LEAST_SPREAD)
        mean, worst = self.voices @ by_layer, (by_layer * self.reliability[:, None]).amax(0)
        return mean.maximum(worst - LONE_LAYER) if self.many else mean

    def natural_spread(self) -> float:
        """What sets clients apart with no attack: being few, or in two camps along one line."""
        sameness = self.updates.cosines()[self.rows][:, self.rows].square().mean().item()
        return LEAST_RECORD_SPREAD + leeway(len(self.rows)) + SAMENESS * sameness

    def heft(self) -> Tensor:
        """From 0 to 1: how the pull behind each row's direction compares with the trusted rows'.

        Of two opposed sides each looks wrong to the other, and only the heavier is a danger.
        """
        backing = self.voices @ self._backing
        trusted = backing @ self.say / self.say.sum()
        return (backing / trusted.clamp(min=TINY)).clamp(max=1) ** HEFT_POWER

    def contrary(self) -> Tensor:
        """Whether a row's signs are not merely unlike the others', but against them."""
        discord = self.voices @ self.sign_discord()
        return discord > OPPOSED * _weighted_median(discord, self.say).abs()

    def sign_discord(self) -> Tensor:
        return -self._sign_agreement

    def shift_discord(self) -> Tensor:
        return -_sign_agreement(self._sample - self._sample.median(dim=1, keepdim=True).values)

    def against_model(self) -> Tensor:
        updates, weights = self.updates, self.updates.global_weights
        spans = [layer.span for layer in updates.layout.layers]
        products = torch.stack([updates.columns(span) @ weights[span] for span in spans])
        lengths = torch.stack([weights[span].norm() for span in spans])
        return -cosine(products.cpu()[:, self.rows], self.norms * lengths.cpu()[:, None])

    def against_peers(self) -> Tensor:
        return -_middle(self._kinship)

    def twinship(self) -> Tensor:
        n = len(self.rows)
        closest = self._kinship.flip(-1)[..., n // 20 : max(1, n // 5)]
        return closest.mean(-1).clamp(-0.999, 0.999).atanh()

    def against_common_ground(self) -> Tensor:
        """Minus each update's product with the direction that helps all the others alike.

        That direction is the ridge regression of 1 on their unit updates. Unlike their mean, it
        has no part in what they dispute, which is most of each update. With t the say, C the
        cosines and B = (tCt + λI)⁻¹, leaving i out takes (CtB)ᵢᵢ·(Bt)ᵢ/Bᵢᵢ off its fit (CtBt)ᵢ.
        """
        n, weighted = len(self.rows), self.cosines * self.say
        inverse = torch.linalg.inv(self.say[:, None] * weighted + RIDGE * n * torch.eye(n))
        dual = inverse @ self.say
        own_part = (weighted * inverse).sum(-1) * dual / inverse.diagonal(dim1=1, dim2=2)
        return own_part - (weighted * dual[:, None]).sum(-1)

    def against_mean(self) -> Tensor:
        return -self.with_peers @ self.say

    def unexplained_backing(self) -> Tensor:
        """Honest blocs are closely tied to the others, for or against. Masked colluders are not."""
        ties = self.cosines.square().sum(-1).clamp(min=1)
        return (self._backing / ties).clamp(min=TINY).log()

    @cached_property
    def _backing(self) -> Tensor:
        """The data times length that lies behind each row's direction."""
        sizes = torch.stack([self.updates.counts[self.rows], self.norms.norm(dim=0)])
        pull = sizes.minimum(HEFT_LIMIT * sizes.median(1, keepdim=True).values).prod(0)
        return self.cosines.clamp(min=0) @ pull

    @cached_property
    def _kinship(self) -> Tensor:
        # A client's profile is its cosines with everyone else. Private noise shrinks a profile
        # without turning it, so colluders' profiles stay parallel however much noise they add.
        return _ordered_peers(cosines_between(self.with_peers))

    @cached_property
    def _sign_agreement(self) -> Tensor:
        return _sign_agreement(self._sample)

    @cached_property
    def _sample(self) -> Tensor:
        """`(layers, rows, picks)` values at unit length. A small layer is repeated."""
        layers, device = self.updates.layout.layers, self.updates.device
        picks = max(FULL_VOICE, min(SAMPLE, WHOLE_SAMPLE // len(layers)))
        chosen = []
        for layer in layers:
            size = layer.stop - layer.start
            at = self.rng.integers(size, size=picks) if size > picks else np.arange(picks) % size
            chosen.append(layer.start + np.sort(at))
        columns = self.updates.columns(torch.from_numpy(np.concatenate(chosen)).to(device))
        by_layer = columns[self.rows.to(device)].unflatten(1, (-1, picks)).transpose(0, 1)
        return normalize(by_layer, dim=-1, eps=TINY)


@dataclass(frozen=True)
class Measure:
    take: Callable[[Evidence], Tensor]
    words: str
    onset: float = TELLING
    """The deviations of a record that count for nothing: few, if a careful attack only leans."""
    takes_sides: bool = False
    """Whether it asks which camp a client is in, which takes many clients to tell."""


MEASURES = (
    Measure(Evidence.sign_discord, "its signs disagree with most clients'"),
    Measure(
        Evidence.shift_discord,
        "it departs from the median the same way as a few others, and unlike the rest",
    ),
    Measure(Evidence.against_model, "it undoes what the model has learnt"),
    Measure(
        Evidence.against_peers,
        "it sides against the clients that most others side with",
        takes_sides=True,
    ),
    Measure(Evidence.twinship, "once noise is set aside, it is the twin of several others"),
    Measure(
        Evidence.against_common_ground,
        "it works against what the trusted clients have in common",
        onset=0.5,
        takes_sides=True,
    ),
    Measure(
        Evidence.against_mean,
        "it pulls against the trusted clients' mean",
        onset=0.5,
        takes_sides=True,
    ),
    Measure(
        Evidence.unexplained_backing,
        "it has more weight behind it than its ties to the others explain",
        onset=0.8,
        takes_sides=True,
    ),
)
"""Stored records follow this order, so a new measure goes last."""
SIGNS = 0
"""The measure on which an unrelated update scores zero, and only a contrary one scores above."""


def leeway(clients: int) -> float:
    """Among few clients someone always stands out, and each one's data matters more."""
    return min(1.0, 60 / clients**2)


def _weighted_median(values: Tensor, weights: Tensor) -> Tensor:
    ordered, order = values.sort(-1)
    reached = weights[order].cumsum(-1)
    return ordered.gather(-1, (reached < reached[..., -1:] / 2).sum(-1, keepdim=True))


def low_spread(values: Tensor) -> Tensor:
    """A standard deviation from the 10% and 55% quantiles, which suspects cannot widen."""
    low, middle = values.quantile(values.new_tensor([0.1, 0.55]), dim=-1, keepdim=True)
    return (middle - low) / 1.407


def cosines_between(rows: Tensor) -> Tensor:
    unit = normalize(rows, dim=-1, eps=TINY)
    return unit @ unit.mT


def _sign_agreement(sample: Tensor) -> Tensor:
    return _middle(_ordered_peers(cosines_between(sample.sign()).double().cpu()))


def _ordered_peers(cosines: Tensor) -> Tensor:
    """Each client's cosines with the others, in rising order."""
    itself_last = cosines + 3 * torch.eye(cosines.shape[-1])
    return itself_last.sort(dim=-1).values[..., :-1]


def _middle(ordered: Tensor) -> Tensor:
    """The mean of the middle half, which a quarter of the peers cannot drag."""
    quarter = ordered.shape[-1] // 4
    return ordered[..., quarter : ordered.shape[-1] - quarter].mean(-1)
