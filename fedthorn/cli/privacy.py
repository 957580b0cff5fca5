"""`fedthorn privacy`."""

from pathlib import Path
from typing import Annotated

import typer

from fedthorn.cli.output import show
from fedthorn.errors import require

Place = Annotated[
    Path | None,
    typer.Argument(help="An account, or a site's bundle. Default: ~/.local/state/fedthorn."),
]

app = typer.Typer(help="Show or reset a site's DP-SGD budget.", no_args_is_help=True)


@app.command("show")
def show_accounts(place: Place = None) -> None:
    """Print the epsilon that each account has spent, over all runs."""
    from fedthorn.client_app.privacy_account import Account

    for path in _accounts(place):
        account = Account.read(path)
        spent = f"epsilon {account.epsilon:.3g} of {account.budget:g}, at delta {account.delta:g}"
        show({"Account": path, "Spent": spent, "Steps": sum(each[-1] for each in account.steps)})


@app.command()
def reset(
    place: Place = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
) -> None:
    """Give a site its whole budget again, as is right once all its rows are new."""
    from fedthorn.client_app import privacy_account

    path, *others = _accounts(place)
    require(not others, f"there are several accounts, such as {path}: name one")
    if not yes:
        typer.confirm(f"Rows that stay will lose more than epsilon. Reset {path}?", abort=True)
    show({"Reset": path, "The old account": privacy_account.reset(path)})


def _accounts(place: Path | None) -> list[Path]:
    from fedthorn.client_app.privacy_account import find_accounts, usual_folder

    place = place or usual_folder()
    found = find_accounts(place)
    require(
        found,
        f"there is no privacy account at {place}: name the site's bundle, or the file in its "
        "privacy-account. A site has one from its first round of DP-SGD",
    )
    return found
