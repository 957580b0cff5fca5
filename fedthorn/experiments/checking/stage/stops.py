"""The ways in which a play ends early. No `except Exception` in a project can swallow them."""

import traceback
from pathlib import Path


class Crash(BaseException):
    """The project cannot go on."""


class NotTried(BaseException):
    """The attack or the defence does not fit this project."""


def describe(error: BaseException, project: Path) -> str:
    """The error in one line, with the last place in the project's own code that it passed."""
    frames = [
        (Path(each.filename), each.lineno) for each in traceback.extract_tb(error.__traceback__)
    ]
    own = [f"{path.relative_to(project)}:{n}" for path, n in frames if path.is_relative_to(project)]
    words = " ".join(str(error).split()).replace(f"{project}/", "")[:400]
    text = f"{type(error).__name__}: {words}" if words else type(error).__name__
    return f"{text} (at {own[-1]})" if own else text
