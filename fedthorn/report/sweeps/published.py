"""The figures that the FedRoLA paper reports, to stand beside ours.

`published.csv` holds Tables 2 to 7 of Gang Yan, Hao Wang, Xu Yuan and Jian Li, "FedRoLA: Robust
Federated Learning Against Model Poisoning via Layer-based Aggregation", KDD 2024, as printed:
accuracy and its deviation in percent, FPR and TPR as fractions.
"""

import csv
from collections.abc import Mapping
from functools import cache
from importlib import resources
from typing import Any

CITATION = "Yan, Wang, Yuan and Li, FedRoLA, KDD 2024"
SETUP = {
    "published": True,
    "clients": 128,
    "per-round": 32,
    "malicious": 32,
    "partition": "dirichlet",
    "alpha": 0.5,
    "server-optimizer": "sgd",
}
"""A run is comparable only with these settings. It may use another model, which is then said."""
MODELS = {
    "cifar10": "vgg11",
    "cifar100": "resnet18",
    "fashion-mnist": "alexnet",
    "harbox": "dnn",
    "shakespeare": "lstm",
}
KEY = ("task", "knowledge", "defense", "attack")


def published(settings: Mapping[str, Any]) -> dict[str, str]:
    """The paper's figures for a run with these resolved settings, as percentages, if it has any."""
    if any(settings.get(name) != value for name, value in SETUP.items()):
        return {}
    return _figures().get(tuple(settings[name].lower() for name in KEY), {})


@cache
def _figures() -> dict[tuple[str, ...], dict[str, str]]:
    text = resources.files("fedthorn.report.sweeps").joinpath("published.csv").read_text("utf-8")
    return {
        tuple(row[name] for name in KEY): {
            "settled_accuracy": f"{row['accuracy']} ± {row['deviation']}",
            **{rate: f"{100 * float(row[rate]):.0f}" for rate in ("fpr", "tpr") if row[rate]},
        }
        for row in csv.DictReader(text.splitlines())
    }
