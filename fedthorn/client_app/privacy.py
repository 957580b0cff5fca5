"""Privacy for your own ClientApp: a mod that distorts what it sends, and DP-SGD for its training.

Both read the site's node config (`privacy-noise`, `privacy-epsilon`, ...), which wins over their
keywords. Neither reads the run config or the message's config, which the server writes. PyTorch
and Opacus are imported when first needed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from logging import getLogger
from typing import TYPE_CHECKING, Any

from flwr.app import ConfigRecord, Context, Message

from fedthorn.errors import FedthornError
from fedthorn.settings.privacy import SitePrivacy

if TYPE_CHECKING:
    from flwr.clientapp.typing import ClientAppCallable
    from torch import Tensor, nn
    from torch.optim import Optimizer
    from torch.utils.data import Dataset

    from fedthorn.client_app.privacy_witness import Witness

logger = getLogger("flwr.fedthorn")

BEGUN = "fedthorn.privacy"
"""In a node's state once it has worked on its rows in this run."""
FIRST_MODEL = "get_parameters"
"""How a strategy of Flower's older API asks one client for a model to start from."""

_witness: ContextVar[Witness] = ContextVar("witness")
"""Where `dp_sgd` shows the mod round it what it has trained."""


class PrivacyMod:
    """Adds noise to, sparsifies or quantises the weight change in each reply.

        app = ClientApp(mods=[PrivacyMod(noise=0.01, top_k=0.1, quantize_bits=4)])

    With no keywords it does only what the node config asks for. A reply that it cannot protect
    is not sent, nor is one trained without `dp_sgd` at a site that has set an epsilon. Such a
    site also withholds its metrics, but for its row count and those named in `public`.
    """

    def __init__(self, **defaults: Any) -> None:
        SitePrivacy.of(defaults)
        self.defaults = defaults

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        privacy = SitePrivacy.at(context.node_config, self.defaults)
        untrained = message.metadata.message_type == FIRST_MODEL and BEGUN not in context.state
        if untrained or not (privacy.distorts or privacy.epsilon):
            return call_next(message, context)
        from fedthorn.client_app.privacy_replies import protect_reply

        context.state[BEGUN] = ConfigRecord()
        # Copies, because a client may train into the very record that it received.
        received = {name: dict(record) for name, record in message.content.array_records.items()}
        with _witnessing() as witness, _errors_kept_at_home():
            reply = call_next(message, context)
        if reply.has_content():
            protect_reply(reply.content, received, privacy, witness)
        return reply


@dataclass(frozen=True)
class PrivateRound:
    """Take one step of `optimizer` on each of `batches`, with a loss that is a batch's mean."""

    optimizer: Optimizer
    batches: Iterator[Any]
    epsilon: float
    """What the site has spent, this round included."""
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
    penalty: Callable[[], Tensor] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    **defaults: Any,
) -> Iterator[PrivateRound]:
    """One round of DP-SGD on `model`, with noise enough for `rounds` of them within `epsilon`.

    The site keeps its own account, and refuses a round that would exceed the budget. So a server
    that asks for more rounds or runs than it announced gets an error, not more data.

    Args:
        penalty: gives a term of the weights alone, such as FedProx's. Its gradient is added to
            each step's without clipping or noise, so it must not depend on the rows.
        collate_fn: makes a batch of a list of rows, as for a `DataLoader`.
    """
    import torch

    from fedthorn.client_app.privacy_account import account_path, spend
    from fedthorn.core.entropy import secret_generator
    from fedthorn.training.privacy.dp_sgd import NoisePlan, Steps, check_model, private_steps

    privacy = SitePrivacy.at(context.node_config, defaults)
    if privacy.epsilon is None:
        raise FedthornError("dp_sgd needs epsilon=..., or privacy-epsilon in the node config")
    check_model(model.train())  # first, so that a model which cannot train costs no budget
    rows = len(dataset)  # type: ignore[arg-type]
    plan = NoisePlan.of(privacy.epsilon, privacy.delta, rows, batch_size, local_steps * rounds)
    steps = Steps(plan.noise_multiplier, plan.sample_rate, local_steps)
    account = spend(steps, privacy.epsilon, plan.delta, account_path(privacy, context), context)
    generator = secret_generator(privacy.seed, [torch.tensor(account.steps), *model.parameters()])
    witness = _witness.get(None)
    with (
        witness.watching(model, optimizer) if witness else nullcontext(),
        private_steps(
            model, optimizer, dataset, steps, privacy.clip_norm, generator, penalty, collate_fn
        ) as tools,
    ):
        yield PrivateRound(*tools, account.epsilon, plan.delta)


@contextmanager
def _witnessing() -> Iterator[Witness]:
    from fedthorn.client_app.privacy_witness import Witness

    witness = _witness.get(Witness())
    token = _witness.set(witness)
    try:
        yield witness
    finally:
        _witness.reset(token)


@contextmanager
def _errors_kept_at_home() -> Iterator[None]:
    """Flower sends the server an error's text, which may quote the site's rows."""
    try:
        yield
    except FedthornError:
        raise
    except Exception as error:
        logger.exception("The ClientApp failed. The server is told only that it did")
        raise FedthornError(
            f"{type(error).__name__}, whose text stays in the site's log"
        ) from error
