from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from fedthorn.experiments.auditing.verdict import (
    ColumnLeak,
    Scatter,
    blind,
    gate,
    judge_membership,
    judge_rate,
    judge_rows,
    leaking_column,
    overall,
    recommend,
    severity,
    unanswered,
)
from fedthorn.leakage import TableEncoder, score
from fedthorn.leakage.inference.rates import Rate


def trials(excesses, rows=0.0, control=0.6, inconclusive=None):
    return [
        {
            "cell_accuracy": control + excess,
            "control_accuracy": control,
            "excess": excess,
            "exact_rows": rows,
            "control_rows": 0.0,
            "certified_rows": 0.0,
            "inconclusive": inconclusive,
        }
        for excess in excesses
    ]


def finding(rows=None, epsilon=None, **answers):
    rows = (rows or judge_rows(trials([0.0, 0.0]))) | {"combined_rounds": 0}
    quiet = judge_rate(Rate(0.5, 0.4, 0.6, 0.5, 100, 0.5))
    questions = {"rows": rows, "membership": quiet, "attribute": quiet, "rare": quiet} | answers
    rest = {"questions": questions, "doubt": None, "allowed_tpr": 0.01 * np.exp(epsilon or 0)}
    return rows | overall(questions.values(), epsilon) | rest


@pytest.mark.parametrize(
    ("rows", "epsilon", "verdict"),
    [
        (trials([0.3, 0.3], rows=0.5), None, "exposed"),
        (trials([0.3, 0.3], rows=0.5), 1.0, "exposed"),
        (trials([0.02, 0.021, 0.019]), None, "partly-exposed"),
        (trials([-0.1, 0.2]), None, "partly-exposed"),
        (trials([-0.1, -0.1], rows=0.04), None, "partly-exposed"),
        (trials([-0.02, 0.05, 0.01]), None, "attack-failed"),
        (trials([-0.1, -0.1]), 1.0, "guaranteed"),
        (trials([-0.1, -0.1]), 500.0, "attack-failed"),
        (trials([0.0, 0.0], control=0.99), None, "inconclusive"),
        (trials([-0.1]) + trials([0.0], inconclusive="zero"), 1.0, "inconclusive"),
    ],
)
def test_verdicts(rows, epsilon, verdict):
    assert overall([judge_rows(rows)], epsilon)["verdict"] == verdict


@pytest.mark.parametrize("leaks", [True, False])
def test_one_leaking_column_is_not_averaged_away(leaks):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.choice(list("abc"), (2000, 8)))
    table["illness"] = random.choice(list("abcdefghijklmnopqrstuvwxyz"), len(table))
    table["job"] = np.where(random.random(len(table)) < 0.95, "common", "rare")
    encoder, scores = TableEncoder.fit(table), []
    for start in range(0, 320, 64):
        truth = table[start : start + 32]
        # Wrong on the job, which guessing gets right, and on all else a stranger's rows.
        found = table[start + 32 : start + 64].assign(job="rare")
        if leaks:
            found = found.assign(illness=truth["illness"].to_numpy())
        scores.append(score(found, truth, encoder, table[1000:], seed=start))
    assert np.mean([each.excess for each in scores]) < 0
    column = leaking_column(scores)
    assert (column and column.name) == ("illness" if leaks else None)
    found = judge_rows(trials([each.excess for each in scores]), column=column)
    assert found["verdict"] == ("partly-exposed" if leaks else "attack-failed")
    assert bool(gate(finding(found), 0.02)) == leaks


@pytest.mark.parametrize(("error", "verdict"), [(0.01, "partly-exposed"), (0.03, "attack-failed")])
def test_an_excess_within_the_luck_of_a_few_rows_is_no_leak_but_is_gated(error, verdict):
    found = judge_rows(trials([0.06]), scatter=Scatter(error, 0.0))
    assert found["verdict"] == verdict
    assert found["excess_interval"] == pytest.approx(1.96 * error, rel=1e-3)
    assert gate(finding(found), 0.05)


def test_the_interval_is_students():
    # The deviation is 0.1, and t at 97.5% with 2 degrees of freedom is 4.303.
    found = judge_rows(trials([0.1, 0.2, 0.3]))
    assert found["excess_interval"] == pytest.approx(4.303 * 0.1 / 3**0.5, rel=1e-3)


def test_the_gate_watches_records_and_excess():
    assert gate(finding(judge_rows(trials([0.04, 0.04], rows=0.04))), 0.05) is None
    assert "whole records" in gate(finding(judge_rows(trials([0.0, 0.0], rows=0.06))), 0.05)
    assert "cells" in gate(finding(judge_rows(trials([0.06, 0.06]))), 0.05)


