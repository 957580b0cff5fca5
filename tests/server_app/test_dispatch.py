"""How the simulated engine feeds Flower its messages."""

import pytest
from flwr.app import ConfigRecord, Error, Message, RecordDict

from fedthorn.errors import FedthornError
from fedthorn.server_app import dispatch
from fedthorn.server_app.dispatch import Dispatch
from tests.flower_grid import LocalGrid


@pytest.fixture(autouse=True)
def room_for_three(monkeypatch):
    monkeypatch.setattr(dispatch, "SPARE_MESSAGES", 2)
    monkeypatch.setattr(dispatch, "POLL_SECONDS", 0)


def requests(clients):
    return {c: ("train", RecordDict({"order": ConfigRecord({"client": c})})) for c in clients}


def client_in(content):
    return content["order"]["client"]


def through(client):
    grid = LocalGrid(client, 2)
    return Dispatch(grid, grid.nodes, workers=1)


def test_messages_are_held_back_and_later_ones_overtake_them():
    served = []

    def echo(message, context):
        served.append(client_in(message.content))
        return Message(message.content, reply_to=message)

    post = through(echo)
    post.send(requests(range(6)))
    assert list(post.receive([0], seconds=60)) == [0]
    assert served == [0, 1, 2]
    post.send(requests([10, 11]))
    rest = [1, 2, 3, 4, 5, 10, 11]
    answers = post.receive(rest, seconds=60)
    assert served == [0, 1, 2, 10, 11, 3, 4, 5]
    assert [client_in(answers[client]) for client in rest] == rest


def test_a_silent_client_has_no_answer_and_holds_up_no_other():
    def all_but_first(message, context):
        return Message(message.content, reply_to=message) if client_in(message.content) else None

    post = through(all_but_first)
    post.send(requests(range(5)))
    assert list(post.receive(range(1, 5), seconds=60)) == [1, 2, 3, 4]
    assert post.receive([0], seconds=0.01) == {}


def test_a_dead_worker_ends_the_run():
    post = through(lambda message, _: Message(Error(0, "ActorDiedError"), reply_to=message))
    post.send(requests([0]))
    with pytest.raises(FedthornError, match="a Ray worker died"):
        post.receive([0], seconds=60)
