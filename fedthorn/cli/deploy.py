"""`fedthorn deploy`."""

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedthorn.cli.flags import flags_of
from fedthorn.cli.output import percent, show
from fedthorn.cli.run import result
from fedthorn.core.offline import SWITCHES
from fedthorn.core.requirements import require_ray, require_tested_flower
from fedthorn.deployment import layout
from fedthorn.deployment.layout import LOOPBACK, USUAL_PORT, Address
from fedthorn.errors import require
from fedthorn.runs.folder import Row
from fedthorn.settings.federation import RunSettings
from fedthorn.settings.options import read_toml

if TYPE_CHECKING:
    from fedthorn.deployment.runs import SuperLink

USUAL_FOLDER = Path("deployment")

Folder = Annotated[Path, typer.Argument(help="The deployment's folder.")]
UpFolder = Annotated[Path, typer.Option(help="The folder given to `deploy up`. Not for Docker.")]
Listen = Annotated[str, typer.Option(help="The host:port to listen on.")]
Link = Annotated[str, typer.Option(help="The host:port that leads to the SuperLink.")]

app = typer.Typer(help="Run on real machines, with TLS and node keys.", no_args_is_help=True)
serve = typer.Typer(help="Be one service, as the compose files ask.", no_args_is_help=True)


@app.callback()
def stay_offline() -> None:
    os.environ.update(SWITCHES)  # before anything imports Flower


@app.command()
def init(
    folder: Folder = USUAL_FOLDER,
    host: Annotated[str, typer.Option(help="The server's name, as sites dial it.")] = LOOPBACK,
    port: Annotated[int, typer.Option(help="The one port that the server opens.")] = USUAL_PORT,
    sites: Annotated[int, typer.Option(help="Honest nodes, a machine each.")] = 3,
    colluders: Annotated[int, typer.Option(help="Malicious nodes, to test a defence.")] = 0,
) -> None:
    """Make the certificates, the keys and a bundle for each machine."""
    from fedthorn.deployment import bundles
    from fedthorn.deployment.topology import Topology

    topology = Topology(host.lower(), port, sites, colluders)
    bundles.create(folder, topology)
    show({machine: folder / machine for machine in topology.machines})


@app.command()
def add(folder: Folder = USUAL_FOLDER) -> None:
    """Make a bundle for one more site. The SuperLink admits it when it next starts."""
    from fedthorn.deployment import bundles

    bundle = bundles.add_site(folder)
    key = folder / bundles.LINK / layout.PUBLIC_KEYS / f"{bundle.name}.pub"
    show({bundle.name: bundle, "For the server": key})


@app.command()
def up(
    folder: Annotated[Path, typer.Argument(help="A deployment, or one bundle.")] = USUAL_FOLDER,
    profile: Annotated[str, typer.Option(help="`malicious` adds the colluders.")] = "",
) -> None:
    """Run a folder's compose file as local processes, without Docker."""
    from fedthorn.deployment import local

    require_tested_flower("fedthorn deploy")
    require(profile in ("", "malicious"), f"there is no profile {profile!r}, only malicious")
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, _interrupt_once)
    with suppress(KeyboardInterrupt):
        local.up(folder, [profile], typer.echo)


@app.command()
def status(folder: UpFolder = USUAL_FOLDER) -> None:
    """On the server: list the nodes, and whether each is connected."""
    show({node.name: node.status for node in _server(folder).nodes()} or {"Nodes": "none"})


@app.command()
@flags_of(RunSettings)
def run(
    file: Annotated[Path | None, typer.Argument(help="A TOML file of settings.")] = None,
    folder: UpFolder = USUAL_FOLDER,
    nodes: Annotated[str, typer.Option(help="Only these nodes, as site-0,site-2.")] = "",
    test_data: Annotated[
        Path | None, typer.Option(help="The server's test file. Sites then train on their own.")
    ] = None,
    label: Annotated[str | None, typer.Option(help="The table's column to predict.")] = None,
    private_seed: Annotated[
        int | None, typer.Option(min=0, help="Fixes the sampling and the defence, unseen by nodes.")
    ] = None,
    **flags: Any,
) -> None:
    """On the server: train on the connected nodes.

    Here --clients and --malicious follow from the nodes, and by default a round needs most of
    its nodes within 600 seconds.
    """
    require_tested_flower("fedthorn deploy")
    from fedthorn.deployment.runs import own_files

    given = {**(read_toml(file) if file else {}), **flags}
    if test_data:
        require("task" not in given, "--test-data takes the place of --task: give one of them")
        given |= own_files(test_data, label)
    require(test_data or not label, "--label names a column of --test-data: give both")
    server = _server(folder)
    ticket = server.prepare(given, nodes.replace(",", " ").split(), private_seed)
    if ticket.nodes:
        typer.echo(f"Training on {', '.join(ticket.nodes)}", err=True)
    typer.echo(f"Writing to {ticket.settings['out']}", err=True)
    show(result(server.run(ticket, _show_round)))


@app.command()
def check(
    address: Annotated[str, typer.Argument(help="The service's own host:port.")],
    registered: Annotated[bool, typer.Option(help="Also wait for the nodes' keys.")] = False,
) -> None:
    """Succeed if a service is up: the compose files' health check."""
    from fedthorn.deployment.services import listening

    require(listening(Address.parse(address)), f"nothing listens on {address}")
    require(not registered or layout.LINK_READY.exists(), "the nodes are not registered yet")


@serve.command("superlink")
def serve_superlink(listen: Listen) -> None:
    """The SuperLink, which admits the nodes whose public keys are in its bundle."""
    from fedthorn.deployment import services

    require_tested_flower("fedthorn deploy")
    raise typer.Exit(services.superlink(Address.parse(listen)))


@serve.command("proxy")
def serve_proxy(listen: Listen, superlink: Link) -> None:
    """nginx, which passes on the fleet API and nothing else."""
    from fedthorn.deployment import services

    raise typer.Exit(services.proxy(Address.parse(listen), Address.parse(superlink)))


@serve.command("node")
def serve_node(
    listen: Listen,
    superlink: Link,
    adversary: Annotated[str, typer.Option(help="For a colluder, its adversary's host:port.")] = "",
) -> None:
    """A SuperNode."""
    from fedthorn.deployment import services

    actor = Address.parse(adversary) if adversary else None
    raise typer.Exit(services.node(Address.parse(listen), Address.parse(superlink), actor))


@serve.command("adversary")
def serve_adversary(listen: Listen) -> None:
    """The colluders' Ray actor."""
    from fedthorn.deployment import services

    require_ray("the adversary service")
    raise typer.Exit(services.adversary(Address.parse(listen)))


app.add_typer(serve, name="serve")


def _server(folder: Path) -> "SuperLink":
    require_tested_flower("fedthorn deploy")
    from fedthorn.deployment.runs import SuperLink

    return SuperLink(folder)


def _interrupt_once(*_: object) -> None:
    """A second signal must not cut the stopping short and leave services behind."""
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.SIG_IGN)
    raise KeyboardInterrupt


def _show_round(row: Row) -> None:
    accuracy = percent(float(row["accuracy"]) if row["accuracy"] else None)
    flagged = int(row["honest_flagged"]) + int(row["attackers_flagged"])
    news = row["failure"] or f"accuracy {accuracy}, {flagged} flagged, {row['dropped']} dropped"
    typer.echo(f"Round {row['round']} ({float(row['seconds']):.0f} s): {news}", err=True)
