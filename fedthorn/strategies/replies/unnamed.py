"""Finds BatchNorm's statistics in a list of arrays, as Keras and the older Flower API send."""

from collections.abc import Mapping
from itertools import groupby

from flwr.app import ArrayRecord, Message

from fedthorn.core.layout import Model
from fedthorn.strategies.wrapper import with_arrays

BATCH_NORM_ARRAYS = 4


class StatisticKeys:
    """Between a model's keys, if they are only positions, and keys that mark its statistics.

    BatchNorm ends a run of equally long vectors with scale, shift, mean and variance. The variance
    is positive throughout and the shift is not, which no run of LayerNorms or RMSNorms matches.
    """

    def __init__(self, model: Model) -> None:
        self._marked: dict[str, str] = {}
        if not all(key.isdecimal() for key in model):
            return
        for shape, keys in groupby(model, lambda key: model[key].shape):
            run = [key for key in keys if model[key].is_floating_point()]
            if len(shape) == 1 and len(run) >= BATCH_NORM_ARRAYS:
                shift, mean, variance = run[-3:]
                if (model[variance] > 0).all() and not (model[shift] > 0).all():
                    self._marked[mean] = f"{mean}.running_mean"
                    self._marked[variance] = f"{variance}.running_var"

    def inward(self, arrays: ArrayRecord) -> ArrayRecord:
        return _renamed(arrays, self._marked)

    def outward(self, arrays: ArrayRecord) -> ArrayRecord:
        return _renamed(arrays, {marked: key for key, marked in self._marked.items()})

    def inward_reply(self, reply: Message) -> Message:
        if not self._marked or reply.has_error() or len(reply.content.array_records) != 1:
            return reply
        (arrays,) = reply.content.array_records.values()
        return with_arrays(reply, self.inward(arrays))


def _renamed(arrays: ArrayRecord, names: Mapping[str, str]) -> ArrayRecord:
    return ArrayRecord({names.get(key, key): array for key, array in arrays.items()})
