"""A worker of `fedthorn.experiments.checking.workers`: settings come first, and then plays."""

import json
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from queue import SimpleQueue

from fedthorn.errors import FedthornError
from fedthorn.experiments.checking.plays import Play
from fedthorn.experiments.checking.stage.performance import Performance
from fedthorn.experiments.checking.stage.staging import Stage
from fedthorn.settings.check import CheckSettings


def requests(scratch: Path) -> Iterator[str]:
    """The parent's lines. Should it be killed, this process tidies up and follows it at once."""
    lines: SimpleQueue[str] = SimpleQueue()
    source = os.fdopen(os.dup(0), encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def listen() -> None:
        for line in source:
            lines.put(line)
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    return iter(lines.get, "")


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
    os.dup2(2, 1)
    scratch = Path.cwd()
    lines = requests(scratch)
    settings = CheckSettings.of(json.loads(next(lines)))
    try:
        stage = Stage(settings, scratch)
    except (FedthornError, OSError) as error:
        print(json.dumps(str(error)), file=answers)
        return
    print(json.dumps(None), file=answers)

    for play in map(Play.model_validate_json, lines):
        with play.log.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        print(Performance(stage, play).run().model_dump_json(), file=answers)


if __name__ == "__main__":
    main()
