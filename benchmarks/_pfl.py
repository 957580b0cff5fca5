"""Federated averaging in pfl-research, on the clients, network and recipe of a fedthorn run.

It is given every advantage that it has a setting for: prepared tensors in memory, which it batches
once and never shuffles, PyTorch's fused optimiser, no evaluation and no printing.
"""

import copy
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedthorn.federation.federation import Federation


class WithLoss(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network.train()

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        if self.network.training != (len(y) > 1):  # BatchNorm cannot train on a lone last row.
            self.network.train(len(y) > 1)
        return nn.functional.cross_entropy(self.network(x), y)

    def metrics(self, x: Tensor, y: Tensor) -> dict[str, Any]:
        return {}


def play_in_pfl(federation: Federation, after_round: Callable[[int], None]) -> nn.Module:
    """Play the run's rounds, and return the trained network."""
    os.environ["PFL_PYTORCH_DEVICE"] = "cpu"
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.aggregate.weighting import WeightByDatapoints
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    class AfterRound(TrainingProcessCallback):
        def after_central_iteration(self, *_: Any, central_iteration: int) -> Any:
            after_round(central_iteration + 1)
            return False, Metrics()

    class Unevaluated(PyTorchModel):
        def evaluate(self, *_: Any) -> Any:
            return Metrics()

    settings, recipe = federation.settings, federation.recipe
    order = [c for round in range(1, settings.rounds + 1) for c in federation.sample(round)]
    jobs = {client: federation.job(1, client) for client in order}
    datasets = {client: Dataset((job.x, job.y)) for client, job in jobs.items()}
    clients = FederatedDataset(datasets.__getitem__, iter(order).__next__)

    optimizer = partial(torch.optim.SGD, momentum=recipe.momentum)
    if recipe.local_optimizer == "adam":
        optimizer = torch.optim.Adam
    module = WithLoss(copy.deepcopy(federation.trainer.network))
    local = partial(optimizer, weight_decay=recipe.weight_decay, fused=True)
    FederatedAveraging().run(
        NNAlgorithmParams(settings.rounds, settings.rounds, settings.round_size, None),
        SimulatedBackend(clients, None, [WeightByDatapoints()]),
        Unevaluated(module, local, torch.optim.SGD(module.parameters(), 1.0)),
        NNTrainHyperParams(
            local_num_epochs=recipe.local_epochs,
            local_learning_rate=recipe.learning_rate,
            local_batch_size=recipe.batch_size,
            local_max_grad_norm=recipe.max_grad_norm or None,
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[AfterRound()],
        send_metrics_to_platform=False,
    )
    return module.network
