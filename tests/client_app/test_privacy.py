import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn
from torch.utils.data import TensorDataset

from fedthorn.client_app.app import app
from fedthorn.client_app.privacy import PrivacyMod, dp_sgd
from fedthorn.client_app.privacy_account import Account, usual_folder
from fedthorn.core.entropy import secret_generator
from fedthorn.errors import FedthornError
from fedthorn.federation.federation import Federation
from fedthorn.federation.rounds import Run
from fedthorn.leakage import Training, client_update
from fedthorn.settings.federation import RunSettings
from fedthorn.training.functional.model import flattened
from fedthorn.training.privacy.dp_sgd import NoisePlan, Steps, private_steps, spent
from tests.flower_grid import LocalGrid
from tests.server_app.test_server import SMALL, InProcess

CHANGE = torch.tensor([0.1, -0.9, 0.4, 0.0])


def context_of(node_config=None, run_config=None):
    return LocalGrid(None, [1], run_config, node_config).contexts[1]


def sent_change(mod, context=None, change=CHANGE, name="w", record_name="arrays"):
    """What a client that adds `change` to its weights lets the server see."""
    client = ClientApp(mods=[mod])
    context = context or context_of()

    @client.train()
    def handle(message, context):
        record = message.content["arrays"]
        weights = record.to_torch_state_dict()
        record.clear()
        record.update(ArrayRecord({name: weights["w"] + change, "count": weights["count"] + 1}))
        content = RecordDict({record_name: record, "metrics": MetricRecord({"num-examples": 4})})
        return Message(content, reply_to=message)

    arrays = ArrayRecord({"w": torch.ones_like(change), "count": torch.tensor(7)})
    alike = ArrayRecord({"w": -torch.ones_like(change), "count": torch.tensor(0)})
    config = ConfigRecord({"privacy-noise": 0.0, "sends": "gradient"})
    message = Message(
        RecordDict({"momentum": alike, "arrays": arrays, "config": config}), 1, "train"
    )
    reply = client(message, context).content[record_name].to_torch_state_dict()
    assert reply["count"] == 8
    return reply[name] - 1


def test_top_k_and_quantisation_act_on_the_change():
    assert sent_change(PrivacyMod()).tolist() == pytest.approx(CHANGE.tolist(), abs=1e-6)
    assert sent_change(PrivacyMod(top_k=0.5)).tolist() == pytest.approx([0, -0.9, 0.4, 0])
    assert sent_change(PrivacyMod(quantize_bits=3)).tolist() == pytest.approx([0, -0.9, 0.3, 0])


def test_a_reply_named_gradient_is_the_update_itself():
    sent = sent_change(PrivacyMod(top_k=0.5), record_name="gradient") + 1
    assert sent.tolist() == pytest.approx([1.1, 0, 1.4, 0])


def test_noise_has_its_size_and_ignores_global_seeds():
    draws = []
    for _ in range(2):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            draws.append(sent_change(PrivacyMod(noise=0.5), change=torch.zeros(20_000)))
    assert draws[0].std() == pytest.approx(0.5, rel=0.05)
    assert abs(torch.corrcoef(torch.stack(draws))[0, 1]) < 0.05


def test_a_private_seed_repeats_but_never_reuses_noise_on_another_update():
    mod = PrivacyMod(noise=1.0, seed=5)
    assert torch.equal(sent_change(mod), sent_change(mod))
    assert not torch.allclose(sent_change(mod, change=2 * CHANGE) - sent_change(mod), CHANGE)


def test_a_secret_generator_uses_more_than_32_bits_of_its_seed():
    one, other = (torch.rand(4000, generator=secret_generator(5 + high)) for high in (0, 2**32))
    assert one.mean() == pytest.approx(0.5, abs=0.03)
    assert abs(torch.corrcoef(torch.stack([one, other]))[0, 1]) < 0.1


def test_neither_the_run_nor_the_app_can_weaken_a_site():
    site = {"privacy-noise": 0.5, "privacy-max-norm": 1.0}
    context = context_of(site, {"privacy-noise": 0.0, "privacy-seed": 1})
    mod = PrivacyMod(noise=0.0, seed=1)
    one, other = (sent_change(mod, context, 1e4 * torch.ones(20_000)) for _ in range(2))
    assert one.std() == pytest.approx(0.5, rel=0.05)
    assert abs(one.mean()) < 0.05
    assert not torch.equal(one, other)


