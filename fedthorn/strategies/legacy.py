"""The adapter for projects on the older `flwr.server.strategy` API."""

import hashlib
from collections.abc import Sequence
from typing import Any

from flwr.app import (
    DEFAULT_TTL,
    Array,
    ArrayRecord,
    Message,
    MessageType,
    Metadata,
    MetricRecord,
    RecordDict,
)
from flwr.common import EvaluateRes, FitIns, FitRes, Parameters, Scalar
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg

from fedthorn.errors import require
from fedthorn.strategies.adversaries.curious import Curious
from fedthorn.strategies.base import Defended
from fedthorn.strategies.replies import metrics, records
from fedthorn.strategies.screened import logger

WAIT_SECONDS = 24 * 3600
NUMPY = "numpy.ndarray"
LOSS = "fedthorn.loss"
"""Where an evaluation's loss stands among its metrics while they are screened."""


class Legacy(FedAvg):
    """The older `FedAvg`, with all its keywords, aggregating through one of our strategies.

    It cannot work under secure aggregation, which hides the single updates that a defence
    compares. It ends such a run with an error.

    Args:
        strategy: such as `FedRoLA()`, alone or inside `Curious`. It does no sampling here.
    """

    def __init__(self, strategy: Defended | Curious, **keywords: Any) -> None:
        super().__init__(**keywords)
        inner = strategy.strategy if isinstance(strategy, Curious) else strategy
        require(
            isinstance(inner, Defended),
            f"Legacy takes a fedthorn defence such as FedRoLA(), not {type(inner).__name__}",
        )
        self.strategy = strategy
        self._key = strategy.weighted_by_key

    def __repr__(self) -> str:
        return f"Legacy({type(self.strategy).__name__})"

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        # FedAvg sizes its sample before it waits for clients, which can make a first round tiny.
        client_manager.wait_for(self.min_available_clients, WAIT_SECONDS)
        asked = super().configure_fit(server_round, parameters, client_manager)
        nodes = [_node(client) for client, _ in asked]
        self.strategy.expect(server_round, _arrays(parameters), nodes)
        return asked

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        # Flower's SecAgg workflows put the one unmasked sum into every result.
        require(
            len(results) < 2
            or any(r.parameters is not results[0][1].parameters for _, r in results),
            "a defence cannot work under secure aggregation, which hides single updates from the "
            "server: drop the SecAgg workflow, or go back to FedAvg and stay undefended",
        )
        if failures and not self.accept_failures:
            return None, {}
        replies = [self._reply(client, result) for client, result in results]
        arrays, _ = self.strategy.aggregate_train(server_round, replies)

        flagged, dropped = self.strategy.flagged, self.strategy.dropped
        suspect = flagged | dropped
        trusted = [(client, result) for client, result in results if _node(client) not in suspect]
        summary: dict[str, Scalar] = {}
        if self.fit_metrics_aggregation_fn and (sound := self._agreeing(trusted)):
            summary |= self.fit_metrics_aggregation_fn(
                [(r.num_examples, r.metrics) for _, r in sound]
            )
        for kind, reasons in (("flagged", flagged), ("dropped", dropped)):
            summary[f"num-{kind}"] = len(reasons)
            summary[kind] = "; ".join(f"{node}: {reason}" for node, reason in reasons.items())
        if arrays is None:
            return None, summary
        return Parameters([array.data for array in arrays.values()], NUMPY), summary

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        return super().aggregate_evaluate(server_round, self._agreeing(results), failures)

    def _agreeing(
        self, results: Sequence[tuple[ClientProxy, Any]]
    ) -> list[tuple[ClientProxy, Any]]:
        """The results whose sample count, loss and numeric metrics are safe to average."""
        contents, odd = {}, {}
        for client, result in results:
            numbers = {k: float(v) for k, v in result.metrics.items() if isinstance(v, int | float)}
            numbers |= {self._key: result.num_examples, LOSS: float(getattr(result, "loss", 0))}
            content = RecordDict({"metrics": MetricRecord({**numbers})})
            try:
                records.read_count(content, self._key)
                contents[_node(client)] = content
            except records.BadReply as fault:
                odd[_node(client)] = str(fault)
        agreeing, unusual = metrics.agreeing(contents, self._key)
        for node, reason in (odd | unusual).items():
            logger.warning("The metrics of node %d are left out: %s", node, reason)
        return [(client, result) for client, result in results if _node(client) in agreeing]

    def _reply(self, client: ClientProxy, result: FitRes) -> Message:
        count = MetricRecord({self._key: result.num_examples})
        content = RecordDict({"arrays": _arrays(result.parameters), "metrics": count})
        metadata = Metadata(0, "", _node(client), 0, "", "", 0.0, DEFAULT_TTL, MessageType.TRAIN)
        # This form needs no run identity, which the older API does not set.
        return Message(content=content, metadata=metadata)  # type: ignore[call-overload]


def _arrays(parameters: Parameters) -> ArrayRecord:
    """The same bytes under their positions. Their own headers give the shapes and dtypes."""
    tensors = enumerate(parameters.tensors)
    return ArrayRecord({str(position): Array("", (), NUMPY, data) for position, data in tensors})


def _node(client: ClientProxy) -> int:
    """The node id, or under `start_server`, where clients have names, a number for the name."""
    if client.cid.isdecimal():
        return int(client.cid)
    return int.from_bytes(hashlib.sha256(client.cid.encode()).digest()[:8])
