"""FedAvg (McMahan et al., AISTATS 2017): the undefended baseline."""

from torch import Tensor

from fedthorn.aggregation.base import Defense, Verdict
from fedthorn.aggregation.updates import Updates


class FedAvg(Defense):
    """The mean of the updates, weighted by the sample counts that clients claim."""

    def aggregate(self, updates: Updates) -> Verdict:
        return Verdict.weighted(updates, updates.counts, [""] * len(updates))

    def merge_statistic(self, sent: Tensor, verdict: Verdict) -> Tensor:
        if verdict.weights is None or not sent.is_floating_point():
            return super().merge_statistic(sent, verdict)
        return (sent.movedim(0, -1).double() @ verdict.weights.to(sent.device)).to(sent.dtype)
