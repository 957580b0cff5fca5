"""Turns a settings class into a command's flags, so that each setting is defined once."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from fedthorn.settings.options import Options, choices, describe, public_name, value_type

METAVARS = {int: "N", float: "X", Path: "PATH"}

Command = Callable[..., None]


def flags_of(options: type[Options]) -> Callable[[Command], Command]:
    """Give a command a flag per setting. Its `**flags` receives those that the user typed."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        taken = {parameter.name for parameter in own}
        added = [_flag(n, field) for n, field in options.model_fields.items() if n not in taken]

        @wraps(command)
        def wrapper(**values: Any) -> None:
            command(**{k: v for k, v in values.items() if k in taken or v is not None})

        parameters = [*own, *added]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
        return wrapper

    return decorate


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """A flag that passes its text on unchanged, for the settings class to check."""
    flag = f"--{public_name(name)}"
    text = describe(field)
    if field.annotation is bool:
        switch = typer.Option(f"{flag}/--no-{flag[2:]}", help=text, show_default=False)
        annotation: Any = Annotated[bool | None, switch]
    else:
        option = typer.Option(flag, help=text, metavar=metavar(field), show_default=False)
        annotation = Annotated[str | None, option]
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=annotation)


def metavar(field: FieldInfo) -> str:
    """What stands for a setting's value in its help."""
    return "|".join(choices(field)) or METAVARS.get(value_type(field), "TEXT")
