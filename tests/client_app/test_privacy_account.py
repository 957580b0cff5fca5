import multiprocessing
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from flwr.app import Context, RecordDict
from typer.testing import CliRunner

from fedthorn.cli.privacy import app
from fedthorn.client_app.privacy import dp_sgd
from fedthorn.client_app.privacy_account import Account, spend, usual_folder
from fedthorn.errors import FedthornError
from fedthorn.training.privacy.dp_sgd import Steps, spent

STORED = Path(__file__).parents[1] / "fixtures/privacy-account-0.2.0/privacy-account.json"
SITE = {"privacy-epsilon": 2.0}
ROWS = torch.utils.data.TensorDataset(torch.zeros(10, 2))


def one_round(config, run=1, model=None, **keywords):
    """As a node that has just restarted, and whose process dies before it trains."""
    model, node = model or torch.nn.Linear(2, 2), Context(run, run, config, RecordDict(), {})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    asked = {"batch_size": 10, "local_steps": 1, "rounds": 2, **keywords}
    with dp_sgd(model, optimizer, ROWS, node, **asked) as private:
        return private.epsilon


def test_the_budget_lasts_across_restarts_runs_and_node_ids(tmp_path):
    assert one_round(SITE, run=1) < one_round(SITE, run=2) == pytest.approx(2, rel=0.01)
    for escape in ({}, {"epsilon": 100}, {"account": tmp_path / "new.json"}, {"rounds": 1000}):
        with pytest.raises(FedthornError, match="is spent"):
            for _ in range(20):
                one_round(SITE, run=3, **escape)
    assert one_round(SITE | {"partition-id": 1}) < 2


def test_an_apps_own_epsilon_lasts_on_a_supernode_but_not_in_a_simulation(monkeypatch):
    assert one_round({}, epsilon=2) == one_round({}, epsilon=2)
    assert not usual_folder().exists()
    monkeypatch.setattr(sys, "argv", ["/venv/bin/flwr-clientapp"])
    assert one_round({}, epsilon=2) < one_round({}, epsilon=2)


def test_a_model_that_cannot_train_costs_nothing():
    with pytest.raises(FedthornError, match="BatchNorm"):
        one_round(SITE, model=torch.nn.BatchNorm1d(2))
    assert not usual_folder().exists()


@pytest.mark.parametrize(
    "text", ["", "{}", '{"steps": [[1, 1, -5]]}', '{"format": 2, "steps": []}']
)
def test_a_damaged_account_is_not_taken_for_a_new_one(tmp_path, text):
    (path := tmp_path / "account.json").write_text(text)
    with pytest.raises(FedthornError, match="is damaged"):
        one_round(SITE | {"privacy-account": str(path)})
    assert path.read_text() == text


def test_what_an_earlier_release_spent_stays_spent(tmp_path):
    path = Path(shutil.copy(STORED, tmp_path))
    shown = CliRunner().invoke(app, ["show", str(path)]).output
    assert "epsilon 1.18 of 2, at delta 1e-05\nSteps    105" in shown
    with pytest.raises(FedthornError, match="is spent"):
        spend(Steps(20.0, 1.0, 1), 1.18, 1e-5, path, None)
    spend(Steps(20.0, 1.0, 1), 2.0, 1e-5, path, None)
    assert Account.read(path).steps == ((4.0, 0.1, 100), (20.0, 1.0, 6))


def test_an_account_that_would_not_last_stops_the_site(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FedthornError, match="cannot keep the privacy account"):
        one_round(SITE | {"privacy-account": str(tmp_path / "file" / "account.json")})
    with pytest.raises(FedthornError, match="must be a full path"):
        one_round(SITE | {"privacy-account": "account.json"})


@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_processes_together_spend_the_budget_once(tmp_path):
    path, budget = tmp_path / "account.json", spent([Steps(10.0, 1.0, 30)], 1e-5)
    forking = multiprocessing.get_context("fork")
    granted = forking.Value("i", 0)

    def node():
        with suppress(FedthornError):
            for _ in range(30):
                spend(Steps(10.0, 1.0, 1), budget, 1e-5, path, None)
                with granted.get_lock():
                    granted.value += 1

    nodes = [forking.Process(target=node) for _ in range(2)]
    for each in nodes:
        each.start()
    for each in nodes:
        each.join()
    assert granted.value == 30
    assert Account.read(path).steps == ((10.0, 1.0, 30),)


def test_show_and_reset():
    def command(*words, **more):
        return CliRunner().invoke(app, words, **more)

    assert "no privacy account" in str(command("show").exception)
    first, _ = one_round(SITE), one_round(SITE)
    assert "of 2, at delta 1e-05\nSteps    2" in command("show").output
    assert command("reset", input="n\n").exit_code == 1
    assert command("reset", "--yes").exit_code == 0
    assert one_round(SITE) == first
    (closed,) = usual_folder().glob("*.closed-*")
    assert Account.read(closed).epsilon == pytest.approx(2, rel=0.01)
    one_round(SITE | {"partition-id": 1})
    assert "several accounts" in str(command("reset", "--yes").exception)
