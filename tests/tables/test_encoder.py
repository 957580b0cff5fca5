import json

import numpy as np
import pandas as pd
import pytest
import torch

from fedthorn.errors import FedthornError
from fedthorn.leakage import ENCODINGS, Encoding, TableEncoder

EVERY_TYPE = pd.DataFrame(
    {
        "object": pd.Series(["a", "b", None, "a"], dtype=object),
        "text": pd.Series(["x", "y", "z", "x"], dtype="string"),
        "ordered": pd.Categorical(["lo", "hi", "lo", "hi"], ["lo", "mid", "hi"], ordered=True),
        "flag": [True, False, True, True],
        "small": np.array([1, -5, 7, 100], dtype=np.int8),
        "nullable": pd.array([1, 2, 3, 5], dtype="Int64"),
        "price": [0.25, 19.99, 1200.5, 3.0],
        "single": np.array([0.1, 0.2, 0.7, 1.5], dtype=np.float32),
        "constant": [0.1] * 4,
        7: ["only"] * 4,
    }
)


@pytest.mark.parametrize("encoding", ["one-hot", "binary", "ordinal"])
def test_a_saved_schema_restores_columns_types_and_units(encoding, tmp_path):
    encoder = TableEncoder.fit(EVERY_TYPE, encoding)
    encoder.save(tmp_path / "schema.json")
    loaded = TableEncoder.load(tmp_path / "schema.json")
    pd.testing.assert_frame_equal(loaded.decode(encoder.encode(EVERY_TYPE)), EVERY_TYPE)


def test_inputs_are_standardised():
    table = pd.DataFrame({"n": [1, 2, 3, 6], "c": list("aaab")})
    inputs = TableEncoder.fit(table).encode(table)
    assert inputs.dtype == torch.float32
    np.testing.assert_allclose(inputs[:, 0], np.array([-2, -1, 0, 3]) / (14 / 3) ** 0.5, rtol=1e-6)
    np.testing.assert_allclose(inputs[:, 2], np.array([-1, -1, -1, 3]) / 3**0.5, rtol=1e-6)


def test_an_unused_binary_code_is_clipped_as_in_the_thesis():
    colours = pd.DataFrame({"colour": pd.Categorical(list("RGB"), list("RGB"))})
    encoder = TableEncoder.fit(colours, "binary")
    bits = np.array([[0, 0], [1, 0], [0.2, 0.9], [1, 1]])
    decoded = encoder.decode(torch.tensor((bits - encoder.mean) / encoder.std))
    assert decoded["colour"].tolist() == list("RBGB")


def test_target_codes_are_smoothed_class_shares():
    table = pd.DataFrame({"c": list("aabb")})
    encoder = TableEncoder.fit(table, "target", labels=["no", "no", "yes", "yes"])
    np.testing.assert_allclose(encoder.columns[0].codes, [[5 / 12], [7 / 12]])
    pd.testing.assert_frame_equal(encoder.decode(encoder.encode(table)), table)


def test_a_new_encoding_is_one_class_and_one_line(monkeypatch):
    class Thermometer(Encoding):
        def codes(self, levels, label_shares):
            return np.tri(levels, levels - 1, -1)

    monkeypatch.setitem(ENCODINGS, "thermometer", Thermometer())
    table = pd.DataFrame({"c": list("abcd")})
    encoder = TableEncoder.fit(table, "thermometer")
    assert encoder.width == 3
    pd.testing.assert_frame_equal(encoder.decode(encoder.encode(table)), table)


def test_numbers_can_be_declared_categories():
    table = pd.DataFrame({"code": [10, 20, 40, 10]})
    encoder = TableEncoder.fit(table, categorical=["code"])
    assert encoder.width == 3
    pd.testing.assert_frame_equal(encoder.decode(encoder.encode(table)), table)


def test_the_schema_holds_no_inner_value_of_a_numeric_column():
    schema = TableEncoder.fit(pd.DataFrame({"n": [1, 48213, 99999]})).to_dict()
    assert schema["format"] == 1
    assert "48213" not in json.dumps(schema)


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        (pd.DataFrame({"n": [1.0, np.nan]}), {}, "missing"),
        (pd.DataFrame({"d": pd.to_datetime(["2020-01-01"])}), {}, "Timestamp"),
        (pd.DataFrame({"id": [f"p{i}" for i in range(2001)]}), {}, "identifier"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {}, "repeats"),
        (pd.DataFrame(), {}, "no rows"),
        (np.zeros((2, 2)), {}, "DataFrame"),
        (EVERY_TYPE, {"encoding": "hash"}, "Unknown encoding"),
        (EVERY_TYPE, {"encoding": "target"}, "labels"),
        (EVERY_TYPE, {"categorical": ["typo"]}, "typo"),
    ],
)
def test_a_table_that_cannot_be_encoded_is_refused(table, options, cause):
    with pytest.raises(FedthornError, match=cause):
        TableEncoder.fit(table, **options)


def test_an_unseen_level_is_refused_without_printing_it():
    encoder = TableEncoder.fit(pd.DataFrame({"c": ["a", "b"]}))
    with pytest.raises(FedthornError, match="not fitted on") as caught:
        encoder.encode(pd.DataFrame({"c": ["secret"]}))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": 1, "colu', "Cannot read"),
        ("[]", "Cannot read"),
        ('{"format": 1, "columns": []}', "Cannot read"),
        ('{"format": 2}', "upgrade"),
    ],
)
def test_a_damaged_or_newer_schema_is_refused(text, cause, tmp_path):
    (tmp_path / "schema.json").write_text(text)
    with pytest.raises(FedthornError, match=cause):
        TableEncoder.load(tmp_path / "schema.json")
