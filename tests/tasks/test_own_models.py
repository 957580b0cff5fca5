"""A user's own network that cannot serve is refused before any training."""

import pytest
from torch import nn

from fedthorn.errors import FedthornError
from fedthorn.federation.federation import Federation
from fedthorn.settings.federation import RunSettings


def with_hidden_state():
    return nn.Sequential(nn.Flatten(), nn.GRU(64, 10))


def too_few_scores():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 9))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (f"{__name__}:with_hidden_state", "must give one tensor"),
        (f"{__name__}:too_few_scores", "a score for each of 10 classes"),
        ("torch.nn:Flatten", "no parameters to train"),
    ],
)
def test_a_network_that_cannot_classify_is_refused(model, cause):
    with pytest.raises(FedthornError, match=cause):
        Federation(RunSettings(model=model, clients=4))
