"""Moved to `fedthorn.core.estimates`."""

from fedthorn.core.estimates import Estimate

__all__ = ["Estimate"]
