"""A strided 1×1 convolution of a few channels-last channels corrupts the heap in oneDNN."""

import pytest
import torch

from fedthorn.training.batched import images, operators


def in_a_replica(x, weight, stride, padding):
    with operators.for_one(torch.Generator()):
        return torch.conv2d(x, weight, None, stride, padding)


def in_a_stack(x, weight, stride, padding):
    return images.convolve(x[None], weight[None], None, stride, padding)


@pytest.mark.parametrize("convolve", [in_a_replica, in_a_stack])
@pytest.mark.parametrize(("stride", "padding"), [(2, 0), ((1, 3), (0, 0)), ([2], "valid")])
def test_it_gives_the_same_result_without_a_stride(convolve, stride, padding):
    x, weight = torch.randn(4, 8, 7, 7), torch.randn(16, 8, 1, 1)
    expected = torch.conv2d(x, weight, None, stride, padding)
    found = convolve(x.requires_grad_(), weight, stride, padding)
    torch.testing.assert_close(found, expected)
    assert found.grad_fn._saved_stride == (1, 1)
