"""The templates that every report is rendered through. They escape all text."""

import math
from functools import cache
from importlib import resources
from typing import Any

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

MISSING = "–"


def render(template: str, /, **context: Any) -> Markup:
    """Fill in a file of `templates/`. A page extends `base.html` and is given its `folder`."""
    return Markup(_environment().get_template(template).render(context))


def percent(share: float | None, digits: int = 1) -> str:
    return MISSING if share is None else f"{share:.{digits}%}"


def interval(low: float, high: float) -> str:
    """In whole percent, rounded outwards."""
    return f"{math.floor(100 * low)}% to {math.ceil(100 * high)}%"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    if seconds < 1:
        return f"{1000 * seconds:.3g} ms" if seconds < 0.1 else f"{1000 * seconds:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.1f} min"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _source(template: str) -> str:
    """Templates are stored as `NAME.md`, since a Flower app bundle drops .html, .css and .js."""
    return (resources.files("fedthorn.report") / "templates" / f"{template}.md").read_text("utf-8")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FunctionLoader(_source),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {each.__name__: each for each in (percent, interval, duration, plural)}
    return environment
