"""Tables as clinics keep them."""

import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook

from fedthorn.errors import FedthornError
from fedthorn.settings.tables import TableOptions
from fedthorn.tables import read_table

ROWS = 120


def read(options=(), **columns):
    """Each column's values go round until it is full."""
    columns = {"age": [31, 45, 27], "y": ["no", "yes"]} | columns
    frame = pd.DataFrame(
        {name: np.resize(np.array(v, object), ROWS) for name, v in columns.items()}
    )
    return read_table(frame, TableOptions.of({"label": "y"}, dict(options)))


def kinds(table):
    return {note.name: note.kind for note in table.notes}


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, **options):
        (tmp_path / "t.csv").write_text(text)
        return read_table(tmp_path / "t.csv", TableOptions.of({"label": "y"}, options))

    return read_text


@pytest.mark.parametrize(
    "values",
    [
        ["AA", "Aa", "aa"],
        ["A/A", "A/a", "a/a", "unknown"],
        ["AaBb", "AABB", "aabb", "AAbb"],
        ["CcDEe", "ccDEE", "CCDee"],
        ["K", "k"],
        ["-", "+", "2+"],
    ],
)
def test_values_that_only_look_alike_stay_apart(values):
    assert read(result=values).features["result"].tolist()[: len(values)] == values


def test_a_column_named_categorical_is_taken_as_written():
    values = ["Ab", "aB", "cT", "NA", "-"]
    assert read(code=values).features["code"].nunique() == 3
    assert read({"categorical": "code"}, code=values).features["code"].tolist()[:5] == values


@pytest.mark.parametrize(
    "classes", [["+", "-"], ["+", "-", "1+"], ["-", "positive"], ["A", "NA"], ["AS", "EU", "NA"]]
)
def test_a_class_that_looks_missing_keeps_its_rows(classes):
    table = read(y=classes)
    assert (table.classes, len(table)) == (tuple(classes), ROWS)


@pytest.mark.parametrize("labels", [["no", "yes", "NA"], [0, 1, "-"], ["mild", "severe", "?"]])
def test_a_label_that_is_plainly_missing_leaves_its_row_out(labels):
    table = read(y=labels)
    assert (len(table.classes), len(table), table.unlabelled) == (2, 80, 40)


def test_a_label_that_may_be_either_stops_until_a_flag_settles_it():
    labels = ["mild", "severe", "NA"]
    with pytest.raises(FedthornError, match=r"'NA' in 40 rows.*--categorical.*--missing=NA"):
        read(y=labels)
    assert len(read({"missing": "NA"}, y=labels)) == 80
    assert set(read({"categorical": "y"}, y=labels).classes) == set(labels)
    assert read({"label-order": "NA,mild,severe"}, y=labels).labels.tolist()[:3] == [1, 2, 0]


def test_a_label_with_many_numbers_is_a_number():
    weights = [50.5 + 3 * n % 40 for n in range(40)]
    table = read(y=weights)
    assert (table.classes, table.label_values[table.labels].tolist()[:40]) == ((), weights)
    assert len(read({"label-type": "classes"}, y=weights).classes) == 40
    assert len(read({"label": "class"}, **{"class": range(26)}).classes) == 26
    assert read({"label-type": "number"}, y=[2, 1]).label_values.tolist() == [1, 2]
    with pytest.raises(FedthornError, match=r"row 41.*among numbers"):
        read(y=[*weights, ">200"])


def years(name, *dates):
    days = read(**{name: dates}).features[name][: len(dates)]
    return pd.to_datetime(days, unit="D").dt.year.tolist()


def test_a_two_digit_year_is_in_the_past_unless_the_column_looks_ahead():
    now = pd.Timestamp.now().year
    near, far = now + 2, now + 18
    soon, late = (f"15/03/{year % 100:02}" for year in (near, far))
    assert years("seen", late, soon, "1-Jan-01", f"15/03/{far}") == [
        far - 100,
        near - 100,
        2001,
        far,
    ]
    assert years("seen", f"15-Mar-{far % 100} 10:30", "1-Jan-01") == [far - 100, 2001]
    assert years("DOB", soon, "15/03/01") == [near - 100, 2001]
    assert years("next_visit", soon, "15/03/01") == [near, 2001]
    assert years("expiry", late, soon) == [far, near]


@pytest.mark.parametrize(
    "name", ["patient_id", "patient_nbr", "PatientID", "Patient No.", "subjid", "MRN", "id"]
)
@pytest.mark.parametrize("spell", [int, "P{:07}".format])
def test_an_identifier_that_repeats_says_whose_row_it_is(name, spell):
    table = read(**{name: [spell(8_222_157 + 7919 * n) for n in range(40)]})
    assert (list(table.features), kinds(table)[name]) == (["age"], "person")
    assert table.persons.tolist() == [*range(40)] * 3


def test_the_person_may_be_named_and_a_row_without_one_is_its_own():
    table = read({"person": "Who"}, who=["ann", "bo", None])
    assert (list(table.features), table.persons.tolist()[:6]) == (["age"], [0, 1, 2, 0, 1, 3])
    assert table.take(np.array([3, 1])).persons.tolist() == [0, 1]


