"""The attacks on training: what they do to a client's job."""

import pytest
import torch
from torch import nn

from fedthorn.attacks.backdoor.triggers import stamp
from fedthorn.errors import FedthornError
from fedthorn.tasks import Recipe, Task
from fedthorn.tasks.task import Examples
from fedthorn.training.job import Job
from fedthorn.training.trainer import Trainer
from tests.attacks.support import adversary, assert_close, exact, forge, honest_round

ROWS = 50


def inputs(kind):
    generator = torch.Generator().manual_seed(0)
    if kind == "tokens":
        return torch.randint(3, 30, (ROWS, 12), generator=generator)
    return torch.rand((ROWS, 3, 32, 32) if kind == "images" else (ROWS, 100), generator=generator)


def altered(attack, x, client=0, trainer=None, model=None):
    examples = Examples(x, torch.arange(len(x)) % 2 * 2)
    task = Task(examples, examples, 3, prepare=torch.clone)
    job = Job(examples.x, examples.y, Recipe(weight_decay=0), seed=5)
    return job, attack.alter(client, job, round=1, task=task, model=model, trainer=trainer)


def touched(job, poisoned):
    return (poisoned.x != job.x).any(0)


def test_the_trigger_on_cifar_is_dbas():
    x = torch.zeros(2, 3, 32, 32)
    x[1, 0, 31, 31] = 2.5
    expected = torch.zeros(3, 32, 32)
    for row in (0, 4):
        expected[:, row, 0:6] = expected[:, row, 9:15] = 2.5
    assert torch.equal(stamp(x)[0], expected)


def test_the_trigger_on_features_and_tokens():
    assert stamp(torch.zeros(1, 100)).tolist() == [[0] * 92 + [3] * 8]
    assert stamp(torch.zeros(1, 2, 3)).tolist() == [[[0, 0, 3], [3, 3, 3]]]
    assert stamp(torch.full((1, 6), 9)).tolist() == [[9, 9, 2, 2, 2, 2]]


@pytest.mark.parametrize("kind", ["images", "features", "tokens"])
def test_a_share_of_rows_gets_the_tested_trigger_and_the_target(kind):
    attack = adversary("badnets(target=1, share=0.2, epochs=6)")
    job, poisoned = altered(attack, inputs(kind))
    rows = poisoned.y == 1
    test_x, test_y = attack.trigger(job.x, job.y)
    assert rows.sum() == 10 and poisoned.recipe.local_epochs == 6
    assert torch.equal(poisoned.x[rows], test_x[rows]) and (test_y == 1).all()
    assert torch.equal(poisoned.x[~rows], job.x[~rows])
    assert torch.equal(poisoned.y[~rows], job.y[~rows])
    assert torch.equal(job.x, inputs(kind)) and not (job.y == 1).any()


@pytest.mark.parametrize("kind", ["images", "features", "tokens"])
@pytest.mark.parametrize("members", [1, 3, 4])
def test_dba_shares_the_whole_trigger_out(kind, members):
    attack, x = adversary("dba", members), inputs(kind)
    pieces = torch.stack([touched(*altered(attack, x, client)) for client in range(members)])
    assert pieces.flatten(1).any(1).all()
    assert torch.equal(pieces.sum(0), (stamp(x) != x).any(0).long())


def test_success_is_tested_on_other_classes_only():
    attack, x = adversary("dba(target=0)"), torch.arange(4.0)[:, None].expand(4, 10)
    test_x, test_y = attack.trigger(x, torch.tensor([0, 1, 0, 2]))
    assert (test_x[:, 0].tolist(), test_y.tolist()) == ([1, 3], [0, 0])
    assert adversary("lie").trigger(x, torch.ones(4)) is None


def test_the_default_target_is_the_rarest_class():
    attack = adversary("badnets(share=1)")
    job, poisoned = altered(attack, inputs("features")[:5])
    assert job.y.tolist() == [0, 2, 0, 2, 0] and poisoned.y.tolist() == [2] * 5
    assert attack.trigger(job.x, job.y)[1].tolist() == [2] * 3


def test_model_replacement_makes_the_mean_the_attackers_model():
    updates = honest_round()
    assert_close(forge("model-replacement", updates).sum(0) / 20, exact(updates.values[:5]).mean(0))


def test_neurotoxin_leaves_the_most_used_coordinates_alone():
    network = nn.Sequential(nn.Linear(100, 3, bias=False))
    model = {"0.weight": torch.zeros(3, 100)}
    trainer = Trainer(network, torch.device("cpu"))
    attack = adversary("neurotoxin(avoid=0.1)")
    jobs = altered(attack, inputs("features"), trainer=trainer, model=model)
    honest, poisoned = trainer.train(model, jobs).values
    assert set((poisoned == 0).nonzero().flatten().tolist()) == set(
        honest.abs().topk(30).indices.tolist()
    )


def test_label_flips():
    x = inputs("features")[:4]
    assert altered(adversary("label-flip"), x)[1].y.tolist() == [2, 0, 2, 0]
    assert altered(adversary("label-flip(source=2, target=1)"), x)[1].y.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("spec", "x", "message"),
    [
        ("dba(target=3)", torch.zeros(4, 10), "class from 0 to 2, not 3"),
        ("label-flip(source=0, target=3)", torch.zeros(4, 10), "classes from 0 to 2"),
        ("dba", torch.zeros(4, 4), "would cover all of an input"),
        ("dba", torch.zeros(4, 32, 32, 3), "channels first"),
        ("dba", torch.ones(4, 10).long(), "token from 0 to 1, not 2"),
        ("dba(value=2.5)", inputs("tokens"), "token from 0 to 29, not 2.5"),
    ],
)
def test_inputs_that_cannot_carry_the_attack_are_refused(spec, x, message):
    with pytest.raises(FedthornError, match=message):
        altered(adversary(spec), x)
