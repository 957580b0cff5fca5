import os
import sys
from pathlib import Path

import pytest
import torch
import yaml

from fedthorn.core.offline import offline_environment
from fedthorn.deployment import bundles, services
from fedthorn.deployment.compose import read_services
from fedthorn.deployment.layout import Address
from fedthorn.deployment.local import Process
from fedthorn.deployment.topology import GPU_FILE, Topology
from fedthorn.errors import FedthornError

NOWHERE = Address("127.0.0.1", 9)


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    """A site's bundle, seen from its service's working folder."""
    bundles.create(tmp_path / "deployment", Topology(sites=1))
    bundle = tmp_path / "deployment" / "site-0"
    monkeypatch.chdir(Process(*read_services(bundle), tmp_path / "service").home)
    return bundle


def test_the_privacy_account_lies_in_the_bundle_or_else_in_the_state_volume(bundle):
    assert Path(services.node_config()["privacy-account"]).resolve().parent == bundle / "privacy"
    Path("privacy").unlink()
    assert Path(services.node_config()["privacy-account"]).parent == Path("state").absolute()


def test_an_account_begun_in_the_state_volume_is_never_left_behind(bundle):
    (begun := Path("state/privacy-account.json").absolute()).touch()
    assert services.node_config()["privacy-account"] == str(begun)


def test_a_misspelt_protection_stops_the_node_as_it_starts(bundle):
    (bundle / "node" / "node.toml").write_text("privacy-epsilom = 1")
    with pytest.raises(FedthornError, match="did you mean 'epsilon'"):
        services.node_config()


def test_the_advice_names_the_bundles_owner_as_the_container_sees_it(bundle, monkeypatch):
    owner = bundle.stat().st_uid
    monkeypatch.setattr(os, "access", lambda *_: False)
    monkeypatch.setattr(os, "geteuid", lambda: owner + 1000)
    with pytest.raises(FedthornError, match=rf"FEDTHORN_UID={owner}\)"):
        services.node_config()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_gpu_compose_file_asks_for_a_gpu_and_none_is_an_error(bundle, monkeypatch):
    asked = yaml.safe_load((bundle / GPU_FILE).read_text())["services"]["site-0"]["environment"]
    monkeypatch.setenv(*asked.popitem())
    monkeypatch.setattr(services, "_started", None)
    with pytest.raises(FedthornError, match="cuda"):
        services.node(NOWHERE, NOWHERE, None)
    with pytest.raises(FedthornError, match="cuda"):
        services.superlink(NOWHERE)


def test_a_platform_that_ignores_home_is_refused(monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(FedthornError, match="use WSL"):
        patched.setattr(sys, "platform", "win32")
        offline_environment().__enter__()
