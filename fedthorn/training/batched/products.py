"""Dense layers' matrix products for a stack of clients, by the library that suits the processor.

PyTorch multiplies with MKL, which keeps its fastest kernels for Intel's processors. On AMD's,
oneDNN's large products are up to twice as fast.
"""

import platform
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

LARGE_PRODUCT = 2**23
"""Multiplications for one client. Fewer would not pay for a call of their own."""


@cache
def prefers_onednn() -> bool:
    processor = platform.processor()
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        processor = next((line for line in lines if line.startswith("vendor_id")), "")
    libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return libraries and "AuthenticAMD" in processor


def _suits_onednn(x: Tensor, multiplications: int) -> bool:
    if multiplications < LARGE_PRODUCT or not x.is_cpu or x.dtype != torch.float32:
        return False
    return prefers_onednn() and not torch.is_autocast_enabled("cpu")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """PyTorch's `linear`, for one client."""
    if weight.ndim != 2 or not _suits_onednn(x, x.numel() * len(weight)):
        return torch.nn.functional.linear(x, weight, bias)
    rows = x.reshape(1, -1, x.shape[-1])
    product = StackedLinear.apply(rows, weight[None], None if bias is None else bias[None])
    return product.view(*x.shape[:-1], -1)


def multiply(
    left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """`left @ right + bias`. The first axis of each is the client."""
    if not _suits_onednn(left, left.shape[1] * left.shape[2] * right.shape[2]):
        if bias is None:
            return torch.bmm(left, right, out=out)
        return torch.baddbmm(bias.unsqueeze(1), left, right, out=out)
    biases = [None] * len(left) if bias is None else bias
    products = map(_by_onednn, left, right.mT, biases)
    if out is None and len(left) == 1:
        return next(products).unsqueeze(0)
    out = left.new_empty(*left.shape[:2], right.shape[2]) if out is None else out
    for target, product in zip(out, products, strict=True):
        target.copy_(product)
    return out


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The operator that PyTorch's compiler emits. The public ones copy every argument."""
    if not weight.mT.is_contiguous():  # Gaps between rows would make it a hundred times slower.
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class StackedLinear(torch.autograd.Function):
    """x·weightᵀ + bias for each client. Unlike `bmm`'s, its gradients need no transposing."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        return multiply(x, weight.mT, bias).detach()  # not a view, so it may be changed in place

    @staticmethod
    @once_differentiable
    def backward(context: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        of_x, of_weight, of_bias = context.needs_input_grad
        return (
            multiply(error, weight) if of_x else None,
            multiply(error.mT, x) if of_weight else None,
            error.sum(1) if of_bias else None,
        )
