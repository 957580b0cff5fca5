"""An adversary at work on the replies of a user's own ClientApp."""

from collections.abc import Mapping

from flwr.app import Array, ArrayRecord, Message, MetricRecord

from fedthorn.aggregation import Updates
from fedthorn.aggregation.streamed import subtracted
from fedthorn.attacks import Adversary
from fedthorn.attacks.adversary import Forgery
from fedthorn.core.layout import Layout
from fedthorn.errors import require
from fedthorn.strategies.replies import records
from fedthorn.strategies.replies.reader import Reader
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
        reader: that of the round before, if there was one.
    """

    def __init__(self, sent: ArrayRecord, count_key: str, reader: Reader | None = None) -> None:
        self.sent = ArrayRecord(dict(sent))
        self.count_key = count_key
        self.reader = reader or Reader()

    def gather(self, replies: Mapping[int, Message], round: int) -> Updates:
        """The updates in some nodes' replies. A malformed reply is passed over, with a warning."""
        contents = {node: reply.content for node, reply in replies.items()}
        reading = self.reader.read(self.sent, contents, contents)
        for node, fault in reading.dropped.items():
            logger.warning("Round %d: the attack leaves out node %d: %s", round, node, fault)
        self.model = reading.model
        trained = {} if reading.objection else reading.trained
        claimed, _ = records.read_counts(contents, self.count_key)
        counts = [claimed.get(node, 1.0) for node in trained]  # not every strategy asks for one
        return subtracted(trained, self.model, hold=True, counts=counts, round=round)

    def forged(self, reply: Message, forgery: Forgery) -> Message:
        """A copy of a gathered reply with other weights and count. All else stays, buffers too."""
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
