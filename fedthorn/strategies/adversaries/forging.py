"""An adversary at work on the replies of a user's own ClientApp."""

from collections.abc import Mapping

from flwr.app import Array, ArrayRecord, Message, MetricRecord

from fedthorn.aggregation import Updates
from fedthorn.attacks import Adversary
from fedthorn.attacks.adversary import Forgery
from fedthorn.core.layout import Layout
from fedthorn.errors import require
from fedthorn.strategies.replies import records
from fedthorn.strategies.replies.unnamed import StatisticKeys
from fedthorn.strategies.screened import logger
from fedthorn.strategies.wrapper import with_arrays


def check_on_updates(adversary: Adversary, attack: str) -> None:
    """Refuse what needs more than a reply to rewrite."""
    for coalition in adversary.coalitions:
        require(
            not coalition.attack.alters_training,
            f"{attack} poisons training data, which your ClientApp alone handles: "
            "choose an attack on updates, or use `fedthorn run` with your task",
        )
        require(
            not coalition.modifiers.rejoin,
            "Flower assigns node ids, so rejoin works only in `fedthorn run`",
        )


class Forger:
    """Reads updates out of the replies to one global model, and writes forgeries into them.

    Args:
        sent: the global model.
        count_key: the metric that holds a reply's sample count.
        names: how to tell BatchNorm's statistics among unnamed arrays. Default: from `sent`.
    """

    def __init__(
        self, sent: ArrayRecord, count_key: str, names: StatisticKeys | None = None
    ) -> None:
        self.names = names or StatisticKeys(records.to_model(sent))
        self.model = records.to_model(self.names.inward(sent))
        self.count_key = count_key

    def gather(self, replies: Mapping[int, Message], round: int) -> Updates:
        """The updates in some nodes' replies. A malformed reply is passed over, with a warning."""
        arrays, counts = {}, {}
        for node, reply in replies.items():
            content = self.names.inward_reply(reply).content
            try:
                arrays[node] = records.read_arrays(content, self.model)
            except records.BadReply as fault:
                logger.warning("Round %d: the attack leaves out node %d: %s", round, node, fault)
                continue
            try:
                counts[node] = records.read_count(content, self.count_key)
            except records.BadReply:
                counts[node] = 1.0  # not every strategy asks for one
        return records.gather(arrays, counts, self.model, round)

    def forged(self, reply: Message, forgery: Forgery) -> Message:
        """A copy of the reply with other weights and another count. All else stays, buffers too."""
        layout = Layout.of(self.model)
        weights = layout.add(self.model, forgery.update)
        poisoned = {layer.name: Array(weights[layer.name]) for layer in layout.layers}
        (honest,) = reply.content.array_records.values()
        sent = with_arrays(reply, ArrayRecord({**honest, **poisoned}))
        count = int(forgery.count) if forgery.count.is_integer() else forgery.count
        for name, metrics in reply.content.metric_records.items():
            if self.count_key in metrics and count != metrics[self.count_key]:
                sent.content[name] = MetricRecord({**metrics, self.count_key: count})
        return sent
