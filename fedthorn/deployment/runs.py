"""Starts a run on the server's own SuperLink, and follows it to its end."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedthorn.deployment import control, layout
from fedthorn.deployment.bundles import DEFAULT_ATTACK
from fedthorn.deployment.control import Control, Node
from fedthorn.errors import FedthornError, require
from fedthorn.runs import request
from fedthorn.runs.folder import OutputFolder, Row, default_path
from fedthorn.runs.request import RunRequest
from fedthorn.runs.resuming import choose_settings
from fedthorn.settings.federation import NO_ATTACK
from fedthorn.settings.options import AUTO, public_name

POLL_SECONDS = 1.0
HELD_OUT = "fedthorn.federation.site_files:held_out"


class SuperLink:
    """A running SuperLink, seen from its container or from the folder that was brought up."""

    def __init__(self, folder: Path) -> None:
        homes = (Path(), folder / layout.LOCAL / "superlink")
        home = next((home for home in homes if (home / layout.LINK_READY).exists()), None)
        if home is None:
            raise FedthornError(f"no SuperLink is up in {folder}: start it, or give --folder")
        self.home = home

    def nodes(self) -> list[Node]:
        with self._connect() as link:
            admitted = [node for node in link.nodes() if node.status != "unregistered"]
        return sorted(admitted, key=lambda node: layout.in_order(node.name))

    def prepare(
        self, given: Mapping[str, Any], names: Collection[str] = (), private_seed: int | None = None
    ) -> RunRequest:
        """Check the settings, and fill in the run's folder, its nodes and who is to be scored."""
        given = {public_name(k): v for k, v in given.items() if v not in (None, AUTO)}
        invited: Sequence[str] = ()
        if given.get("resume"):
            require(
                not names and private_seed is None,
                "a resumed run keeps its nodes and its private seed: leave both out",
            )
        else:
            given.setdefault("out", self.home / layout.RUNS / default_path("run").name)
            invited = _invite(self.nodes(), names, given.get("attack"))
            given = _with_roles(given, invited)
        checked = choose_settings(given).model_dump()
        require("engine" not in given, "a deployment has one engine: leave the setting out")
        paths = {k: str(v.resolve()) for k, v in checked.items() if isinstance(v, Path)}
        return RunRequest(given | paths, invited, private_seed)

    def run(self, order: RunRequest, on_round: Callable[[Row], None]) -> OutputFolder:
        """Ctrl-C stops the run. Losing the terminal does not."""
        folder = OutputFolder(Path(order.settings["out"]))
        try:
            with self._connect() as link:
                run = link.start({request.KEY: order.leave(self.home / layout.TICKETS)})
                try:
                    _follow(link, run, folder, on_round)
                except KeyboardInterrupt:
                    link.stop(run)
                    raise FedthornError("the run was stopped") from None
        except FedthornError as error:
            if not folder.rows("rounds"):
                raise
            raise FedthornError(f"{error}. Go on with --resume --out {folder.path}") from error
        return folder

    @contextmanager
    def _connect(self) -> Iterator[Control]:
        address = (self.home / layout.LINK_READY).read_text()
        with control.connect(address, self.home / layout.BUNDLE / layout.AUTHORITY) as link:
            yield link


def own_files(test: Path, label: str | None) -> dict[str, str]:
    """The settings of a run in which each site trains on its own file."""
    options = {"test": test.resolve(), "label": label}
    written = [f"{name}={value}" for name, value in options.items() if value]
    for option in written:
        require(not set(option) & set("(),"), f"{option}: use a name without , ( or )")
    return {"task": f"{HELD_OUT}({', '.join(written)})", "partition": "iid"}


def _invite(nodes: Sequence[Node], names: Collection[str], attack: str | None) -> list[str]:
    """The named nodes. By default every site, and the colluders if any is up or is asked for."""
    known = [node.name for node in nodes]
    if unknown := set(names) - set(known):
        raise FedthornError(f"no node is called {min(unknown)!r}: choose from {', '.join(known)}")
    colluders = [node for node in nodes if node.name.startswith(layout.COLLUDER)]
    attacked = attack != NO_ATTACK if attack else any(n.status == "online" for n in colluders)
    usual = [node.name for node in nodes if attacked or node not in colluders]
    return [name for name in known if name in (names or usual)]


def _with_roles(given: Mapping[str, Any], invited: Sequence[str]) -> dict[str, Any]:
    malicious = sum(name.startswith(layout.COLLUDER) for name in invited)
    counts = {"clients": len(invited), "malicious": malicious}
    for name, count in counts.items():
        require(
            str(given.get(name, count)) == str(count),
            f"{name} = {given.get(name)}, but this run's nodes make it {count}: use --nodes",
        )
    attack = given.get("attack", DEFAULT_ATTACK if malicious else NO_ATTACK)
    require(
        malicious or attack == NO_ATTACK,
        f"no node here would play {attack}: only a colluder, made by `deploy init`, attacks",
    )
    return {**given, **counts, "attack": attack}


def _follow(link: Control, run: int, folder: OutputFolder, on_round: Callable[[Row], None]) -> None:
    seen = len(folder.rows("rounds"))
    ending = None
    while ending is None:
        time.sleep(POLL_SECONDS)
        ending = link.ending(run)
        rows = folder.rows("rounds")
        for row in rows[seen:]:
            on_round(row)
        seen = len(rows)
    require(ending.completed, ending.cause)