@pytest.mark.parametrize("mean_excess", [-0.02, 0.04])
def test_the_gate_watches_one_column_whatever_the_mean(mean_excess):
    found = judge_rows(trials([mean_excess] * 2), column=ColumnLeak("illness", 0.4))
    assert "column 'illness' beyond the control: 40.0%" in gate(finding(found), 0.05)
    assert gate(finding(found), 0.5) is None


def test_the_larger_leak_is_the_more_severe():
    rising = [
        judge_rows(trials([0.0, 0.0])),
        judge_rows(trials([0.04, 0.04])),
        judge_rows(trials([0.0, 0.0]), column=ColumnLeak("illness", 0.2)),
        judge_rows(trials([0.3, 0.3])),
        judge_rows(trials([0.1, 0.1], rows=0.2)),
    ]
    assert all(severity(a) < severity(b) for a, b in pairwise(rising))


@pytest.mark.parametrize("question", ["membership", "attribute", "rare"])
def test_each_question_sets_the_verdict_and_the_gate(question):
    def with_rate(share, luck):
        return finding(**{question: judge_rate(Rate(share, 0, 1, 0.5, 100, luck))}, epsilon=1.0)

    assert with_rate(0.8, 1e-6)["verdict"] == "exposed"
    assert "30.0%" in gate(with_rate(0.8, 1e-6), 0.05)
    assert with_rate(0.54, 1e-6)["verdict"] == "partly-exposed"
    assert gate(with_rate(0.54, 1e-6), 0.05) is None
    assert with_rate(0.6, 0.2)["verdict"] == "guaranteed"
    assert gate(finding(**{question: unanswered("why")}), 1) == "the audit is inconclusive"


def test_inconclusive_trials_hide_no_leak_and_pass_no_gate():
    failed = trials([0.0], inconclusive="no fit")
    assert judge_rows(failed + trials([0.3, 0.3], rows=0.5))["verdict"] == "exposed"
    small = judge_rows(3 * failed + trials([0.04, 0.04]))
    assert (small["verdict"], small["inconclusive_trials"], small["trials"]) == (
        "partly-exposed",
        3,
        5,
    )
    assert gate(finding(small), 0.05) == "the audit is inconclusive"


def test_a_small_leak_does_not_carry_a_doubted_audit_through_the_gate():
    small = finding(judge_rows(trials([0.04, 0.04])))
    assert (small["verdict"], gate(small, 0.05)) == ("partly-exposed", None)
    assert gate(small | {"doubt": "Training overflowed."}, 0.05) == "the audit is inconclusive"


def test_only_a_budget_as_tight_as_the_limit_stands_in_for_an_answer():
    # At 1% false positives, ε = 1 allows 2.7% of members to be found, and ε = 3 allows 20%.
    tight, loose = (finding(epsilon=each, rare=unanswered("why")) for each in (1.0, 3.0))
    assert gate(tight, 0.05) is None
    assert gate(loose, 0.05) == "the audit is inconclusive"


def test_mitigations_are_still_tried_if_only_the_rare_values_are_left_open():
    assert not blind(finding(rare=unanswered("why")))
    assert blind(finding(membership=unanswered("why")))


def test_members_may_stand_out_only_in_the_curve_as_a_whole():
    none_on_top = Rate(0.01, 0, 0.03, 0.01, 500, 0.5)
    faint = finding(membership=judge_membership(none_on_top, 0.6, 1e-9))
    assert faint["verdict"] == "partly-exposed"
    assert "AUC beyond one half: 10.0%" in gate(faint, 0.05)
    assert judge_membership(none_on_top, 0.6, 0.1)["verdict"] == "attack-failed"


def test_only_a_setting_that_held_is_recommended():
    def best(*settings):
        keys = ("verdict", "accuracy", "epsilon")
        found = recommend([dict(zip(keys, each, strict=False)) for each in settings], majority=0.7)
        return found and found["accuracy"]

    unsafe = [("exposed", 0.9), ("inconclusive", 0.9), ("partly-exposed", 0.9)]
    assert best(*unsafe, ("attack-failed", None)) is None
    assert best(*unsafe, ("attack-failed", 0.86), ("guaranteed", 0.8, 1)) == 0.8
    assert best(*unsafe, ("attack-failed", 0.86), ("guaranteed", 0.72, 1)) == 0.86
    assert best(("guaranteed", 0.72, 1), ("guaranteed", 0.8, 3), ("guaranteed", 0.82, 8)) == 0.8
    assert best(("guaranteed", 0.709, 1), ("guaranteed", 0.715, 3)) == 0.715
