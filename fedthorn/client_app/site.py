"""Where a ClientApp runs: in a simulation's worker, or at a real site with rules of its own."""

import json
import sys
from functools import lru_cache
from logging import getLogger

from flwr.app import Context, Error, Message
from flwr.clientapp.typing import ClientAppCallable

from fedthorn.client_app.collusion import Colluder
from fedthorn.errors import require
from fedthorn.federation import orders
from fedthorn.federation.federation import Federation
from fedthorn.federation.orders import TrainInstruction
from fedthorn.federation.site_files import FileContract
from fedthorn.settings.federation import RunSettings

logger = getLogger("flwr.fedthorn")

OWN_SETTINGS = ("data-dir", "device")
"""The settings that a real site takes from its node config."""
COLLUSION = (f"train.{orders.DEPOSIT}", f"train.{orders.FETCH}")
CLIENT_APP_ERROR = 2


def federation_for(order: TrainInstruction, context: Context) -> Federation:
    """The data, model and adversary to train with. A real site's adversary is its own choice."""
    if _simulated():
        return _shared_federation(order.settings)
    config = context.node_config
    told = {k: v for k, v in json.loads(order.settings).items() if k not in orders.SERVER_ONLY}
    settings = RunSettings.of(told, {key: config[key] for key in OWN_SETTINGS if key in config})
    own = FileContract.from_json(order.form).task(config) if order.form else None
    federation = Federation(settings, own)
    if colluder := Colluder.of(order, context):
        federation.adversary = colluder.adversary(order.client)
    return federation


def site_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """At a real site, collude only if the node config says so, and keep errors' text at home."""
    if _simulated():
        return call_next(message, context)
    require(
        message.metadata.message_type not in COLLUSION, "a real site deposits nothing on request"
    )
    try:
        reply = call_next(message, context)
        if reply.has_content() and (colluder := Colluder.of(order_in(message), context)):
            return colluder.forge(message, reply.content)
        return reply
    except Exception as error:
        if not {"data", "data-dir"} & context.node_config.keys():
            raise
        # Flower would send the server the error's text, which may quote the site's rows.
        logger.exception("Training failed. The server is told only that it did")
        reason = f"{type(error).__name__}, whose text stays in the site's log"
        return Message(Error(CLIENT_APP_ERROR, reason), reply_to=message)


def order_in(message: Message) -> TrainInstruction:
    return TrainInstruction(**message.content.config_records[orders.RECORD])  # type: ignore[arg-type]


def _simulated() -> bool:
    """Whether this is one of Ray's workers. No message could be trusted to say so."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@lru_cache(maxsize=1)
def _shared_federation(settings: str) -> Federation:
    """Kept between messages, for all the clients that one worker plays."""
    return Federation(RunSettings.of(json.loads(settings)))
