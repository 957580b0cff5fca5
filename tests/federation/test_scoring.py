import numpy as np
import pytest
import torch

from fedthorn.federation.scoring import score_classes, score_values


def test_recalls_are_of_the_classes_that_occur():
    y = torch.tensor([0, 0, 0, 0, 0, 0, 2, 2])
    predicted = torch.tensor([0, 0, 0, 0, 0, 0, 2, 1])
    expected = {"accuracy": 7 / 8, "balanced_accuracy": 0.75, "worst_recall": 0.5}
    assert score_classes(predicted, y) == expected


@pytest.mark.parametrize(("predicted", "error"), [([1, 5], 0), ([3, 3], 1), ([2, 4], 0.5)])
def test_relative_error_is_against_guessing_the_mean(predicted, error):
    scores = score_values(torch.tensor(predicted).float(), torch.tensor([1.0, 5]))
    assert scores == {"relative_error": pytest.approx(error)}


def test_a_prediction_that_overflowed_is_a_large_but_finite_error():
    scores = score_values(torch.tensor([np.nan, np.inf]), torch.tensor([1.0, 5]))
    assert 1e30 < scores["relative_error"] < np.inf
