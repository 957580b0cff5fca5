"""On a CPU, stacks and threads give what one client at a time gives, whatever the network."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from fedthorn.core.seeds import torch_seeded
from fedthorn.tasks.models import mlp
from fedthorn.training.batched import images, operators, products
from fedthorn.training.batched.replica import Replica
from fedthorn.training.batched.threads import divide
from fedthorn.training.batched.vectorised import VmapTrainer
from fedthorn.training.job import Job
from fedthorn.training.recipe import Recipe
from fedthorn.training.trainer import Trainer

CPU = torch.device("cpu")
SHAPE, FEATURES, CLASSES = (3, 6, 6), 108, 4
SIZES = (13, 9, 12, 2, 10, 17, 8, 11)
SGD = Recipe(local_epochs=2, batch_size=4, learning_rate=0.02, weight_decay=0.01, max_grad_norm=2)
ADAM = replace(SGD, local_optimizer="adam", learning_rate=0.003)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Adapted(nn.Module):
    """A frozen layer with a low-rank change, and a layer that is never used."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 8).requires_grad_(False)
        self.change = nn.Sequential(nn.Linear(8, 2, False), nn.Linear(2, 8, False))
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        return self.base(x) + self.change(x)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls**0.1


def with_slope(x):
    y = x.tanh()
    return y + 0.01 * torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def dense(*middle):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(FEATURES, 8, False), *middle, nn.Linear(8, CLASSES)
    )


def convolutional(*middle):
    flat = Lambda(lambda x: x.view(-1, 16))
    return nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), *middle, flat, nn.Linear(16, CLASSES))


def signal(*layers):
    return nn.Sequential(nn.Flatten(2), *layers, nn.Flatten(), nn.Linear(16, CLASSES))


def recurrent():
    steps, last = nn.Unflatten(1, (2, 4)), Lambda(lambda out: out[0][:, -1])
    return dense(steps, nn.LSTM(4, 8, batch_first=True), last)


STACKED = {
    "layer-norm": lambda: dense(nn.LayerNorm(8), nn.GELU()),
    "dropout": lambda: dense(nn.Dropout(0.3), nn.Tanh(), nn.Dropout(0.2)),
    "batch-norm-1d": lambda: dense(nn.BatchNorm1d(8, eps=0.1), nn.Tanh(), nn.Dropout(0.2, False)),
    "mixes-rows-slightly": lambda: dense(Lambda(lambda x: x + 1e-3 * x.mean(0))),
    "adapted": lambda: dense(Adapted(), nn.Tanh()),
    "tied": lambda: dense(*[nn.Linear(8, 8), nn.Tanh()] * 2),
    "pooled": lambda: convolutional(nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout2d(0.3)),
    "batch-norm-2d": lambda: convolutional(nn.BatchNorm2d(4), nn.SiLU(), nn.AvgPool2d(2)),
    "thin-strided": lambda: convolutional(nn.Tanh(), nn.Conv2d(4, 4, (3, 2), (2, 3), (1, 1))),
    "odd-rows": lambda: convolutional(nn.Conv2d(4, 2, 2), nn.Conv2d(2, 4, 2)),
    "dilated": lambda: convolutional(nn.Conv2d(4, 4, 3, 1, "same"), nn.Conv2d(4, 4, 2, 1, 0, 2)),
    "signal": lambda: signal(nn.Conv1d(3, 4, 5, 2, 1), nn.ReLU(), nn.MaxPool1d(5, 4, 1)),
    "signal-norms": lambda: signal(
        *(nn.Conv1d(3, 4, 3, 1, "same", bias=False), nn.BatchNorm1d(4), nn.Tanh()),
        *(nn.GroupNorm(2, 4), Lambda(lambda x: nn.functional.max_pool1d(x, 9))),
    ),
    "global-mean": lambda: convolutional(nn.Conv2d(4, 16, 2), nn.Tanh(), nn.AdaptiveAvgPool2d(1)),
    "column-means": lambda: convolutional(nn.ReLU(), nn.AdaptiveAvgPool2d((1, None))),
    "signal-mean": lambda: signal(nn.Conv1d(3, 16, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1)),
    "group-norm-first": lambda: nn.Sequential(nn.GroupNorm(1, 3), convolutional(nn.AvgPool2d(2))),
    "group-norm-flat": lambda: dense(nn.GroupNorm(2, 8, affine=False)),
    "tanh-by-keyword": lambda: dense(Lambda(lambda x: torch.tanh(input=x))),
    "in-place": lambda: dense(nn.ReLU(inplace=True)),
    "group-norm": lambda: convolutional(nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 3, groups=2)),
}
REPLICATED = {
    "lstm": recurrent,
    "second-derivative": lambda: dense(Lambda(with_slope)),
    "tanh-into": lambda: dense(Lambda(lambda x: x * torch.tanh(x.detach(), out=x.new_empty(0)))),
    "tanh-under-vmap": lambda: dense(Lambda(torch.vmap(torch.tanh))),
    "branching": lambda: dense(Lambda(lambda x: x if x.sum() > 0 else -x), nn.Dropout(0.3)),
}
PLAIN = {
    "noisy": lambda: dense(Lambda(lambda x: x + 1e-6 * torch.randn_like(x))),
    "counting": lambda: dense(Counting()),
}
NETWORKS = STACKED | REPLICATED | PLAIN


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(before)


