"""Several values in one flag."""

import re

COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^()]*\))")


def split_list(text: str) -> list[str]:
    """The two items of `median, lie(z=1, noise=2)`."""
    return [part.strip() for part in COMMA_OUTSIDE_BRACKETS.split(text)]
