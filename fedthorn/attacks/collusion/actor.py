"""The adversary as a Ray actor, which its clients find by name.

Ray is imported late, since a real node never needs it and starts a process per message.
"""

from functools import cache
from typing import Any, Self


class AdversaryActor:
    """A `Coordinator` or `Rendezvous` in a process of its own, alive while its starter holds it."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    @classmethod
    def start(cls, name: str, kind: type, *arguments: Any, restarts: int = 0) -> Self:
        import ray

        # Flower's pool takes every CPU, so an actor that asked for one would never start.
        actor: Any = ray.remote(kind).options(name=name, num_cpus=0, max_restarts=restarts)
        return cls(actor.remote(*arguments))

    @classmethod
    @cache
    def find(cls, name: str) -> Self:
        import ray

        return cls(ray.get_actor(name))

    def call(self, method: str, *arguments: Any) -> Any:
        """Call one of the actor's methods and wait for its answer."""
        import ray

        return ray.get(getattr(self._handle, method).remote(*arguments))
