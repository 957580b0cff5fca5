"""Every way of training gives what a textbook PyTorch loop gives."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from fedthorn.core.layout import Layout
from fedthorn.core.seeds import torch_seeded
from fedthorn.errors import FedthornError
from fedthorn.tasks import Recipe
from fedthorn.tasks.models import CharacterLSTM, mlp
from fedthorn.training.batched import cuda_graph, dense, stacked
from fedthorn.training.batched.graphs import Stream
from fedthorn.training.job import Job, Trained
from fedthorn.training.plain import PlainTrainer
from fedthorn.training.trainer import Trainer

CPU = torch.device("cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SHAPE, CLASSES = (2, 4, 4), 5
RECIPE = Recipe(local_epochs=2, batch_size=4, weight_decay=0.01, max_grad_norm=0.8)


class Viewing(nn.Module):
    """Written as tutorials are, with a `view` and a layer that is never used."""

    def __init__(self):
        super().__init__()
        self.convolution, self.dense = nn.Conv2d(2, 3, 3), nn.Linear(12, CLASSES)
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        return self.dense(self.convolution(x).relu().view(len(x), -1))


def convolutional(*middle):
    return nn.Sequential(nn.Conv2d(2, 3, 3), *middle, nn.Flatten(), nn.Linear(12, CLASSES))


NETWORKS = {
    "dense": lambda: mlp(SHAPE, CLASSES, "9-7"),
    "batch-norm": lambda: convolutional(nn.BatchNorm2d(3), nn.ReLU()),
    "viewing": Viewing,
    "lstm": lambda: CharacterLSTM(CLASSES, 4, 6),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield torch.device(request.param)


def build(make, device, dropout=False):
    with torch_seeded(0):
        network = make().to(device)
    for module in network.modules():
        if isinstance(module, nn.Dropout) and not dropout:
            module.p = 0.0
    return network, {name: array.clone() for name, array in network.state_dict().items()}


def jobs_for(network, device, sizes=(11, 2, 8, 3, 18, 6), recipe=RECIPE):
    generator = torch.Generator().manual_seed(1)
    jobs = []
    for seed, size in enumerate(sizes):
        x = torch.randn(size, *SHAPE, generator=generator)
        if isinstance(network, CharacterLSTM):
            x = torch.randint(CLASSES, (size, 6), generator=generator)
        y = torch.randint(CLASSES, (size,), generator=generator)
        jobs.append(Job(x.to(device), y.to(device), recipe, seed))
    return jobs


def varied(jobs, size):
    """As attacks leave them: some with their own recipes, and one with frozen coordinates."""
    changes = [
        {"local_epochs": 3},
        {"learning_rate": 0.1},
        {"momentum": 0.0, "max_grad_norm": 0.0},
        {"batch_size": 1000},
    ]
    changed = [
        replace(j, recipe=replace(j.recipe, **c)) for j, c in zip(jobs, changes, strict=False)
    ]
    frozen = torch.arange(size, device=jobs[0].x.device) % 3 == 0
    return [*changed, replace(jobs[-2], frozen=frozen), jobs[-1]]


def textbook(network, model, job):
    network = copy.deepcopy(network).to(job.x.device).train()
    network.load_state_dict(model)
    recipe, layout = job.recipe, Layout.of(model)
    shared = {"lr": recipe.learning_rate, "weight_decay": recipe.weight_decay}
    if recipe.local_optimizer == "adam":
        optimizer = torch.optim.Adam(network.parameters(), **shared)
    else:
        optimizer = torch.optim.SGD(network.parameters(), momentum=recipe.momentum, **shared)
    loss = nn.MSELoss() if recipe.loss == "mse" else nn.CrossEntropyLoss()
    for rows in job.batches():
        optimizer.zero_grad()
        loss(network(job.x[rows]).squeeze(1), job.y[rows]).backward()
        for name, weight in network.named_parameters():
            if job.frozen is not None and weight.grad is not None:
                weight.grad[layout.split(job.frozen)[name]] = 0
        if recipe.max_grad_norm:
            nn.utils.clip_grad_norm_(network.parameters(), recipe.max_grad_norm)
        optimizer.step()
    return network.state_dict()


def assert_textbook(trained, network, model, jobs):
    layout = Layout.of(model)
    for row, job in enumerate(jobs):
        expected = textbook(network, model, job)
        update = layout.flatten(expected) - layout.flatten(model)
        assert (trained.values[row] - update).norm() < 1e-4 * update.norm()
        for name in layout.buffers:
            torch.testing.assert_close(trained.buffers[name][row], expected[name])


@pytest.mark.parametrize("name", NETWORKS)
def test_updates_are_those_of_a_textbook_loop(name, device):
    network, model = build(NETWORKS[name], device)
    trainer = Trainer(copy.deepcopy(network), device)
    few = jobs_for(network, device, sizes=(7, 4))
    many = varied(jobs_for(network, device), trainer.layout.size)
    for jobs in (few, many, few):
        trained = trainer.train(model, jobs)
        assert_textbook(trained, network, model, jobs)
        model = trainer.layout.add(model, trained.values[0])
    assert trainer.fast is not None


@pytest.mark.parametrize("name", NETWORKS)
def test_adam_is_torchs_with_fresh_state_for_every_job(name, device):
    network, model = build(NETWORKS[name], device)
    trainer = Trainer(copy.deepcopy(network), device)
    adam = replace(RECIPE, local_optimizer="adam", learning_rate=0.01)
    jobs = varied(jobs_for(network, device, recipe=adam), trainer.layout.size)
    jobs += jobs_for(network, device, sizes=[7])
    for _ in range(2):
        assert_textbook(trainer.train(model, jobs), network, model, jobs)
    assert trainer.fast is not None


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
@pytest.mark.parametrize("outputs", [1, 3])
def test_regression_minimises_the_mean_squared_error(optimizer, activation, outputs, device):
    network, model = build(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(32, 9), activation(), nn.Linear(9, outputs)),
        device,
    )
    recipe = replace(RECIPE, loss="mse", local_optimizer=optimizer, learning_rate=0.01)
    # Whole targets, among them the -1 that pads class numbers.
    jobs = [
        replace(job, y=job.x[:, 0, 0, :outputs].round().squeeze(1))
        for job in jobs_for(network, device, recipe=recipe)
    ]
    trainer = Trainer(copy.deepcopy(network), device)
    assert_textbook(trainer.train(model, jobs), network, model, jobs)
    assert trainer.fast is not None


def test_a_loss_that_does_not_fit_the_labels_is_refused():
    network, model = build(NETWORKS["dense"], CPU)
    jobs = jobs_for(network, CPU, recipe=replace(RECIPE, loss="mse"))
    with pytest.raises(FedthornError, match="class numbers need the loss cross-entropy, not mse"):
        Trainer(network, CPU).train(model, jobs)


@pytest.mark.parametrize("name", NETWORKS)
def test_replicas_schedule_uneven_jobs_correctly_without_graphs(name, monkeypatch):
    class Eager(Stream):
        generator = torch.Generator()

    monkeypatch.setattr(cuda_graph, "GraphStream", Eager)
    monkeypatch.setattr(cuda_graph.CudaGraphTrainer, "_affordable", lambda self, example: 2)
    network, model = build(NETWORKS[name], CPU)
    jobs = jobs_for(network, CPU)
    learner = PlainTrainer(copy.deepcopy(network), CPU, "float32")
    trained = Trained.empty(len(jobs), learner.layout, model, CPU)
    fast = cuda_graph.CudaGraphTrainer(learner, jobs[0])
    fast.train(model, jobs, range(len(jobs)), trained)
    assert fast.pads == (name != "batch-norm")
    assert_textbook(trained, network, model, jobs)


def test_stack_size_does_not_change_updates(device, monkeypatch):
    network, model = build(NETWORKS["dense"], device)
    jobs = jobs_for(network, device)
    monkeypatch.setattr(stacked, "MOST_CLIENTS", 4)
    assert_textbook(Trainer(network, device).train(model, jobs), network, model, jobs)


@pytest.mark.parametrize("middle", [[], [nn.BatchNorm2d(3)]])
def test_dropout_follows_the_job_not_its_company_or_history(middle, device):
    network, model = build(lambda: convolutional(*middle, nn.Dropout(0.5)), device, dropout=True)
    jobs = jobs_for(network, device, sizes=range(10, 30))
    trainer = Trainer(copy.deepcopy(network), device)
    together = trainer.train(model, jobs).values
    assert torch.equal(trainer.train(model, jobs).values, together)
    few = Trainer(network, device).train(model, jobs[:3]).values
    torch.testing.assert_close(few, together[:3], rtol=0, atol=1e-5 if few.is_cpu else 0)


def test_a_stack_repeats_exactly_whatever_it_trained_before(device):
    network, model = build(NETWORKS["dense"], device)
    jobs = jobs_for(network, device)
    used = Trainer(copy.deepcopy(network), device)
    used.train(model, varied(jobs, used.layout.size))
    fresh = Trainer(network, device)
    assert torch.equal(used.train(model, jobs).values, fresh.train(model, jobs).values)


def test_embedding_gradients_repeat_exactly(device):
    network, model = build(NETWORKS["lstm"], device)
    with torch_seeded(0):
        x = torch.randint(CLASSES, (256, 40)).to(device)
    jobs = [Job(x, x[:, 0], replace(RECIPE, batch_size=128), seed=0)]
    trainer = Trainer(network, device)
    assert torch.equal(trainer.train(model, jobs).values, trainer.train(model, jobs).values)


def test_one_diverging_client_leaves_the_others_alone(device):
    network, model = build(NETWORKS["dense"], device)
    first, *others = jobs_for(network, device)
    jobs = [replace(first, x=first.x * torch.nan), *others]
    values = Trainer(network, device).train(model, jobs).values
    assert values[0].isnan().any()
    assert_textbook(Trained(values[1:], {}), network, model, others)


def test_batch_norm_skips_a_lone_last_row(device):
    layers = nn.Flatten(), nn.BatchNorm1d(32), nn.Linear(32, CLASSES)
    network, model = build(lambda: nn.Sequential(*layers), device)
    trained = Trainer(network, device).train(model, jobs_for(network, device, sizes=[9]))
    assert trained.buffers["1.num_batches_tracked"].tolist() == [4]


def test_bfloat16_is_close_to_float32_but_not_the_same(device):
    network, model = build(lambda: convolutional(nn.Tanh()), device)
    jobs = jobs_for(network, device)
    exact = Trainer(copy.deepcopy(network), device).train(model, jobs).values
    reduced = Trainer(network, device, "bfloat16").train(model, jobs).values
    assert 1e-4 < (reduced - exact).norm() / exact.norm() < 0.05


def test_training_leaves_the_model_and_the_global_generator_alone(device):
    network, model = build(lambda: convolutional(nn.Dropout()), device, dropout=True)
    before, state = copy.deepcopy(model), torch.get_rng_state()
    Trainer(network, device).train(model, jobs_for(network, device))
    torch.testing.assert_close(model, before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_every_epoch_visits_every_row_once_in_a_new_order():
    job = Job(torch.zeros(10), torch.zeros(10), RECIPE, seed=0)
    batches = job.batches()
    assert [len(batch) for batch in batches] == [4, 4, 2, 4, 4, 2]
    first, second = torch.cat(batches).view(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_only_plain_dense_networks_are_stacked():
    shared = nn.Linear(3, 3)
    hooked, partly_fixed = mlp((3,), 2), mlp((3,), 2)
    hooked[1].register_forward_hook(lambda module, inputs, output: 2 * output)
    partly_fixed[1].requires_grad_(False)
    assert dense.stackable(nn.Sequential(shared))
    for network in (
        nn.Sequential(shared, nn.ReLU(), shared),
        nn.Sequential(shared, nn.ReLU()),
        nn.Sequential(shared, nn.Tanh(), nn.Linear(3, 2)),
        nn.Sequential(nn.Linear(3, 2, bias=False)),
        mlp((3,), 2).double(),
        hooked,
        partly_fixed,
    ):
        assert not dense.stackable(network)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Counting(nn.Module):
    """Python state, which a graph would freeze."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (-1) ** self.calls


