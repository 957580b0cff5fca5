"""A model's form: the names of its arrays, their shapes, and the kind of number in each.

Clients may all answer in another form than they were sent. Under FedBN, or with a personal head,
they keep arrays at home, and in some projects they bring the first model themselves.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.aggregation.kernels.linear import CPU_BLOCK, spans
from fedthorn.aggregation.streamed import Arrays
from fedthorn.core.layout import COUNTER_NAME
from fedthorn.strategies.replies.arrays import quote

Form = dict[str, tuple[tuple[int, ...], str]]

KINDS = {"b": "whole", "i": "whole", "u": "whole", "f": "real", "c": "complex"}
"""Widths do not matter: NumPy and scikit-learn clients answer a float32 model in float64."""


def form_of(arrays: Arrays) -> Form:
    return {name: (array.shape, _kind(name, array)) for name, array in arrays.items()}


def digest(form: Form) -> str:
    """A short name for a form, whatever the order of its arrays."""
    return hashlib.sha256(repr(sorted(form.items())).encode()).hexdigest()


def difference(form: Form, expected: Form) -> str:
    """The first way in which a reply's form is not the expected one, or "" if it is."""
    if form == expected:
        return ""
    if missing := expected.keys() - form.keys():
        return f"it lacks the array {quote(min(missing))}"
    if extra := form.keys() - expected.keys():
        return f"it holds an unknown array, {quote(min(extra))}"
    name = next(name for name in expected if form[name] != expected[name])
    (shape, kind), (due_shape, due_kind) = form[name], expected[name]
    if shape != due_shape:
        return f"its array {quote(name)} has shape {shape}, not {due_shape}"
    return f"its array {quote(name)} holds {kind} numbers, not {due_kind} ones"


def rebased(model: Arrays, replies: Sequence[Arrays]) -> dict[str, NDArray[Any]]:
    """What to measure updates from, in the form that these replies share.

    That is the model's own array wherever it has a finite one. For any other, it is the replies'
    median, which may be a mask of −∞. If it shows that most have diverged, zeros take the place of
    what is not finite, so that screening drops those replies.
    """
    order = tuple(model)
    if model.keys() != replies[0].keys():
        ((order, _),) = Counter(tuple(reply) for reply in replies).most_common(1)
    known = _counterparts(model, {name: replies[0][name] for name in order})
    base = {}
    for name in order:
        old, new = known.get(name), replies[0][name]
        if old is not None and _kind(name, old) == _kind(name, new):
            dtype = old.dtype
        else:
            ((dtype, _),) = Counter(reply[name].dtype for reply in replies).most_common(1)
        finite = old is not None and np.isfinite(old).all()
        if old is not None and finite and np.can_cast(old.dtype, dtype, "same_kind"):
            base[name] = old.astype(dtype, copy=False)
        else:
            base[name] = _median([reply[name] for reply in replies], dtype)
            if finite or (old is None and np.isnan(base[name]).any()):
                np.nan_to_num(base[name], copy=False, posinf=0, neginf=0)
    return base


def _kind(name: str, array: NDArray[Any]) -> str:
    kind = KINDS[array.dtype.kind]
    # Flower's FedAvg returns this counter as a float, and PyTorch makes it whole again.
    return "whole" if kind == "real" and name.endswith(COUNTER_NAME) else kind


def _counterparts(model: Arrays, reply: Arrays) -> Arrays:
    """The model's arrays under a reply's names. In a list, only positions tell which is which."""
    if not any(all(map(str.isdecimal, arrays)) for arrays in (model, reply)):
        return {n: old for n, old in model.items() if n in reply and reply[n].shape == old.shape}
    if form_of(model) == form_of(reply):
        return model
    pairs = zip(reply, model.values(), strict=False)
    return dict(takewhile(lambda pair: reply[pair[0]].shape == pair[1].shape, pairs))


def _median(arrays: Sequence[NDArray[Any]], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The lower median of each coordinate. NaN sorts last, so a minority cannot make it one."""
    flat = [array.ravel() for array in arrays]
    middle = np.empty(len(flat[0]), dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        for span in spans(0, len(middle), CPU_BLOCK // len(flat)):
            middle[span] = np.sort([each[span] for each in flat], axis=0)[(len(flat) - 1) // 2]
    return middle.reshape(arrays[0].shape)
