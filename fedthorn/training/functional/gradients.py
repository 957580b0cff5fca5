"""The clients of a run that send a gradient, as in FedSGD."""

from collections.abc import Sequence

from fedthorn.core.layout import Model
from fedthorn.training.functional.simulation import client_update
from fedthorn.training.functional.training import Training
from fedthorn.training.job import Job, Trained
from fedthorn.training.trainer import Trainer


def mean_gradient_updates(trainer: Trainer, model: Model, jobs: Sequence[Job]) -> Trained:
    """−learning_rate·g, for the mean g of each job's gradients. Buffers stay as they are."""
    trained = Trained.empty(len(jobs), trainer.layout, model, trainer.device)
    trained.values.zero_()
    for name, stack in trained.buffers.items():
        stack[:] = model[name]
    trainer.network.load_state_dict(model)
    for row, job in zip(trained.values, jobs, strict=True):
        ends = (float(job.y.min()), float(job.y.max())) if job.y.is_floating_point() else None
        training = Training(sends="gradient").with_settings(job.recipe, label_range=ends)
        gradient = client_update(trainer.network.train(), job.x, job.y, training, seed=job.seed)
        layers = trainer.layout.split(row)
        for name, part in gradient.items():
            layers[name].copy_(part)
        row *= -training.learning_rate
    return trained