@needs_gpu
@pytest.mark.parametrize("layer", [Branching, Counting])
def test_a_network_that_cannot_be_replayed_runs_plainly_and_says_so(layer, caplog):
    device = torch.device("cuda")
    network, model = build(lambda: convolutional(layer()), device)
    trainer = Trainer(network, device)
    values = trainer.train(model, jobs_for(network, device)).values
    assert trainer.fast is None
    assert "one at a time" in caplog.text
    assert values.isfinite().all()
    assert values.any(1).all()


def test_accuracy_counts_top_scores(device):
    network = nn.Sequential(nn.Linear(2, 2))
    model = {"0.weight": torch.eye(2, device=device), "0.bias": torch.zeros(2, device=device)}
    x = torch.tensor([[1.0, 0], [0, 1], [0, 1], [3, 2]], device=device).repeat(700, 1)
    y = torch.tensor([0, 1, 0, 0], device=device).repeat(700)
    assert Trainer(network, device).accuracy(model, x, y) == 0.75


@pytest.mark.parametrize("last", [[], [nn.Flatten(0)]])
def test_one_output_is_predicted_as_a_value(last):
    model = {"0.weight": torch.tensor([[1.0, 2]]), "0.bias": torch.tensor([0.5])}
    trainer = Trainer(nn.Sequential(nn.Linear(2, 1), *last), CPU)
    assert trainer.predict(model, torch.tensor([[1.0, 1], [2, -3]])).tolist() == [3.5, -3.5]
