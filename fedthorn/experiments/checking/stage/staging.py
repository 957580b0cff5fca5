"""What all of a worker's plays share: the project's copy, and its configs."""

import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedthorn.experiments.checking.project import Copy, Project
from fedthorn.experiments.checking.stage import flower
from fedthorn.experiments.checking.stage.data import DataAttack
from fedthorn.experiments.checking.stage.defending import Guard
from fedthorn.experiments.checking.stage.sabotage import FAULTS, Poisoning
from fedthorn.settings.check import CheckSettings


class Stage:
    """Making one refuses the settings that could not be played."""

    def __init__(self, settings: CheckSettings, scratch: Path) -> None:
        assert settings.nodes and settings.out
        self.project, self.seed = Project.read(settings.project), settings.seed
        self.sample = scratch / "sample.safetensors"
        home = Path(tempfile.mkdtemp(dir=scratch), self.project.folder.name)
        self.folder = Copy(self.project.folder, home, unwanted=(scratch, settings.out))
        self.folder.restore()
        # An editable install of the project leads to the copy as well.
        sys.path[:] = [str(self.folder.locate(Path(entry).resolve())) for entry in sys.path]

        declared = self.project.run_config
        self.run_config = self._relocated(flower.run_config(declared, settings.run_config))
        self.node_configs = [
            self._node_config(settings.node_config or "", partition, settings.nodes)
            for partition in range(settings.nodes)
        ]
        for defense in settings.defenses:
            Guard(defense, self.seed)
        attacks = [name for name in settings.attacks if name not in FAULTS]
        self.data_attacks = [n for n in attacks if Poisoning(n, [], self.seed).alters_training]

    def data_attack(self, poisoning: Poisoning) -> DataAttack:
        return DataAttack(poisoning.adversary, self.sample, self.seed)

    def _node_config(self, text: str, partition: int, nodes: int) -> dict[str, Any]:
        given = flower.parse_config(text.replace("{partition-id}", str(partition)), "--node-config")
        return {"partition-id": partition, "num-partitions": nodes, **self._relocated(given)}

    def _relocated(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Absolute paths into the project lead into its copy."""
        inside = {
            key: str(self.folder.locate(Path(value)))
            for key, value in config.items()
            if isinstance(value, str) and Path(value).is_relative_to(self.project.folder)
        }
        return {**config, **inside}
