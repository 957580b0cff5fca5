"""What can be read out of a federated update that was computed on a table."""

from fedthorn.leakage.attack import METHODS, reconstruct
from fedthorn.leakage.result import Reconstruction
from fedthorn.leakage.scoring import Accuracy, Score, score
from fedthorn.tables.columns import CategoricalColumn, NumericColumn
from fedthorn.tables.encoder import TableEncoder
from fedthorn.tables.encodings import ENCODINGS, Encoding
from fedthorn.training.functional.losses import LOSSES
from fedthorn.training.functional.simulation import client_update
from fedthorn.training.functional.training import Training

__all__ = [
    "ENCODINGS",
    "LOSSES",
    "METHODS",
    "Accuracy",
    "CategoricalColumn",
    "Encoding",
    "NumericColumn",
    "Reconstruction",
    "Score",
    "TableEncoder",
    "Training",
    "client_update",
    "reconstruct",
    "score",
]
