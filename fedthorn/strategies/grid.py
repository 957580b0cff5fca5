"""Waiting for a grid's nodes, and the bases of our own grids."""

import time
from collections.abc import Iterable
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedthorn.strategies.screened import logger

POLL_SECONDS = 1


def wait_for_nodes(grid: Grid, least: int) -> list[int]:
    """The ids of the connected nodes, in order, once there are enough."""
    while len(nodes := sorted(grid.get_node_ids())) < least:
        logger.info("Waiting for nodes to connect: %d of %d have", len(nodes), least)
        time.sleep(POLL_SECONDS)
    return nodes


class BaseGrid(Grid):
    """With the one method that Flower asks of every grid, though it is the same for all."""

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)


class GridWrapper(BaseGrid):
    """Passes every call on to `grid`."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid

    def set_run(self, run: Any) -> None:
        self.grid.set_run(run)

    @property
    def run(self) -> Any:
        return self.grid.run

    def get_node_ids(self) -> Iterable[int]:
        return self.grid.get_node_ids()

    def get_nodes(self) -> Iterable[Any]:
        return self.grid.get_nodes()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.grid.push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self.grid.pull_messages(message_ids)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.grid.send_and_receive(messages, timeout=timeout)
