import numpy as np
import pytest
import torch

from fedthorn.errors import FedthornError
from fedthorn.runs import checkpoint


@pytest.mark.parametrize(("value", "kind"), [({1, 2}, "set"), (np.zeros(2), "ndarray")])
def test_state_that_cannot_be_stored_is_named_and_the_last_checkpoint_stays(tmp_path, value, kind):
    path = str(tmp_path / checkpoint.FILE_NAME)
    checkpoint.save(path, {"seen": [1]})
    with pytest.raises(FedthornError, match=f"type {kind}"):
        checkpoint.save(path, {"seen": value})
    assert checkpoint.load(path) == {"seen": [1]}


def test_state_travels_as_bytes():
    sent = {7: [torch.eye(2)[:, 0], "naïve", None]}
    column, *rest = checkpoint.from_bytes(checkpoint.to_bytes(sent))[7]
    assert (column.tolist(), rest) == ([1.0, 0.0], ["naïve", None])


@pytest.mark.parametrize("data", [b"", b"hello", checkpoint.to_bytes([torch.ones(2)])[:-1]])
def test_other_bytes_are_refused(data):
    with pytest.raises(FedthornError, match="not fedthorn's saved state"):
        checkpoint.from_bytes(data)
