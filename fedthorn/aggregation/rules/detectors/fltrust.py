"""FLTrust (Cao, Fang, Liu and Gong, NDSS 2021): trust comes from the server's own data."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedthorn.aggregation.base import Defense, Verdict, explain
from fedthorn.aggregation.updates import Updates
from fedthorn.errors import require


class FLTrust(Defense):
    """a = Σ T_i·(‖u₀‖/‖u_i‖)·u_i / Σ T_i, with T_i = max(0, cos(u_i, u₀)). No trust, no step.

    Args:
        server_update: gives u₀, the flat update from training `updates.model` on the server's
            clean data. Its norm sets the step, so train for as many steps as a client does.
    """

    def __init__(self, server_update: Callable[[Updates], Tensor]) -> None:
        require(callable(server_update), "FLTrust needs a function that trains on the server")
        self.server_update = server_update

    def aggregate(self, updates: Updates) -> Verdict:
        own = self.server_update(updates).detach().to(updates.device, torch.float32)
        require(
            own.shape == (updates.layout.size,),
            f"FLTrust's server update has shape {tuple(own.shape)}, not ({updates.layout.size},)",
        )
        length = torch.linalg.vector_norm(own, dtype=torch.float64).cpu()
        if not length.isfinite():
            # As with any round whose result is not finite, the model stays as it was.
            return Verdict(own)
        trust = updates.cosines_with(own).clamp(min=0)
        rescaled = updates.scaled(torch.where(trust > 0, length / updates.norms(), 0.0))
        reasons = explain(trust == 0, "does not point the way of the server's own update")
        return Verdict.weighted(rescaled, trust, reasons)
