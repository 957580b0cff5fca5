"""Reads a round's replies in the form that the federation expects, which no minority can change."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict
from torch import Tensor

from fedthorn.aggregation.streamed import Arrays
from fedthorn.core.layout import Layout, Model
from fedthorn.core.state import Stateful
from fedthorn.strategies.replies import forms
from fedthorn.strategies.replies.arrays import BadReply, decode_all, shared
from fedthorn.strategies.replies.records import only_record
from fedthorn.strategies.replies.unnamed import statistic_names

Value = TypeVar("Value")

AS_SENT = ""
"""The vote of a node whose reply had the form of the model that it was sent."""


@dataclass(frozen=True)
class Reading:
    """A round's replies as a defence sees them: finite arrays, with statistics marked by name."""

    model: dict[str, Tensor]
    """What updates are measured from."""
    trained: dict[int, Arrays]
    dropped: dict[int, str]
    objection: str
    """Why the round must not change the model, or ""."""
    reshaped: bool
    """Whether `model` has another form than in the last round."""
    _whole: Arrays
    _marked: Mapping[str, str]

    def to_record(self, model: Model) -> ArrayRecord:
        """A model of the same form under the clients' own names, with what is not finite in it."""
        merged = {n: model.get(self._marked.get(n, n), old) for n, old in self._whole.items()}
        return ArrayRecord({name: Array(array) for name, array in merged.items()})


class Reader(Stateful):
    """Expects the form of the global model, unless the federation has clearly chosen another.

    Another form is chosen once most of a round's replies have it, and its backers number over half
    of the nodes asked. If any reply dissents, they must be over half of all the nodes heard so far
    as well, since a round's sample can have a hostile majority. A node backs its latest form.

    Args:
        fixed: expect the global model's form, whatever the replies have.
    """

    remembers = ("votes", "chosen", "form", "marked")

    def __init__(self, fixed: bool = False) -> None:
        self.fixed = fixed
        self.votes: dict[int, str] = {}
        self.chosen = AS_SENT
        """The form that the federation last chose."""
        self.form = ""
        """The form of the last round's `Reading.model`."""
        self.marked: dict[str, str] = {}

    def read(
        self, sent: ArrayRecord, contents: Mapping[int, RecordDict], asked: Collection[int]
    ) -> Reading:
        """Read the `contents` that came back from the nodes `asked` to train the model `sent`."""
        model, replies, dropped = decode_all(sent), {}, {}
        for node, content in contents.items():
            try:
                if not (record := only_record(content)):
                    raise BadReply("it holds no arrays")
                replies[node] = decode_all(record)
            except BadReply as fault:
                dropped[node] = str(fault)

        expected = forms.form_of(model)
        votes = {node: _vote(arrays, expected) for node, arrays in replies.items()}
        winner, objection = (AS_SENT, "") if self.fixed else self._poll(votes, asked)
        kept = {node: replies[node] for node, vote in votes.items() if vote == winner}
        if winner != AS_SENT:
            expected = forms.form_of(next(iter(kept.values())))
        for node in sorted(replies.keys() - kept.keys()):
            dropped[node] = forms.difference(forms.form_of(replies[node]), expected)

        # A minority that happens to reply alone has no say in the arrays that are not finite.
        heard = winner != AS_SENT or 2 * len(kept) > len(asked)
        whole = forms.rebased(model, list(kept.values())) if heard else model
        if not any(array.dtype.kind in "fc" for array in whole.values()):
            whole = {name: array.astype(np.float64) for name, array in whole.items()}  # as FedAvg
        base = {name: array for name, array in whole.items() if np.isfinite(array).all()}
        if kept and not Layout.of({name: shared(array) for name, array in base.items()}).size:
            objection = "no finite weights in the model or in most replies"
        reshaped = bool(kept) and not objection and self._settle(base)
        return Reading(
            {name: shared(array) for name, array in self.named(base).items()},
            {node: self.named(arrays) for node, arrays in kept.items()},
            dropped,
            objection,
            reshaped,
            whole,
            self.marked,
        )

    def named(self, arrays: Mapping[str, Value]) -> Mapping[str, Value]:
        """The arrays with their statistics marked by name."""
        return {self.marked.get(n, n): a for n, a in arrays.items()} if self.marked else arrays

    def _poll(self, votes: Mapping[int, str], asked: Collection[int]) -> tuple[str, str]:
        """The form to expect of this round's replies, and any reason not to use them."""
        self.votes |= votes
        leader, count = (Counter(votes.values()).most_common(1) or [(AS_SENT, 0)])[0]
        if leader == AS_SENT and 2 * count > len(asked):
            self.chosen = AS_SENT
        if leader == AS_SENT or 2 * count <= len(votes):
            return AS_SENT, ""
        backers = sum(vote == leader for vote in self.votes.values())
        voters = len(asked) if count == len(votes) else len({*asked, *self.votes})
        if leader != self.chosen and 2 * backers <= voters:
            return AS_SENT, (
                f"other arrays in most replies than in the model, on which only {backers} of "
                f"{voters} nodes agree"
            )
        self.chosen = leader
        self.votes = {node: AS_SENT if v == leader else v for node, v in self.votes.items()}
        return leader, ""

    def _settle(self, base: Arrays) -> bool:
        """Take note of the round's form, and tell whether it replaces another."""
        before, self.form = self.form, forms.digest(forms.form_of(base))
        if before != self.form:
            # Once only, since training can make a shift positive throughout.
            self.marked = statistic_names(base)
        return before not in ("", self.form)


def _vote(arrays: Mapping[str, Any], expected: forms.Form) -> str:
    form = forms.form_of(arrays)
    return AS_SENT if form == expected else forms.digest(form)
