"""A sweep's figures and report on backdoors."""

import pytest

from fedthorn.experiments.sweeps.backdoors import backdoors
from fedthorn.experiments.sweeps.results import Result
from fedthorn.experiments.sweeps.tally import _group
from fedthorn.report.sweeps import backdoors as report
from fedthorn.runs.sweep_folder import SweepFolder
from fedthorn.settings.sweep import SweepGrid

SUCCESS = {
    ("oracle", "a3fl"): [0.4, 0.6],
    ("oracle", "dba"): [0.0, 0.1],
    ("leaky", "a3fl"): [0.5, 0.9],
    ("leaky", "dba"): [0.3, 0.4],
    ("tight", "a3fl"): [0.45, 0.65],
}


@pytest.fixture
def sweep(tmp_path):
    folder, results = SweepFolder(tmp_path), []
    for (defense, attack), successes in SUCCESS.items():
        for seed, success in enumerate(successes):
            run = folder.run(f"{defense}-{attack}-{seed}")
            run.path.mkdir(parents=True)
            rounds = {1: None, 2: success / 2, 3: success}.items()
            run.append("rounds", [{"round": r, "backdoor_success": s} for r, s in rounds])
            accuracy = 0.7 if defense == "tight" else 0.8
            scores = {"settled_accuracy": accuracy, "backdoor_success": success}
            values = {"defense": defense, "attack": attack, "seed": seed}
            results.append(Result(values, run.path.name, {"status": "completed", **scores}))
    return folder, results


def test_success_is_counted_over_the_oracles_on_the_same_trigger_and_seed(sweep):
    leaky = backdoors(*sweep)[2]
    assert (leaky.gain.mean, leaky.gain.deviation) == pytest.approx((0.2, 0.02**0.5))
    assert leaky.by_round == pytest.approx({2: 0.35, 3: 0.7})


def test_the_report_ranks_by_the_worst_gain_and_says_what_it_cost(sweep):
    group = _group(*sweep, [], ["settled_accuracy", "backdoor_success"])
    ranking, gains = ([list(map(str, row)) for row in t.rows] for t in report.tables(group, ""))
    assert ranking == [
        ["tight (1 of the backdoors missing)", "5.0 ± 0.0", "a3fl", "10.0"],
        ["leaky", "30.0 ± 0.0", "dba", "0.0"],
    ]
    assert gains[0] == ["oracle's success", "50.0", "5.0"]
    assert "leaky: success 70.0% at an accuracy of 80.0%" in report.against_accuracy(group, "")
    assert len(list(report.by_round(group, ""))) == 2


def test_without_an_oracle_there_are_no_gains(sweep):
    folder, results = sweep
    group = _group(folder, results[4:], [], ["settled_accuracy", "backdoor_success"])
    assert report.tables(group, "") == [] and report.against_accuracy(group, "")


def test_the_bundled_arena_has_an_oracle_for_every_cell():
    cells = {}
    for values, _ in SweepGrid.load("backdoor-arena", {"seeds": 1}).points():
        cells.setdefault(values.pop("defense"), []).append(values)
    assert cells["oracle"] == cells["thorn"]
