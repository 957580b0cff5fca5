"""The slips that people make in their first defence or attack."""

import pytest
import torch

from fedthorn.aggregation import Chain, Defense, Updates, Verdict
from fedthorn.aggregation.aggregator import Aggregator
from fedthorn.aggregation.stages.nnm import NNM
from fedthorn.attacks import Attack
from fedthorn.attacks.adversary import Coalition
from fedthorn.errors import FedthornError


def five_updates():
    return Updates(torch.arange(15.0).view(5, 3))


@pytest.mark.parametrize("stages", [[], [NNM()]])
@pytest.mark.parametrize(
    ("slip", "cause"),
    [
        (lambda u: u.mean(), "must return a fedthorn.aggregation.Verdict, not Tensor"),
        (lambda u: Verdict(u.values.mean(1)), r"shape \(3,\), not \(5,\)"),
        (lambda u: Verdict(u.values.mean(0, keepdim=True)), r"not \(1, 3\)"),
        (lambda u: Verdict(u.mean().numpy()), "not ndarray"),
        (lambda u: Verdict(u.mean(), torch.ones(2)), "the weights"),
        (lambda u: Verdict(u.mean(), u.norms() < 9), "must be shares, not torch.bool"),
        (lambda u: Verdict(u.mean(), None, ["too long"]), "a text for each client"),
        (lambda u: Verdict(u.mean(), None, [False] * 5), "a text for each client"),
    ],
)
def test_a_verdict_of_the_wrong_form_is_traced_to_its_rule(slip, cause, stages):
    class Mine(Defense):
        def aggregate(self, updates):
            return slip(updates)

    with pytest.raises(FedthornError, match=cause) as refusal:
        Aggregator(Chain(stages, Mine())).step(five_updates())
    assert "Mine.aggregate" in str(refusal.value)


@pytest.mark.parametrize("stages", [[], [NNM(0)]])
@pytest.mark.parametrize(
    ("rule", "weight"),
    [
        (lambda u: Verdict.weighted(u, [2] * 5), pytest.approx(0.2)),
        (lambda u: Verdict(u.mean(), torch.full((5,), 0.2)), pytest.approx(0.2)),
        (lambda u: Verdict(u.mean(), torch.zeros(5) / 0), None),
    ],
    ids=["a list", "float32", "undefined"],
)
def test_weights_in_other_forms_are_taken(rule, weight, stages):
    mine = type("Mine", (Defense,), {"aggregate": staticmethod(rule)})()
    outcome = Aggregator(Chain(stages, mine)).step(five_updates())
    assert [decision.weight for decision in outcome.decisions] == [weight] * 5


@pytest.mark.parametrize("slip", [lambda v: None, lambda v: v.mean[:2], lambda v: v.mean.numpy()])
@pytest.mark.parametrize("hook", ["craft", "claim"])
def test_a_forgery_of_the_wrong_form_is_traced_to_its_attack(hook, slip):
    attack = type("Mine", (Attack,), {hook: staticmethod(slip)})()
    with pytest.raises(FedthornError, match=f"Mine.{hook} returns must be a torch.Tensor"):
        Coalition(attack, [0, 1, 2], "partial").forge(five_updates(), 5, None, {})
