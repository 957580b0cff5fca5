"""A two-class model's confusion matrix, and the rates that follow from it."""

from typing import NamedTuple

import numpy as np

from fedthorn.experiments.tabular import Integers


class Confusion(NamedTuple):
    true_negatives: int
    false_positives: int
    false_negatives: int
    true_positives: int


def confusion(labels: Integers, predicted: Integers) -> Confusion:
    from sklearn.metrics import confusion_matrix

    return Confusion(*confusion_matrix(labels, predicted, labels=[0, 1]).ravel().tolist())


def rates(counts: Confusion) -> dict[str, float | None]:
    """The counts, with accuracy, precision, recall, specificity and F1. None is 0 out of 0."""
    from sklearn.metrics import accuracy_score, precision_recall_fscore_support

    cells = [0, 0, 1, 1], [0, 1, 0, 1]  # each count's label and prediction
    precision, recall, f1, _ = precision_recall_fscore_support(
        *cells, sample_weight=counts, zero_division=np.nan
    )
    shares = {
        "accuracy": accuracy_score(*cells, sample_weight=counts),
        "precision": precision[1],
        "recall": recall[1],
        "specificity": recall[0],
        "f1": f1[1],
    }
    defined = {name: None if np.isnan(share) else float(share) for name, share in shares.items()}
    return {**defined, **counts._asdict()}
