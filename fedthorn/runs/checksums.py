"""SHA-256 checksums of what a file says, so that saving it again with other spacing keeps them."""

import hashlib
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

KEY = "checksum"
"""Files from release 0.1.0 have none, and are taken as they are."""


def of_json(content: Any) -> str:
    """Of the content with sorted keys, no spaces, and whole numbers written without a point."""
    plain = json.loads(json.dumps(content), parse_float=_whole_if_possible)
    text = json.dumps(plain, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def of_tensors(tensors: Mapping[str, "Tensor"], header: Mapping[str, str]) -> str:
    """Of a safetensors file's other metadata, and of each tensor's name, type, shape and bytes."""
    import torch

    about = {name: [str(each.dtype), *each.shape] for name, each in tensors.items()}
    digest = hashlib.sha256(of_json([{**header, KEY: None}, about]).encode())
    for _, tensor in sorted(tensors.items()):
        digest.update(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _whole_if_possible(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
