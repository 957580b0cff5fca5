import numpy as np
import pytest
import torch

from fedthorn.aggregation.kernels import linear


@pytest.mark.parametrize("width", [999, 1000, 1001])
def test_a_sum_shared_among_threads_is_the_plain_one(width, monkeypatch):
    monkeypatch.setattr(linear, "VALUES_PER_THREAD", 100)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    rng = np.random.default_rng(0)
    weights, rows = rng.random(5), rng.normal(size=(5, width))
    found = linear.weighted_sum(torch.tensor(weights).float(), torch.tensor(rows).float())
    np.testing.assert_allclose(found, weights @ rows, atol=1e-5)
