"""Audits of what a plain PyTorch client really sent through Flower."""

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from torch import nn
from typer.testing import CliRunner

from fedthorn.cli import app
from fedthorn.core.seeds import torch_seeded
from fedthorn.errors import FedthornError
from fedthorn.experiments import audit
from fedthorn.leakage import TableEncoder
from fedthorn.runs.folder import OutputFolder
from fedthorn.strategies import Curious
from tests.flower_grid import LocalGrid

RANDOM = np.random.default_rng(0)
FEATURES = pd.DataFrame(RANDOM.normal(size=(600, 8)).round(2), columns=list("abcdefgh")).assign(
    town=[f"zq-town-{number}" for number in RANDOM.choice(40, 600)]
)
TABLE = FEATURES.assign(ill=np.where(FEATURES["a"] > 0, "yes", "no"))
ENCODER = TableEncoder.fit(FEATURES)
SHARDS = {21: slice(48), 22: slice(48, 88), 23: slice(88, 128)}
QUICK = {"batch_size": 16, "local_epochs": 1, "effort": 0.02, "trials": 2, "sensitive": "ill"}


def network():
    return nn.Sequential(nn.Linear(ENCODER.width, 48), nn.ReLU(), nn.Linear(48, 2))


def client(message, context):
    model, rows = network(), TABLE[SHARDS[context.node_id]]
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    inputs, labels = ENCODER.encode(rows), torch.tensor((rows["ill"] == "yes").to_numpy()).long()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.randperm(len(rows)).split(16):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()
    counts = MetricRecord({"num-examples": len(rows)})
    reply = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": counts})
    return Message(reply, reply_to=message)


def record(path, **chosen):
    with torch_seeded(0):
        strategy = Curious(FedAvg(fraction_evaluate=0), path, **chosen)
        strategy.start(LocalGrid(client, SHARDS), ArrayRecord(network().state_dict()), num_rounds=5)
    return path


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    return record(tmp_path_factory.mktemp("recorded") / "captures")


def test_a_sites_own_table_is_found_in_what_it_sent(captures, tmp_path):
    TABLE[SHARDS[21]].to_csv(tmp_path / "site.csv", index=False)
    ENCODER.save(tmp_path / "schema.json")
    flags = QUICK | {"label": "ill", "recording": captures, "schema": tmp_path / "schema.json"}
    flags |= {"model": f"{__name__}:network", "fail_above": 0.05, "out": tmp_path / "out"}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    result = CliRunner().invoke(app, ["audit", str(tmp_path / "site.csv"), *words])
    assert result.exit_code == 3, result.output
    summary = OutputFolder(tmp_path / "out").summary
    (finding,) = summary["findings"]
    assert (summary["verdict"], summary["recording"]["client"]) == ("exposed", "21")
    assert summary["membership_tpr"] > 0.6 > 0.1 > summary["membership_control_tpr"]
    assert finding["rare_accuracy"] == 1 > finding["rare_control"]
    assert not [each for each in (tmp_path / "out").iterdir() if "zq-town" in each.read_text()]


def test_rows_that_the_site_never_had_are_not_found(tmp_path):
    given = {"model": network, "encoder": ENCODER, "holdout": TABLE[200:], "out": tmp_path / "out"}
    given |= {"recording": record(tmp_path / "alone", clients=[21]), "local_steps": 1}
    summary = audit(TABLE[128:176], "ill", **given, **QUICK).summary
    assert summary["findings"][0]["questions"]["membership"]["verdict"] == "attack-failed"
    assert summary["verdict"] == "inconclusive"
    assert "no trace of this table" in summary["reason"]


def test_a_recording_that_was_cut_short_passes_no_gate(tmp_path):
    given = {"model": network, "encoder": ENCODER, "out": tmp_path / "out", "fail_above": 1}
    given |= {"recording": record(tmp_path / "short", clients=[21], megabytes=0.05)}
    summary = audit(TABLE[SHARDS[21]], "ill", **given, **QUICK).summary
    assert "ended before the training did" in summary["findings"][0]["doubt"]
    assert summary["failure"] == "the audit is inconclusive"


def test_a_table_that_fits_several_clients_needs_one_named(captures, tmp_path):
    given = {"model": network, "encoder": ENCODER, "recording": captures, "out": tmp_path / "out"}
    with pytest.raises(FedthornError, match=r"--client.*22 \(40 rows\)"):
        audit(TABLE[SHARDS[22]], "ill", **given)
    assert not (tmp_path / "out").exists()
