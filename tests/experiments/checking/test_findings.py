import pytest

from fedthorn.experiments.checking.findings import Finding, swap


def finding(defense, attack, harm):
    outcome = "crashed" if harm is None else "harmed" if harm > 0.05 else "held"
    return Finding(defense, attack, None, harm, outcome, "", None, None, None, None, 0.0, "")


@pytest.mark.parametrize(
    ("clean_cost", "before", "after", "effect", "verdict"),
    [
        (0, 0.5, 0.01, "stops", "helps"),
        (0, 0.5, 0.1, "softens", "helps"),
        (0, None, 0.1, "softens", "helps"),
        (0, 0.5, 0.4, "misses", "neutral"),
        (0, None, None, "misses", "neutral"),
        (0, 0.01, 0.1, "worsens", "costs"),
        (0, 0.1, None, "worsens", "costs"),
        (0.1, 0.5, 0.1, "softens", "mixed"),
        (0, 0.01, 0.04, None, "neutral"),
    ],
)
def test_what_a_swap_changes(clean_cost, before, after, effect, verdict):
    plays = {"project": (0, before), "thorn": (clean_cost, after)}
    findings = [
        finding(defense, attack, harm)
        for defense, harms in plays.items()
        for attack, harm in zip(("none", "ipm"), harms, strict=True)
    ]
    change = swap("thorn", findings)
    assert change["verdict"] == verdict
    assert [key for key, value in change.items() if value == ["ipm"]] == [effect] * bool(effect)
