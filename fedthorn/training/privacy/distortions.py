"""What a client may do to an update before sending it: add noise, sparsify, quantise."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fedthorn.settings.privacy import Protection
from fedthorn.training.functional.model import flattened
from fedthorn.training.functional.training import Training


def distort(
    update: Sequence[Tensor], training: Training | Protection, generator: torch.Generator
) -> list[Tensor]:
    """Apply the noise, then the sparsification, then the quantisation that ``training`` names."""
    parts = list(update)
    if training.noise:
        parts = add_noise(parts, training.noise, generator)
    if training.top_k is not None:
        parts = keep_top_k(parts, training.top_k)
    if training.quantize_bits is not None:
        parts = [quantize(part, training.quantize_bits) for part in parts]
    return parts


def add_noise(update: Sequence[Tensor], std: float, generator: torch.Generator) -> list[Tensor]:
    """Add independent N(0, std^2) noise to every entry. ``generator`` is on the CPU."""
    return [part + std * torch.randn(part.shape, generator=generator).to(part) for part in update]


def keep_top_k(update: Sequence[Tensor], share: float) -> list[Tensor]:
    """Zero all but the largest ``share`` of the entries, ranked over all tensors together."""
    sizes = flattened(update).abs()
    kept = torch.zeros_like(sizes, dtype=torch.bool)
    kept[sizes.topk(math.ceil(share * len(sizes)), sorted=False).indices] = True
    masks = kept.split([part.numel() for part in update])
    return [part * mask.view(part.shape) for part, mask in zip(update, masks, strict=True)]


def quantize(part: Tensor, bits: int) -> Tensor:
    """Round to 2^bits - 1 even levels that span the tensor; one bit keeps sign and mean size."""
    if bits == 1:
        return part.sign() * part.abs().mean()
    step = quantization_step(part, bits)
    return (part / step).round() * step if step > 0 else part.clone()


def quantization_step(part: Tensor, bits: int) -> float:
    """Return the gap between levels, which is the same before and after ``quantize``."""
    return float(part.abs().max()) / max(2.0 ** (bits - 1) - 1, 0.5)
