"""One play: the project's ServerApp from start to end, with its replies rewritten and defended."""

import time
import traceback
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from unittest.mock import patch

import torch
from flwr.app import ArrayRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.server import History
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Result

from fedthorn.client_app import privacy_account
from fedthorn.client_app.data_hook import Handler, handled_by
from fedthorn.core.seeds import derive
from fedthorn.errors import FedthornError
from fedthorn.experiments.checking.plays import Curve, Play, Record
from fedthorn.experiments.checking.stage import apps, data, flower, observing
from fedthorn.experiments.checking.stage.apps import FIRST_NODE, Nodes, category
from fedthorn.experiments.checking.stage.defending import (
    Guard,
    own_strategies_rehearsing,
    require_comparable,
)
from fedthorn.experiments.checking.stage.grid import InProcessGrid
from fedthorn.experiments.checking.stage.rounds import Round, stated_round
from fedthorn.experiments.checking.stage.sabotage import FAULTS, Fault, Poisoning
from fedthorn.experiments.checking.stage.staging import Stage
from fedthorn.experiments.checking.stage.stops import Crash, NotTried, describe
from fedthorn.settings.check import CLEAN, PROJECT
from fedthorn.strategies import Defended


class Performance:
    """Every exchange passes here: nodes answer, the saboteur rewrites, and the guard defends."""

    def __init__(self, stage: Stage, play: Play) -> None:
        self.stage, self.play = stage, play
        self.record = Record()
        self.malicious = {FIRST_NODE + p for p in play.malicious if play.attack != CLEAN}
        node_ids = range(FIRST_NODE, FIRST_NODE + len(stage.node_configs))
        self.grid = InProcessGrid(node_ids, self._exchange)
        self.guard = None if play.defense == PROJECT else Guard(play.defense, stage.seed)
        self.survey = data.Survey() if play.is_baseline and stage.data_attacks else None
        self.saboteur: Fault | Poisoning | None = None
        self.data_attack: data.DataAttack | None = None
        self.round = 0
        self._reported: dict[str, Curve] = defaultdict(dict)
        self._last_models: list[ArrayRecord] = []
        self._last_evaluation: list[Message] = []

    def run(self) -> Record:
        apps.enter_afresh(self.stage.folder)
        started = time.perf_counter()
        try:
            self._cast()
            self._serve()
            self._conclude()
        except Crash as crash:
            self.record.crash = str(crash)
        except NotTried as reason:
            self.record.not_tried = str(reason)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            when = f"in round {self.round}" if self.round else "before its first round"
            cause = describe(error, self.stage.folder.path)
            self.record.crash = f"the ServerApp failed {when}: {cause}"
        self.record.seconds = time.perf_counter() - started
        return self.record

    def _cast(self) -> None:
        attack, stage = self.play.attack, self.stage
        if attack in FAULTS:
            self.saboteur = Fault(attack, self.malicious)
        elif attack != CLEAN:
            self.saboteur = poisoning = Poisoning(attack, self.malicious, stage.seed)
            if poisoning.alters_training:
                self.data_attack = stage.data_attack(poisoning)

    def _serve(self) -> None:
        stage, project, home = self.stage, self.stage.project, self.stage.folder.path
        torch.manual_seed(stage.seed)  # for a GPU that has yet to start
        with ExitStack() as stack:
            results = stack.enter_context(flower.instances(Result))
            histories = stack.enter_context(flower.instances(History))
            stack.enter_context(flower.whole_rounds(self.grid))
            stack.enter_context(own_strategies_rehearsing(stage.seed, self.guard is not None))
            # Each play is a run of its own, and spends no real site's privacy budget.
            stack.enter_context(patch.object(privacy_account, "account_path", return_value=None))
            stack.enter_context(apps.seeded(stage.seed))
            server_app = apps.load(project.server_app, ServerApp, home)
            with apps.seeded(derive(stage.seed, "client app")):
                client_app = apps.load(project.client_app, ClientApp, home)
            self.nodes = Nodes(client_app, home, stage.node_configs, stage.run_config, stage.seed)
            config = dict(stage.run_config)
            context = Context(flower.RUN_ID, flower.SERVER_ID, {}, RecordDict(), config)
            try:
                server_app(self.grid, context)
            finally:
                self.record.curves = {**self._reported, **observing.curves([*results, *histories])}
        final = [result.arrays for result in results[-1:]]
        self.record.finite = observing.all_finite([*self._last_models, *final])

    def _conclude(self) -> None:
        record, stage = self.record, self.stage
        names = dict.fromkeys(_title(each) for each in reversed(self.grid.strategies))
        record.strategy = " around ".join(names)
        if self.saboteur and not record.bad_replies:
            raise NotTried(f"no malicious node attacked in the {record.rounds} rounds")
        if self.data_attack and record.finite and not record.node_error:
            self._measure_backdoor(self.play.attack, self.data_attack)
        if self.survey and record.rounds:
            for name in stage.data_attacks:
                try:
                    self.survey.save(stage.sample)
                    self._measure_backdoor(name, stage.data_attack(Poisoning(name, [], stage.seed)))
                except (NotTried, FedthornError) as reason:
                    record.data_not_tried[name] = str(reason)

    def _measure_backdoor(self, name: str, attack: data.DataAttack) -> None:
        if attack.target is not None:
            replies = attack.evaluate_triggered(self.nodes, self._last_evaluation)
            self.record.triggered[name] = observing.means(replies)

    def _exchange(self, messages: list[Message]) -> list[Message]:
        training = {i: each for i, each in enumerate(messages) if _trains(each)}
        if training:
            self.record.rounds += 1
            self.record.trained |= {_node(each) - FIRST_NODE for each in training.values()}
            self.round = stated_round(next(iter(training.values()))) or self.record.rounds
        replies = [self._ask(message) for message in messages]
        for kind in (MessageType.TRAIN, MessageType.EVALUATE):
            self._observe(kind, messages, replies)
        if training and (self.saboteur or self.guard):
            asked = {_node(each): each for each in training.values()}
            honest = {_node(each): replies[i] for i, each in training.items()}
            try:
                handed = self._intercept(Round(self.round, asked, self.grid.strategies), honest)
            except FedthornError as error:
                raise NotTried(str(error)) from None
            for i, each in training.items():
                replies[i] = handed[_node(each)]
        return replies

    def _ask(self, message: Message) -> Message:
        node = _node(message)
        handler = self._handler(node) if _trains(message) else None
        try:
            with handled_by(handler) if handler else nullcontext():
                reply = self.nodes.call(message)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            where = f"node {node - FIRST_NODE} failed in round {self.round} ({category(message)})"
            failure = f"{where}: {describe(error, self.stage.folder.path)}"
            if self.play.is_baseline:
                raise Crash(failure) from None
            if handler is None:
                self.record.node_error = self.record.node_error or failure
            return flower.raised(message, failure)
        if handler and self.survey:
            self.survey.end_call()
        return reply

    def _handler(self, node: int) -> Handler | None:
        if self.data_attack and node in self.malicious:
            return self.data_attack.poisoner(node, self.round)
        return self.survey

    def _observe(self, kind: str, messages: list[Message], replies: list[Message]) -> None:
        places = [i for i, message in enumerate(messages) if category(message) == kind]
        if not places:
            return
        self._last_models = list(messages[places[0]].content.array_records.values())
        if kind == MessageType.EVALUATE:
            self._last_evaluation = [messages[i] for i in places]
        for name, value in observing.means(replies[i] for i in places).items():
            self._reported[f"{kind}:{name}"][self.record.rounds] = value

    def _intercept(self, round: Round, replies: dict[int, Message]) -> dict[int, Message]:
        record, bad = self.record, {}
        if self.guard:
            require_comparable(replies)
        if self.saboteur:
            own = [each for each in round.strategies if isinstance(each, Defended)]
            defended = self.guard.strategy if self.guard else next(iter(own), None)
            bad = dict(self.saboteur.rewrite(round, replies, defended))
        honest = replies.keys() - self.malicious
        record.bad_replies += len(bad)
        record.honest_replies += len(honest)
        if not self.guard:
            return replies | bad
        handed = self.guard.defend(round, replies | bad)
        record.bad_flagged = (record.bad_flagged or 0) + len(self.guard.suspects & bad.keys())
        record.honest_flagged = (record.honest_flagged or 0) + len(self.guard.suspects & honest)
        return handed


def _title(strategy: object) -> str:
    name = type(strategy).__name__
    return (
        f"{name}, watching only"
        if isinstance(strategy, Defended) and not strategy.enforce
        else name
    )


def _node(message: Message) -> int:
    return message.metadata.dst_node_id


def _trains(message: Message) -> bool:
    return category(message) == MessageType.TRAIN
