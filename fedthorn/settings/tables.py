"""How to read a user's table, where inference is not enough."""

import csv
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fedthorn.settings.options import Options


def _split(value: Any) -> Any:
    """A list may be typed as `a, b, "c, d"`."""
    items = next(csv.reader([value], skipinitialspace=True)) if isinstance(value, str) else value
    return [str(item).strip() for item in items] if isinstance(items, list | tuple) else items


ColumnNames = Annotated[tuple[str, ...] | None, BeforeValidator(_split)]


class TableOptions(Options):
    """Columns are named without regard to letter case, and lists are joined with commas."""

    label: str | None = Field(None, coerce_numbers_to_str=True)
    """The column that the model learns to predict."""
    label_type: Literal["classes", "number"] | None = None
    """What the label is. Default: a number if it has more than 20 distinct numbers."""
    label_order: ColumnNames = None
    """The label's classes from lowest to highest, for the ordinal loss."""
    person: str | None = Field(None, coerce_numbers_to_str=True)
    """The column that says whose row it is. Default: a repeating one such as patient_id."""
    categorical: ColumnNames = None
    """Columns to read as categories, in which letter case counts and NA and - are values."""
    numeric: ColumnNames = None
    """Columns to read as numbers. Their other cells count as missing."""
    ignore: ColumnNames = None
    """Columns that the model does not use."""
    missing: ColumnNames = None
    """Further words that mean a missing value, besides blanks, ?, NA and the like."""
    max_levels: int = Field(64, ge=2, le=1000)
    """A category keeps this many values. Its rarest ones are merged."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark, for a table that does not show which it uses."""
    date_order: Literal["day-first", "month-first"] | None = None
    """How to read 01/02/2024, for a table that does not show it."""
    header: bool = True
    """Whether a line names the columns. Without one, they are named by position, from 1."""
    columns: ColumnNames = None
    """Names for all the columns of a file that has no header."""
    sheet: str | None = None
    """The Excel sheet. Default: the one that has the label."""
    charset: str | None = None
    """A text file's character set. Default: UTF-8, UTF-16 or Windows-1252, whichever fits."""
    show_values: bool = False
    """Put real cell values in the report and in error messages. They are masked otherwise."""
