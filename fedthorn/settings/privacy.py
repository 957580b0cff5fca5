"""What a client does to protect its update. The audit and the mods share these names."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field

from fedthorn.errors import require
from fedthorn.settings import training
from fedthorn.settings.options import Options

NODE_PREFIX = "privacy-"
SITE_ONLY = ("seed", "delta")
"""Where a site sets any privacy, the app may not choose these for it: both could undo it."""


class Protection(Options):
    """Noise comes first, then sparsification, then quantisation."""

    noise: training.Noise = 0.0
    top_k: training.TopK | None = None
    quantize_bits: Annotated[training.QuantizeBits, Field(le=24)] | None = None
    epsilon: float | None = Field(None, gt=0)
    """Train with DP-SGD, within this privacy budget over all rounds."""
    delta: float | None = Field(None, gt=0, lt=1)
    """DP-SGD's delta. Default: 1e-5, or the next power of ten below one over the rows."""
    clip_norm: training.ClipNorm = 1.0


class SitePrivacy(Protection):
    max_norm: float | None = Field(None, gt=0)
    """A longer weight change is scaled down to this length before the noise is added."""
    seed: int | None = Field(None, ge=0, repr=False)
    """A secret that makes the noise repeatable. Default: the system's entropy."""

    @property
    def distorts(self) -> bool:
        return bool(self.max_norm or self.noise or self.top_k or self.quantize_bits)

    @classmethod
    def at(cls, node_config: Mapping[str, Any], defaults: Mapping[str, Any]) -> Self:
        """The node config's `privacy-*` keys, over the app's `defaults`."""
        keys = {key.lower().replace("_", "-"): value for key, value in node_config.items()}
        own = {k.removeprefix(NODE_PREFIX): v for k, v in keys.items() if k.startswith(NODE_PREFIX)}
        allowed = {k: v for k, v in defaults.items() if not (own and k in SITE_ONLY)}
        privacy = cls.of(allowed, own)
        require(
            "max-norm" in own or not ("noise" in own and privacy.noise),
            "privacy-noise needs privacy-max-norm, or a server could drown the noise by raising "
            "the learning rate: set it to the update_norm in an audit's findings.csv",
        )
        return privacy
