"""The adapter for projects on the older `flwr.server.strategy` API."""

import hashlib
from collections.abc import Callable, Mapping, Set
from functools import wraps
from typing import Any, cast

from flwr.app import (
    DEFAULT_TTL,
    Array,
    ArrayRecord,
    ConfigRecord,
    Message,
    MessageType,
    Metadata,
    MetricRecord,
    RecordDict,
)
from flwr.common import EvaluateRes, FitIns, FitRes, MetricsAggregationFn, Parameters, Scalar
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg

from fedthorn.errors import FedthornError, require
from fedthorn.strategies.adversaries.curious import Curious
from fedthorn.strategies.base import Defended, Keywords
from fedthorn.strategies.oversight.sites import NAME_KEYS
from fedthorn.strategies.replies import records
from fedthorn.strategies.replies.metrics import Reported
from fedthorn.strategies.screened import FedAvgKeywords

WAIT_SECONDS = 24 * 3600
NUMPY = "numpy.ndarray"
LOSS = "the loss"
"""Where an evaluation's loss stands among its metrics while they are screened."""

Instructions = list[tuple[ClientProxy, FitIns]]
Failures = list[tuple[ClientProxy, FitRes] | BaseException]
Results = Mapping[int, FitRes | EvaluateRes]


def _noted(configure: Callable[..., Instructions]) -> Callable[..., Instructions]:
    """`configure_fit`, after which the defence knows what went out and to whom."""

    @wraps(configure)
    def configure_fit(
        self: "Legacy", server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> Instructions:
        asked = list(configure(self, server_round, parameters, client_manager))
        clients = client_manager.all().values()
        names = {_node(client): "" if client.cid.isdecimal() else client.cid for client in clients}
        self._defended.site_registry.register(names)
        if grid := next((client.grid for client in clients if hasattr(client, "grid")), None):
            self._defended.meet(grid)
        self._asked_nodes = [_node(client) for client, _ in asked]
        self.strategy.expect(server_round, _arrays(parameters), self._asked_nodes)
        return asked

    return configure_fit


class Legacy(FedAvg):
    """The older `FedAvg`, with all its keywords, aggregating through one of our strategies.

    It cannot work under secure aggregation, which hides the single updates that a defence
    compares. It ends such a run with an error.

    A subclass may replace `configure_fit`.

    Args:
        strategy: such as `Thorn(out=...)`, alone or inside `Curious`. It does no sampling here.
        proximal_mu: sent to clients as the older `FedProx` sends it. Default: the strategy's.
    """

    def __init__(
        self, strategy: Defended | Curious, *, proximal_mu: float | None = None, **keywords: Any
    ) -> None:
        inner = strategy.strategy if isinstance(strategy, Curious) else strategy
        if not isinstance(inner, Defended):
            raise FedthornError(
                f"Legacy takes a fedthorn defence such as Thorn(), not {type(inner).__name__}"
            )
        if ours := keywords.keys() & (
            Keywords.__optional_keys__ - FedAvgKeywords.__optional_keys__
        ):
            raise FedthornError(f"give {min(ours)} to the defence: Legacy(Thorn({min(ours)}=...))")
        super().__init__(**keywords)
        self.strategy = strategy
        self.proximal_mu = inner.proximal_mu if proximal_mu is None else proximal_mu
        self._defended = inner
        self._asked_nodes: list[int] = []

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.configure_fit is not Legacy.configure_fit:
            cls.configure_fit = _noted(cls.configure_fit)  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return f"Legacy({type(self.strategy).__name__})"

    @property
    def last_parameters(self) -> Parameters | None:
        """The last good model, or None before the first."""
        return _parameters(self._defended.last_arrays)

    def state_dict(self) -> dict[str, Any]:
        return self._defended.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._defended.load_state_dict(state)

    @_noted
    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> Instructions:
        # FedAvg sizes its sample before it waits for clients, which can make a first round tiny.
        client_manager.wait_for(self.min_available_clients, WAIT_SECONDS)
        asked = super().configure_fit(server_round, parameters, client_manager)
        if self.proximal_mu is None:
            return asked
        mu = {"proximal_mu": self.proximal_mu}
        return [(client, FitIns(ins.parameters, {**ins.config, **mu})) for client, ins in asked]

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: Failures,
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
        defended = self._defended
        replies = [self._reply(client, result) for client, result in results]
        absent = {*self._asked_nodes} - {_node(client) for client, _ in results}
        replies += _errors(absent, failures)
        arrays, _ = self.strategy.aggregate_train(server_round, replies)

        parameters: Parameters | None = None
        summary: dict[str, Scalar] = {}
        if defended.enforce:
            suspect = defended.flagged | defended.dropped
            vouched = defended.site_registry.vouched(_node(client) for client, _ in results)
            trusted = {_node(c): result for c, result in results if _node(c) not in suspect}
            reported = self._reported(trusted, vouched)
            parameters = _parameters(arrays)
            summary = self._summary(self.fit_metrics_aggregation_fn, trusted, reported)
        else:
            with defended.surviving(f"FedAvg's round {server_round}"):
                parameters, summary = super().aggregate_fit(server_round, results, failures)
            if parameters:
                defended.keep(_arrays(parameters))
        defended.record_metrics(server_round, "train", summary)
        return parameters, {**summary, **defended.totals()}

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        loss: float | None = None
        summary: dict[str, Scalar] = {}
        if not self._defended.enforce:
            with self._defended.surviving("FedAvg's average of the evaluations"):
                loss, summary = super().aggregate_evaluate(server_round, results, failures)
        elif self.accept_failures or not failures:
            by_node = {_node(client): result for client, result in results}
            claims = {node: result.num_examples for node, result in by_node.items()}
            reported = self._reported(by_node, self._defended.site_registry.credible(claims))
            loss = cast(float | None, reported.average().get(LOSS))
            summary = self._summary(self.evaluate_metrics_aggregation_fn, by_node, reported)
        self._defended.record_metrics(server_round, "evaluate", {"loss": loss, **summary})
        return loss, summary

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        found = super().evaluate(server_round, parameters)
        if found:
            self._defended.record_metrics(server_round, "server", {"loss": found[0], **found[1]})
        return found

    def _reported(self, results: Results, vouched: Mapping[int, float]) -> Reported:
        """The results' sample counts, losses and numeric metrics."""
        key, contents = self._defended.weighted_by_key, {}
        for node, result in results.items():
            numbers = {k: float(v) for k, v in result.metrics.items() if isinstance(v, int | float)}
            numbers |= {key: result.num_examples, LOSS: float(getattr(result, "loss", 0))}
            contents[node] = RecordDict({"metrics": MetricRecord({**numbers})})
        counts, faults = records.read_counts(contents, key)
        vouched = {node: rows for node, rows in vouched.items() if node in contents}
        reported = Reported(contents, counts | vouched, key, vouched)
        reported.notes += [f"node {n} is left out: {faults[n]}" for n in faults.keys() - vouched]
        reported.warn()
        return reported

    def _summary(
        self, average: MetricsAggregationFn | None, results: Results, reported: Reported
    ) -> dict[str, Scalar]:
        """The user's average of the metrics as they came, or failing that, of the usual ones."""
        if not average or not reported.counts:
            return {}
        pairs = {
            node: (round(rows), results[node].metrics) for node, rows in reported.counts.items()
        }
        usual = [pairs[node] for node in reported.complete()]
        with self._defended.surviving("Your function for the metrics"):
            try:
                return average(list(pairs.values()))
            except Exception:
                if len(usual) in (0, len(pairs)):
                    raise
                return average(usual)
        return {}

    def _reply(self, client: ClientProxy, result: FitRes) -> Message:
        count = MetricRecord({self._defended.weighted_by_key: result.num_examples})
        said = {k: v for k, v in result.metrics.items() if k in NAME_KEYS and isinstance(v, str)}
        arrays = _arrays(result.parameters)
        content = RecordDict({"arrays": arrays, "metrics": count, "site": ConfigRecord({**said})})
        return Message(content=content, metadata=_metadata(_node(client)))  # type: ignore[call-overload]


def _metadata(node: int) -> Metadata:
    """A message made with this needs no run identity, which the older API does not set."""
    return Metadata(0, "", node, 0, "", "", 0.0, DEFAULT_TTL, MessageType.TRAIN)


def _errors(absent: Set[int], failures: Failures) -> list[Message]:
    """An error reply for each absent node that failed. An exception does not say whose it is."""
    reasons = {_node(f[0]): f[1].status.message for f in failures if isinstance(f, tuple)}
    if raised := {str(each) for each in failures if isinstance(each, BaseException)}:
        sure = len(raised) == 1 and len(failures) == len(absent)
        reason = min(raised) if sure else f"{min(raised)} (or that was another node's)"
        reasons = dict.fromkeys(absent, reason) | reasons
    return [records.to_error(_metadata(node), reason) for node, reason in reasons.items()]


def _arrays(parameters: Parameters) -> ArrayRecord:
    """The same bytes under their positions. Their own headers give the shapes and dtypes."""
    tensors = enumerate(parameters.tensors)
    return ArrayRecord({str(position): Array("", (), NUMPY, data) for position, data in tensors})


def _parameters(arrays: ArrayRecord | None) -> Parameters | None:
    return Parameters([array.data for array in arrays.values()], NUMPY) if arrays else None


def _node(client: ClientProxy) -> int:
    """The node id, or under `start_server`, where clients have names, a number for the name."""
    if client.cid.isdecimal():
        return int(client.cid)
    return int.from_bytes(hashlib.sha256(client.cid.encode()).digest()[:8])