@pytest.mark.parametrize(
    ("node_config", "name", "fault"),
    [
        ({"privacy-nois": 1.0}, "w", "did you mean 'noise'"),
        ({"privacy-noise": 1.0}, "w", "needs privacy-max-norm"),
        ({"privacy-top-k": 0.5}, "renamed", "the server did not send"),
        ({"privacy-epsilon": 1.0}, "w", "requires DP-SGD"),
    ],
)
def test_what_cannot_be_protected_is_not_sent(node_config, name, fault):
    with pytest.raises(FedthornError, match=fault):
        sent_change(PrivacyMod(), context_of(node_config), name=name)


def test_importing_the_mod_loads_no_heavy_library():
    code = "import sys, fedthorn.client_app.privacy; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "flwr" in loaded.split()
    assert not {"torch", "ray", "opacus", "pandas"} & set(loaded.split())


@pytest.fixture
def site():
    generator = torch.Generator().manual_seed(0)
    rows = TensorDataset(torch.randn(40, 30, generator=generator), torch.arange(40) % 2)
    return nn.Sequential(nn.Linear(30, 100), nn.ReLU(), nn.Linear(100, 2)), rows


def train(model, optimizer, batches):
    for inputs, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()


@pytest.mark.parametrize("noise", [0.0, 2.0])
def test_the_audit_simulates_what_opacus_does(site, noise):
    model, rows = site
    before = deepcopy(model.state_dict())
    clipped = Training(sends="weights", lr=1.0, clip_norm=0.5)
    expected = client_update(model, *rows.tensors, clipped)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    with private_steps(model, optimizer, rows, Steps(noise, 1.0, 1), 0.5, torch.Generator()) as it:
        train(model, *it)
    gaps = [(w - before[n] - expected[n]).flatten() for n, w in model.state_dict().items()]
    assert torch.cat(gaps).std() == pytest.approx(noise * 0.5 / 40, rel=0.05, abs=1e-6)


