"""SignGuard's mean shift against scikit-learn's, in processor time."""

import time
from functools import partial

import torch
from sklearn.cluster import MeanShift, estimate_bandwidth
from torch import Tensor

from benchmarks.aggregation import best_time
from fedthorn.aggregation.rules.detectors.signguard import BANDWIDTH_QUANTILE, largest_cluster


def theirs(points: Tensor) -> object:
    bandwidth = estimate_bandwidth(points.numpy(), quantile=BANDWIDTH_QUANTILE)
    return MeanShift(bandwidth=bandwidth, cluster_all=False).fit_predict(points.numpy())


def main() -> None:
    for clients in (32, 320):
        points = torch.rand(clients, 3, generator=torch.Generator().manual_seed(0)).double()
        ours, other = (
            best_time(time.process_time, partial(partial, work, points), 3)
            for work in (largest_cluster, theirs)
        )
        print(f"{clients} clients: {ours * 1e3:.1f} ms, and scikit-learn {other / ours:.0f}x that")


if __name__ == "__main__":
    main()
