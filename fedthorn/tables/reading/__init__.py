"""A user's table, as people really save it, turned into typed columns and class numbers."""

from fedthorn.tables.reading.dataset import Dataset, read_table
from fedthorn.tables.reading.inference import ColumnNote

__all__ = ["ColumnNote", "Dataset", "read_table"]
