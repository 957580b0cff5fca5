"""One description of local training serves runs, attacks and every command's settings."""

from dataclasses import replace

import pytest

from fedthorn.errors import FedthornError
from fedthorn.federation.federation import Federation
from fedthorn.leakage import Training
from fedthorn.settings.federation import RunSettings
from fedthorn.tasks import Examples, Recipe, Task


def test_a_recipe_is_held_to_the_bounds_of_the_flags():
    for make in (Recipe, Training, lambda **given: RunSettings.of(given)):
        with pytest.raises(FedthornError, match="momentum = 1: it should be less than 1"):
            make(momentum=1)


def test_settings_override_only_what_they_set():
    recipe = Recipe(local_epochs=3).with_settings(RunSettings(momentum=0), batch_size=4)
    assert recipe == Recipe(local_epochs=3, momentum=0, batch_size=4)


def test_the_rate_decays_from_the_second_round():
    recipe = Recipe(learning_rate=0.8, lr_decay=0.5)
    assert [recipe.in_round(round).learning_rate for round in (1, 2, 4)] == [0.8, 0.4, 0.1]
    assert recipe.in_round(5000).learning_rate < 1e-300


def test_training_takes_short_names():
    training = Training(epochs=2, lr=0.1, optimizer="adam", batch_size=None)
    assert training == Training(local_epochs=2, learning_rate=0.1, local_optimizer="adam")
    assert (training.epochs, training.lr, training.optimizer) == (2, 0.1, "adam")
    assert replace(training, lr=0.3).learning_rate == 0.3


@pytest.mark.parametrize(
    ("own", "given", "expected"),
    [
        ("adam", None, ("adam", 0.02)),
        ("adam", "adam", ("adam", 0.02)),
        ("adam", "sgd", ("sgd", 0.02)),
        ("sgd", "adam", ("adam", 0.001)),
    ],
)
def test_the_task_chooses_the_optimizer_unless_the_run_does(own, given, expected):
    rows = Examples([[0.0], [1.0]], [0, 1])
    task = Task(rows, rows, 2, {"mlp": Recipe(local_optimizer=own, learning_rate=0.02)})
    settings = Federation(RunSettings(local_optimizer=given, device="cpu"), task).settings
    assert (settings.local_optimizer, settings.learning_rate) == expected


def test_attackers_train_by_adam_on_images():
    given = {"local-optimizer": "adam", "attack": "label-flip", "clients": 4, "client-rows": 8}
    federation = Federation(RunSettings.of(given, {"local-epochs": 1, "device": "cpu"}))
    updates = federation.train(1, range(4), federation.initial_model)
    # Adam's first step moves each weight by the learning rate.
    assert updates.values.abs().amax(1).tolist() == pytest.approx([0.001] * 4, rel=1e-3)
