import pytest

from fedthorn.experiments.studies import membership
from fedthorn.experiments.studies.batches import line
from fedthorn.experiments.studies.cases import CaseRun
from fedthorn.experiments.studies.tally import tally
from fedthorn.runs.folder import OutputFolder
from fedthorn.settings.study import StudySettings


def start(data_dir, case):
    return CaseRun(StudySettings(name="batches", data_dir=data_dir), "adult", case, seed=0)


def measured(data_dir, case):
    run = start(data_dir, case)
    membership.infer_membership(run, run.network())
    return run.tables["membership"][0]


def test_members_show_in_their_own_update_and_in_no_other(data_dir, monkeypatch):
    eight_batches = line(256, epochs=1)[1]
    assert measured(data_dir, eight_batches)["membership_auc"] > 0.85

    last = start(data_dir, eight_batches).test_rows.take(slice(256))  # never candidates
    real = membership.client_update

    def of_other_rows(model, inputs, labels, training):
        return real(model, last.inputs, last.labels, training)

    monkeypatch.setattr(membership, "client_update", of_other_rows)
    assert measured(data_dir, eight_batches)["membership_auc"] == pytest.approx(0.5, abs=0.1)


def test_membership_is_averaged_over_seeds(tmp_path):
    folder = OutputFolder.create(tmp_path, "study", {})
    point = {"dataset": "d", "setting": "s", "x": 8, "membership_tpr": 0.25}
    folder.append("membership", [point | {"membership_auc": auc} for auc in (0.6, 0.8)])
    (found,) = tally(folder)["membership"]
    assert (found["x"], found["membership_auc"]) == (8, pytest.approx(0.7))
