"""A registry of models in which torchvision's classifiers answer to their own names."""

import pkgutil

from fedthorn.catalog.registry import Registry, Spec, suggest
from fedthorn.errors import require

TORCHVISION = "fedthorn.tasks.torchvision_models"


class ModelRegistry(Registry):
    """Built-in names come first, so torchvision's ResNet-18 is `torchvision(name=resnet18)`."""

    def check(self, name: str) -> None:
        """Refuse an unknown name. Only a name that is not built in imports torchvision."""
        if not self._left_to_torchvision(name):
            return super().check(name)
        theirs = pkgutil.resolve_name(f"{TORCHVISION}:names")()
        advice = suggest(name, [*self.entries, *theirs])
        return require(name.replace("-", "_") in theirs, f"unknown model {name!r}; {advice}")

    def _target(self, name: str) -> Spec:
        if not self._left_to_torchvision(name):
            return super()._target(name)
        self.check(name)
        return Spec(f"{TORCHVISION}:classifier", {"name": name})

    def _left_to_torchvision(self, name: str) -> bool:
        return name not in self.entries and not {":", "."} & set(name)
