"""Every private name of Flower's that a check uses. See `require_tested_flower`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, TypeVar
from unittest.mock import patch

from click import ClickException
from flwr.app import Error, Message, MessageType
from flwr.common import Code, config
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.compat.common import recorddict_compat as compat
from flwr.server import server
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedthorn.catalog.registry import suggest
from fedthorn.errors import FedthornError, require

RUN_ID, SERVER_ID = 1, SUPERLINK_NODE_ID
NO_HANDLER = "function registered with name"
"""In the error of a ClientApp that does not serve a type of message."""

T = TypeVar("T")


def begin_run() -> Any:
    """No instruction can be made until these process-wide ids are set."""
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, RUN_ID, SERVER_ID
    return Run.create_empty(RUN_ID)


def identify(message: Message, message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id


def raised(message: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def unavailable(message: Message) -> Message:
    return Message(Error(ErrorCode.NODE_UNAVAILABLE, "the node is offline"), reply_to=message)


def parse_config(text: str | None, flag: str) -> dict[str, Any]:
    try:
        parsed = config.parse_config_args([text] if text else None)
    except ClickException:
        parsed = {}
    require(parsed or not text, f"cannot read {flag} {text!r}: write 'number=1 text=\"a\"'")
    return parsed


def run_config(declared: Mapping[str, Any], overrides: str | None) -> dict[str, Any]:
    try:
        defaults = config.flatten_dict(dict(declared))
    except ValueError as error:
        raise FedthornError(f"Flower refuses the project's run config: {error}") from None
    given = parse_config(overrides, "--run-config")
    for key in given:
        require(
            key in defaults, f"the project's run config has no {key!r}; {suggest(key, defaults)}"
        )
    return {**defaults, **given}


@contextmanager
def instances(kind: type[T]) -> Iterator[list[T]]:
    """Those made meanwhile. A ServerApp returns nothing, so its results are seen no other way."""
    made: list[T] = []
    original = kind.__init__

    @wraps(original)
    def note(self: T, *arguments: Any, **keywords: Any) -> None:
        original(self, *arguments, **keywords)
        made.append(self)

    with patch.object(kind, "__init__", note):
        yield made


@contextmanager
def whole_rounds(grid: Grid) -> Iterator[None]:
    """Have the older API's server send a round's messages together, not one to a thread."""
    fit = (MessageType.TRAIN, compat.fitins_to_recorddict, _fit_result)
    evaluate = (
        MessageType.EVALUATE,
        compat.evaluateins_to_recorddict,
        compat.recorddict_to_evaluateres,
    )
    with ExitStack() as stack:
        stack.enter_context(patch.object(server, "fit_clients", _together(grid, *fit)))
        stack.enter_context(patch.object(server, "evaluate_clients", _together(grid, *evaluate)))
        yield


def _fit_result(content: Any) -> Any:
    return compat.recorddict_to_fitres(content, keep_input=False)


def _together(
    grid: Grid, kind: str, write: Callable[..., Any], read: Callable[[Any], Any]
) -> Callable[..., Any]:
    def ask(client_instructions: Any, group_id: int, **_: Any) -> tuple[list[Any], list[Any]]:
        messages = [
            Message(write(each, keep_input=True), client.node_id, kind, group_id=str(group_id))
            for client, each in client_instructions
        ]
        results: list[Any] = []
        failures: list[Any] = []
        replies = grid.send_and_receive(messages)
        for (client, _instruction), reply in zip(client_instructions, replies, strict=True):
            if reply.has_error():
                failures.append(ValueError(reply.error.reason))
            else:
                result = read(reply.content)
                (results if result.status.code == Code.OK else failures).append((client, result))
        return results, failures

    return ask
