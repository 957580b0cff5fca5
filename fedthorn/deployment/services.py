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
from contextlib import contextmanager
from pathlib import Path

import tomli_w

from fedthorn.core.files import write_text
from fedthorn.core.offline import offline_environment
from fedthorn.deployment import layout
from fedthorn.deployment.layout import BUNDLE, STATE, Address
from fedthorn.deployment.rendering import render
from fedthorn.errors import require
from fedthorn.runs import request
from fedthorn.settings.options import read_toml

POLL_SECONDS = 0.2
CONNECT_SECONDS = 5
SEARCH_PATH = os.pathsep.join(
    [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath), "/usr/sbin"]
)


def superlink(listen: Address) -> int:
    """Serve with TLS, and admit exactly the nodes whose public keys are in the bundle."""
    layout.LINK_READY.unlink(missing_ok=True)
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
    config = read_toml(_bundled(layout.NODE_CONFIG))
    for key in config.keys() & {"data", "data-dir"}:
        config[key] = str(Path(config[key]).absolute())
        require(Path(config[key]).exists(), f"node.toml names {config[key]}, which is not there")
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
    require(
        os.access(path, os.R_OK),
        f"cannot read {path}: make bundles with `fedthorn deploy init`, and run as their owner "
        "(for Docker, export FEDTHORN_UID=$(id -u))",
    )
    return path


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
