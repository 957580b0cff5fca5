"""How to read a user's table, where inference is not enough."""

import csv
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fedthorn.settings.options import Options


def _split(value: Any) -> Any:
    """A list may be typed as `a, b, "c, d"`."""
    items = next(csv.reader([value], skipinitialspace=True)) if isinstance(value, str) else value
    return [str(item).strip() for item in items] if isinstance(items, list | tuple) else items


StatisticKeys = Annotated[tuple[str, ...] | None, BeforeValidator(_split)]


class TableOptions(Options):
    """Columns are named without regard to letter case, and lists are joined with commas."""

    label: str | None = Field(None, coerce_numbers_to_str=True)
    """The column that the model learns to predict."""
    label_order: StatisticKeys = None
    """The label's classes from lowest to highest, for the ordinal loss."""
    categorical: StatisticKeys = None
    """Columns to read as categories, whatever they look like."""
    numeric: StatisticKeys = None
    """Columns to read as numbers. Their other cells count as missing."""
    ignore: StatisticKeys = None
    """Columns that the model does not use."""
    missing: StatisticKeys = None
    """Further words that mean a missing value, besides blanks, ?, NA and the like."""
    max_levels: int = Field(64, ge=2, le=1000)
    """A category keeps this many values. Its rarest ones are merged."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark, for a table that does not show which it uses."""
    date_order: Literal["day-first", "month-first"] | None = None
    """How to read 01/02/2024, for a table that does not show it."""
    sheet: str | None = None
    """The Excel sheet. Default: the one that has the label."""
    charset: str | None = None
    """A text file's character set. Default: UTF-8, UTF-16 or Windows-1252, whichever fits."""
    show_values: bool = False
    """Put real cell values in the report and in error messages. They are masked otherwise."""
