"""Datasets, partitions and models."""

from fedthorn.tasks.task import Examples, Task
from fedthorn.training.recipe import Recipe

__all__ = ["Examples", "Recipe", "Task"]
