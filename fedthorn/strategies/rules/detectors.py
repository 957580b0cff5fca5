"""Strategies for the rules that look for the marks of an attack. `estimators` has the others.

The maths, the papers and the meaning of each option are in `fedthorn.aggregation`.
"""

from collections.abc import Callable
from typing import Literal, Unpack

import torch
from flwr.app import ArrayRecord, RecordDict
from torch import Tensor

from fedthorn.aggregation import Updates
from fedthorn.aggregation.rules.backdoor import flame
from fedthorn.aggregation.rules.detectors import (
    afa,
    cosdefense,
    fedrola,
    flair,
    fldetector,
    fltrust,
    foolsgold,
    lasa,
    signguard,
)
from fedthorn.aggregation.thorn import rule as thorn
from fedthorn.errors import FedthornError, require
from fedthorn.strategies.base import Defended, Keywords
from fedthorn.strategies.replies import records

# The rules as they come, so that a signature here shows their defaults and does not repeat them.
_AFA = afa.AFA()
_FEDROLA = fedrola.FedRoLA()
_FLAIR = flair.FLAIR()
_FLAME = flame.FLAME()
_FLDETECTOR = fldetector.FLDetector()
_FOOLSGOLD = foolsgold.FoolsGold()
_LASA = lasa.LASA()
_SIGNGUARD = signguard.SignGuard()


class Thorn(Defended):
    """The default defence. It needs no attacker count, no server data and no tuning."""

    def __init__(self, **keywords: Unpack[Keywords]) -> None:
        super().__init__(thorn.Thorn(), **keywords)


class FedRoLA(Defended):
    """Finds colluders by how alike their updates are, layer by layer (Yan et al., KDD 2024)."""

    def __init__(
        self,
        index: Literal["lasi", "pcsi"] = _FEDROLA.index,
        *,
        top_k: int = _FEDROLA.top_k,
        delta: float = _FEDROLA.delta,
        whole_model: bool = _FEDROLA.whole_model,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(fedrola.FedRoLA(index, top_k, delta, whole_model), **keywords)


class AFA(Defended):
    """Removes outliers in similarity, and blocks regular ones (Muñoz-González et al., 2019)."""

    def __init__(
        self,
        *,
        xi: float = _AFA.xi,
        xi_step: float = _AFA.xi_step,
        prior: float = _AFA.prior,
        block_at: float = _AFA.block_at,
        compare: Literal["models", "updates"] = _AFA.compare,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(afa.AFA(xi, xi_step, prior, block_at, compare), **keywords)


class FLTrust(Defended):
    """Trusts updates as far as they agree with the server's own (Cao et al., NDSS 2021).

    Args:
        server_update: takes the global arrays, trains on the server's clean data for as many
            steps as a typical client does, and returns the trained arrays.
    """

    def __init__(
        self, server_update: Callable[[ArrayRecord], ArrayRecord], **keywords: Unpack[Keywords]
    ) -> None:
        require(callable(server_update), "FLTrust's server_update must be a function")
        self.server_update = server_update
        super().__init__(fltrust.FLTrust(self._train_on_server), **keywords)

    def _train_on_server(self, updates: Updates) -> Tensor:
        trained = self.server_update(ArrayRecord(dict(self.global_arrays())))
        require(
            isinstance(trained, ArrayRecord),
            f"FLTrust's server_update must return an ArrayRecord, not {type(trained).__name__}",
        )
        # Clients may keep some arrays at home, which the server has no need to.
        named = self.reply_reader.named(dict(trained))
        shared = {name: array for name, array in named.items() if name in updates.model}
        content = RecordDict({"arrays": ArrayRecord(shared)})
        try:
            arrays = records.read_arrays(content, updates.model)
        except records.BadReply as fault:
            cause = f"cannot use what FLTrust's server_update returned, because {fault}"
            raise FedthornError(cause) from None
        update = torch.empty(updates.layout.size, dtype=torch.float32)
        return updates.layout.subtract(arrays, updates.model, out=update)


class FLDetector(Defended):
    """Finds clients whose updates do not follow from their last (Zhang et al., KDD 2022)."""

    def __init__(
        self,
        *,
        window: int = _FLDETECTOR.window,
        max_history_gib: float | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(fldetector.FLDetector(window, max_history_gib), **keywords)


class FLAIR(Defended):
    """Distrusts clients that flip the most signs, or the fewest (Sharma et al., AsiaCCS 2023)."""

    def __init__(
        self,
        *,
        num_malicious_nodes: int | None = None,
        decay: float = _FLAIR.decay,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(flair.FLAIR(num_malicious_nodes, decay), **keywords)


class CosDefense(Defended):
    """Drops updates that line up with the model's last layer (Yaldiz et al., 2023)."""

    def __init__(self, **keywords: Unpack[Keywords]) -> None:
        super().__init__(cosdefense.CosDefense(), **keywords)


class SignGuard(Defended):
    """Drops updates with an unusual norm or balance of signs (Xu et al., ICDCS 2022)."""

    def __init__(
        self,
        *,
        lower: float = _SIGNGUARD.lower,
        upper: float = _SIGNGUARD.upper,
        sample: float = _SIGNGUARD.sample,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(signguard.SignGuard(lower, upper, sample), **keywords)


class FoolsGold(Defended):
    """Distrusts clients whose past updates add up to the same (Fung et al., RAID 2020)."""

    def __init__(
        self,
        *,
        confidence: float = _FOOLSGOLD.confidence,
        max_history_gib: float | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(foolsgold.FoolsGold(confidence, max_history_gib), **keywords)


class FLAME(Defended):
    """Clusters, clips and adds noise against backdoors (Nguyen et al., USENIX Security 2022)."""

    def __init__(self, *, noise: float = _FLAME.noise, **keywords: Unpack[Keywords]) -> None:
        super().__init__(flame.FLAME(noise), **keywords)


class LASA(Defended):
    """Sparsifies, then filters each layer by norm and signs (Xu et al., WACV 2025)."""

    def __init__(
        self,
        *,
        sparsity: float = _LASA.sparsity,
        norm_radius: float = _LASA.norm_radius,
        sign_radius: float = _LASA.sign_radius,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(lasa.LASA(sparsity, norm_radius, sign_radius), **keywords)
