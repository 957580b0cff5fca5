"""A deployment's folder: one bundle per machine, holding that machine's secrets and no others."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

from fedthorn.core.files import write_json, write_text
from fedthorn.deployment import keys, layout
from fedthorn.deployment.rendering import render
from fedthorn.deployment.topology import ADVERSARY, SERVER, Topology
from fedthorn.errors import FedthornError, require

FORMAT = 1
PLAN = "deployment.json"
DEFAULT_ATTACK = "ipm"
LINK = Path(SERVER, "superlink")
PRIVATE_FOLDER, PRIVATE_FILE = 0o700, 0o600


def create(folder: Path, topology: Topology) -> None:
    """Make every certificate, key and compose file. Nothing is ever written over."""
    require(
        not folder.exists() or not any(folder.iterdir()),
        f"{folder} is not empty, and new keys would lock its nodes out: choose another folder",
    )
    folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    authority = keys.Authority()
    trust = {layout.AUTHORITY: authority.certificate}

    _start_machine(folder, topology, SERVER, "data", layout.RUNS.name)
    hosts = {"superlink": [], "proxy": [topology.host, "localhost"]}
    for service, names in hosts.items():
        pair = authority.issue(service, [*names, layout.LOOPBACK])
        files = {layout.CERTIFICATE: pair.public, layout.CERTIFICATE_KEY: pair.private}
        _write_secrets(folder / SERVER / service, trust | files)
    for site in topology.site_names:
        _add_site(folder, topology, site, trust)
    if topology.colluders:
        _add_adversary(folder, topology, trust)
    _describe(folder, topology)


def add_site(folder: Path) -> Path:
    """Make the bundle of one more honest site, and put its public key in the server's."""
    try:
        plan = json.loads((folder / PLAN).read_bytes())
    except (OSError, ValueError) as error:
        raise FedthornError(f"{folder} was not made by `fedthorn deploy init`: {error}") from error
    require(plan.pop("format") == FORMAT, f"{folder} has a newer format: upgrade fedthorn")
    topology = replace(Topology(**plan), sites=plan["sites"] + 1)
    site = topology.site_names[-1]
    trust = {layout.AUTHORITY: (folder / LINK / layout.AUTHORITY).read_bytes()}
    _add_site(folder, topology, site, trust)
    for home in filter(Path.is_dir, map(folder.joinpath, topology.site_names)):
        (home / layout.PRIVACY).mkdir(exist_ok=True)  # the new compose file mounts it for all
    _describe(folder, topology)
    return folder / site


def _add_site(folder: Path, topology: Topology, site: str, trust: Mapping[str, bytes]) -> None:
    _start_machine(folder, topology, site, "data", layout.PRIVACY.name)
    config = render(layout.NODE_CONFIG, colluder=None)
    _add_node(folder, site, folder / site / "node", {**trust, layout.NODE_CONFIG: config.encode()})


def _add_adversary(folder: Path, topology: Topology, trust: Mapping[str, bytes]) -> None:
    _start_machine(folder, topology, ADVERSARY, "data")
    token = {layout.TOKEN: secrets.token_hex(32).encode()}
    _write_secrets(folder / ADVERSARY / "actor", token)
    for place, name in enumerate(topology.colluder_names):
        config = render(
            layout.NODE_CONFIG, colluder=place, colluders=topology.colluders, attack=DEFAULT_ATTACK
        )
        files = {**trust, **token, layout.NODE_CONFIG: config.encode()}
        _add_node(folder, name, folder / ADVERSARY / name, files)


def _add_node(folder: Path, name: str, home: Path, files: Mapping[str, bytes]) -> None:
    pair = keys.node_keys()
    _write_secrets(home, {**files, layout.NODE_KEY: pair.private})
    _write_secrets(folder / LINK / layout.PUBLIC_KEYS, {f"{name}.pub": pair.public})


def _start_machine(folder: Path, topology: Topology, machine: str, *volumes: str) -> None:
    home = folder / machine
    home.mkdir(PRIVATE_FOLDER)
    # Made now, since Docker would make them for root.
    for volume in volumes:
        (home / volume).mkdir()
    _write_public(home, topology.machine_files(machine))


def _describe(folder: Path, topology: Topology) -> None:
    _write_public(folder, topology.joint_files())
    write_json(folder / PLAN, {"format": FORMAT, **asdict(topology)})


def _write_public(home: Path, files: Mapping[str, str]) -> None:
    """Write the files, and hide the folder from git wherever it goes."""
    for name, text in {**files, ".gitignore": "*\n"}.items():
        write_text(home / name, text)


def _write_secrets(home: Path, files: Mapping[str, bytes]) -> None:
    home.mkdir(PRIVATE_FOLDER, exist_ok=True)
    for name, content in files.items():
        (home / name).touch(PRIVATE_FILE, exist_ok=False)
        (home / name).write_bytes(content)
