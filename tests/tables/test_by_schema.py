import pandas as pd
import pytest

from fedthorn.errors import FedthornError
from fedthorn.settings.tables import TableOptions
from fedthorn.tables import read_by_schema
from fedthorn.tables.encoder import TableEncoder

SCHEMA = TableEncoder.fit(
    pd.DataFrame({"age": [20, 30, 40], "ward": [1, 2, 3], "smokes": [True, False, None]}),
    categorical=["ward"],
)
ROWS = pd.DataFrame(
    {"Smokes": ["TRUE", "?", "false"], "ward": ["3.0", "1", "1"], "age": ["21", "", "35"]}
).assign(y=[7.5, 2.0, 7.5])


def test_a_schema_fitted_in_python_reads_a_file_of_text():
    table = read_by_schema(ROWS, SCHEMA, TableOptions(label="y", label_order="7.5, 2"))
    expected = {"age": [21, 21, 35], "ward": [3, 1, 1], "smokes": [True, None, False]}
    assert SCHEMA.decode(table.inputs).to_dict("list") == expected
    assert table.labels.tolist() == [0, 1, 0]


def test_the_label_may_be_a_number():
    table = read_by_schema(ROWS, SCHEMA, TableOptions(label="y", label_type="number"))
    assert table.label_values[table.labels].tolist() == [7.5, 2.0, 7.5]


def test_a_new_value_is_refused_by_a_schema_without_a_level_for_others():
    with pytest.raises(FedthornError, match=r"row 1, column 'ward'.*no level"):
        read_by_schema(ROWS.assign(ward=4), SCHEMA, TableOptions(label="y", label_type="number"))


def test_numbers_do_not_pass_for_dates():
    with pytest.raises(FedthornError, match="among dates"):
        read_by_schema(ROWS, SCHEMA, TableOptions(label="y"), ["2", "7.5"], dates=["age"])
