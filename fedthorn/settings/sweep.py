"""A sweep's grid: run settings, of which any given as a list is swept."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import Field

from fedthorn.catalog import SWEEPS, Spec
from fedthorn.catalog.registry import suggest
from fedthorn.errors import FedthornError, require
from fedthorn.settings.federation import RunSettings
from fedthorn.settings.options import Options, public_name, read_toml

MOST_CELLS = 100_000
PLACEHOLDER = re.compile(r"\{([\w-]+)\}")
SETTINGS = tuple(str(field.alias) for field in RunSettings.model_fields.values())
ALWAYS_NAMED = ("defense", "attack", "seed")

Axes = dict[str, list[Any]]


class Point(NamedTuple):
    """One combination of the grid's values, and the run that it stands for."""

    values: dict[str, Any]
    settings: RunSettings


class SweepGrid(Options):
    """The content of a sweep file."""

    title: str = ""
    description: str = ""
    settings: Axes = Field(default_factory=dict)
    """The values of each run setting. In the file they stand at the top level."""
    options: Axes = Field(default_factory=dict)
    """The values of each `{placeholder}` in a name such as `fedrola-pcsi(top-k={k})`."""
    case: list[Axes] = Field(default_factory=list)
    """Settings that change together. The grid is run once with each case laid over it."""
    layer_indices: list[str] = Field(default_factory=list)
    """FedRoLA variants whose index is recorded for every layer, whatever the defence."""

    @classmethod
    def load(cls, source: str | Path | None, overrides: Mapping[str, Any]) -> Self:
        """The grid of a file or a bundled name, with `overrides` in place of its values."""
        overrides = _named(overrides)
        stored = _read(source) if source else {}
        written, content = (stored, overrides), {**stored, **overrides}
        own = {str(field.alias) for field in cls.model_fields.values()} - {"settings"}
        parts = {name: content.pop(name) for name in own & set(content)}
        require(isinstance(parts.get("options", {}), dict), "write options as an [options] table")
        cases = _listed(parts.get("case", []))
        require(all(isinstance(case, dict) for case in cases), "write each case as [[case]]")
        grid = cls.of(
            parts,
            {
                "settings": _axes(content),
                "options": {name: _listed(each) for name, each in parts.get("options", {}).items()},
                "case": [
                    _axes({k: v for k, v in _named(case).items() if k not in overrides})
                    for case in cases
                ],
            },
        )
        for name, values in grid.options.items():
            require(
                name not in (*SETTINGS, "seeds"),
                f"{name} is a setting: write it above [options], or give the option a name that "
                "no setting has",
            )
            require(values, f"the option {name} has no values")
        for name in set(grid.options) - _placeholders(written):
            raise FedthornError(f"the option {name} has no effect, since no name has {{{name}}}")
        return grid

    def adding(self, name: str, values: str | Sequence[str]) -> Self:
        """The grid with more values for one setting."""
        if not values:
            return self

        def extended(axes: Axes) -> Axes:
            return {**axes, name: [*axes.get(name, []), *_listed(values)]}

        cases = [extended(case) if name in case else case for case in self.case]
        everywhere = cases and all(name in case for case in cases)
        settings = self.settings if everywhere else extended(self.settings)
        return self.model_copy(update={"settings": settings, "case": cases})

    def points(self) -> list[Point]:
        """Every distinct combination, with its settings checked."""
        grids = [{**self.settings, **case} for case in self.case or [{}]]
        names = list(dict.fromkeys([*(name for axes in grids for name in axes), *ALWAYS_NAMED]))
        used = _placeholders(grids)
        for name in used - set(self.options):
            raise FedthornError(f"{{{name}}} has no values: give them in an [options] table")
        options = {name: values for name, values in self.options.items() if name in used}
        size = sum(math.prod(map(len, {**axes, **options}.values())) for axes in grids)
        require(size <= MOST_CELLS, f"the grid has {size:,} cells: split it below {MOST_CELLS:,}")
        points = (
            _point(given, chosen, names)
            for axes in grids
            for given in _combinations(axes)
            for chosen in _combinations(options)
        )
        return list({repr(point.values): point for point in points}.values())


def _point(given: Mapping[str, Any], options: Mapping[str, Any], names: Sequence[str]) -> Point:
    def fill(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return PLACEHOLDER.sub(lambda found: str(options[found[1]]), value)

    settings = RunSettings.of({name: fill(value) for name, value in given.items()})
    checked = settings.to_dict()
    values = {name: checked[name] for name in names}
    # A name keeps its placeholders, so that its runs stay one row or curve.
    for name in ("defense", "attack"):
        values[name] = spelt(given.get(name) or checked[name])
    return Point({**values, **options}, settings)


def spelt(text: str) -> str:
    """One spelling for a defence or an attack, whatever its case and spacing."""

    def spell(spec: Spec) -> str:
        options = [f"{name.replace('_', '-')}={value}" for name, value in spec.options.items()]
        return f"{spec.name}({', '.join(options)})" if options else spec.name

    return "+".join(map(spell, Spec.parse_all(text)))


def _placeholders(content: object) -> set[str]:
    return set(PLACEHOLDER.findall(repr(content)))


def _combinations(axes: Axes) -> Iterator[dict[str, Any]]:
    for values in itertools.product(*axes.values()):
        yield dict(zip(axes, values, strict=True))


def _read(source: str | Path, children: Sequence[Path] = ()) -> dict[str, Any]:
    """A file's content, laid over that of the file it `extends`."""
    path = (children[-1].parent if children else Path()) / source
    if not path.suffix and not path.is_file():
        name = str(source).lower()
        require(
            name in SWEEPS.entries,
            f"{source} is neither a file nor a bundled sweep; {suggest(name, SWEEPS.entries)}",
        )
        path = Path(SWEEPS.entries[name])
    require(path.resolve() not in children, f"{path} extends itself")
    content = _named(read_toml(path))
    parent = content.pop("extends", None)
    inherited = _read(str(parent), [*children, path.resolve()]) if parent else {}
    return {**inherited, "title": path.stem, "description": "", **content}


def _named(given: Mapping[str, Any]) -> dict[str, Any]:
    """Keys as settings are named. `seeds` is a list of seeds, or how many to take from 0."""
    named = {public_name(key): value for key, value in given.items()}
    if "seeds" in named:
        require("seed" not in named, "give either seed or seeds, not both")
        seeds = named.pop("seeds")
        named["seed"] = range(min(int(seeds), MOST_CELLS + 1)) if str(seeds).isdigit() else seeds
    return named


def _axes(content: Mapping[str, Any]) -> Axes:
    for name, value in content.items():
        require(name not in ("out", "resume"), f"{name} cannot stand in a sweep's grid: use --out")
        require(name != "record", "a sweep cannot record updates: use fedthorn run for that")
        require(
            not isinstance(value, dict),
            f"a sweep has no [{name}] table: write settings at the top, with lists to sweep them",
        )
        require(name in SETTINGS, f"unknown setting {name!r}; {suggest(name, SETTINGS)}")
        require(_listed(value), f"{name} has no values")
    return {name: _listed(value) for name, value in content.items()}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]
