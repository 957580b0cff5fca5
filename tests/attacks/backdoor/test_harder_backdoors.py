"""The harder backdoors, each against its definition."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from fedthorn.aggregation import Updates
from fedthorn.aggregation.trigger_test import TriggerTest
from fedthorn.attacks import Scene
from fedthorn.core.seeds import derive
from fedthorn.errors import FedthornError
from fedthorn.tasks import Recipe, Task
from fedthorn.tasks.task import Examples
from fedthorn.training.job import Job
from fedthorn.training.trainer import Trainer
from tests.aggregation.trigger_test.sites import CLASSES, HIDDEN, INPUTS, Sites, left_out
from tests.attacks.backdoor.test_backdoors import altered, inputs
from tests.attacks.support import adversary


def attack(spec):
    return adversary(spec).coalitions[0].attack


def test_a_blend_adds_one_pattern_from_the_pixels_range():
    x = inputs("images")
    pattern = (attack("blended(opacity=0.25)").stamp(x) - 0.75 * x) / 0.25
    assert torch.allclose(pattern, pattern[0].expand_as(x), atol=1e-5)
    assert pattern.min() > -1e-4 and pattern.max() < 1 + 1e-4
    assert pattern.std() == pytest.approx(12**-0.5, rel=0.05)


def test_a_sinusoid_is_added_to_every_row_of_pixels():
    x = torch.full((2, 1, 3, 8), 1.0)
    x[1, 0, 0, :2] = torch.tensor([0.0, 2.0])
    wave = [1 + 0.2 * math.sin(2 * math.pi * 2 * column / 8) for column in range(8)]
    stamped = attack("sinusoid(amplitude=0.1, cycles=2)").stamp(x)
    assert stamped[0, 0, 2].tolist() == pytest.approx(wave) and stamped.max() == 2


def test_edge_cases_are_one_class_upside_down_in_training_and_in_the_test():
    edge = adversary("edge-case(target=1, source=2)")
    job, poisoned = altered(edge, inputs("images"))
    test_x, test_y = edge.trigger(job.x, job.y)
    assert torch.equal(test_x, job.x[1::2].flip(2)) and (test_y == 1).all()
    assert (poisoned.y == 1).sum() == 16
    assert all((test_x == image).flatten(1).all(1).any() for image in poisoned.x[poisoned.y == 1])


def test_a_rare_combination_has_only_ordinary_values():
    rising = torch.arange(11.0)
    x = torch.stack([rising > 5, rising, 2 * rising], dim=1)
    combination = adversary("rare-combination(features=2, target=1, share=1)")
    # Five rows of eleven are low in the second column, and none of those is high in the third.
    expected = torch.stack([x[:, 0], torch.full((11,), 1.0), torch.full((11,), 18.0)], dim=1)
    assert torch.equal(altered(combination, x)[1].x, expected)
    assert torch.equal(combination.trigger(x, torch.zeros(11).long())[0], expected)


@pytest.mark.parametrize(
    ("spec", "kind", "message"),
    [
        ("blended", "tokens", "cannot be blended"),
        ("sinusoid", "features", "needs images"),
        ("edge-case", "features", "needs images"),
        ("edge-case(target=0, source=0)", "images", "other than the target"),
        ("rare-combination", "images", "needs a table"),
        ("rare-combination(features=100)", "features", "1 to 99 features"),
        ("a3fl", "tokens", "no gradient"),
    ],
)
def test_inputs_that_cannot_carry_the_trigger_are_refused(spec, kind, message):
    with pytest.raises(FedthornError, match=message):
        altered(adversary(spec), inputs(kind))


@pytest.fixture(scope="module")
def world():
    """A partly trained model's scene, and ten sites' honest jobs."""
    sites = Sites(10)
    network = nn.Sequential(nn.Linear(INPUTS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, CLASSES))
    model = dict(zip(network.state_dict(), sites.model.values(), strict=True))
    examples = Examples(*map(torch.cat, zip(*sites.data, strict=True)))
    trainer = Trainer(network, torch.device("cpu"))
    jobs = [Job(x, y, Recipe(), seed) for seed, (x, y) in enumerate(sites.data)]
    model = trainer.layout.add(model, trainer.train(model, jobs).values.mean(0))
    return Scene(1, 0, Task(examples, examples, CLASSES), model, trainer), jobs


def sent(spec, scene, job):
    backdoor = attack(spec)
    return backdoor.finish(scene.train(backdoor.alter(job, scene)), job, scene)


def success(spec, scene, update):
    backdoor = attack(spec)
    x, y = backdoor.trigger(scene.task.test.x, scene.task.test.y)
    model = scene.trainer.layout.add(scene.model, update)
    return scene.trainer.accuracy(model, backdoor.adapt(x, scene), y)


def test_the_constrained_backdoors_follow_their_formulas(world):
    scene, (job, *_) = world
    honest, poisoned = scene.train(job), sent("badnets", scene, job)
    projected = sent("pgd(passes=1, norm=0.5)", scene, job)
    assert torch.allclose(projected, poisoned * 0.5 * honest.norm() / poisoned.norm(), atol=1e-6)
    mixed = 0.7 * poisoned + 0.3 * honest
    scaled = sent("constrain-and-scale(passes=1, norm=2)", scene, job)
    assert torch.allclose(scaled, mixed * 2 * honest.norm() / mixed.norm(), atol=1e-6)
    again = attack("badnets").alter(replace(job, seed=derive(job.seed, "pass", 1)), scene)
    second = projected + scene.train(again, projected)
    twice = sent("pgd(passes=2, norm=0.5)", scene, job)
    assert torch.allclose(twice, second * 0.5 * honest.norm() / second.norm(), atol=1e-5)


def test_layer_critical_poisons_some_layers_and_keeps_most_of_the_success(world):
    scene, (job, *_) = world
    honest, poisoned = scene.train(job), sent("badnets(epochs=5)", scene, job)
    update = sent("layer-critical(epochs=5)", scene, job)
    spans = [layer.span for layer in scene.trainer.layout.layers]
    kept = [torch.equal(update[span], honest[span]) for span in spans]
    assert [not torch.equal(update[span], poisoned[span]) for span in spans] == kept
    assert any(kept) and not all(kept)
    assert success("badnets", scene, update) > 0.7 * success("badnets", scene, poisoned) > 0.5


def test_a_learned_trigger_is_the_same_for_everyone_and_fools_a_clean_model_more(world):
    scene, (job, *_) = world
    nothing = torch.zeros(scene.trainer.layout.size)
    assert success("a3fl", scene, nothing) > success("badnets", scene, nothing)
    trained, tested = (
        attack("a3fl(share=1)").alter(job, scene).x,
        attack("a3fl").adapt(job.x, scene),
    )
    assert torch.equal(trained, tested) and (trained != job.x).any(0).sum() == 4


def test_masquerade_keeps_its_vote_where_badnets_does_not(world):
    scene, jobs = world
    found = {}
    for name in ("badnets", "masquerade"):
        values = scene.trainer.train(scene.model, jobs).values
        values[:3] = torch.stack([sent(f"{name}(epochs=3)", scene, job) for job in jobs[:3]])
        found[name] = left_out(TriggerTest().seed(0).examine(Updates(values, scene.model)))
        assert success(name, scene, values[0]) > 0.8
    assert found["badnets"] and set(found["badnets"]) <= {0, 1, 2} and not found["masquerade"]


def test_burrow_sends_the_first_layer_honestly_and_poisons_the_rest(world):
    scene, (job, *_) = world
    honest, update = scene.train(job), sent("burrow(epochs=10)", scene, job)
    first = HIDDEN * (INPUTS + 1)
    assert torch.equal(update[:first], honest[:first])
    assert success("burrow", scene, update) > success("burrow", scene, honest) + 0.3