def prepared(make, recipe=SGD, sizes=SIZES):
    with torch_seeded(0):
        network = make()
        jobs = [
            Job(torch.randn(size, *SHAPE), torch.randint(CLASSES, (size,)), recipe, seed)
            for seed, size in enumerate(sizes)
        ]
    return Trainer(network, CPU), copy.deepcopy(network.state_dict()), jobs


def way(trainer, jobs):
    chosen = trainer.fast.choose(jobs)
    return chosen and type(chosen.make())


def assert_plain(trainer, model, jobs):
    found, expected = trainer.train(model, jobs), trainer.train_plainly(model, jobs)
    errors = (found.values - expected.values).norm(dim=1)
    assert (errors < 1e-4 * expected.values.norm(dim=1)).all()
    torch.testing.assert_close(found.buffers, expected.buffers)


@pytest.mark.parametrize("recipe", [SGD, ADAM], ids=["sgd", "adam"])
@pytest.mark.parametrize("name", STACKED | REPLICATED)
def test_clients_trained_together_match_plain_training(name, recipe, caplog):
    trainer, model, jobs = prepared(NETWORKS[name], recipe)
    jobs[1] = replace(jobs[1], frozen=torch.arange(trainer.layout.size) % 3 == 0)
    jobs[2] = replace(jobs[2], recipe=replace(recipe, local_epochs=3))
    assert way(trainer, jobs) is (VmapTrainer if name in STACKED else Replica)
    assert_plain(trainer, model, jobs)
    assert not caplog.text


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("name", ["mlp", "in-place", "adapted", "lstm"])
def test_products_by_onednn_match_plain_training(name, monkeypatch):
    monkeypatch.setattr(products, "LARGE_PRODUCT", 1)
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    trainer, model, jobs = prepared(NETWORKS.get(name, lambda: mlp(SHAPE, CLASSES, "8-5")))
    assert name == "mlp" or way(trainer, jobs) is (Replica if name == "lstm" else VmapTrainer)
    assert_plain(trainer, model, jobs)


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize("height", [8, 9, 10, 11])
@pytest.mark.parametrize(("channels", "stride", "padding"), [(1, 1, 0), (3, 2, 2), (5, (3, 1), 1)])
def test_a_stacks_convolution_is_each_clients_own(
    channels, stride, padding, height, lanes, monkeypatch
):
    monkeypatch.setattr(images, "LANES", lanes)
    with torch_seeded(0):
        x, weight = torch.randn(3, 2, channels, height, 7), torch.randn(3, 4, channels, 3, 2)
        bias = torch.randn(3, 4)
    found = images.parted(images.convolve(x, weight, bias, stride, padding), 3)
    clients = zip(x, weight, bias, strict=True)
    expected = torch.stack([nn.functional.conv2d(*each, stride, padding) for each in clients])
    torch.testing.assert_close(images.channels_first(found), expected)


@pytest.mark.parametrize("name", PLAIN)
def test_what_copies_cannot_repeat_is_trained_plainly_and_quietly(name, caplog):
    trainer, model, jobs = prepared(PLAIN[name])
    assert way(trainer, jobs) is None
    assert trainer.train(model, jobs).values.any(1).all()
    assert not caplog.text


@pytest.mark.parametrize("recipe", [SGD, ADAM], ids=["sgd", "adam"])
def test_dropout_on_a_transposed_batch_matches_plain_training(recipe):
    """The order of its draws, and so whether it can be stacked, depends on PyTorch's release."""
    layers = Lambda(torch.t), nn.Dropout(0.3), Lambda(torch.t)
    trainer, model, jobs = prepared(lambda: dense(*layers), recipe)
    assert way(trainer, jobs)
    assert_plain(trainer, model, jobs)


def test_random_draws_that_the_trial_did_not_meet_still_follow_the_seed():
    noisy = Lambda(lambda x: x + torch.randn_like(x) if x.min() < 0 else x)
    trainer, model, jobs = prepared(lambda: nn.Sequential(noisy, dense()))
    assert way(trainer, jobs) is Replica
    assert torch.equal(trainer.train(model, jobs).values, trainer.train_plainly(model, jobs).values)


@pytest.mark.parametrize("name", ["pooled", "batch-norm-2d", "adapted"])
def test_a_few_unequal_sites_are_not_stacked(name):
    trainer, model, jobs = prepared(STACKED[name], sizes=(30, 9, 5))
    assert way(trainer, jobs) is Replica
    assert_plain(trainer, model, jobs)


@pytest.mark.parametrize("name", STACKED)
def test_short_batches_are_padded_unless_rows_mix(name):
    trainer, _, jobs = prepared(STACKED[name])
    assert trainer.fast.choose(jobs).make().pads == (name != "mixes-rows-slightly")


