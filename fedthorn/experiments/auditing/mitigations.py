"""The trainings that an audit tries. Each is a few settings, so a user can audit it in turn."""

import math
from dataclasses import dataclass
from typing import Any

from fedthorn.experiments.auditing.scenarios.base import Scenario
from fedthorn.experiments.auditing.scenarios.subject import Subject
from fedthorn.settings.audit import AuditSettings

GROWTH = 8
"""Larger batches, more steps and a sum of clients each multiply the rows in an update by this."""
NOISE = 5
"""Light noise is this multiple of an update's own entries. The usual noise is larger by the root
of the times that a row is used, which is what averaging takes away."""
BUDGETS = (1.0, 3.0, 8.0)
USUAL = ("larger-batches", "noise", "dp-sgd")
"""The starts of the names of those that are tried without --full."""
PLAIN_WORDS = {
    "batch-size": "More records are blended into each update.",
    "noise": "Each site blurs its update with random numbers.",
    "epsilon": "Differential privacy caps each record's influence and hides it in random noise.",
    "local-steps": "A site trains for longer, on more records, before it sends anything.",
    "summed-clients": "Secure aggregation hides each site's update in a total.",
    "top-k": "The smaller corrections are not sent.",
    "quantize-bits": "The corrections are sent with less precision.",
    "encoding": "Categories are turned into numbers in another way.",
    "loss": "The model's mistakes are measured in another way.",
}


@dataclass(frozen=True)
class Variant:
    """The user's settings with some `changes`. `about` says what they do, in plain words."""

    name: str
    title: str
    changes: dict[str, Any]
    about: str = ""

    def applied(self, settings: AuditSettings) -> AuditSettings:
        return AuditSettings.of(settings.to_dict(), self.changes)


STATED = Variant("stated", "Your settings", {})
ONE_STEP = Variant("stated", "One step a round", {"local-steps": 1})
ONE_EPOCH = Variant("one-epoch", "One epoch a round", {"local-epochs": 1})


def stated_trainings(subject: Subject) -> list[Variant]:
    """What the user stated: a step and an epoch, if they named neither and the two differ."""
    now = subject.settings
    if now.local_steps or now.local_epochs or subject.site_rows(now) <= now.batch_size:
        return [STATED]
    return [ONE_STEP, ONE_EPOCH]


def mitigations(subject: Subject, base: Variant, played: Scenario, size: float) -> list[Variant]:
    """What to try on top of the training `base`, whose updates had entries of this `size`."""
    now, rows = played.settings, played.site_rows

    def variant(name: str, title: str, changes: dict[str, Any]) -> Variant:
        about = " ".join(PLAIN_WORDS[key] for key in changes if key in PLAIN_WORDS)
        return Variant(name, title, base.changes | changes, about)

    # A small site cannot grow an update eightfold, and is told so if it cannot even double it.
    growth = max(2, min(GROWTH, rows // now.round_rows(rows)))
    batch = min(now.batch_size * (growth if now.local_steps else GROWTH), rows)
    uses = played.rounds * now.round_rows(rows) / rows
    loud, light = (
        float(f"{now.noise + NOISE * times * size:.1g}") for times in (math.sqrt(max(1, uses)), 1)
    )
    tried = [variant("noise", f"Added noise of {loud:g}", {"noise": loud})]
    if batch > now.batch_size:
        # An epoch then has fewer steps, for which the default would add rounds.
        same = {} if now.local_steps or now.rounds else {"rounds": played.rounds}
        changes = {"batch-size": batch} | same
        tried.insert(0, variant("larger-batches", f"Batches of {batch}", changes))
    once = {"local-epochs": 1} if now.local_steps and now.epochs > 1 else {}
    for number, epsilon in enumerate(_budgets(now.epsilon)):
        name = f"dp-sgd-{epsilon:g}" if number else "dp-sgd"
        tried.append(variant(name, f"DP-SGD at ε = {epsilon:g}", {"epsilon": epsilon} | once))
    if light < loud:
        tried.append(variant("light-noise", f"Added noise of {light:g}", {"noise": light}))
    if now.local_steps:
        steps = now.local_steps * growth
        tried.append(
            variant("more-steps", f"{steps} steps for each update", {"local-steps": steps})
        )
    clients = now.summed_clients * growth
    share, bits = (now.top_k or 1) / 10, max(1, (now.quantize_bits or 8) // 2)
    tried += [
        variant("secure-sum", f"Only the sum of {clients} sites", {"summed-clients": clients}),
        variant("top-k", f"Only the largest {100 * share:g}% of the update", {"top-k": share}),
        variant("quantization", f"Updates rounded to {bits} bits", {"quantize-bits": bits}),
    ]
    if subject.can_reencode:
        other = "ordinal" if now.encoding == "binary" else "binary"
        tried.append(variant("encoding", f"{other.title()} encoding", {"encoding": other}))
    if now.loss == "cross-entropy":
        tried.append(variant("mse-loss", "Squared-error loss", {"loss": "mse"}))
    if now.loss == "cross-entropy" and subject.can_rank:
        tried.append(variant("ordinal-loss", "Ordinal labels", {"loss": "ordinal"}))
    return [each for each in tried if now.mitigate and (now.full or each.name.startswith(USUAL))]


def _budgets(stated: float | None) -> list[float]:
    """The usual budgets beside the stated one, with at least one that is tighter."""
    tighter = [stated / 2] if stated and stated <= BUDGETS[0] else []
    return tighter + [budget for budget in BUDGETS if budget != stated]
