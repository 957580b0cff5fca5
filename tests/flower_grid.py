"""A Flower grid that calls a ClientApp in this process, for tests that need no Ray."""

import copy
import itertools

from flwr.app import Context, Error, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedthorn.strategies.grid import BaseGrid

RUN_ID = 1


class LocalGrid(BaseGrid):
    """`client` is a ClientApp, or any function of (message, context); None from it is silence.

    `nodes` is a list of node ids, or a number of nodes. Their ids then lie above 2**63, as half
    of Flower's do. Each node's config has its `partition-id` and `num-partitions`.
    """

    def __init__(self, client, nodes, run_config=None, node_config=None):
        # Flower cannot make an instruction message until these process-wide ids are set.
        TaskIdentity.task_id, TaskIdentity.run_id = 1, RUN_ID
        TaskIdentity.node_id = SUPERLINK_NODE_ID
        self.client = client
        self.nodes = [2**63 + n for n in range(nodes)] if isinstance(nodes, int) else list(nodes)
        shared = {"num-partitions": len(self.nodes), **(node_config or {})}
        self.contexts = {
            node: Context(
                RUN_ID, node, {"partition-id": n, **shared}, RecordDict(), run_config or {}
            )
            for n, node in enumerate(self.nodes)
        }
        self._replies = {}
        self._ids = map(str, itertools.count())

    def set_run(self, run):
        raise NotImplementedError

    @property
    def run(self):
        return Run.create_empty(RUN_ID)

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        ids = []
        for message in messages:
            ids.append(next(self._ids))
            message.metadata.__dict__["_message_id"] = ids[-1]
            if reply := self._answer(copy.deepcopy(message)):
                self._replies[ids[-1]] = reply
        return ids

    def pull_messages(self, message_ids):
        return [self._replies.pop(each) for each in message_ids if each in self._replies]

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))

    def _answer(self, message):
        try:
            return self.client(message, self.contexts[message.metadata.dst_node_id])
        except Exception as error:
            fault = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, repr(error))
            return Message(fault, reply_to=message)
