"""The one line that lets `fedthorn check` try label flips and backdoors on a user's ClientApp."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Inputs = TypeVar("Inputs")
Labels = TypeVar("Labels")
Handler = Callable[[Any, Any], tuple[Any, Any]]

_handlers: list[Handler] = []


def poisonable(inputs: Inputs, labels: Labels) -> tuple[Inputs, Labels]:
    """A batch of tensors or NumPy arrays, unchanged everywhere but in a check.

    Call it where a client trains on a batch and where it evaluates one, not where data is cached.
    """
    return _handlers[-1](inputs, labels) if _handlers else (inputs, labels)


@contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    _handlers.append(handler)
    try:
        yield
    finally:
        _handlers.pop()
