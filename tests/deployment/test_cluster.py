"""One real cluster, with TLS and node keys: a SuperLink, nginx, three sites and two colluders."""

import http.client
import os
import shutil
import socket
import ssl
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file

from fedthorn.client_app.privacy_account import Account
from fedthorn.deployment import bundles, control, keys
from fedthorn.deployment.topology import Topology
from fedthorn.errors import FedthornError
from fedthorn.experiments import run
from fedthorn.experiments.reconstruction.recordings import reconstruct_recording
from fedthorn.runs.folder import OutputFolder

pytestmark = pytest.mark.xdist_group("cluster")

NODES = ["colluder-0", "colluder-1", "site-0", "site-1", "site-2"]
# With one accomplice, a colluder is like its single closest peer.
DEFENSE = "fedrola-pcsi(top-k=1)"
# Hundreds of steps on one client would blow the engines' different rounding up.
FEW_STEPS = {"local-epochs": 1, "batch-size": 64}
CHUNK = 5 * 2**20


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def patients(rows, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "age": rng.integers(18, 90, rows),
            "pulse": rng.integers(50, 120, rows),
            "ward": rng.choice(["north", "south", "east", "west"], rows),
            "blood": rng.choice(["a", "b", "ab", "o"], rows),
            "diet": rng.choice(["plain", "vegan", "soft"], rows),
            "readmitted": rng.choice(["yes", "no"], rows),
        }
    )


OWN_ROWS = {"site-0": patients(4, 1), "site-1": patients(6, 2)}
UNREADABLE = "age,pulse,ward,blood,diet,Confidential\n"


@pytest.fixture(scope="module")
def port():
    return free_port()


@pytest.fixture(scope="module")
def cluster(operator, tmp_path_factory, port, cleanup):
    folder = tmp_path_factory.mktemp("cluster")
    bundles.create(folder, Topology(port=port, sites=3, colluders=2))
    tables = {site: rows.to_csv(index=False) for site, rows in OWN_ROWS.items()}
    for site, text in {**tables, "site-2": UNREADABLE}.items():
        (folder / site / "data/own.csv").write_text(text)
        (folder / site / "node/node.toml").write_text('data = "data/own.csv"\n')
    cluster = operator(folder)
    runner = cleanup.enter_context(cluster.up())
    assert runner.stdout.readline().startswith("Up:")
    cluster.wait_until(lambda: cluster.online() == set(NODES))
    return cluster


def test_colluders_are_flagged_and_the_model_is_the_simulations(cluster, tmp_path):
    settings = {"defense": DEFENSE, "attack": "ipm", "rounds": 3, "seed": 7, "device": "cpu"}
    settings |= FEW_STEPS
    cluster.call("run", *(f"--{k}={v}" for k, v in settings.items()), "--out", tmp_path / "real")
    real = OutputFolder(tmp_path / "real")
    simulated = run(settings, clients=5, malicious=2, out=tmp_path / "simulated")

    names = {row["client"]: row["node"] for row in real.rows("nodes")}
    verdicts = [(names[row["client"]], row["flagged"]) for row in real.rows("clients")]
    assert verdicts == 3 * list(zip(NODES, "11000", strict=True))
    ours, theirs = (load_file(each.path / "model.safetensors") for each in (real, simulated))
    assert max((ours[name] - theirs[name]).abs().max() for name in theirs) < 1e-4
    assert real.report.exists()


def test_a_curious_server_reads_sites_own_rows_but_not_their_errors(cluster, tmp_path):
    patients(300, 0).to_csv(tmp_path / "test.csv", index=False)
    cluster.call(
        *("run", "--nodes", "site-0,site-1,site-2", "--rounds", 1, "--sends", "gradient"),
        *("--test-data", tmp_path / "test.csv", "--label", "readmitted"),
        *("--record", tmp_path / "captures", "--out", tmp_path / "run"),
    )
    found = pd.read_csv(
        reconstruct_recording(tmp_path / "captures", out=tmp_path / "found").table("rows")
    )
    columns = ["age", "pulse", "ward", "blood", "diet"]
    for update, rows in enumerate(OWN_ROWS.values(), start=1):
        recovered = found[found["update"] == update][columns].to_numpy().tolist()
        assert sorted(recovered) == sorted(rows[columns].to_numpy().tolist())

    failed = OutputFolder(tmp_path / "run").rows("clients")[2]
    assert "stays in the site's log" in failed["reason"]
    assert "readmitted" in cluster.log("site-2")
    assert "readmitted" not in failed["reason"]


def request(cluster, port, method, path, body=b""):
    """What the proxy answers a client. The path goes out exactly as it is written."""
    trust = ssl.create_default_context(cafile=cluster.folder / "site-0/node/ca.crt")
    connection = http.client.HTTPSConnection("127.0.0.1", port, context=trust, timeout=60)
    try:
        connection.request(method, path, body, {"Content-Type": "application/protobuf"})
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/v1/control/start-run"),
        ("POST", "/v1/control/register-node"),
        ("POST", "/v1/runtime/acquire-task"),
        ("POST", "/v1/runtime/pull-task-input"),
        ("POST", "/v1/fleet/../control/list-nodes"),
        ("POST", "/v1/fleet/%2e%2e/control/list-nodes"),
        ("POST", "/v1/fleet/..%2fruntime/acquire-task"),
        ("POST", "/v1/control/../fleet/pull-messages"),
        ("POST", "//v1/control/list-nodes"),
        ("POST", "/v1/control/list-nodes?/v1/fleet/pull-messages"),
        ("GET", "/v1/fleet/pull-messages"),
        ("GET", "/docs"),
    ],
)
def test_the_proxy_refuses_all_but_the_fleet_api(cluster, port, method, path):
    status, body = request(cluster, port, method, path)
    assert status == 403
    assert b"nginx" in body


