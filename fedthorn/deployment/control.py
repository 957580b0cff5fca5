"""The SuperLink's control API.

Flower's only public way in is its command line, which takes seconds a call and does not show a
node's key or name. So this module, and no other here, uses Flower's private names.
"""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx
import tomli_w
from flwr.cli.build import build_fab_from_files
from flwr.proto import control_pb2 as api
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.control import ControlHttpClient

from fedthorn import __version__
from fedthorn.errors import FedthornError

COMPONENTS = {"serverapp": "fedthorn.server_app:app", "clientapp": "fedthorn.client_app.app:app"}


class Node(NamedTuple):
    id: int
    name: str
    key: bytes
    status: str
    """registered (it has never connected), online, offline or unregistered."""


class RunStatus(NamedTuple):
    completed: bool
    cause: str


class Control:
    def __init__(self, client: ControlHttpClient) -> None:
        self._client = client

    def nodes(self) -> list[Node]:
        listed = self._client.ListNodes(api.ListNodesRequest()).nodes_info
        return [Node(each.node_id, each.name, each.public_key, each.status) for each in listed]

    def register(self, name: str, key: bytes) -> None:
        self._client.RegisterNode(api.RegisterNodeRequest(public_key=key, name=name))

    def unregister(self, node: Node) -> None:
        self._client.UnregisterNode(api.UnregisterNodeRequest(node_id=node.id))

    def start(self, config: Mapping[str, str]) -> int:
        """Start a run, and return its id."""
        content = app_bundle(config)
        fab = Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
        return self._client.StartRun(api.StartRunRequest(fab=fab)).run_id

    def stop(self, run: int) -> None:
        self._client.StopRun(api.StopRunRequest(run_id=run))

    def ending(self, run: int) -> RunStatus | None:
        """How the run ended, or None while it goes on."""
        status = self._client.ListRuns(api.ListRunsRequest(run_id=run)).run_dict[run].status
        if status.status != "finished":
            return None
        cause = status.details.removeprefix("ServerApp failed with exception: ")
        return RunStatus(status.sub_status == "completed", cause or f"the run {status.sub_status}")


@contextmanager
def connect(address: str, authority: Path) -> Iterator[Control]:
    try:
        with ControlHttpClient.from_server_address(
            address, insecure=False, root_certificates=authority.read_bytes(), interceptors=[]
        ) as client:
            yield Control(client)
    except httpx.HTTPStatusError as error:
        raise FedthornError(f"the SuperLink at {address} refused: {error.response.text}") from error
    except httpx.HTTPError as error:
        raise FedthornError(f"the SuperLink at {address} does not answer ({error})") from error


def app_bundle(config: Mapping[str, str]) -> bytes:
    """A FAB of one file, which names the app that every machine has installed.

    With no code in it, it can hold no stray secret or data, and costs a node nothing to unpack.
    """
    app = {"publisher": "fedthorn", "components": COMPONENTS, "config": config}
    project = {"name": "fedthorn", "version": __version__}
    pyproject = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
    return build_fab_from_files({"pyproject.toml": pyproject.encode()})[0]
