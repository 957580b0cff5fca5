"""Small Flower projects as users write them, each with FedAvg, and the one-line swap."""

import re
import shutil
from pathlib import Path

FOLDER = Path(__file__).parent
NAMES = ("convnet", "tabular", "logistic", "fedbn", "lora", "older")


def copied(name, parent):
    return Path(shutil.copytree(FOLDER / name, parent / name))


def swapped(name, parent, keywords=""):
    """A copy of the project, edited as the README says."""
    project = copied(name, parent)
    (server,) = project.rglob("server_app.py")
    call = (
        f"Legacy(Thorn({keywords}), "
        if name == "older"
        else f"Thorn({keywords and keywords + ', '}"
    )
    text = server.read_text().replace("FedAvg(", call)
    imported = "from fedthorn.strategies import Legacy, Thorn"
    server.write_text(re.sub(r"from flwr\S+ import FedAvg", imported, text))
    return project
