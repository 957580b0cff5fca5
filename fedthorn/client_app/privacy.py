"""Privacy for your own ClientApp: a mod that distorts what it sends, and DP-SGD for its training.

Both read the site's node config (`privacy-noise`, `privacy-epsilon`, ...), which wins over their
keywords. Neither reads the run config or the message's config, which the server writes. PyTorch
and Opacus are imported when first needed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType

from fedthorn.errors import FedthornError, require
from fedthorn.settings.privacy import SitePrivacy

if TYPE_CHECKING:
    from flwr.clientapp.typing import ClientAppCallable
    from torch import nn
    from torch.optim import Optimizer
    from torch.utils.data import Dataset

    from fedthorn.training.privacy.dp_sgd import Steps

LEDGER = "fedthorn.dp-sgd"
"""The record in a node's state that lists the DP-SGD steps it has taken in this run."""
GRADIENT = "gradient"
"""A reply's record of this name is the update itself. The client says so, never the server."""


class PrivacyMod:
    """Adds noise to, sparsifies or quantises the weight change in each training reply.

        app = ClientApp(mods=[PrivacyMod(noise=0.01, top_k=0.1, quantize_bits=4)])

    With no keywords it does only what the node config asks for. A reply that it cannot protect
    is not sent, nor is one trained without `dp_sgd` at a site that has set an epsilon.
    """

    def __init__(self, **defaults: Any) -> None:
        SitePrivacy.of(defaults)
        self.defaults = defaults

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if message.metadata.message_type.partition(".")[0] != MessageType.TRAIN:
            return call_next(message, context)
        privacy = SitePrivacy.at(context.node_config, self.defaults)
        # Copies, because a client may train into the very record that it received.
        received = {name: dict(record) for name, record in message.content.array_records.items()}
        ledger = dict(context.state.config_records.get(LEDGER, {}))
        reply = call_next(message, context)
        if reply.has_error() or not any(reply.content.array_records.values()):
            return reply
        require(
            not privacy.epsilon or ledger != dict(context.state.config_records.get(LEDGER, {})),
            "this site requires DP-SGD, so the update was not sent: "
            "train inside fedthorn.client_app.privacy.dp_sgd",
        )
        if privacy.distorts:
            for name, trained in list(reply.content.array_records.items()):
                start = None if name == GRADIENT else _start_of(name, trained, received)
                reply.content[name] = _protect(trained, start, privacy)
        return reply


@dataclass(frozen=True)
class PrivateRound:
    """Take one step of `optimizer` on each of `batches`, with a loss that is a batch's mean."""

    optimizer: Optimizer
    batches: Iterator[Any]
    epsilon: float
    """What this node has spent in this run, this round included."""
    delta: float


@contextmanager
def dp_sgd(
    model: nn.Module,
    optimizer: Optimizer,
    dataset: Dataset[Any],
    context: Context,
    *,
    batch_size: int,
    local_steps: int,
    rounds: int,
    **defaults: Any,
) -> Iterator[PrivateRound]:
    """One round of DP-SGD on `model`, with noise enough for `rounds` of them within `epsilon`.

    The node keeps its own account, and refuses a round that would exceed the budget. So a server
    that asks for more rounds or larger batches than it announced gets an error, not more data.
    """
    import torch

    from fedthorn.core.entropy import secret_generator
    from fedthorn.training.privacy.dp_sgd import NoisePlan, Steps, private_steps, spent

    privacy = SitePrivacy.at(context.node_config, defaults)
    if privacy.epsilon is None:
        raise FedthornError("dp_sgd needs epsilon=..., or privacy-epsilon in the node config")
    rows = len(dataset)  # type: ignore[arg-type]
    plan = NoisePlan.of(privacy.epsilon, privacy.delta, rows, batch_size, local_steps * rounds)
    steps = Steps(plan.noise_multiplier, plan.sample_rate, local_steps)
    history = _with_steps(context, steps)
    epsilon = spent(history, plan.delta)
    require(
        epsilon <= privacy.epsilon,
        f"this site's privacy budget (epsilon = {privacy.epsilon:g}) is spent: it trains no more",
    )
    context.state[LEDGER] = ConfigRecord(
        {field: [getattr(each, field) for each in history] for field in Steps._fields}
    )
    generator = secret_generator(privacy.seed, [torch.tensor(history), *model.parameters()])
    with private_steps(model, optimizer, dataset, steps, privacy.clip_norm, generator) as tools:
        yield PrivateRound(*tools, epsilon, plan.delta)


def _with_steps(context: Context, steps: Steps) -> list[Steps]:
    """The node's steps so far and these, with like ones added up to keep its state small."""
    ledger: Any = context.state.config_records.get(LEDGER, dict.fromkeys(steps._fields, ()))
    taken: Counter[tuple[float, float]] = Counter()
    for noise, rate, number in [*zip(*(ledger[f] for f in steps._fields), strict=True), steps]:
        taken[noise, rate] += number
    return [type(steps)(*kind, number) for kind, number in taken.items()]


def _start_of(
    record: str, trained: ArrayRecord, received: dict[str, dict[str, Any]]
) -> ArrayRecord:
    """The received weights that `trained` came from: those of its own record, if they fit."""
    shapes = {name: tuple(array.shape) for name, array in trained.items()}
    for arrays in (received.get(record, {}), *received.values()):
        if shapes.items() <= {name: tuple(array.shape) for name, array in arrays.items()}.items():
            return ArrayRecord(arrays)
    raise FedthornError(
        "the reply holds arrays that the server did not send, so they have no change to protect "
        "and were not sent: reply with the trained weights, under the names that they came with"
    )


def _protect(trained: ArrayRecord, start: ArrayRecord | None, privacy: SitePrivacy) -> ArrayRecord:
    from fedthorn.training.privacy.mitigations import protect

    arrays = trained.to_torch_state_dict()
    zero = {name: array.new_zeros(()) for name, array in arrays.items()}
    return ArrayRecord(protect(arrays, start.to_torch_state_dict() if start else zero, privacy))
