import pytest

from fedthorn.experiments.sweeps.ranking import rank
from fedthorn.experiments.sweeps.results import Result
from fedthorn.report.sweeps.published import SETUP, published


def results(table, **scores):
    """From {(defence, attack): an accuracy per seed}, where a word is an unfinished status."""
    made = []
    for (defense, attack), accuracies in table.items():
        for seed, accuracy in enumerate(accuracies):
            summary = {
                "status": "completed",
                "settled_accuracy": accuracy,
                **scores.get(attack, {}),
            }
            values = {"defense": defense, "attack": attack, "seed": seed}
            made.append(
                Result(values, "", {"status": accuracy} if isinstance(accuracy, str) else summary)
            )
    return made


ORACLE = {("oracle", attack): [0.9, 0.8, 0.7] for attack in ("lie", "ipm")}


def test_defences_are_ranked_by_their_worst_paired_loss():
    table = {
        **ORACLE,
        ("spiky", "lie"): [0.9, 0.8, 0.7],
        ("spiky", "ipm"): [0.87, 0.77, 0.67],
        ("steady", "lie"): [0.89, 0.78, 0.67],
        ("steady", "ipm"): [0.885, 0.785, 0.685],
    }
    steady, spiky = rank(results(table))  # although spiky has the better average
    assert (steady.defense, steady.worst_attack, spiky.worst_attack) == ("steady", "lie", "ipm")
    # Losses of 1, 2 and 3 points: mean 2, deviation 1, and t(0.975, 2) = 4.303.
    assert steady.worst_loss.mean == pytest.approx(0.02)
    assert steady.worst_loss.interval == pytest.approx(4.303 * 0.01 / 3**0.5, rel=1e-3)
    assert spiky.worst_loss.interval == pytest.approx(0)


def test_clean_runs_and_backdoors_stay_out_of_the_worst_case():
    table = {
        **{("oracle", attack): [0.8] for attack in ("none", "lie", "dba")},
        ("rule", "none"): [0.5],
        ("rule", "lie"): [0.7],
        ("rule", "dba"): [0.1],
    }
    scores = {"none": {"fpr": 0.3}, "lie": {"fpr": 0.1}, "dba": {"fpr": 1, "backdoor_success": 0}}
    (rule,) = rank(results(table, **scores))
    assert (rule.worst_attack, rule.worst_loss.interval) == ("lie", None)
    assert rule.clean_cost.mean == pytest.approx(0.3)
    assert (rule.clean_fpr.mean, rule.fpr.mean) == (0.3, 0.1)


def test_a_partial_sweep_is_ranked_on_its_whole_seeds():
    table = {
        **ORACLE,
        ("rule", "lie"): [0.8, 0.1, "pending"],
        ("rule", "ipm"): [0.9] + 2 * ["pending"],
    }
    (rule,) = rank(results(table))
    assert (rule.worst_loss.mean, rule.worst_loss.count) == (pytest.approx(0.1), 1)


@pytest.mark.parametrize("crashes", [3 * ["failed"], [0.9, "failed", 0.7]])
def test_crashing_under_an_attack_does_not_win(crashes):
    table = {
        **ORACLE,
        ("crashes", "lie"): [0.9, 0.8, 0.7],
        ("crashes", "ipm"): crashes,
        **{("weak", attack): [0.5, 0.5, 0.5] for attack in ("lie", "ipm")},
    }
    standings = rank(results(table))
    assert [(s.defense, s.runs_missing) for s in standings] == [
        ("weak", 0),
        ("crashes", crashes.count("failed")),
    ]


def test_there_is_no_ranking_without_an_oracle():
    assert rank(results({("median", "lie"): [0.5]})) == []


def test_the_papers_figures_are_given_only_for_its_setup():
    cell = {"task": "fashion-mnist", "defense": "FedRoLA-PCSI", "attack": "min-max"}
    partial = {**SETUP, **cell, "knowledge": "partial"}
    # Tables 2 and 3, then 6.
    assert published(partial) == {"settled_accuracy": "87.64 ± 0.26", "fpr": "3", "tpr": "98"}
    assert published({**partial, "knowledge": "full"})["settled_accuracy"] == "86.54 ± 0.32"
    for change in ({"published": False}, {"alpha": 0.1}, {"attack": "ipm"}, {"task": "hapt"}):
        assert published({**partial, **change}) == {}
