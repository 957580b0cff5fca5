"""From training through Flower to a client's rows, with nothing but the recording between."""

import json
import shutil
import stat

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from typer.testing import CliRunner

from fedthorn.cli import app
from fedthorn.core.seeds import torch_seeded
from fedthorn.errors import FedthornError
from fedthorn.experiments import run
from fedthorn.experiments.reconstruction.recordings import reconstruct_recording
from fedthorn.federation.federation import Federation
from fedthorn.leakage import TableEncoder
from fedthorn.settings.federation import RunSettings
from fedthorn.strategies import Curious, Median
from tests.flower_grid import LocalGrid
from tests.server_app.test_server import SMALL, run_on_flower
from tests.strategies import patients

MODEL = "tests.strategies.patients:Net"
RATE = 0.1
ONE_STEP = [{"sends": "gradient"}, {"local-epochs": 1}]
NODES = [21, 22, 23]
SHARDS = {21: range(8), 22: range(8, 20), 23: range(20, 26)}


def client(message, context):
    """A user's own client: one step of SGD, in plain PyTorch."""
    net, rows = patients.Net(), SHARDS[context.node_id]
    sent = message.content["arrays"]
    arrays = map(torch.from_numpy, sent.to_numpy_ndarrays())
    net.load_state_dict(dict(zip(net.state_dict(), arrays, strict=True)))
    torch.nn.functional.cross_entropy(net(patients.INPUTS[rows]), patients.LABELS[rows]).backward()
    trained = {key: w - RATE * w.grad for key, w in zip(sent, net.parameters(), strict=True)}
    metrics = MetricRecord({"num-examples": len(rows)})
    return Message(
        RecordDict({"arrays": ArrayRecord(trained), "metrics": metrics}), reply_to=message
    )


def train(strategy, client=client, named=True):
    with torch_seeded(0):
        model = patients.Net().state_dict()
    arrays = ArrayRecord(model if named else [array.numpy() for array in model.values()])
    return strategy.start(LocalGrid(client, NODES), arrays, num_rounds=2).arrays


def attack(folder, captures="captures", **flags):
    patients.ENCODER.save(folder / "schema.json")
    flags = {"model": MODEL, "learning_rate": RATE, "schema": folder / "schema.json", **flags}
    return reconstruct_recording(folder / captures, out=folder / "out", **flags)


def recovered(folder):
    table = pd.read_csv(folder / "rows.csv").iloc[:, 3:]
    return sorted(table.replace("^'=", "=", regex=True).itertuples(index=False, name=None))


def true_rows(rows):
    table = patients.FEATURES.iloc[rows].copy()
    table.insert(0, "label", patients.LABELS[rows].numpy())
    return sorted(table.itertuples(index=False, name=None))


def without_numbers(rows):
    return sorted((label, ward, group, doctor) for label, _, ward, group, doctor, _ in rows)


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    path = tmp_path_factory.mktemp("recorded") / "captures"
    train(Curious(Median(fraction_evaluate=0), path))
    return path


@pytest.fixture
def folder(captures, tmp_path):
    shutil.copytree(captures, tmp_path / "captures")
    return tmp_path


@pytest.mark.parametrize("named", [True, False])
def test_a_users_own_project_gives_up_a_clients_rows(named, tmp_path):
    recorded = train(Curious(Median(fraction_evaluate=0), tmp_path / "captures"), named=named)
    assert recorded == train(Median(fraction_evaluate=0), named=named)

    patients.ENCODER.save(tmp_path / "schema.json")
    flags = f"--model {MODEL} --learning-rate {RATE} --rounds 2 --clients 22".split()
    paths = [tmp_path / "captures", "--schema", tmp_path / "schema.json", "--out", tmp_path / "out"]
    result = CliRunner().invoke(app, ["reconstruct", *map(str, paths), *flags])

    assert "12 of 12" in result.stdout
    assert recovered(tmp_path / "out") == true_rows(SHARDS[22])


