"""The criteria, on results made by hand."""

import pytest

from fedthorn.experiments.suite.judging import compare, judge
from fedthorn.experiments.suite.playing import Result
from fedthorn.experiments.suite.scenarios import Scenario

SCENARIOS = {
    "a": Scenario("a", {}),
    "b": Scenario("b", {}),
    "kept": Scenario("kept", {}, held_out=True),
    "fault": Scenario("fault", {"attack": "ipm"}),
}


def result(scenario, defense, score, seed=0, weights=(), reason="", **scores):
    blank = dict.fromkeys(["worst_recall", "backdoor_success", "fpr", "tpr"])
    decisions = [
        {"round": 1, "client": client, "weight": weight, "reason": reason}
        for client, weight in enumerate(weights)
    ]
    scores = blank | {"score": score} | scores
    return Result(scenario, seed, defense, "completed", scores=scores, decisions=decisions)


def own_row(*results):
    (row,) = (row for row in compare(SCENARIOS, results) if row["defense"] == "own")
    return row


@pytest.mark.parametrize(
    ("fedavg", "oracle", "score", "tpr", "fails"),
    [
        (0.80, 0.81, 0.78, None, ""),
        (0.80, 0.81, 0.779, None, "under_fedavg"),
        (0.85, 0.80, 0.785, None, ""),
        (0.10, 0.80, 0.76, 0.8, ""),
        (0.10, 0.80, 0.75, 0.8, "under_oracle"),
        (0.75, 0.80, 0.80, 0.79, "missed"),
        (0.75, 0.80, 0.80, None, "missed"),
        (0.76, 0.80, 0.80, 0.0, ""),
    ],
)
def test_the_limits_under_a_fault(fedavg, oracle, score, tpr, fails):
    others = result("fault", "fedavg", fedavg), result("fault", "oracle", oracle)
    assert own_row(*others, result("fault", "own", score, tpr=tpr))["fails"] == fails


def test_a_backdoor_that_works_better_than_under_fedavg_fails():
    successes = {"fedavg": 0.25, "oracle": 0.01, "own": 0.99}
    row = own_row(*(result("fault", d, 0.8, backdoor_success=s) for d, s in successes.items()))
    assert (row["backdoor_excess"], row["fails"]) == (pytest.approx(0.74), "backdoor_excess")


@pytest.mark.parametrize(("reason", "unexplained"), [("", 1), ("too long", 0)])
def test_a_weight_under_half_of_fedavgs_needs_a_reason(reason, unexplained):
    fedavg = result("a", "fedavg", 0.8, weights=[0.6, 0.3, 0.1])
    own = result("a", "own", 0.8, weights=[0.29, 0.15, 0.56], reason=reason)
    assert own_row(fedavg, own)["unexplained"] == unexplained


def test_a_refusal_fails_and_gives_no_score():
    row = own_row(result("a", "fedavg", 0.8), Result("a", 0, "own", "refused", "too few"))
    assert (row["score"], row["fails"]) == (None, "refused")


def test_harm_is_a_mean_over_paired_seeds_and_the_parts_are_judged_apart():
    results = [
        *(result(name, "fedavg", 0.8, seed) for name in ("a", "b", "kept") for seed in (0, 1)),
        *(result("a", "own", score, seed) for seed, score in enumerate([0.78, 0.79, 0.0])),
        result("b", "own", 0.8, fpr=0.04),
        result("kept", "own", 0.5),
    ]
    verdicts = {
        (row["part"], row["criterion"]): (round(row["value"], 6), row["met"], row["worst"])
        for row in judge(compare(SCENARIOS, results))
        if row["defense"] == "own"
    }
    assert verdicts["tuning", "Loss with no fault, mean"] == (0.0075, False, "a")
    assert verdicts["tuning", "Loss with no fault, worst"] == (0.015, True, "a")
    assert verdicts["tuning", "False flags, mean"] == (0.02, False, "b")
    assert verdicts["tuning", "False flags, worst"] == (0.04, False, "b")
    assert verdicts["held-out", "Loss with no fault, worst"] == (0.3, False, "kept")
