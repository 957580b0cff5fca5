from pathlib import Path

import pytest

from fedthorn.core.files import cache_dir
from fedthorn.core.offline import offline_environment
from fedthorn.errors import FedthornError
from fedthorn.settings.federation import RunSettings
from fedthorn.settings.options import read_settings

CLEAN = 'per-round = 8\npartition = "iid"\nalpha = 0.1\n'


def from_file(folder, content):
    (folder / "run.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return RunSettings.of(read_settings(folder / "run.toml"))


def test_later_sources_win_and_auto_is_the_default():
    settings = RunSettings.of({"per_round": 4, "seed": 3}, {"per-round": "8", "seed": "auto"})
    assert (settings.per_round, settings.seed) == (8, 0)


def test_stored_settings_read_back_the_same():
    settings = RunSettings.of({"attack": "lie(z=2)", "out": "a", "published": True})
    assert RunSettings.of(settings.to_dict()) == settings


def test_a_path_may_start_at_the_home_folder():
    assert RunSettings.of({"data-dir": "~/data"}).data_dir == Path.home() / "data"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.upper(),
        CLEAN.replace("per-round", "per_round"),
        CLEAN.replace("8", '"8"'),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, content):
    assert from_file(tmp_path, content) == RunSettings(per_round=8, partition="iid", alpha=0.1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN + "per_round = 9", "sets per-round twice"),
        ("[run]\n" + CLEAN, r"has a table \[run\]"),
        ("alpha = [0.1, 0.5]", "use `fedthorn sweep`"),
        ("alpha = 0,1", "is not TOML.*line 1"),
        (CLEAN.encode("utf-16"), "is not TOML in UTF-8"),
        ('defence = "median"', "did you mean 'defense'"),
        ("", "holds no settings"),
        ("alpha = nan", "alpha = nan"),
        ("rounds = 0", "rounds = 0"),
        ("rounds = 2.5", "rounds = 2.5"),
        ("malicious = true", "malicious = true: it should be a number"),
        ('partition = "random"', "'dirichlet', 'iid' or 'natural'"),
        ("clients = 1_000_000", "less than or equal to 100000"),
    ],
)
def test_a_fault_in_a_file_is_named(tmp_path, content, cause):
    with pytest.raises(FedthornError, match=cause):
        from_file(tmp_path, content)


def test_the_offline_home_has_rays_file_and_keeps_the_users_cache():
    with offline_environment() as environment:
        home = Path(environment["HOME"])
        assert (home / "ray_bootstrap_config.yaml").exists()
        assert environment["FEDTHORN_CACHE_DIR"] == str(cache_dir())
        assert environment["FLWR_TELEMETRY_ENABLED"] == "0"
    assert not home.exists()
