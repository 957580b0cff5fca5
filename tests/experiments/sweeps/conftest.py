import sys

import pytest

OWN_CODE = '''
import os
import time
from pathlib import Path

from fedthorn.aggregation import Defense, Verdict


class Mean(Defense):
    def aggregate(self, updates):
        return Verdict(updates.mean())


class Broken(Mean):
    """Raises until the file `mended` exists."""

    def aggregate(self, updates):
        if not Path(__file__).with_name("mended").exists():
            raise RuntimeError("<b>no luck</b>")
        return super().aggregate(updates)


class Fatal(Mean):
    """Ends its process, the first time or always."""

    def __init__(self, always: bool = False):
        self.always = always

    def aggregate(self, updates):
        died = Path(__file__).with_name(f"died-{self.always}")
        if self.always or not died.exists():
            died.touch()
            os._exit(1)
        return super().aggregate(updates)


class Waiting(Mean):
    """Says which process has reached it, then waits until the file `go` exists."""

    def aggregate(self, updates):
        Path(__file__).with_name(f"waiting-{os.getpid()}").touch()
        while not Path(__file__).with_name("go").exists():
            time.sleep(0.05)
        return super().aggregate(updates)
'''


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    """A user's project, with defences in the module `mine`, as the working folder."""
    project = tmp_path / "project"
    project.mkdir()
    (project / "mine.py").write_text(OWN_CODE)
    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(project)
    yield project
    sys.modules.pop("mine", None)


@pytest.fixture
def tiny():
    return {"clients": 8, "per_round": 6, "rounds": 2}


@pytest.fixture
def scores():
    """A sweep's results without its timings."""

    def read(folder):
        rows = folder.rows("results")
        return [{k: v for k, v in row.items() if not k.endswith("seconds")} for row in rows]

    return read
