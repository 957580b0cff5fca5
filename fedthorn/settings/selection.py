"""Chosen rounds or clients, written as in a print dialog: `1,5-7`."""

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator

from fedthorn.errors import FedthornError, require

_SPAN = re.compile(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?")


@dataclass(frozen=True)
class Selection(Container[int]):
    spans: tuple[range, ...]

    def __contains__(self, number: object) -> bool:
        return any(number in span for span in self.spans)

    def meets(self, numbers: range) -> bool:
        return any(span.start < numbers.stop and numbers.start < span.stop for span in self.spans)


def select(text: str | None) -> Selection | None:
    """The numbers that `text` lists. None, for no text, stands for all."""
    if text is None:
        return None
    spans = []
    for part in text.split(","):
        match = _SPAN.fullmatch(part)
        if not match:
            raise FedthornError(f"cannot read {text!r}: list numbers and ranges, as in 1,5-7")
        spans.append(range(int(match[1]), int(match[2] or match[1]) + 1))
        require(spans[-1], f"the range {part.strip()} is empty: write the lower number first")
    return Selection(tuple(spans))


def _as_text(value: object) -> str:
    """TOML and Flower's run config may give a number or a list."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    select(text)
    return text


Numbers = Annotated[str, BeforeValidator(_as_text)]