def test_names_tell_codes_and_identifiers_from_amounts():
    few, many = [1, 1, 2, 18, 25], [3 * n + 7 for n in range(80)]
    codes = dict.fromkeys(["discharge_type_id", "AdmissionType", "sex_code", "ward_no"], few)
    codes |= {"zip": many, "diag_2": [428, 250.01, 414]}
    amounts = dict.fromkeys(["uric_acid", "platelet number", "mass_index", "paid"], many)
    amounts |= {"number_diagnoses": few, "age_at_diagnosis": many, "cost_by_type": many}
    table = read(**codes, **amounts, stay_id=many)
    assert kinds(table) == {
        "age": "number",
        "y": "label",
        "stay_id": "left out",
        **dict.fromkeys(codes, "category"),
        **dict.fromkeys(amounts, "number"),
    }
    assert table.persons is None
    assert kinds(read({"numeric": "ward_no"}, ward_no=few))["ward_no"] == "number"


def test_diagnosis_codes_are_categories_under_any_name():
    codes = ["428", "250.01", "250", "250.0", "038", "38"] * 3 + ["V57", "E885.9"]
    assert read(reason=codes).features["reason"].tolist()[:20] == codes


def test_all_of_a_files_problems_are_reported_at_once(read_text):
    rows = [f"{n % 3},{n % 4},01/02/2024,{n % 2}" for n in range(20)]
    text = "\n".join(["a,b,seen,y", *rows, "high,low,02/02/2024,1", "1,2", "1,2,3,4,5"])
    with pytest.raises(FedthornError, match="5 problems") as caught:
        read_text(text, ignore="wight")
    for part in ("line 23 has 2 cells, line 24 has 5", "'wight'", "'a'", "'b'", "--date-order"):
        assert part in str(caught.value)


def test_copies_of_a_column_are_one_and_flags_pick_among_namesakes(read_text):
    rows = "".join(f"{n},{n},{n % 3},{n % 2},{n % 2},{n // 3}\n" for n in range(6))
    text = "bp,BP,bp,y,y,age\n" + rows
    table = read_text(text)
    assert list(table.features) == ["bp (1)", "bp (2)", "age"]
    assert table.features["bp (2)"].tolist() == [0, 1, 2] * 2
    assert list(read_text(text, ignore="bp").features) == ["age"]
    assert list(read_text(text, ignore="bp (1)").features) == ["bp (2)", "age"]
    text = text.replace("age", "y")
    assert read_text(text, label="y (2)").labels.tolist() == [0, 0, 0, 1, 1, 1]
    assert read_text(text, ignore="y (2)").labels.tolist() == [0, 1] * 3


RECORDS = "".join(f"Name{n},{40 + n % 7},{'yn'[n % 2]}\n" for n in range(12))


@pytest.mark.parametrize("label", ["y", "n", "40", "3", "Name", "Nome0", "outcome"])
def test_a_record_is_never_taken_for_the_header_or_quoted(read_text, label):
    with pytest.raises(FedthornError, match=r"no header.*--columns.*--no-header") as caught:
        read_text(RECORDS, label=label)
    assert "Name0" not in str(caught.value)


def test_flags_read_a_file_without_a_header(read_text):
    named = read_text(RECORDS, columns="name, age, y")
    numbered = read_text(RECORDS, header=False, label=3)
    assert named.features["age"].tolist() == [40 + n % 7 for n in range(12)]
    assert numbered.features["column 2"].tolist() == named.features["age"].tolist()
    assert named.labels.tolist() == numbered.labels.tolist() == [1, 0] * 6
    with pytest.raises(FedthornError, match="gives 2 names, but the first row has 3"):
        read_text(RECORDS, columns="age, y")


@pytest.mark.parametrize(
    ("header", "label"), [("name,age,y", "y"), ("0,1,2", "2"), ("a,2019,z", "z")]
)
def test_a_header_may_resemble_its_rows(read_text, header, label):
    assert len(read_text(f"{header}\n{RECORDS}", label=label)) == 12


def test_merged_cells_are_read_as_they_look(tmp_path):
    book = Workbook()
    rows = [
        ["Ward round"],
        ["ward", "pressure", None, "y"],
        [None, "high", "low"],
        ["east", 120, 80, "yes"],
        [None, 135, 85, "no"],
        ["west", 100, None, None],
        [None, 140, 90, "yes"],
        ["Checked by the night shift"],
    ]
    for row in rows:
        book.active.append(row)
    for cells in ("A1:D1", "A2:A3", "B2:C2", "D2:D3", "A4:A5", "A6:A7", "B6:C6", "D5:D6", "A8:D8"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "t.xlsx")
    table = read_table(tmp_path / "t.xlsx", TableOptions(label="y"))
    assert table.features.to_dict("list") == {
        "ward": ["east", "east", "west", "west"],
        "high": [120, 135, 100, 140],
        "low": [80, 85, 100, 90],
    }
    assert table.labels.tolist() == [1, 0, 0, 1]
