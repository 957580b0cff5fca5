"""cosDefense (Yaldiz, Zhang and Avestimehr, 2023): attacks line up with the last layer."""

from fedthorn.aggregation.base import Defense, Verdict, explain
from fedthorn.aggregation.updates import Updates


class CosDefense(Defense):
    """The plain mean of the clients whose |cos(u_i, w)| on the last weight matrix is below the
    round's mean. If all score the same, all are kept.
    """

    needs_bound = True

    def aggregate(self, updates: Updates) -> Verdict:
        layers = updates.layout.layers
        last = next((layer for layer in reversed(layers) if len(layer.shape) > 1), layers[-1])
        scores = updates.cosines_with(updates.global_weights, last).abs()
        kept = (scores < scores.mean()) | (scores == scores.min())
        reason = f"more in line with the global {last.name} than the round's mean"
        return Verdict.weighted(updates, kept, explain(~kept, reason))
