import pytest
import torch

from fedthorn.aggregation.kernels import linear


@pytest.mark.parametrize("unpacked", [False, True])
@pytest.mark.parametrize("width", [0, 7, 2048, 2**13 + 37])
@pytest.mark.parametrize("rows", [1, 4, 5, 12, 13, 41, 100, 101])
def test_every_kernel_gives_the_inner_products(rows, width, unpacked, monkeypatch):
    monkeypatch.setattr(linear, "multiplies_unpacked", lambda: unpacked)
    # Small whole numbers add up exactly in any order. The rows are part of a wider matrix.
    generator = torch.Generator().manual_seed(0)
    block = torch.randint(-9, 10, (rows, width), generator=generator)
    wider = torch.nn.functional.pad(block.float(), (3, 0))
    assert torch.equal(linear.gram(wider[:, 3:]), (block @ block.T).float())


def test_in_tiles_one_clients_nan_reaches_only_its_own_products(monkeypatch):
    monkeypatch.setattr(linear, "multiplies_unpacked", lambda: True)
    block = torch.ones(9, 3000)
    block[4, 100] = torch.nan
    spoilt = torch.arange(9) == 4
    assert torch.equal(linear.gram(block).isnan(), spoilt[:, None] | spoilt)