def test_a_whole_chunk_passes_the_proxy_and_then_needs_a_key(cluster, port):
    from flwr.proto.message_pb2 import PushObjectRequest

    chunk = PushObjectRequest(object_id=64 * "a", object_content=bytes(CHUNK + 100))
    status, body = request(
        cluster, port, "POST", "/v1/fleet/push-object", chunk.SerializeToString()
    )
    assert status == 401
    assert b"Invalid SuperNode authentication" in body


def test_a_run_from_a_clients_side_is_refused(cluster, port):
    authority = cluster.folder / "site-0/node/ca.crt"
    with (
        pytest.raises(FedthornError, match="403 Forbidden"),
        control.connect(f"127.0.0.1:{port}", authority) as link,
    ):
        link.start({"rounds": "1"})


@pytest.mark.parametrize(
    ("file", "content", "refusal"),
    [
        ("node.key", keys.node_keys().private, "activat"),
        ("ca.crt", keys.Authority().certificate, "CERTIFICATE_VERIFY_FAILED"),
    ],
    ids=["unregistered key", "wrong certificate"],
)
def test_a_stranger_is_refused(cluster, port, tmp_path, file, content, refusal):
    shutil.copytree(cluster.folder / "site-0/node", tmp_path / "bundle")
    (tmp_path / "bundle/node.toml").write_text("")
    (tmp_path / "bundle" / file).write_bytes(content)
    (tmp_path / "state").mkdir()
    addresses = ["--listen", f"127.0.0.1:{free_port()}", "--superlink", f"127.0.0.1:{port}"]
    with (tmp_path / "log").open("w") as log:
        command = [*cluster.deploy, "serve", "node", *addresses]
        done = subprocess.run(command, cwd=tmp_path, stdout=log, stderr=log, timeout=180)
    assert done.returncode != 0
    assert refusal in (tmp_path / "log").read_text()
    assert "SuperNode ID" not in (tmp_path / "log").read_text()


def test_the_adversary_refuses_a_wrong_token(cluster):
    config = tomllib.loads((cluster.home("colluder-0") / "state/node.toml").read_text())
    url = f"http://{config['adversary']}"
    assert httpx.post(url, headers={"Authorization": "wrong"}, trust_env=False).status_code == 403


@pytest.mark.slow
def test_plain_flwr_run_works_on_the_server(cluster, tmp_path):
    home = cluster.home("superlink")
    (tmp_path / "config.toml").write_text(
        f'[superlink.real]\naddress = "{(home / "state/ready").read_text()}"\n'
        f'root-certificates = "{home / "bundle/ca.crt"}"\n'
    )
    config = f'rounds=1 per-round=2 out="{tmp_path / "run"}"'
    flwr = [Path(sys.executable).with_name("flwr"), "run", Path(__file__).parents[2], "real"]
    environment = {**os.environ, "FLWR_HOME": str(tmp_path)}
    subprocess.run([*flwr, "--stream", "-c", config], env=environment, check=True, timeout=600)
    folder = OutputFolder(tmp_path / "run")
    assert (folder.summary["status"], folder.summary["dropped"]) == ("completed", 0)
    assert sorted(row["node"] for row in folder.rows("nodes")) == NODES


@pytest.mark.slow
def test_a_restart_admits_an_added_key_and_revokes_a_deleted_one(operator, tmp_path):
    bundles.create(tmp_path, Topology(port=free_port(), sites=2))
    server = operator(tmp_path / "server")

    def admitted():
        with server.up() as runner:
            assert runner.stdout.readline().startswith("Up:")
            return [line.split()[0] for line in server.call("status").splitlines()]

    assert admitted() == ["site-0", "site-1"]
    bundles.add_site(tmp_path)
    (tmp_path / "server/superlink/nodes/site-0.pub").unlink()
    assert admitted() == ["site-1", "site-2"]


@pytest.mark.slow
def test_a_sites_budget_outlasts_its_run_and_its_state_volume(operator, tmp_path):
    folder = tmp_path / "deployment"
    bundles.create(folder, Topology(port=free_port(), sites=1))
    (folder / "site-0/node/node.toml").write_text("privacy-epsilon = 2\n")
    cluster, reasons = operator(folder), []
    for out in (tmp_path / "first", tmp_path / "second"):
        with cluster.up() as runner:
            assert runner.stdout.readline().startswith("Up:")
            cluster.wait_until(lambda: cluster.online() == {"site-0"}, pause=2)
            flags = ("--rounds=1", "--local-epochs=1", "--batch-size=512", "--defense=fedavg")
            cluster.start("run", *flags, "--out", out).communicate()
        reasons.append(OutputFolder(out).rows("clients")[0]["reason"])
        shutil.rmtree(cluster.home("site-0") / "state")
    assert not reasons[0]
    assert "budget (epsilon = 2) is spent" in reasons[1]
    assert 1.98 <= Account.read(folder / "site-0/privacy/privacy-account.json").epsilon <= 2
