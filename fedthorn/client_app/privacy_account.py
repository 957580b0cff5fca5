"""The DP-SGD steps that a site's rows have been through, and the ε that they add up to."""

from __future__ import annotations

import os
import sys
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from filelock import FileLock
from pydantic import BaseModel, NonNegativeInt, PositiveFloat, ValidationError

from fedthorn.core.files import write_text
from fedthorn.errors import FedthornError, require
from fedthorn.settings.privacy import SitePrivacy

if TYPE_CHECKING:
    from flwr.app import Context

    from fedthorn.training.privacy.dp_sgd import Steps

ACCOUNT_FILES = "privacy-account*.json"
STATE_RECORD = "fedthorn.dp-sgd"
"""Where a simulated node keeps its account, which lasts for one run."""


class Account(BaseModel, frozen=True, allow_inf_nan=False):
    format: Literal[1] = 1
    steps: tuple[tuple[PositiveFloat, PositiveFloat, NonNegativeInt], ...]
    """How many were taken at each noise multiplier and sampling rate. The rest follows from it."""
    epsilon: float = 0.0
    budget: float = 0.0
    delta: float = 0.0

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return cls(steps=())
        except ValidationError:
            raise FedthornError(
                f"the privacy account {path} is damaged or is from a newer fedthorn, so what the "
                "site has spent is unknown: restore it, or start anew with `fedthorn privacy reset`"
            ) from None

    def after(self, steps: Steps, budget: float, delta: float) -> Self:
        """The account once these steps are taken, if the budget allows them."""
        from fedthorn.training.privacy.dp_sgd import Steps, spent

        taken: Counter[tuple[float, float]] = Counter()
        for noise, rate, number in (*self.steps, steps):
            taken[noise, rate] += number
        history = tuple(Steps(*kind, number) for kind, number in taken.items())
        epsilon = spent(history, delta)
        require(
            epsilon <= budget,
            f"this site's privacy budget (epsilon = {budget:g}) is spent, so it trains no more: "
            "its operator can see the account with `fedthorn privacy show`",
        )
        return type(self)(steps=history, epsilon=epsilon, budget=budget, delta=delta)


def usual_folder() -> Path:
    """Not under the cache, which people delete."""
    return Path.home() / ".local" / "state" / "fedthorn"


def spend(steps: Steps, budget: float, delta: float, path: Path | None, node: Context) -> Account:
    """Enter the steps before they are taken: in the file `path`, or else in the node's state."""
    from flwr.app import ConfigRecord

    if path is None:
        kept = node.state.config_records.get(STATE_RECORD)
        account = Account.model_validate_json(str(kept["json"])) if kept else Account(steps=())
        account = account.after(steps, budget, delta)
        node.state[STATE_RECORD] = ConfigRecord({"json": account.model_dump_json()})
        return account
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with _locked(path):
            account = Account.read(path).after(steps, budget, delta)
            write_text(path, account.model_dump_json(indent=2))
            _sync_folder(path.parent)
    except OSError as error:
        raise FedthornError(
            f"cannot keep the privacy account in {path} ({error.strerror}), so this site does not "
            "train: set privacy-account to a file on a disk that lasts"
        ) from error
    return account


def account_path(privacy: SitePrivacy, node: Context) -> Path | None:
    """A real site's file. Its name depends on nothing that a server chooses, as node ids do."""
    if privacy.account:
        return privacy.account.resolve()
    on_a_supernode = Path(sys.argv[0]).stem == "flwr-clientapp"
    if not on_a_supernode and SitePrivacy.at(node.node_config, {}).epsilon is None:
        return None
    return (usual_folder() / account_name(str(node.node_config.get("partition-id", "")))).resolve()


def account_name(partition: str = "") -> str:
    return ACCOUNT_FILES.replace("*", f"-{partition}" if partition.isalnum() else "")


def find_accounts(place: Path) -> list[Path]:
    """The account that `place` is, or those in that folder and below it."""
    return [place] if place.is_file() else sorted(place.rglob(ACCOUNT_FILES))


def reset(path: Path) -> Path:
    """Give the site its whole budget again. Returns where the old account is kept."""
    path = path.resolve()
    closed = path.with_name(f"{path.name}.closed-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}")
    with _locked(path):
        return path.rename(closed)


def _locked(path: Path) -> FileLock:
    return FileLock(path.with_name(f"{path.name}.lock"))


def _sync_folder(folder: Path) -> None:
    """Or a power cut could undo the file's replacement after the update has left."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
