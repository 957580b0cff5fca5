from typing import Literal

import pytest

from fedthorn.catalog import Registry, Spec
from fedthorn.cli.listing import REGISTRIES
from fedthorn.errors import FedthornError

HERE = "tests.catalog.test_registry"
RULES = Registry("rule", {"plain": f"{HERE}:rule", "wide": f"{HERE}:rule(width=9, strict=true)"})


def rule(width: int = 1, strict: bool = False, side: Literal["a", "b"] = "a", top_k: float = 0.5):
    return width, strict, side, top_k


def untyped(value):
    return value


@pytest.mark.parametrize(
    ("text", "specs"),
    [
        (" Median ", [Spec("median")]),
        ("lie()", [Spec("lie")]),
        ("afa( top-k = 3, side='a', )", [Spec("afa", {"top_k": "3", "side": "a"})]),
        ("arc + lie(z=1e+3)", [Spec("arc"), Spec("lie", {"z": "1e+3"})]),
        ("my.rules:Mine", [Spec("my.rules:Mine")]),
    ],
)
def test_specs_are_read(text, specs):
    assert Spec.parse_all(text) == specs


def test_options_take_their_parameters_types():
    assert RULES.build("plain(width=3, strict=yes, side=b, top-k=1e-1)") == (3, True, "b", 0.1)


def test_typed_options_beat_presets_which_beat_what_is_offered():
    assert RULES.build("wide(strict=false)", width=2, side="b", other=0) == (9, False, "b", 0.5)


@pytest.mark.parametrize(("text", "value"), [("3", 3), ("0.5", 0.5), ("true", True), ("x", "x")])
def test_an_unannotated_option_is_typed_by_its_look(text, value):
    built = RULES.build(f"{HERE}:untyped(value={text})")
    assert (built, type(built)) == (value, type(value))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "cannot read"),
        ("plain(width=3", "cannot read"),
        ("plain(3)", "needs a value"),
        ("plain(width=1, width=2)", "twice"),
        ("plian", "did you mean 'plain'"),
        ("zzz", "choose from plain, wide"),
        ("plain(widht=3)", "did you mean 'width'"),
        ("plain(width=1.5)", "width=1.5"),
        ("plain(top-k=nan)", "finite"),
        ("plain(side=c)", "'a' or 'b'"),
        ("no_such_module:Rule", "cannot load the rule"),
        ("rules.Mine", "as module:name"),
        ("rules.py:Mine", "as module:name"),
        ("./rules.py:Mine", "as module:name"),
        (f"{HERE}:absent", "cannot load the rule"),
        (f"{HERE}:HERE", "must be a class or a function"),
        (f"{HERE}:untyped", "missing a required argument: 'value'"),
    ],
)
def test_a_fault_is_named(text, cause):
    with pytest.raises(FedthornError, match=cause):
        RULES.build(text)


@pytest.mark.parametrize("kind", REGISTRIES)
def test_every_built_in_name_can_be_typed(kind):
    for name in REGISTRIES[kind].entries:
        assert Spec.parse(name) == Spec(name)
