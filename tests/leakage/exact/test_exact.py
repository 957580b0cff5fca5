import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from fedthorn.leakage import TableEncoder, Training, client_update, reconstruct, score
from fedthorn.tasks.tables import load_table
from tests.leakage.cases import PEOPLE, Batch, gradient_of, mlp


def assert_all_proved(found, batch):
    """Every row and label is there, with categories equal and numbers nearly so."""
    assert found.method == "exact"
    assert found.certified.all()
    assert found.mismatch < 1e-2
    ours = found.table.assign(label=found.labels).sort_values(["pressure", "label"])
    true = batch.table.assign(label=batch.labels.numpy()).sort_values(["pressure", "label"])
    pd.testing.assert_frame_equal(
        ours.reset_index(drop=True), true.reset_index(drop=True), rtol=2e-3
    )


def attack(model, batch, training=None, **options):
    update = client_update(model, batch.inputs, batch.labels, training)
    return reconstruct(model, update, batch.encoder, len(batch.table), training=training, **options)


@pytest.mark.parametrize(
    ("rows", "encoding", "classes"),
    [
        (1, "one-hot", 2),
        (48, "one-hot", 2),
        (16, "one-hot", 5),
        (16, "binary", 2),
        (16, "ordinal", 2),
        (16, "target", 3),
    ],
)
def test_every_row_is_recovered_and_certified(rows, encoding, classes):
    batch = Batch(rows, encoding, classes)
    model = mlp(batch.width, 64, 64, classes)
    update = gradient_of(model, batch.inputs, batch.labels)
    assert_all_proved(reconstruct(model, update, batch.encoder, rows), batch)


@pytest.mark.parametrize(
    ("outputs", "options"),
    [
        (2, {"sends": "weights", "lr": 0.01}),
        (2, {"sends": "weights", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
        (2, {"clip_norm": 0.1}),
        (2, {"clients": 4, "sends": "weights"}),
        (1, {}),
        (1, {"loss": "mse"}),
        (3, {"loss": "ordinal"}),
    ],
)
def test_any_single_step_is_read_exactly(outputs, options):
    batch = Batch(16)
    assert_all_proved(attack(mlp(batch.width, 64, 64, outputs), batch, Training(**options)), batch)


def test_a_wide_network_is_read_from_its_leading_directions():
    batch = Batch(16)
    model, state = mlp(batch.width, 400, 400, 2), torch.get_rng_state()
    assert_all_proved(attack(model, batch, Training(sends="weights", lr=0.1)), batch)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("classes", [2, 3])
def test_duplicates_are_counted_with_each_of_their_labels(classes):
    batch = Batch(8, classes=classes)
    index = [0, 0, 0, 1, 1, 2, 3, 4]
    batch.table, batch.inputs = batch.table.iloc[index], batch.inputs[index]
    batch.labels = torch.tensor([0, 0, 0, 0, 1, 1, 0, 1])
    assert_all_proved(attack(mlp(batch.width, 64, 64, classes), batch), batch)


def test_two_close_rows_are_not_certified_as_two_copies_of_their_mean():
    batch = Batch(8)
    batch.table = batch.table.iloc[[0, 0, 1, 2, 3, 4, 5, 6]].copy()
    batch.table.iloc[1, batch.table.columns.get_loc("age")] -= 1
    batch.inputs, batch.labels[1] = batch.encoder.encode(batch.table), batch.labels[0]
    found = attack(mlp(batch.width, 24, 24, 2), batch)
    assert found.table.duplicated().sum() == 1, "this network must merge the two rows"
    assert found.certified.tolist() == (~found.table.duplicated(keep=False)).tolist()


class HandWritten(nn.Module):
    """No nn.Linear, a skip connection, normalisation and a parameter that is never used."""

    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        shapes = [(64, width), (64, 64), (2, 64), (3, 3)]
        self.matrices = nn.ParameterList(torch.randn(shape) / 8 for shape in shapes)
        self.norm = nn.LayerNorm(64)

    def forward(self, rows):
        first = self.norm(nn.functional.linear(rows, self.matrices[0])).relu()
        second = first + nn.functional.linear(first, self.matrices[1]).relu_()
        return nn.functional.linear(second, self.matrices[2]).log_softmax(1)


@pytest.mark.parametrize(
    "build",
    [
        HandWritten,
        lambda width: mlp(width, 48, 40, 20, 10, 2),
        lambda width: mlp(width, 64, 64, 2, activation=nn.Tanh),
        lambda width: mlp(width, 64, 64, 2).double(),
    ],
)
def test_the_layers_are_found_by_watching_the_model(build):
    batch = Batch(12)
    assert_all_proved(attack(build(batch.width), batch), batch)


@pytest.mark.parametrize(
    "columns", [["age", "income", "pressure"], ["job", "town", "ward"], ["smoker"]]
)
def test_tables_with_one_kind_of_column(columns):
    batch = Batch(12)
    batch.encoder, batch.table = TableEncoder.fit(PEOPLE[columns]), batch.table[columns]
    batch.inputs = batch.encoder.encode(batch.table)
    found = attack(mlp(batch.encoder.width, 64, 64, 2), batch)
    assert found.certified.all()
    assert batch.score(found).attack.rows == 1


@pytest.mark.parametrize(("declared", "width"), [(True, 64), (False, 64), (False, 300)])
@pytest.mark.parametrize("noise", [1e-7, 1e-6, 1e-5, 1e-3])
def test_noise_never_gives_a_false_certificate(noise, declared, width):
    batch = Batch(16)
    model = mlp(batch.width, width, width, 2)
    update = client_update(model, batch.inputs, batch.labels, Training(noise=noise))
    training = Training(noise=noise * declared)
    found = reconstruct(model, update, batch.encoder, 16, training=training, method="exact")
    proved = batch.encoder.encode(found.table)[found.certified]
    assert (torch.cdist(proved, batch.inputs).amin(1) < 0.05).all()
    assert len(proved) == {1e-7: 16, 1e-3: 0}.get(noise, len(proved))


@pytest.mark.parametrize("scale", [2, 16])
def test_a_wrongly_scaled_update_does_not_pass_for_duplicates(scale):
    batch = Batch(16)
    model = mlp(batch.width, 64, 64, 2)
    update = {n: scale * g for n, g in gradient_of(model, batch.inputs, batch.labels).items()}
    found = reconstruct(model, update, batch.encoder, 16, effort=0.1)
    assert not found.certified.any()
    assert found.inconclusive


def test_a_batch_wider_than_the_layers_is_inconclusive_not_safe():
    batch = Batch(40)
    found = attack(mlp(batch.width, 16, 16, 2), batch, method="exact")
    assert found.inconclusive
    assert not np.any(found.certified)


@pytest.mark.parametrize(("name", "rows"), [("adult", 64), ("german", 32), ("lsac", 32)])
def test_real_tables_are_read_whole(name, rows, data_dir):
    table = load_table(name, data_dir)
    encoder, batch = TableEncoder.fit(table.features), table.train_features.iloc[:rows]
    model = mlp(encoder.width, 100, 100, 2)
    update = gradient_of(model, encoder.encode(batch), torch.tensor(table.train_labels[:rows]))
    found = reconstruct(model, update, encoder, rows)
    assert found.certified.all()
    assert score(found, batch, encoder, table.test_features).attack.rows == 1
