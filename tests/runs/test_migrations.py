import pkgutil

import pytest

from fedthorn.runs.migrations import migrate


@pytest.mark.parametrize(
    "stored",
    [
        "fedthorn.attacks.lie:LIE",
        "fedthorn.attacks.optimized:OptimizedIPM",
        "fedthorn.attacks.backdoor:Backdoor",
        "fedthorn.aggregation.trimmed_mean:Median",
        "fedthorn.aggregation.thorn:Thorn",
        "fedthorn.aggregation.nnm:NNM",
        "fedthorn.tasks.digits:digits",
        "fedthorn.federation.site_files:held_out",
        "fedthorn.federation.tabular:table",
    ],
)
def test_a_path_that_version_0_1_stored_still_loads(stored):
    assert pkgutil.resolve_name(migrate(stored)).__name__ == stored.split(":")[1]


def test_stages_options_and_lists_are_kept():
    stored = {"defense": ["fedthorn.aggregation.clip:Clip(norm=2)+median"], "rounds": 3}
    moved = "fedthorn.aggregation.stages.clip:Clip(norm=2)+median"
    assert migrate(stored) == {"defense": [moved], "rounds": 3}
    assert migrate(migrate(stored)) == migrate(stored)


def test_a_users_own_code_is_left_alone():
    stored = {"attack": "mine.fedthorn.attacks.lie:LIE", "defense": "rules:Median"}
    assert migrate(stored) == stored
