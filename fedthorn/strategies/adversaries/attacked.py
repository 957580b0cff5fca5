"""Tests a user's own Flower project against colluding attackers, from the server alone."""

from collections import Counter
from collections.abc import Collection, Iterable

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedthorn.attacks import Adversary
from fedthorn.attacks.base import Knowledge
from fedthorn.errors import FedthornError, require
from fedthorn.strategies.adversaries import forging
from fedthorn.strategies.base import Defended
from fedthorn.strategies.replies import records
from fedthorn.strategies.screened import logger
from fedthorn.strategies.wrapper import StrategyWrapper


class Attacked(StrategyWrapper):
    """Rewrites some nodes' training replies before `strategy` sees them.

    Args:
        strategy: any Flower strategy. It is not told who is malicious.
        attack: any attack on updates, such as "min-max" or "lie(z=1.5, noise=0.5)+ipm".
        malicious: a share of the nodes, their number, or their node ids.
        knowledge: "full" lets the attackers see the honest replies too.
        seed: for the attack's random draws. Default: system entropy.

    Attributes:
        malicious: the ids of the nodes that the adversary controls.
        attackers: for each round, the nodes whose reply was rewritten.
    """

    def __init__(
        self,
        strategy: Strategy,
        attack: str,
        malicious: float | Collection[int] = 0.25,
        *,
        knowledge: Knowledge = "partial",
        seed: int | None = None,
    ) -> None:
        super().__init__(strategy)
        _check_choice(malicious)
        require(
            knowledge in ("partial", "full"), f"knowledge is partial or full, not {knowledge!r}"
        )
        self.attack = attack
        self.adversary = Adversary.named(attack, [], knowledge)
        if seed is not None:
            self.adversary.seed(seed)
        forging.check_on_updates(self.adversary, attack)
        rule = self.innermost
        self._defended = rule if isinstance(rule, Defended) else None
        self._count_key: str = getattr(rule, "weighted_by_key", records.COUNT_KEY)
        require(
            self._defended or not self.adversary.studies_defense,
            f"{attack} tunes itself on a copy of the defence, so it needs a fedthorn strategy, "
            f"not {type(rule).__name__}: use lie or ipm with a fixed strength",
        )
        self.malicious: set[int] = set()
        self.attackers: dict[int, set[int]] = {}
        self._choice = malicious
        self._nodes: set[int] = set()
        self._forger: forging.Forger | None = None
        self._judged: Counter[tuple[str, bool]] = Counter()

    @property
    def tpr(self) -> float | None:
        """The share of rewritten replies so far that a fedthorn strategy flagged."""
        return self._flagged_share("attacking")

    @property
    def fpr(self) -> float | None:
        """The share of honest nodes' replies so far that a fedthorn strategy flagged."""
        return self._flagged_share("honest")

    def summary(self) -> None:
        logger.warning("This is a test: the attack %s will poison the model", self.attack)
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        # The strategy goes first, since it waits for nodes to connect.
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self._recruit(set(grid.get_node_ids()))
        reader = self._forger.reader if self._forger else None
        self._forger = forging.Forger(arrays, self._count_key, reader)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        arrays, metrics = super().aggregate_train(server_round, self._forge(server_round, replies))
        attackers = self.attackers[server_round]
        if self._defended and replies:
            for decision in self._defended.outcome.decisions:
                if decision.flagged is not None and decision.client in attackers:
                    self._judged["attacking", decision.flagged] += 1
                elif decision.flagged is not None and decision.client not in self.malicious:
                    self._judged["honest", decision.flagged] += 1
        if metrics is not None:
            metrics = MetricRecord({**metrics, "num-attacking": len(attackers)})
        return arrays, metrics

    def _recruit(self, connected: set[int]) -> None:
        """Choose attackers among the nodes not seen before, so that latecomers count too."""
        newcomers = sorted(connected - self._nodes)
        self._nodes |= connected
        if isinstance(self._choice, Collection):
            require(
                not self._choice or not self._nodes or self._nodes.intersection(self._choice),
                "none of the ids in malicious is a connected node's: take them from "
                "grid.get_node_ids(), not from partition ids, or give a number",
            )
            chosen = [node for node in newcomers if node in self._choice]
        else:
            wanted = self._choice
            if 0 < wanted < 1:
                wanted = max(1, round(wanted * len(self._nodes)))
            order = self.adversary.rng.permutation(len(newcomers))
            chosen = [newcomers[index] for index in order[: int(wanted) - len(self.malicious)]]
        for node in chosen:
            self.adversary.enlist(node)
        self.malicious.update(chosen)
        if chosen:
            logger.info("Malicious nodes: %s", sorted(self.malicious))

    def _forge(self, round: int, replies: list[Message]) -> list[Message]:
        if self._forger is None:
            raise FedthornError("call configure_train first: updates are taken against its model")
        contents, _ = records.by_node(replies)
        forgers = [node for node in contents if self.adversary.forging(node, round)]
        visible = contents if forgers and self.adversary.sees_honest_updates else forgers
        reply_of = {reply.metadata.src_node_id: reply for reply in replies}
        seen = self._forger.gather({node: reply_of[node] for node in visible}, round)
        defense = self._defended.aggregator.defense if self._defended else None
        forgeries = self.adversary.forge(seen, len(contents), defense)
        self.attackers[round] = {n for n in forgeries if self.adversary.attacking(n, round)}

        sent = []
        for reply in replies:
            forgery = forgeries.get(reply.metadata.src_node_id)
            sent.append(self._forger.forged(reply, forgery) if forgery else reply)
        return sent

    def _flagged_share(self, kind: str) -> float | None:
        total = self._judged[kind, True] + self._judged[kind, False]
        return self._judged[kind, True] / total if total else None


def _check_choice(malicious: float | Collection[int]) -> None:
    if isinstance(malicious, Collection):
        sound = not isinstance(malicious, str)
    elif isinstance(malicious, int):
        sound = malicious >= 0
    else:
        sound = isinstance(malicious, float) and 0 <= malicious < 1
    require(
        sound,
        f"malicious must be a share below 1, a number of nodes or their ids, not {malicious!r}",
    )
