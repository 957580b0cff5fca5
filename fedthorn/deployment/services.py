"""The four kinds of service. Each runs in a working folder laid out as `layout` says."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from fedthorn.client_app.privacy_account import account_name
from fedthorn.core.files import write_text
from fedthorn.core.offline import offline_environment
from fedthorn.deployment import layout
from fedthorn.deployment.layout import BUNDLE, STATE, Address
from fedthorn.deployment.rendering import render
from fedthorn.errors import FedthornError, require
from fedthorn.runs import request
from fedthorn.settings.options import public_name, read_toml
from fedthorn.settings.privacy import SitePrivacy

POLL_SECONDS = 0.2
CONNECT_SECONDS = 5
SEARCH_PATH = os.pathsep.join(
    [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath), "/usr/sbin"]
)


def superlink(listen: Address) -> int:
    """Serve with TLS, and admit exactly the nodes whose public keys are in the bundle."""
    layout.LINK_READY.unlink(missing_ok=True)
    _require_device(os.environ.get(layout.DEVICE_VARIABLE))
    flags = {
        "--host": listen.host,
        "--port": listen.port,
        "--ssl-ca-certfile": _bundled(layout.AUTHORITY),
        "--ssl-certfile": _bundled(layout.CERTIFICATE),
        "--ssl-keyfile": _bundled(layout.CERTIFICATE_KEY),
        "--database": STATE.absolute() / "superlink.db",
    }
    command = ["flower-superlink", "--enable-supernode-auth", *_words(flags)]
    with _started(command) as process:
        while process.poll() is None and not listening(listen):
            time.sleep(POLL_SECONDS)
        if process.poll() is None:
            _register_nodes(listen.dialled)
            write_text(layout.LINK_READY, str(listen.dialled))
        return process.wait()


def proxy(listen: Address, superlink: Address) -> int:
    """Pass `POST /v1/fleet/*` on to the SuperLink, and refuse everything else."""
    config = STATE.absolute() / "nginx.conf"
    text = render(
        config.name,
        listen=listen,
        superlink=superlink,
        state=config.parent,
        certificate=_bundled(layout.CERTIFICATE),
        key=_bundled(layout.CERTIFICATE_KEY),
        authority=_bundled(layout.AUTHORITY),
    )
    write_text(config, text)
    with _started(["nginx", "-e", "stderr", "-c", str(config)]) as process:
        return process.wait()


def node(listen: Address, superlink: Address, adversary: Address | None) -> int:
    """Run a SuperNode with the bundle's key and node config."""
    config = node_config()
    _require_device(config.get("device"))
    if adversary:
        config |= {"adversary": str(adversary), "adversary-token": str(_bundled(layout.TOKEN))}
    write_text(STATE / layout.NODE_CONFIG, tomli_w.dumps(config))
    flags = {
        "--host": listen.host,
        "--port": listen.port,
        "--superlink": superlink,
        "--root-certificates": _bundled(layout.AUTHORITY),
        "--auth-supernode-private-key": _bundled(layout.NODE_KEY),
        "--node-config": STATE / layout.NODE_CONFIG,
    }
    with _started(["flower-supernode", *_words(flags)]) as process:
        return process.wait()


def node_config() -> dict[str, Any]:
    """The bundle's node.toml, checked, and with paths that hold in any working or home folder."""
    written = read_toml(_bundled(layout.NODE_CONFIG))
    config = {public_name(key): value for key, value in written.items()}
    for key in config.keys() & {"data", "data-dir"}:
        config[key] = str(Path(config[key]).absolute())
        require(Path(config[key]).exists(), f"node.toml names {config[key]}, which is not there")
    # A bundle made before it had that folder keeps its account in the state volume, for good.
    begun = (STATE / account_name()).exists()
    lasting = layout.PRIVACY if layout.PRIVACY.is_dir() and not begun else STATE
    account = SitePrivacy.at(config, {}).account or lasting / account_name()
    config["privacy-account"] = str(account.absolute())
    if device := os.environ.get(layout.DEVICE_VARIABLE):
        config.setdefault("device", device)
    return config


def adversary(listen: Address) -> int:
    """Run the colluders' Ray actor."""
    token = _bundled(layout.TOKEN)
    command = [sys.executable, "-m", "fedthorn.deployment.adversary", str(listen), str(token)]
    with _started(command) as process:
        return process.wait()


def listening(address: Address) -> bool:
    try:
        socket.create_connection(address.dialled, CONNECT_SECONDS).close()
    except OSError:
        return False
    return True


def _register_nodes(address: Address) -> None:
    from fedthorn.deployment import control, keys

    files = sorted((BUNDLE / layout.PUBLIC_KEYS).glob("*.pub"))
    wanted = {keys.as_registered(file.read_bytes()): file.stem for file in files}
    with control.connect(str(address), _bundled(layout.AUTHORITY)) as link:
        known = {node.key: node for node in link.nodes()}
        for key, node in known.items():
            if key not in wanted and node.status != "unregistered":
                link.unregister(node)
        for key, name in wanted.items():
            if key not in known:
                link.register(name, key)


def _bundled(name: str) -> Path:
    path = (BUNDLE / name).absolute()
    if os.access(path, os.R_OK):
        return path
    # As this process sees it: rootless Docker shows the host's user as root.
    owner = BUNDLE.stat().st_uid if BUNDLE.exists() else os.geteuid()
    require(
        owner == os.geteuid(),
        f"cannot read {path}, which belongs to user {owner}: run as that user "
        f"(for Docker, export FEDTHORN_UID={owner})",
    )
    raise FedthornError(f"cannot read {path}: make bundles with `fedthorn deploy init`")


def _require_device(name: str | None) -> None:
    """Try a GPU that was asked for, in a process that then gives its memory back."""
    if name not in (None, "", "auto", "cpu"):
        with ProcessPoolExecutor(1) as pool:
            pool.submit(_try_device, str(name)).result()


def _try_device(name: str) -> None:
    from fedthorn.federation.federation import pick_device

    pick_device(name)


def _words(flags: Mapping[str, object]) -> list[str]:
    return [f"{flag}={value}" for flag, value in flags.items()]


@contextmanager
def _started(command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    """A child that contacts no outside host, and that ends when this process is told to."""
    program = shutil.which(command[0], path=SEARCH_PATH)
    require(program, f"{command[0]} is not installed: on Debian or Ubuntu, apt-get install it")
    own = {
        "PATH": SEARCH_PATH,
        "FLWR_HOME": str(STATE.absolute() / "flwr"),
        request.FOLDER_VARIABLE: str(layout.TICKETS.absolute()),
    }
    with (
        offline_environment() as environment,
        subprocess.Popen(command, executable=program, env=environment | own) as process,
    ):
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        try:
            yield process
        finally:
            process.terminate()
