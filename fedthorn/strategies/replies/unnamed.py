"""Finds BatchNorm's statistics in a list of arrays, as Keras and the older Flower API send."""

from itertools import groupby

from fedthorn.aggregation.streamed import Arrays

BATCH_NORM_ARRAYS = 4


def statistic_names(model: Arrays) -> dict[str, str]:
    """If a model's keys are only positions, a name that marks each of its statistics.

    BatchNorm ends a run of equally long vectors with scale, shift, mean and variance. The variance
    is positive throughout and the shift is not, which no run of LayerNorms or RMSNorms matches.
    """
    marked: dict[str, str] = {}
    if not all(key.isdecimal() for key in model):
        return marked
    for shape, keys in groupby(model, lambda key: model[key].shape):
        run = [key for key in keys if model[key].dtype.kind == "f"]
        if len(shape) == 1 and len(run) >= BATCH_NORM_ARRAYS:
            shift, mean, variance = run[-3:]
            if (model[variance] > 0).all() and not (model[shift] > 0).all():
                marked[mean] = f"{mean}.running_mean"
                marked[variance] = f"{variance}.running_var"
    return marked
