"""Whole runs on a GPU: they follow the CPU's, resume exactly, and can share the device."""

import pytest
import torch
from safetensors.torch import load_file

from fedthorn.aggregation import Updates, build_defense
from fedthorn.catalog import ATTACKS, DEFENSES
from fedthorn.experiments import run, sweep
from tests.aggregation.trigger_test.sites import Sites
from tests.cli.test_flower_engine import decisions
from tests.federation.test_resume import check_resumes, checkpoint_every_round  # noqa: F401

SMALL = {"clients": 16, "per-round": 12, "local-epochs": 1, "batch-size": 16, "rounds": 3}
FEDERATIONS = [
    {"attack": "sign-flip(scale=4)"},
    {"attack": "badnets", "model": "cnn"},
    {"attack": "min-max", "model": "cnn-bn"},
    {"attack": "label-flip", "local-optimizer": "adam"},
    {"attack": "unscaled-inputs", "size-ratio": 10, "faulty": "middle", "rare-share": 0.05},
    {"attack": "lie", "task": "diabetes"},
    {"task": "diabetes", "model": "lora"},
    {"model": "lora", "local-optimizer": "adam"},
    {"feature-shift": 0.2, "server-optimizer": "fedavgm"},
    {"topology": "ring", "per-round": 16},
]
ON_IMAGES = [attack for attack in ATTACKS.entries if attack != "rare-combination"]


def label(settings):
    return ",".join(map(str, settings.values()))


def assert_same_run(found, expected):
    """The same decisions, and the same model but for rounding."""
    assert decisions(found) == decisions(expected)
    ours, theirs = (
        torch.cat([array.flatten() for array in load_file(path).values()])
        for path in (found.path / "model.safetensors", expected.path / "model.safetensors")
    )
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize("settings", FEDERATIONS, ids=label)
def test_a_run_follows_the_cpus(settings, gpu, tmp_path, caplog):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = run(SMALL | settings, device=gpu, out=tmp_path / "gpu")
    assert "one at a time" not in caplog.text
    assert_same_run(found, run(SMALL | settings, device="cpu", out=tmp_path / "cpu"))


@pytest.mark.parametrize(
    "settings",
    [
        *FEDERATIONS,
        *({"attack": attack, "knowledge": "full"} for attack in ON_IMAGES),
        *({"attack": "lie", "defense": defense} for defense in DEFENSES.entries),
    ],
    ids=label,
)
def test_a_run_resumes_exactly(settings, gpu, tmp_path):
    check_resumes(tmp_path, {**settings, "device": gpu}, rounds=4)


@pytest.mark.parametrize("attack", ["rare-combination", "a3fl", "masquerade"])
def test_a_backdoor_in_a_table_resumes_exactly(attack, gpu, data_dir, tmp_path):
    table = {"task": "adult", "data-dir": data_dir, "train-rows": 2000, "test-rows": 500}
    check_resumes(tmp_path, {**table, "attack": attack, "device": gpu}, rounds=4)


@pytest.mark.parametrize("name", ["thorn", "trigger-test+median"])
def test_a_backdoor_is_found_and_withheld_as_on_the_cpu(name, gpu):
    sites = Sites(12).poison(range(2))
    on_cpu, on_gpu = build_defense(name).seed(0), build_defense(name).seed(0)
    for round in range(1, 7):
        sent = sites.updates()
        model = {key: array.to(gpu) for key, array in sent.model.items()}
        expected = on_cpu.aggregate(Updates(sent.values, sent.model, round=round))
        found = on_gpu.aggregate(Updates(sent.values.to(gpu), model, round=round))
        assert found.flagged == expected.flagged
        assert (found.aggregate.cpu() - expected.aggregate).norm() < 1e-2 * found.aggregate.norm()
        sites.model = sent.layout.add(sites.model, expected.aggregate)
    assert found.flagged == [True] * 2 + [False] * 10


@pytest.mark.parametrize("attack", ["min-max", "stealth(knowledge=full)"])
def test_flowers_workers_share_the_gpu_and_play_the_local_run(attack, gpu, tmp_path):
    settings = SMALL | {"attack": attack, "per-round": 6, "device": gpu}
    found = run(settings, engine="flower", out=tmp_path / "flower")
    assert_same_run(found, run(settings, out=tmp_path / "local"))


def test_a_sweeps_runs_share_the_gpu_and_keep_their_results(gpu, tmp_path):
    grid = SMALL | {"model": ["mlp", "cnn"], "attack": ["lie", "badnets"], "device": gpu}
    shared = sweep(out=tmp_path / "shared", **grid)
    serial = sweep(out=tmp_path / "serial", serial=True, **grid)
    assert shared.summary["status"] == "completed"
    for cell in shared.cells:
        assert shared.run(cell.run).rows("clients") == serial.run(cell.run).rows("clients")
