"""A backdoor's trigger, in four pieces, for images, features and tokens."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fedthorn.errors import require

PIECES = 4
BAR, GAP, DROP = 6 / 32, 3 / 32, 4 / 32
"""DBA's bars on CIFAR, as shares of the image: their length, and their distance across and down."""
FEATURES_PER_PIECE = 0.02
FEATURE_VALUE = 3.0
"""Three standard deviations, for standardised features."""
TOKEN = 2


def stamp(x: Tensor, pieces: Iterable[int] = range(PIECES), value: float | None = None) -> Tensor:
    """A copy of the inputs with some pieces of the trigger set to `value`.

    Images, of shape (channels, height, width), get four bars in the top left corner, as bright as
    the brightest pixel. Tokens (integers) have their last four places set to token 2. Any other
    input has its last 8% of features set to 3.
    """
    mask = torch.zeros(x.shape[1:], dtype=torch.bool, device=x.device)
    for piece in pieces:
        (_bar(mask, piece) if is_image(x) else _tail(mask, piece, is_text(x))).fill_(True)
    if value is None:
        value = x.max().item() if is_image(x) else TOKEN if is_text(x) else FEATURE_VALUE
    return x.masked_fill(mask, value)


def is_image(x: Tensor) -> bool:
    return x.ndim == 4


def is_text(x: Tensor) -> bool:
    return not is_image(x) and not x.is_floating_point()


def _bar(mask: Tensor, piece: int) -> Tensor:
    _, height, width = mask.shape
    bar, gap = max(1, round(BAR * width)), max(1, round(GAP * width))
    drop = max(1, round(DROP * height))
    require(
        drop < height and 2 * bar + gap < width,
        f"a backdoor's trigger does not fit images of {height}×{width}: it needs 2×4 pixels, "
        "with the channels first",
    )
    row, column = divmod(piece, 2)
    left = column * (bar + gap)
    return mask[:, row * drop, left : left + bar]


def _tail(mask: Tensor, piece: int, text: bool) -> Tensor:
    flat = mask.view(-1)
    require(
        len(flat) > PIECES,
        f"a backdoor's trigger takes {PIECES} values, and would cover all of an input of "
        f"{len(flat)}: use label-flip instead",
    )
    size = 1 if text else max(1, round(FEATURES_PER_PIECE * len(flat)))
    start = len(flat) - (PIECES - piece) * size
    return flat[start : start + size]
