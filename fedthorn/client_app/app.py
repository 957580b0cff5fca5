"""An honest client answers `train`. A colluder answers `train.deposit`, then `train.fetch`."""

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedthorn.aggregation import Updates
from fedthorn.attacks.collusion.actor import AdversaryActor
from fedthorn.client_app.privacy import PrivacyMod
from fedthorn.client_app.private_training import train_for_site
from fedthorn.client_app.site import federation_for, order_in, site_mod
from fedthorn.federation import orders
from fedthorn.federation.federation import Federation
from fedthorn.settings.privacy import GRADIENT
from fedthorn.strategies.replies import records

app = ClientApp(mods=[site_mod, PrivacyMod()])


@app.train()
def train(message: Message, context: Context) -> Message:
    federation = federation_for(order_in(message), context)
    trained = _train(message, federation, context)
    name = GRADIENT if federation.settings.sends == "gradient" else "arrays"
    return records.to_reply(message, federation.reply(trained, 0), trained.counts.item(), name)


@app.train(orders.DEPOSIT)
def deposit(message: Message, context: Context) -> Message:
    order = order_in(message)
    trained = _train(message, federation_for(order, context), context)
    AdversaryActor.find(order.adversary).call("deposit", order.round, trained)
    return Message(RecordDict(), reply_to=message)


@app.train(orders.FETCH)
def fetch(message: Message, context: Context) -> Message:
    order = order_in(message)
    adversary = AdversaryActor.find(order.adversary)
    arrays, count = adversary.call("fetch", order.round, order.client, order.round_size)
    return records.to_reply(message, arrays, count)


def _train(message: Message, federation: Federation, context: Context) -> Updates:
    """The client's update, on the CPU."""
    order = order_in(message)
    model = records.sent_model(message)
    on_device = {name: array.to(federation.device) for name, array in model.items()}
    trained = train_for_site(federation, order, on_device, context)
    return Updates(
        trained.values.cpu(),
        model,
        clients=trained.clients,
        counts=trained.counts,
        buffers={name: stack.cpu() for name, stack in trained.buffers.items()},
        round=order.round,
    )
