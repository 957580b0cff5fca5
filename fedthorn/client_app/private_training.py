"""Our own client's training at a site whose node config sets `privacy-epsilon`."""

import torch
from flwr.app import Context
from torch.optim import Optimizer
from torch.utils.data import TensorDataset

from fedthorn.aggregation import Updates
from fedthorn.client_app.privacy import dp_sgd
from fedthorn.core.layout import Model
from fedthorn.federation.federation import Federation
from fedthorn.federation.orders import TrainInstruction
from fedthorn.settings.privacy import SitePrivacy
from fedthorn.tasks import Recipe
from fedthorn.training.plain import mean_loss


def train_for_site(
    federation: Federation, order: TrainInstruction, model: Model, context: Context
) -> Updates:
    """The client's update: as the run asks, or by as many steps of DP-SGD if the site says so."""
    if SitePrivacy.at(context.node_config, {}).epsilon is None:
        return federation.train(order.round, [order.client], model)
    job, settings = federation.job(order.round, order.client), federation.settings
    network, layout = federation.trainer.network, federation.trainer.layout
    network.load_state_dict(model)
    weights = {name: each for name, each in network.named_parameters() if each.requires_grad}
    update = torch.zeros(layout.size, device=federation.device)
    layers = layout.split(update)
    with dp_sgd(
        network,
        _optimizer(list(weights.values()), job.recipe),
        TensorDataset(job.x, job.y),
        context,
        batch_size=min(job.recipe.batch_size, len(job.y)),
        local_steps=job.steps,
        rounds=settings.rounds,
    ) as private:
        for inputs, labels in private.batches:
            private.optimizer.zero_grad()
            mean_loss(network(inputs), labels, job.recipe).backward()
            private.optimizer.step()
            if settings.sends == "gradient":
                for name, weight in weights.items():
                    assert weight.grad is not None  # and by now it is clipped and noisy
                    layers[name].sub_(weight.grad, alpha=job.recipe.learning_rate / job.steps)
    if settings.sends == "weights":
        layout.subtract(network.state_dict(), model, out=update)
    return Updates(
        update[None],
        model,
        clients=[order.client],
        counts=[len(job.y)],
        buffers={name: model[name][None] for name in layout.buffers},
        round=order.round,
    )


def _optimizer(weights: list[torch.nn.Parameter], recipe: Recipe) -> Optimizer:
    rate, decay = recipe.learning_rate, recipe.weight_decay
    if recipe.local_optimizer == "adam":
        return torch.optim.Adam(weights, rate, weight_decay=decay)
    return torch.optim.SGD(weights, rate, recipe.momentum, weight_decay=decay)
