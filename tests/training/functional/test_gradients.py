import torch

from fedthorn.training.functional.gradients import mean_gradient_updates
from fedthorn.training.job import Job
from fedthorn.training.recipe import Recipe
from fedthorn.training.trainer import Trainer


def test_a_gradient_is_sent_for_real_targets():
    """At w = 0 and b = 0, the mean of (wx + b − y)² has the gradient −2·mean(y·[x, 1])."""
    recipe = Recipe(local_epochs=1, learning_rate=0.1, weight_decay=0, max_grad_norm=0, loss="mse")
    job = Job(torch.tensor([[1.0], [3.0]]), torch.tensor([0.5, -2.5]), recipe, seed=0)
    trainer = Trainer(torch.nn.Linear(1, 1), torch.device("cpu"))
    model = {"weight": torch.zeros(1, 1), "bias": torch.zeros(1)}
    values, _ = mean_gradient_updates(trainer, model, [job])
    torch.testing.assert_close(values, torch.tensor([[-0.7, -0.2]]))
