import pickle
from dataclasses import replace

import pytest
import torch

from fedthorn.aggregation import Updates
from fedthorn.attacks.collusion.rendezvous import (
    AttackRound,
    Rendezvous,
    pack_deposit,
    unpack_deposit,
)
from fedthorn.errors import FedthornError

ROUND = AttackRound(
    "run", attempt=1, round=1, round_size=5, attack="ipm(epsilon=2)", members=2, seed=0
)


def deposit(place, attack_round, member, values):
    place.deposit(
        attack_round, Updates(torch.tensor([values]), clients=[member], round=attack_round.round)
    )


def sent(place, attack_round, member=0):
    return place.fetch(attack_round, member)[0]["weights"].tolist()


def test_colluders_wait_for_each_other_then_send_one_forgery(tmp_path):
    place = Rendezvous(tmp_path)
    deposit(place, ROUND, 0, [1.0, 0.0])
    assert place.fetch(ROUND, 0) is None
    deposit(place, ROUND, 1, [0.0, 3.0])
    assert sent(place, ROUND, 0) == sent(place, ROUND, 1) == [-1.0, -3.0]


def test_an_absent_colluder_is_not_awaited_for_ever(tmp_path):
    place = Rendezvous(tmp_path, patience=0)
    deposit(place, ROUND, 1, [1.0, 2.0])
    assert sent(place, ROUND, 1) == [-2.0, -4.0]


def test_a_restart_or_a_replayed_round_continues_the_random_stream(tmp_path):
    def play(place, round, attempt=1):
        attack_round = replace(ROUND, attack="gaussian", members=1, round=round, attempt=attempt)
        deposit(place, attack_round, 0, [1.0, 2.0])
        return sent(place, attack_round)

    steady = Rendezvous(tmp_path / "steady")
    expected = [play(steady, round) for round in (1, 2, 3, 4)]
    assert expected[0] != expected[1]
    killed = [play(Rendezvous(tmp_path / "killed"), round) for round in (1, 2, 3)]
    resumed = [play(Rendezvous(tmp_path / "killed"), round, attempt=2) for round in (3, 4)]
    assert (killed, resumed) == (expected[:3], expected[2:])


def test_a_deposit_lost_in_a_restart_is_an_error_not_a_wait(tmp_path):
    with pytest.raises(FedthornError, match="restarted"):
        Rendezvous(tmp_path).fetch(ROUND, 0)


def test_a_deposit_arrives_whole_and_with_its_layers_in_order():
    model = {"z": torch.ones(2, dtype=torch.float64), "a": torch.ones(1), "steps": torch.tensor(3)}
    parts = {"clients": [1], "counts": [7], "buffers": {"steps": torch.tensor([5])}}
    sent = replace(ROUND, round=4, seed=2**100, attack="lie+fedthorn.attacks.untargeted.ipm:IPM")
    attack_round, got = unpack_deposit(
        pack_deposit(sent, Updates(torch.ones(1, 3), model, **parts))
    )
    assert attack_round == sent
    assert list(got.model) == ["z", "a", "steps"]
    torch.testing.assert_close(got.model, model)
    torch.testing.assert_close(got.buffers, parts["buffers"])
    assert got.values.tolist() == [[1, 1, 1]]
    assert (got.clients, got.counts.item(), got.round) == ((1,), 7, 4)


def test_a_deposit_cannot_run_code():
    with pytest.raises(FedthornError):
        unpack_deposit(pickle.dumps(ROUND))
    named = pack_deposit(replace(ROUND, attack="os:getcwd"), Updates(torch.ones(1, 2)))
    with pytest.raises(FedthornError, match="not a subclass"):
        unpack_deposit(named)