def test_regression_with_several_targets_is_stacked():
    trainer, model, jobs = prepared(STACKED["layer-norm"], replace(ADAM, loss="mse"))
    jobs = [replace(job, y=job.x[:, 0, 0, :CLASSES]) for job in jobs]
    assert way(trainer, jobs) is VmapTrainer
    assert_plain(trainer, model, jobs)


@pytest.mark.parametrize("name", ["dropout", "batch-norm-2d", "branching"])
def test_threads_repeat_exactly_whatever_was_trained_before(name, two_threads, monkeypatch):
    monkeypatch.setattr("fedthorn.training.batched.cpu.MOST_STACKED", 3)
    used, model, jobs = prepared(NETWORKS[name], ADAM)
    later = used.layout.add(model, used.train(model, jobs[::-1]).values[0])
    fresh, _, _ = prepared(NETWORKS[name])
    torch.testing.assert_close(used.train(later, jobs), fresh.train(later, jobs), rtol=0, atol=0)
    assert_plain(used, later, jobs)


@pytest.mark.parametrize("clients", [3, 20])
def test_a_small_mlp_gives_the_same_bits_on_any_number_of_threads(clients, two_threads):
    trainer, model, jobs = prepared(
        lambda: mlp(SHAPE, CLASSES, "256-256"), Recipe(), range(70, 70 + clients)
    )
    results = []
    for threads in (1, 5, 2):
        torch.set_num_threads(threads)
        results.append(trainer.train(model, jobs).values)
    assert all(torch.equal(each, results[0]) for each in results)


@pytest.mark.parametrize(
    ("loads", "size", "shares", "lengths"),
    [
        ([5, 4, 3, 2, 1], 2, 1, [2, 2, 1]),
        ([6, 4, 4, 2, 2, 1, 1], 4, 2, [2, 4, 1]),
        ([20, 1, 1, 1], 3, 2, [1, 3]),
        ([0, 0, 0], 2, 4, [2, 1]),
        ([], 2, 2, []),
    ],
)
def test_no_stack_takes_more_than_a_threads_share(loads, size, shares, lengths):
    parts = [loads[part] for part in divide(loads, size, shares)]
    assert [len(part) for part in parts] == lengths
    assert [load for part in parts for load in part] == loads


@pytest.mark.parametrize(("bytes_per_core", "cores"), [(2**26, 1), (2**8, 2)])
def test_large_steps_take_every_core_in_turn(bytes_per_core, cores, two_threads, monkeypatch):
    monkeypatch.setattr("fedthorn.training.batched.cpu.ACTIVATION_BYTES_PER_CORE", bytes_per_core)
    seen = []
    note = Lambda(lambda x: seen.append(torch.get_num_threads()) or x)
    trainer, model, jobs = prepared(lambda: convolutional(note, nn.AvgPool2d(2)), sizes=(9, 9))
    trainer.fast.choose(jobs)
    seen.clear()
    trainer.train(model, jobs)
    assert set(seen) == {cores}


def test_a_rounds_memory_is_used_again_only_once_no_view_of_it_is_left():
    trainer, model, jobs = prepared(lambda: mlp(SHAPE, CLASSES, "8"))
    kept = trainer.train(model, jobs).values[2:].numpy()
    before = kept.copy()
    address = trainer.train(model, jobs[::-1]).values.data_ptr()
    assert (kept == before).all()
    assert trainer.train(model, jobs[:3]).values.data_ptr() == address


def test_a_network_of_thin_and_wide_convolutions_matches_plain_training(monkeypatch):
    monkeypatch.setattr(operators, "MOST_THIN_WEIGHTS", 120)
    trainer, model, jobs = prepared(lambda: convolutional(nn.Conv2d(4, 4, 3)), sizes=(30, 9, 5))
    assert trainer.fast.choose(jobs).make().channels_last
    assert_plain(trainer, model, jobs)


def test_padding_that_overflows_after_batch_norm_spoils_no_gradient():
    swish = Lambda(lambda x: x / (1 + (-x).exp()))
    trainer, model, jobs = prepared(
        lambda: convolutional(nn.BatchNorm2d(4), swish, nn.AvgPool2d(2))
    )
    jobs = [replace(job, x=100 * job.x) for job in jobs]
    assert way(trainer, jobs) is VmapTrainer
    assert trainer.train(model, jobs).values.isfinite().all()


def test_an_error_on_a_thread_reaches_the_caller(two_threads):
    trainer, model, jobs = prepared(recurrent)
    jobs[3] = replace(jobs[3], y=jobs[3].y + CLASSES)
    with pytest.raises(IndexError, match="out of bounds"):
        trainer.train(model, jobs)


def test_a_diverging_client_leaves_its_stack_alone():
    trainer, model, jobs = prepared(STACKED["batch-norm-2d"])
    sound = trainer.train(model, jobs).values
    values = trainer.train(model, [replace(jobs[0], x=jobs[0].x * torch.nan), *jobs[1:]]).values
    assert values[0].isnan().any()
    assert torch.equal(values[1:], sound[1:])
