"""The changes that an audit tries. Each is a few settings, so a user can audit it in turn."""

from dataclasses import dataclass
from typing import Any

from fedthorn.experiments.auditing.subject import Subject
from fedthorn.settings.audit import MOST_ROWS

GROWTH = 8
"""Larger batches, more steps and a sum of clients each multiply the rows in an update by this."""
LOUD, QUIET = 5, 1
"""Noise is tried at these multiples of the size of the update's own entries."""
USUAL = ("larger-batches", "noise", "dp-sgd")
"""Those that are tried without --full."""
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
class Mitigation:
    name: str
    title: str
    changes: dict[str, Any]

    @property
    def about(self) -> str:
        """What it does, in plain words."""
        return " ".join(PLAIN_WORDS[name] for name in self.changes if name in PLAIN_WORDS)


def mitigations(subject: Subject, update_size: float) -> list[Mitigation]:
    """What to try on top of the stated training, whose update has entries of this size."""
    now = subject.settings
    # A small table cannot grow an update eightfold, and is told so if it cannot even double it.
    growth = max(2, min(GROWTH, min(subject.most_rows, MOST_ROWS) // now.update_rows))
    batch, steps = now.batch_size * growth, now.local_steps * growth
    clients = now.summed_clients * growth
    loud, quiet = (float(f"{now.noise + times * update_size:.1g}") for times in (LOUD, QUIET))
    epsilon = min(1.0, now.epsilon / 2) if now.epsilon else 1.0
    private = {"epsilon": epsilon}
    if now.local_epochs > 1:
        private |= {"local-epochs": 1}
    share, bits = (now.top_k or 1) / 10, max(1, (now.quantize_bits or 8) // 2)
    tried = [
        Mitigation("larger-batches", f"Batches of {batch}", {"batch-size": batch}),
        Mitigation("noise", f"Added noise of {loud:g}", {"noise": loud}),
        Mitigation("dp-sgd", f"DP-SGD at ε = {epsilon:g}", private),
        Mitigation("light-noise", f"Added noise of {quiet:g}", {"noise": quiet}),
        Mitigation("more-steps", f"{steps} steps for each update", {"local-steps": steps}),
        Mitigation("secure-sum", f"Only the sum of {clients} clients", {"summed-clients": clients}),
        Mitigation("top-k", f"Only the largest {100 * share:g}% of the update", {"top-k": share}),
        Mitigation("quantization", f"Updates rounded to {bits} bits", {"quantize-bits": bits}),
    ]
    if subject.can_reencode:
        other = "ordinal" if now.encoding == "binary" else "binary"
        tried.append(Mitigation("encoding", f"{other.title()} encoding", {"encoding": other}))
    if now.loss == "cross-entropy":
        tried.append(Mitigation("mse-loss", "Squared-error loss", {"loss": "mse"}))
    if now.loss == "cross-entropy" and subject.can_rank:
        tried.append(Mitigation("ordinal-loss", "Ordinal labels", {"loss": "ordinal"}))
    return [each for each in tried if now.mitigate and (now.full or each.name in USUAL)]
