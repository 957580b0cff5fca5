"""A strategy's options are its rule's: the same defaults, and each value reaches its own."""

import inspect

import pytest

from fedthorn import strategies
from tests.strategies.support import CLASSES

RULES_NAME = {"num_malicious_nodes": "assumed_malicious", "num_nodes_to_select": "select"}
OTHER_CHOICE = {"pcsi": "lasi", "models": "updates"}
NAMES = [name for name in CLASSES if name != "FLTrust"]


def options(kind):
    parameters = inspect.signature(kind).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def rule_of(name, **given):
    return getattr(strategies, name)(published=True, **given).aggregator.defense


def unusual(option, default):
    if default is None:
        return 0.125 if option == "beta" else 2
    if isinstance(default, bool):
        return not default
    if isinstance(default, str):
        return OTHER_CHOICE[default]
    return default + 1 if isinstance(default, int) else default * 0.9


@pytest.mark.parametrize("name", NAMES)
def test_a_strategy_offers_its_rules_options(name):
    offered = options(getattr(strategies, name))
    renamed = {RULES_NAME.get(option, option): value for option, value in offered.items()}
    assert renamed == options(type(rule_of(name)))
    for option, default in offered.items():
        value = unusual(option, default)
        assert getattr(rule_of(name, **{option: value}), RULES_NAME.get(option, option)) == value
