"""The base of all settings: one name for the flag, the TOML key and Flower's run config."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from fedthorn.catalog.registry import suggest
from fedthorn.errors import FedthornError, require

AUTO = "auto"
"""Stands for the default, since TOML and Flower's run config have no null."""


class Options(BaseModel):
    """Settings whose public names are their fields' names with hyphens."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        extra="forbid",
        frozen=True,
        defer_build=True,
    )
    unset: ClassVar[tuple[object, ...]] = (None, AUTO)
    """The values that ask for a setting's default."""

    @classmethod
    def of(cls, *sources: Mapping[str, Any]) -> Self:
        """Settings from mappings, later ones winning. A fault is reported in one line."""
        merged = {public_name(k): v for each in sources for k, v in each.items()}
        try:
            return cls.model_validate({k: v for k, v in merged.items() if v not in cls.unset})
        except ValidationError as error:
            raise FedthornError(cls._describe(error)) from None

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    @field_validator("*", mode="before")
    @classmethod
    def _as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        """Take a choice in any letter case, but never `true` for the number 1."""
        field = cls.model_fields[str(info.field_name)]
        if isinstance(value, bool) and value_type(field) in (int, float):
            raise FedthornError(f"{field.alias} = {str(value).lower()}: it should be a number")
        return value.lower() if choices(field) and isinstance(value, str) else value

    @field_validator("*")
    @classmethod
    def _home_folder(cls, value: Any) -> Any:
        return home_expanded(value) if isinstance(value, Path) else value

    @classmethod
    def _describe(cls, error: ValidationError) -> str:
        fault = error.errors()[0]
        if fault["type"] == "value_error":
            return str(fault["ctx"]["error"])
        name = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            known = [str(field.alias) for field in cls.model_fields.values()]
            return f"unknown setting {name!r}; {suggest(name, known)}"
        if fault["type"] == "missing":
            return f"the setting {name} is required"
        return explain(name, fault)


def explain(name: str, fault: Mapping[str, Any]) -> str:
    """One of pydantic's faults as a line about the setting `name`."""
    return f"{name} = {fault['input']!r}: {fault['msg'].replace('Input should', 'it should')}"


def public_name(key: str) -> str:
    return key.lower().replace("_", "-")


def home_expanded(path: str | Path) -> Path:
    """No shell expands the `~` of a path in a file, in Python, or in Flower's run config."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def declaration(field: FieldInfo) -> FieldInfo:
    """What a setting's type declares, apart from the None that stands for its default."""
    kinds = get_args(field.annotation)
    return FieldInfo.from_annotation(kinds[0]) if type(None) in kinds else field


def value_type(field: FieldInfo) -> Any:
    return declaration(field).annotation


def choices(field: FieldInfo) -> tuple[str, ...]:
    """The words that a setting is limited to, if it is."""
    kind = value_type(field)
    return get_args(kind) if get_origin(kind) is Literal else ()


def describe(field: FieldInfo) -> str:
    """What a setting means and what its default is, for `--help` and the manual."""
    parts = dict.fromkeys([declaration(field).description, field.description])
    text = " ".join(" ".join(filter(None, parts)).split())
    silent = field.is_required() or field.default is None or field.annotation is bool
    return text if silent or "Default:" in text else f"{text} Default: {field.default}."


def read_settings(path: Path) -> dict[str, Any]:
    """A flat TOML file of settings, under their public names."""
    settings: dict[str, Any] = {}
    for key, value in read_toml(path).items():
        name = public_name(key)
        require(name not in settings, f"{path} sets {name} twice: keep one")
        require(
            not isinstance(value, dict),
            f"{path} has a table [{key}]: write each setting at the top level, as name = value",
        )
        require(
            not isinstance(value, list),
            f"{path} lists several values of {name}: keep one, or use `fedthorn sweep`",
        )
        settings[name] = value
    require(settings, f"{path} holds no settings: leave it out to run with the defaults")
    return settings


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FedthornError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise FedthornError(f"{path} is not TOML in UTF-8: {error}") from error
