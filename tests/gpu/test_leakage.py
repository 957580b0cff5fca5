"""Audits, studies and private training on a GPU."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from fedthorn.catalog import STUDIES
from fedthorn.experiments import audit, run, study
from fedthorn.experiments.reconstruction.recordings import reconstruct_recording
from tests.experiments.auditing.test_audit import QUICK, network, people
from tests.experiments.studies.test_studies import made_up  # noqa: F401
from tests.training.privacy.test_private_steps import X, privately

TRAININGS = [
    {},
    {"optimizer": "adam", "local_steps": 3},
    {"model": "embeddings"},
    {"label": "pay"},
    {"summed_clients": 2, "encoding": "binary"},
]


@pytest.mark.parametrize("training", TRAININGS, ids=str)
def test_an_audit_finds_what_the_cpus_does(training, gpu, tmp_path):
    settings = QUICK | {"label": "ill", "mitigate": False} | training
    found, expected = (
        audit(people(), device=device, out=tmp_path / folder, **settings).summary
        for folder, device in (("found", gpu), ("expected", "cpu"))
    )
    assert found["membership_auc"] == pytest.approx(expected["membership_auc"], abs=0.05)
    assert found["cell_accuracy"] == pytest.approx(expected["cell_accuracy"], abs=0.2)


def test_an_audit_tries_every_mitigation(gpu, tmp_path):
    settings = QUICK | {"model": network, "rounds": 2, "batch_size": 4, "full": True}
    findings = audit(people(), "ill", device=gpu, out=tmp_path, **settings).summary["findings"]
    assert len(findings) > 10
    assert "not-tried" not in {finding["verdict"] for finding in findings}


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDIES.entries)
def test_a_study_runs(name, gpu, made_up, tmp_path):  # noqa: F811
    points = study(name, device=gpu, out=tmp_path, **made_up).summary["points"]
    assert {point["attacker"] for point in points} == {"tableak", "fedthorn"}


def test_a_recorded_run_gives_up_its_rows(gpu, data_dir, tmp_path):
    table = {"task": "adult", "sends": "gradient", "client_rows": 8, "data_dir": data_dir}
    run(clients=3, rounds=1, device=gpu, record=tmp_path / "seen", out=tmp_path / "run", **table)
    found = reconstruct_recording(tmp_path / "seen", device=gpu, out=tmp_path / "rows")
    assert found.summary["certified_rows"] == 24


def test_private_steps_are_the_cpus(gpu):
    on_cpu = nn.Linear(4, 2)
    on_gpu = deepcopy(on_cpu).to(gpu)
    privately(on_cpu)
    privately(on_gpu, lambda scores, y: nn.functional.cross_entropy(scores, y.to(gpu)), X.to(gpu))
    torch.testing.assert_close(on_gpu.state_dict(), on_cpu.state_dict(), check_device=False)
