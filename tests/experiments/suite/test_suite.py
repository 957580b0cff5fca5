"""The bundled scenarios, and the command on a small file of its own."""

from statistics import fmean

import pytest
from typer.testing import CliRunner

from fedthorn.aggregation import Defense
from fedthorn.cli import app
from fedthorn.errors import FedthornError
from fedthorn.experiments import run
from fedthorn.experiments.suite import launch, run_suite
from fedthorn.experiments.suite.playing import baselines, play
from fedthorn.experiments.suite.scenarios import load_scenarios
from fedthorn.runs.folder import OutputFolder
from fedthorn.settings.federation import RunSettings

SMALL = """
[setup.small]
model = "linear"
clients = 3
partition = "iid"
train-rows = 300
local-epochs = 1
rounds = 6

[scenario."<b>clean"]
like = "small"

[scenario.reversed]
held-out = true
like = "small"
attack = "sign-flip(scale=5)"
"""


class Picky(Defense):
    def aggregate(self, updates):
        raise FedthornError("needs many more clients")


@pytest.fixture
def small(tmp_path):
    (tmp_path / "small.toml").write_text(SMALL)
    return {"scenarios": tmp_path / "small.toml", "seeds": 1, "workers": 1, "out": tmp_path / "out"}


def test_a_third_of_each_kind_is_held_out_and_faulty_sites_are_a_minority():
    scenarios = load_scenarios().values()
    assert len(scenarios) >= 40
    for fault in (False, True):
        assert fmean(each.held_out for each in scenarios if each.has_fault == fault) == 1 / 3
    for each in scenarios:
        settings = RunSettings.of(each.settings)
        assert 2 * len(settings.attackers) < settings.clients


@pytest.mark.slow
@pytest.mark.parametrize("name", load_scenarios())
def test_the_honest_sites_of_every_scenario_learn(name, data_dir):
    scenario = load_scenarios()[name]
    result = play(scenario, 0, baselines(scenario)[-1], data_dir=data_dir)
    two_classes = scenario.settings["task"] in ("adult", "lsac")
    guessing = 0 if result.scores["relative_error"] else 0.5
    assert result.score > guessing + (0.05 if two_classes else 0.15)


def test_a_score_is_the_same_runs_mean_over_its_last_third(small):
    scenario = load_scenarios(path=small["scenarios"])["reversed"]
    rounds = run(**scenario.settings, seed=4, defense="median", out=small["out"]).rows("rounds")
    expected = fmean(float(row["balanced_accuracy"]) for row in rounds[4:])
    assert play(scenario, 4, "median").score == pytest.approx(expected)


def test_the_command_judges_each_defence_in_each_part(small):
    flags = [f"--{name}={value}" for name, value in small.items()]
    done = CliRunner().invoke(app, ["suite", "--defense=fedavg,median", *flags])
    assert done.exit_code == 0, done.exception
    assert "Held-out scenarios" in done.output
    folder = OutputFolder(small["out"])
    assert (folder.summary["status"], len(folder.rows("runs"))) == ("completed", 5)
    fails = {(row["part"], row["defense"]): row["fails"] for row in folder.rows("comparisons")}
    assert fails["tuning", "fedavg"] == ""
    assert fails["held-out", "fedavg"] == "under_oracle missed"
    page = folder.report.read_text()
    assert "&lt;b&gt;clean" in page
    assert "<b>clean" not in page


def test_resuming_plays_only_what_is_missing_or_was_edited(small, monkeypatch):
    def stop(done, total):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_suite(stop, defense="median", **small)
    assert "was stopped" in OutputFolder(small["out"]).report.read_text()

    played = []

    def noting(scenario, seed, defense):
        played.append((scenario.name, defense))
        return play(scenario, seed, defense)

    monkeypatch.setattr(launch, "play", noting)
    assert run_suite(resume=True, out=small["out"]).finished
    assert played == [("reversed", "oracle"), ("reversed", "median")]
    small["scenarios"].write_text(SMALL.replace("scale=5", "scale=6"))
    run_suite(resume=True, out=small["out"])
    assert played[2:] == [("reversed", each) for each in ("fedavg", "oracle", "median")]


def test_a_defence_that_refuses_a_federation_fails_it(small, monkeypatch):
    monkeypatch.setattr("__main__.Picky", Picky, raising=False)
    folder = run_suite(defense="__main__:Picky", only="clean", **small)
    assert [row["met"] for row in folder.summary["verdicts"]] == [False]
    assert "needs many more clients" in folder.report.read_text()


@pytest.mark.slow
def test_workers_give_the_results_of_one_process(small, tmp_path):
    alone = run_suite(defense="median", **small)
    shared = run_suite(defense="median", **small | {"workers": 2, "out": tmp_path / "shared"})
    assert shared.rows("runs") == alone.rows("runs")


@pytest.mark.parametrize(
    ("edit", "settings", "cause"),
    [
        (("", ""), {"only": "cnn"}, "no scenario's name contains 'cnn'"),
        (("", ""), {"defense": "krum(f=1)"}, "no option 'f'"),
        (("", ""), {"defense": "oracle"}, "always played"),
        (('like = "small"', 'like = "smal"'), {}, "did you mean 'small'"),
        (("rounds", "round"), {}, "clean: unknown setting 'round'"),
        (("rounds", "seed"), {}, "leave out seed"),
        (("[setup.small]", ""), {}, "must hold tables"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(edit, settings, cause, small):
    small["scenarios"].write_text(SMALL.replace(*edit))
    with pytest.raises(FedthornError, match=cause):
        run_suite(**small, **settings)
    assert not small["out"].exists()