def test_a_row_whose_gradient_overflows_stays_within_the_clip(site):
    model, rows = site
    rows.tensors[0][0, 0] = torch.inf
    before = nn.utils.parameters_to_vector(model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    with private_steps(model, optimizer, rows, Steps(0.0, 1.0, 1), 0.5, torch.Generator()) as it:
        train(model, *it)
    assert 0 < (nn.utils.parameters_to_vector(model.parameters()) - before).norm() <= 0.5


def test_epsilon_agrees_with_the_gaussian_mechanisms_bounds():
    # One full batch at σ = 4: the exact ε at δ = 1e-5 is 0.926, and the classical bound 1.211.
    assert 0.926 < spent([Steps(4.0, 1.0, 1)], 1e-5) < 1.211
    plan = NoisePlan.of(1.0, None, 2_000_000, 32, 100)
    assert 0.99 <= plan.epsilon <= 1.0
    assert plan.delta == 1e-7


def test_a_site_stops_when_its_budget_is_spent(site):
    model, rows = site
    context = context_of({"privacy-epsilon": 2.0})

    def one_round():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        asked = {"batch_size": 1, "local_steps": 6, "rounds": 2, "epsilon": 1000.0}
        with dp_sgd(model, optimizer, rows, context, **asked) as private:
            train(model, private.optimizer, private.batches)
        return private.epsilon

    assert one_round() < one_round() == pytest.approx(2.0, rel=0.01)
    with pytest.raises(FedthornError, match="is spent"):
        one_round()


def test_steps_outside_the_account_are_refused(site):
    model, rows = site
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    asked = {"batch_size": 8, "local_steps": 1, "rounds": 1, "epsilon": 1.0}
    with (
        pytest.raises(FedthornError, match="one step on each batch"),
        dp_sgd(model, optimizer, rows, context_of(), **asked) as private,
    ):
        train(model, private.optimizer, [rows.tensors])


class Remembers(nn.Module):
    def __init__(self, trained=False):
        super().__init__()
        self.largest = nn.Buffer(torch.zeros(30))
        self.shift = nn.Parameter(torch.zeros(30)) if trained else 0

    def forward(self, inputs):
        self.largest.copy_(inputs.amax(0))
        return inputs + self.shift


@pytest.mark.parametrize(
    ("layer", "fault"),
    [
        (nn.BatchNorm1d(30), "BatchNorm"),
        (nn.BatchNorm1d(30, affine=False, track_running_stats=False), "BatchNorm"),
        (nn.BatchNorm1d(30).requires_grad_(False), "BatchNorm"),
        (Remembers(), "buffers were changed outside DP-SGD"),
        (Remembers(trained=True), "cannot train this model"),
    ],
)
def test_a_layer_that_would_void_the_guarantee_is_refused(site, layer, fault):
    model, rows = nn.Sequential(layer, site[0]), site[1]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with (
        pytest.raises(FedthornError, match=fault),
        private_steps(model, optimizer, rows, Steps(1.0, 1.0, 1), 1.0, torch.Generator()) as it,
    ):
        train(model, *it)


def test_dict_rows_an_empty_first_batch_and_an_in_place_layer_all_train(site):
    model, rows = site
    model[1].inplace, before = True, model[0].weight.clone()
    named = [{"inputs": inputs, "label": int(label)} for inputs, label in rows]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with private_steps(model, optimizer, named, Steps(1.0, 0.02, 1), 1.0, torch.Generator()) as it:
        (batch,) = it[1]
        train(model, it[0], [batch.values()])
    assert len(batch["label"]) == 0
    assert model[1].inplace
    assert (model[0].weight - before).std().item() == pytest.approx(0.1, rel=0.1)


@pytest.mark.parametrize("stepped", ["the bare one", "another", "another, then the private one"])
def test_training_that_bypasses_the_private_optimizer_is_refused(site, stepped):
    model, rows = site
    optimizer, other = (torch.optim.SGD(model.parameters(), lr=0.1) for _ in range(2))
    asked = {"batch_size": 20, "local_steps": 1, "rounds": 1, "epsilon": 1.0}
    with (
        pytest.raises(FedthornError, match="outside DP-SGD"),
        dp_sgd(model, optimizer, rows, context_of(), **asked) as private,
    ):
        train(model, optimizer if stepped == "the bare one" else other, private.batches)
        if stepped.endswith("private one"):
            private.optimizer.step()
    train(model, optimizer, [rows.tensors])  # no guard is left behind


@pytest.mark.parametrize("sends", ["weights", "gradient"])
def test_our_own_client_obeys_its_site(tmp_path, sends):
    federation = Federation(RunSettings.of(SMALL, {"rounds": 1, "sends": sends, "out": tmp_path}))
    engine, sent = InProcess(federation), []

    def client(message, context):
        start = message.content["arrays"].to_torch_state_dict()
        reply = app(message, context)
        (record,) = reply.content.array_records.values()
        arrays = record.to_torch_state_dict().items()
        moved = [a != (start[name] if sends == "weights" else 0) for name, a in arrays]
        sent.append(sum(int(each.sum()) for each in moved))
        return reply

    engine.grid = LocalGrid(client, range(4), node_config={"privacy-top-k": 1e-9})
    Run(federation, engine).play()
    assert sent == [1] * 4


@pytest.mark.parametrize("sends", ["weights", "gradient"])
def test_our_own_client_trains_by_dp_sgd_where_its_site_asks(tmp_path, sends):
    plain = {"learning-rate": 0.1, "lr-decay": 1, "momentum": 0, "weight-decay": 0}
    steps = {"rounds": 2, "local-epochs": 2, "batch-size": 4}
    federation = Federation(RunSettings.of(SMALL, plain, steps, {"sends": sends, "out": tmp_path}))
    engine, sent = InProcess(federation), []

    def client(message, context):
        start = flattened(message.content["arrays"].to_torch_state_dict().values())
        reply = app(message, context)
        (record,) = reply.content.array_records.values()
        sent.append(flattened(record.to_torch_state_dict().values()) - start * (sends == "weights"))
        return reply

    engine.grid = LocalGrid(client, range(4), node_config={"privacy-epsilon": 1.0})
    Run(federation, engine).play()
    (taken,) = (
        Steps(*each) for each in Account.read(usual_folder() / "privacy-account-0.json").steps
    )
    assert (len(sent), taken.sample_rate, taken.number) == (8, 0.5, 8)
    assert 0.99 <= spent([taken], 1e-5) <= 1
    # Each of four steps has noise σ/4, which a weight change sums and a gradient averages.
    spread = taken.noise_multiplier / 4 * (0.1 * 2 if sends == "weights" else 1 / 2)
    assert torch.cat(sent).std() == pytest.approx(spread, rel=0.05)
