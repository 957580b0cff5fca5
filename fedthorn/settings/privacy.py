"""What a client does to protect its update. The audit and the mods share these names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from fedthorn.errors import require
from fedthorn.settings import training
from fedthorn.settings.options import Options

NODE_PREFIX = "privacy-"
SITE_ONLY = ("seed", "delta", "account", "public")
"""Where a site sets any privacy, the app may not choose these for it: each could undo it."""
GRADIENT = "gradient"
"""A reply's record of this name is the update itself. The client says so, never the server."""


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
    account: Path | None = None
    """The file in which a site's spent epsilon is kept. Default: in ~/.local/state/fedthorn."""
    public: str = ""
    """Metrics that may leave unprotected, with commas between: lists, or any under an epsilon."""

    @property
    def public_names(self) -> set[str]:
        return {name.strip() for name in self.public.split(",")}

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
            not privacy.account or "account" not in own or privacy.account.is_absolute(),
            "privacy-account must be a full path, or starting the node from another folder would "
            "give it a new budget",
        )
        require(
            "max-norm" in own or not ("noise" in own and privacy.noise),
            "privacy-noise needs privacy-max-norm, or a server could drown the noise by raising "
            "the learning rate: set it to the update_norm in an audit's findings.csv",
        )
        return privacy
