"""From text such as `arc+trimmed-mean(assumed-malicious=8)` to the objects it names."""

import difflib
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from fedthorn.errors import FedthornError, require

_SPEC = re.compile(r"\s*([\w.:-]+)\s*(?:\(([^()]*)\))?\s*")
_PLUS_OUTSIDE_BRACKETS = re.compile(r"\+(?![^()]*\))")
UNANNOTATED = Annotated[int | float | bool | str, Field(union_mode="left_to_right")]
"""An option whose parameter has no type is the first of these that its text can be."""
OWN_CODE = "name your own code as module:name, as in rules:Clever for ./rules.py"


@dataclass(frozen=True)
class Spec:
    """A name, or a user's `package.module:name`, with the options written after it."""

    name: str
    options: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _SPEC.fullmatch(text)
        if not match:
            raise FedthornError(
                f"cannot read {text!r}: write name or name(option=value, ...), and {OWN_CODE}"
            )
        options = {}
        for option in filter(str.strip, (match[2] or "").split(",")):
            key, equals, value = option.partition("=")
            require(equals, f"option {option.strip()!r} of {match[1]} needs a value: name=value")
            name = key.strip().replace("-", "_")
            require(name not in options, f"{match[1]} is given {key.strip()} twice: keep one")
            options[name] = value.strip().strip("'\"")
        return cls(match[1] if ":" in match[1] else match[1].lower(), options)

    @classmethod
    def parse_all(cls, text: str) -> list[Self]:
        """The specs that `text` joins with `+`."""
        return [cls.parse(part) for part in _PLUS_OUTSIDE_BRACKETS.split(text)]


@dataclass(frozen=True)
class Registry:
    """The built-in names of one kind, each mapped to `package.module:name(preset options)`."""

    kind: str
    entries: Mapping[str, str]

    def check(self, name: str) -> None:
        """Refuse an unknown name without importing anything."""
        if ":" not in name and name not in self.entries:
            advice = OWN_CODE if "." in name else suggest(name, self.entries)
            raise FedthornError(f"unknown {self.kind} {name!r}; {advice}")

    def load(self, name: str) -> Any:
        """Import what `name` stands for."""
        path = self._target(name).name
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            cause = OWN_CODE if ".py:" in path else error
            raise FedthornError(f"cannot load the {self.kind} {path!r}: {cause}") from error

    def build(self, spec: Spec | str, /, **offered: Any) -> Any:
        """Call what `spec` names with its options, and with those of `offered` that it takes."""
        spec = Spec.parse(spec) if isinstance(spec, str) else spec
        options = {**self._target(spec.name).options, **spec.options}
        return construct(self.load(spec.name), Spec(spec.name, options), **offered)

    def _target(self, name: str) -> Spec:
        self.check(name)
        return Spec.parse(self.entries.get(name, name))


def construct(factory: Callable[..., Any], spec: Spec, /, **offered: Any) -> Any:
    """Call `factory`, turning each option's text into the type its parameter is annotated with."""
    require(callable(factory), f"{spec.name} must be a class or a function")
    signature = inspect.signature(factory, eval_str=True)
    arguments = {key: value for key, value in offered.items() if key in signature.parameters}
    for key, text in spec.options.items():
        option = key.replace("_", "-")
        if key not in signature.parameters:
            known = [name.replace("_", "-") for name in signature.parameters]
            raise FedthornError(f"{spec.name} has no option {option!r}; {suggest(option, known)}")
        try:
            arguments[key] = _convert(text, signature.parameters[key])
        except ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise FedthornError(f"{spec.name}: {option}={text}: {cause}") from None
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise FedthornError(f"{spec.name}: {error}") from None
    return factory(**arguments)


def _convert(text: str, parameter: inspect.Parameter) -> Any:
    kind = parameter.annotation
    if kind is parameter.empty:
        kind = UNANNOTATED
    config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
    return TypeAdapter(kind, config=config).validate_python(text)


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of an error message about a misspelt name."""
    known = list(known)
    if close := difflib.get_close_matches(name, known):
        likeness = {each: difflib.SequenceMatcher(None, each, name).ratio() for each in close}
        closest = sorted(each for each in close if likeness[each] == likeness[close[0]])
        return f"did you mean {' or '.join(map(repr, closest))}?"
    return f"choose from {', '.join(known)}" if known else "it takes none"
