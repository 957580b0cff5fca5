"""What may leave a site that protects its updates. Whatever cannot be protected is refused."""

import math
from collections.abc import Mapping, MutableMapping, Sequence
from logging import getLogger
from typing import Any

import torch
from flwr.app import Array, ArrayRecord, RecordDict
from torch import Tensor

from fedthorn.client_app.privacy_witness import Witness
from fedthorn.core.layout import Model
from fedthorn.errors import FedthornError, require
from fedthorn.settings.privacy import GRADIENT, SitePrivacy
from fedthorn.training.privacy.mitigations import protect

logger = getLogger("flwr.fedthorn")

LONGEST_TEXT = 256
NOT_SECRET = frozenset({"num-examples", "num_examples", "epsilon"})
"""DP-SGD's accounting takes the number of rows as known, and ε follows from it."""
OLDER_STATUS = ".status"
"""Ends the name of the record in which Flower's older API says that a call went well."""
NOT_SENT = "so the reply was not sent"


def protect_reply(
    reply: RecordDict,
    received: Mapping[str, Mapping[str, Array]],
    privacy: SitePrivacy,
    witness: Witness,
) -> None:
    """Distort the reply's arrays in place. `witness` has seen what DP-SGD made."""
    require_scalars(reply, privacy)
    if privacy.epsilon:
        _withhold_numbers(reply, privacy.public_names | NOT_SECRET)
    trained = {name: _tensors(record) for name, record in reply.array_records.items()}
    trained = {name: arrays for name, arrays in trained.items() if arrays}
    if not trained:
        return
    starts = {name: _tensors(record) for name, record in received.items()}
    known = [array for arrays in starts.values() for array in arrays.values()]
    require(
        witness.arrays or not privacy.epsilon,
        f"this site requires DP-SGD, {NOT_SENT}: train inside fedthorn.client_app.privacy.dp_sgd",
    )
    if privacy.max_norm:  # the bound is on all that is sent, however many records it comes in
        privacy = privacy.model_copy(
            update={"max_norm": privacy.max_norm / math.sqrt(len(trained))}
        )
    for record, arrays in trained.items():
        for name, array in arrays.items():
            if not (array.is_floating_point() or array.is_complex()):
                _require_counter(name, array, known)
            elif privacy.epsilon:
                require(
                    witness.knows(array, known)
                    or (record == GRADIENT and witness.knows_gradient(array)),
                    f"this site requires DP-SGD, and the array {name!r} is not as dp_sgd left it, "
                    f"{NOT_SENT}: reply with the model's own weights or its noisy gradients, and "
                    "list mods that alter them before PrivacyMod",
                )
        if privacy.distorts:
            start = None if record == GRADIENT else _start_of(record, arrays, starts)
            reply[record] = ArrayRecord(protect(arrays, start, privacy))


def require_scalars(reply: RecordDict, privacy: SitePrivacy) -> None:
    """Lists, bytes and long texts can hold a whole model, and no noise reaches them."""
    for record in _scalar_records(reply).values():
        for name, value in record.items():
            longest = LONGEST_TEXT if isinstance(value, str) else 0
            require(
                not isinstance(value, str | bytes | list)
                or len(value) <= longest
                or name in privacy.public_names,
                f"{name!r} is a list, bytes or a long text, which cannot be protected, {NOT_SENT}: "
                "send weights in an ArrayRecord, and list PrivacyMod last among the mods. If it "
                "gives nothing away, name it in `public`, or in a site's privacy-public",
            )


def _withhold_numbers(reply: RecordDict, public: set[str]) -> None:
    """An exact loss, on models of the server's choosing, gives rows away and costs no ε.

    A float becomes NaN, so that the server still finds its name. A whole number may be what the
    server weighs models by, where NaN would spoil them, so it is left out.
    """
    withheld = set()
    for title, record in _scalar_records(reply).items():
        for name, value in list(record.items()):
            if isinstance(value, int | float) and not (
                name in public or title.endswith(OLDER_STATUS)
            ):
                withheld.add(name)
                if isinstance(value, float):
                    record[name] = math.nan
                else:
                    del record[name]
    if withheld:
        logger.warning(
            "This site's epsilon does not cover these metrics, so they were withheld: %s. "
            "To send one all the same, name it in `public`, or in a site's privacy-public",
            ", ".join(sorted(withheld)),
        )


def _scalar_records(reply: RecordDict) -> dict[str, MutableMapping[str, Any]]:
    return {**reply.metric_records, **reply.config_records}


def _tensors(record: Mapping[str, Array]) -> dict[str, Tensor]:
    """Decoded, since an Array's stated shape and type may be wrong, or absent in the older API."""
    tensors = {}
    for name, array in record.items():
        try:
            if array.data:
                tensors[name] = torch.from_numpy(array.numpy())
        except (TypeError, ValueError, EOFError):
            raise FedthornError(
                f"the array {name!r} does not hold numbers that PyTorch reads, {NOT_SENT}"
            ) from None
    return tensors


def _require_counter(name: str, array: Tensor, received: Sequence[Tensor]) -> None:
    require(
        array.numel() <= 1
        or any(each.dtype == array.dtype and each.equal(array) for each in received),
        f"the array {name!r} holds whole numbers or flags that the server did not send, which "
        f"cannot be protected, {NOT_SENT}: send floats, and round them with quantize_bits",
    )


def _start_of(record: str, trained: Model, received: Mapping[str, Model]) -> Model:
    """The received weights that `trained` came from: those of its own record, if they fit."""
    shapes = {name: array.shape for name, array in trained.items()}
    for arrays in (received.get(record, {}), *received.values()):
        if shapes.items() <= {name: array.shape for name, array in arrays.items()}.items():
            return arrays
    raise FedthornError(
        "the reply holds arrays that the server did not send, so they have no change to protect "
        "and were not sent: reply with the trained weights, under the names that they came with"
    )
