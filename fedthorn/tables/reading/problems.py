"""All that is wrong with a file, in one error, so that one round of corrections is enough."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from fedthorn.errors import FedthornError, require

MOST_LISTED = 20


class Problems:
    def __init__(self, known: Iterable[str] = ()) -> None:
        self.found = list(known)

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Note a refusal in the block, and go on after it."""
        try:
            yield
        except FedthornError as error:
            self.found.append(str(error))

    def report(self) -> None:
        """Refuse the file, if anything was found."""
        count = len(self.found)
        if count == 1:
            raise FedthornError(self.found[0])
        listed = [f"({n}) {text}." for n, text in enumerate(self.found[:MOST_LISTED], start=1)]
        rest = [f"And {count - MOST_LISTED:,} more."] if count > MOST_LISTED else []
        require(not count, " ".join([f"the table has {count:,} problems.", *listed, *rest]))
