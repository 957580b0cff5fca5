"""A mod that turns some clients of a user's own ClientApp malicious."""

from collections.abc import Callable, Collection
from numbers import Integral

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType
from flwr.clientapp.typing import ClientAppCallable, Mod

from fedthorn.attacks import Adversary
from fedthorn.core.seeds import derive
from fedthorn.errors import FedthornError, require
from fedthorn.runs import checkpoint
from fedthorn.strategies.adversaries import forging
from fedthorn.strategies.replies import records
from fedthorn.strategies.screened import logger

Choice = int | Collection[int] | Callable[[Context], bool] | None

STATE = "fedthorn.malicious"
LEGACY_COUNT_KEY = "num_examples"
USE_ATTACKED = "use fedthorn.strategies.Attacked on the server"


def malicious_mod(
    attack: str,
    malicious: Choice = None,
    *,
    seed: int | None = None,
    weighted_by_key: str = records.COUNT_KEY,
) -> Mod:
    """A mod for `ClientApp(mods=[...])`: chosen clients train as usual, then poison their reply.

    Each sees only its own update, so attacks that work from the spread of several are refused.

    Args:
        attack: one attack on updates, such as "sign-flip(scale=4, start=10)".
        malicious: partition ids, a number (the first so many partitions), or a test of the node's
            `Context`. By default, the nodes whose node config has `malicious=true`.
        seed: for the attack's random draws. Default: system entropy.
        weighted_by_key: the metric that holds a reply's sample count.
    """
    _check(Adversary.named(attack, []), attack)
    ids = malicious if isinstance(malicious, Collection) else [malicious]
    require(
        malicious is None or callable(malicious) or all(map(_is_partition, ids)),
        f"malicious must be partition ids, their number or a function, not {malicious!r}",
    )

    def mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        trains = message.metadata.message_type.partition(".")[0] == MessageType.TRAIN
        if not trains or not _chosen(malicious, context):
            return call_next(message, context)

        round, node = _round(message, context), context.node_id
        adversary = Adversary.named(attack, [node])
        if not adversary.forging(node, round):
            return call_next(message, context)
        # Read before training, since a client may empty the message that it is given.
        sent = list(message.content.array_records.values())
        require(len(sent) == 1, f"to attack, a message needs one ArrayRecord, not {len(sent)}")
        model = ArrayRecord(dict(sent[0]))
        reply = call_next(message, context)
        if reply.has_error():
            return reply

        legacy = "fitres.num_examples" in reply.content
        forger = forging.Forger(model, LEGACY_COUNT_KEY if legacy else weighted_by_key)
        own = forger.gather({node: reply}, round)
        _recall(adversary, attack, context)
        if seed is not None:
            adversary.seed(derive(seed, "mod", _partition(context, default=node), round))
        forgery = adversary.forge(own, round_size=1).get(node)
        _remember(adversary, attack, context)
        if not forgery:
            return reply
        # Strategies name nodes by id, which whoever chose the attackers by partition cannot know.
        logger.warning("Round %d: node %d attacks with %s", round, node, attack)
        return forger.forged(reply, forgery)

    return mod


def _check(adversary: Adversary, attack: str) -> None:
    forging.check_on_updates(adversary, attack)
    require(len(adversary.coalitions) == 1, f"a mod runs one attack: add one for each of {attack}")
    require(
        not (adversary.coalitions[0].attack.needs_peers or adversary.sees_honest_updates),
        f"{attack} needs other clients' updates, and a mod sees only its own: {USE_ATTACKED}",
    )
    require(not adversary.studies_defense, f"{attack} needs to see the defence: {USE_ATTACKED}")


def _is_partition(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _chosen(malicious: Choice, context: Context) -> bool:
    if malicious is None:
        return str(context.node_config.get("malicious")).lower() in ("true", "1")
    if callable(malicious):
        return malicious(context)
    ids = malicious if isinstance(malicious, Collection) else range(malicious)
    return _partition(context) in ids


def _partition(context: Context, default: int | None = None) -> int:
    partition = context.node_config.get("partition-id", default)
    if partition is None:
        raise FedthornError(
            "this node's config has no partition-id to choose attackers by: "
            "give malicious_mod a function, or set malicious=true in the attackers' node config"
        )
    return int(partition)


def _round(message: Message, context: Context) -> int:
    """The round as the server gives it or, if it does not, the times this client has trained."""
    for config in message.content.config_records.values():
        if isinstance(round := config.get("server-round"), int):
            return round
    if message.metadata.group_id.isdecimal():
        return int(message.metadata.group_id)
    state = _state(context)
    trained = state.get("trained")
    state["trained"] = count = trained + 1 if isinstance(trained, int) else 1
    return count


def _recall(adversary: Adversary, attack: str, context: Context) -> None:
    if isinstance(saved := _state(context).get(attack), bytes):
        adversary.load_state_dict(checkpoint.from_bytes(saved))


def _remember(adversary: Adversary, attack: str, context: Context) -> None:
    """A deployed client is a new process for each message, and only `context.state` lasts."""
    if adversary.coalitions[0].attack.remembers:
        _state(context)[attack] = checkpoint.to_bytes(adversary.state_dict())


def _state(context: Context) -> ConfigRecord:
    if STATE not in context.state:
        context.state[STATE] = ConfigRecord()
    return context.state.config_records[STATE]
