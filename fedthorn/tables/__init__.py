"""A user's table: read, typed and encoded for a network."""

from fedthorn.tables.reading.by_schema import read_by_schema
from fedthorn.tables.reading.reader import read_table
from fedthorn.tables.table import ColumnNote, Table

__all__ = ["ColumnNote", "Table", "read_by_schema", "read_table"]