@pytest.mark.parametrize(
    ("protocol", "attacked", "owners"),
    [
        *[(protocol, {"clients": 3}, [3]) for protocol in ONE_STEP],
        pytest.param({"batch-size": 4}, {"clients": 0}, [0], marks=pytest.mark.slow),
        pytest.param(
            {"topology": "ring", "local-epochs": 1, "client-rows": 4},
            {},
            [2, 3, 0],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_run_leaves_all_that_the_attack_needs(protocol, attacked, owners, tmp_path):
    paths = {"out": tmp_path / "run", "record": tmp_path / "captures"}
    settings = RunSettings.of(SMALL, protocol, paths, {"model": "mlp(hidden=64-64)"})
    run_on_flower(settings)
    found = reconstruct_recording(paths["record"], out=tmp_path / "out", rounds=3, **attacked)
    shards = Federation(settings).shards
    truth = true_rows(np.concatenate([shards[each] for each in owners]))
    # After several steps the numbers come back only roughly; one step gives them exactly.
    compared = sorted if protocol in ONE_STEP else without_numbers
    assert compared(recovered(found.path)) == compared(truth)


@pytest.mark.slow
def test_adult_in_flowers_own_simulation(data_dir, tmp_path):
    settings = {"task": "adult", "model": "mlp(hidden=100-100)", "clients": 2, "rounds": 2}
    settings |= {"client-rows": 32, "sends": "gradient", "data-dir": data_dir}
    run(settings, engine="flower", record=tmp_path / "captures", out=tmp_path / "run")
    found = reconstruct_recording(tmp_path / "captures", out=tmp_path / "out", rounds=2, clients=1)

    federation = Federation(RunSettings.of(settings))
    truth = federation.task.encoder.decode(federation.task.train.x[federation.shards[1]])
    table = pd.read_csv(found.table("rows"))[truth.columns].drop(columns="fnlwgt")
    assert found.summary["certified_rows"] == 32
    assert sorted(table.values.tolist()) == sorted(truth[table.columns].values.tolist())


def test_the_output_is_private_and_text_stays_text(folder):
    found = attack(folder, model="tests.strategies.patients:INSTANCE", limit=3)
    summary, page = found.summary, found.report.read_text()
    assert (summary["updates"], summary["matching_updates"], summary["certified_rows"]) == (
        3,
        6,
        26,
    )
    assert stat.S_IMODE(found.path.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in found.path.iterdir()} == {0o600}
    assert "'=cmd|calc" in {row["ward"] for row in found.rows("rows")}
    assert ">=cmd|calc<" in page
    assert "&lt;script&gt;alert(1)" in page
    assert "<script>alert" not in page


def replying(change):
    def spoilt(message, context):
        reply = client(message, context)
        sent = message.content["arrays"].to_torch_state_dict()
        trained = reply.content["arrays"].to_torch_state_dict()
        reply.content["arrays"] = ArrayRecord({k: change(sent[k], trained[k]) for k in sent})
        return reply

    return spoilt


@pytest.mark.parametrize(
    ("change", "flags", "reason"),
    [
        (lambda sent, trained: sent, {}, "is zero"),
        (lambda sent, trained: trained * torch.nan, {}, "NaN"),
        (lambda sent, trained: trained / 0, {}, "infinite"),
        (lambda sent, trained: (sent - trained) / RATE, {}, "--sends gradient"),
        (lambda sent, trained: trained, {"sends": "gradient"}, "--sends weights"),
        (lambda sent, trained: trained, {"client_rows": 10**9}, "Cannot attack"),
    ],
)
def test_an_unusable_update_is_inconclusive_and_has_no_score(change, flags, reason, tmp_path):
    train(Curious(FedAvg(fraction_evaluate=0), tmp_path / "captures"), replying(change))
    found = attack(tmp_path, limit=1, **flags)
    summary = found.summary
    assert summary["status"] == "inconclusive"
    assert summary["rows"] is summary["certified_rows"] is summary["certified_share"] is None
    assert reason in found.rows("updates")[0]["inconclusive"]
    assert "Inconclusive: no update could be attacked" in found.report.read_text()


def test_the_command_fails_when_all_is_inconclusive(folder):
    patients.ENCODER.save(folder / "captures" / "schema.json")
    flags = ["--model", MODEL, "--sends", "gradient", "--out", str(folder / "out")]
    result = CliRunner().invoke(app, ["reconstruct", str(folder / "captures"), *flags])
    assert isinstance(result.exception, FedthornError)
    assert "says nothing about privacy" in str(result.exception)


def cut(name, share):
    def damage(captures):
        data = (captures / name).read_bytes()
        (captures / name).write_bytes(data[: int(share * len(data))])

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (cut("000000.safetensors", 0), "truncated or damaged"),
        (cut("000001.safetensors", 0.999), "truncated or damaged"),
        (cut("recording.json", 0.5), "truncated or damaged"),
        (lambda captures: (captures / "000001.safetensors").unlink(), "truncated or damaged"),
        (lambda captures: (captures / "recording.json").unlink(), "is not a recording"),
    ],
)
def test_a_truncated_recording_is_refused_before_any_attack(damage, cause, folder):
    damage(folder / "captures")
    with pytest.raises(FedthornError, match=cause):
        attack(folder, limit=1)
    assert not (folder / "out").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"model": "mlp(hidden=64-64)"}, "only one of the recording and the model has"),
        ({"model": "tests.strategies.patients:task"}, "torch.nn.Module"),
        ({"model": None}, "--model"),
        ({"schema": None}, "--schema"),
        ({"rounds": "3-9"}, "no update of those rounds"),
        ({"method": "tablek"}, "did you mean 'tableak'"),
        ({"loss": "hinge"}, "loss"),
    ],
)
def test_a_mismatch_is_refused_before_any_attack(flags, cause, folder):
    with pytest.raises(FedthornError, match=cause):
        attack(folder, **flags)
    assert not (folder / "out").exists()


def test_another_tables_schema_is_refused(folder):
    TableEncoder.fit(patients.FEATURES[["age", "ward"]]).save(folder / "other.json")
    with pytest.raises(FedthornError, match="does not take rows of 6 inputs"):
        attack(folder, schema=folder / "other.json")


def test_a_recording_cannot_name_code_to_import(folder):
    left = {"format": 1, "settings": {"MODEL": MODEL, "out": str(folder / "elsewhere")}}
    (folder / "captures" / "training.json").write_text(json.dumps(left))
    with pytest.raises(FedthornError, match="--model"):
        attack(folder, model=None)
