import gzip

import numpy as np
import pandas as pd
import pytest

from fedthorn.errors import FedthornError
from fedthorn.settings.tables import TableOptions
from fedthorn.tables import read_table
from fedthorn.tables.reading import files, grid

HEADER = ["âge", "pay", "city", "joined", "outcome"]
ROWS = [
    ["31", "1200.5", "Zürich", "2024-01-31", "yes"],
    ["45", "", "Oslo", "2024-02-01", "no"],
    ["27", "980", "", "2023-12-25", "no"],
    ["52", "15000.25", "Oslo", "2024-03-04", "yes"],
]
EXPECTED = {
    "âge": [31, 45, 27, 52],
    "pay": [1200.5, 1200.5, 980, 15000.25],
    "city": ["Zürich", "Oslo", "(missing)", "Oslo"],
    "joined": [19753, 19754, 19716, 19786],
}


def text_of(rows=ROWS, separator=",", end="\n", **columns):
    frame = pd.DataFrame(rows, columns=HEADER).assign(**columns)
    return frame.to_csv(index=False, sep=separator, lineterminator=end)


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, TableOptions.of({"label": "outcome", **options}))

    return read


def of_frame(frame, **options):
    labelled = frame.assign(y=np.arange(len(frame)) % 2)
    return read_table(labelled, TableOptions.of({"label": "y", **options}))


def assert_clean(dataset):
    assert dataset.features.to_dict("list") == EXPECTED
    assert dataset.labels.tolist() == [1, 0, 0, 1]


SAVED = {
    "plain": text_of(),
    "tabs": text_of(separator="\t"),
    "decimal commas": text_of(separator=";", pay=["1200,5", "", "980", "15000,25"]),
    "european thousands": text_of(separator=";", pay=["1.200,5", "", "980", "15.000,25"]),
    "thousands": text_of(pay=["1,200.50", "", "980.00", "15,000.25"]),
    "spaced thousands": text_of(pay=["1\u00a0200,50 €", "", "980 €", "15 000,25 €"]),
    "byte-order mark": text_of().encode("utf-8-sig"),
    "windows-1252": text_of().encode("cp1252"),
    "utf-16": text_of(separator="\t").encode("utf-16"),
    "crlf": text_of(end="\r\n"),
    "title": "Staff by outcome, 2024\n\n" + text_of(),
    "padded title": "outcome,,,,\n,,,,\n" + text_of(),
    "blank rows": text_of(end="\n\n") + ",,,,\n",
    "missing words": text_of(pay=["1200.5", "NA", "980", "15000.25"]).replace(",,", ",?,"),
    "stray spaces": text_of().replace(",", " , "),
    "letter case": text_of(city=["Zürich", "Oslo", "", "OSLO"], outcome=["yes", "no", "No", "YES"]),
    "padding": text_of(city=["Zürich\0\0", "\x1b[1mOslo\x1b[0m", "", "Oslo\u200b"]),
    "day first": text_of(joined=["31/01/2024", "01/02/2024", "25/12/2023", "4/3/2024"]),
    "month first": text_of(joined=["1/31/24", "2/1/24", "12/25/23", "3/4/24"]),
    "month names": text_of(joined=["31 Jan 2024", "February 1, 2024", "25-Dec-23", "2024/03/04"]),
    "two files joined": text_of(ROWS[:2]) + text_of(ROWS[2:]),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same_table(read, form):
    assert_clean(read(SAVED[form]))


def test_excel_parquet_and_gzip_give_it_too(read, tmp_path):
    frame = pd.DataFrame(ROWS, columns=HEADER).replace("", None)
    frame = frame.astype({"âge": int, "pay": float, "joined": "datetime64[s]"})
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"notes": ["see the next sheet"]}).to_excel(book, sheet_name="Notes")
        frame.to_excel(book, sheet_name="Rows", startrow=2, index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    for source in (tmp_path / "a.xlsx", tmp_path / "a.parquet", frame):
        assert_clean(read_table(source, TableOptions(label="Outcome")))
    assert_clean(read(gzip.compress(text_of().encode()), "table.csv.gz"))


def test_a_sheet_may_start_at_any_column(tmp_path):
    pd.DataFrame(ROWS, columns=HEADER).to_excel(tmp_path / "a.xlsx", startcol=2, index=False)
    table = read_table(tmp_path / "a.xlsx", TableOptions(label="Outcome"))
    assert_clean(table)
    assert [note.name for note in table.notes[:2]] == ["column 1", "column 2"]


@pytest.mark.parametrize(
    ("cells", "fault", "option", "values"),
    [
        (["1,234", "987", "2,500", "3"], "line 2.*9,999.*--decimal", {"decimal": "comma"}, [1.234]),
        (["1.234", "987", "2.500", "3"], "line 2.*--decimal point", {"decimal": "comma"}, [1234]),
        (["01/02/2024", "02/02/2024"] * 2, "--date-order", {"date_order": "day-first"}, [19754]),
    ],
)
def test_ambiguity_stops_until_an_option_settles_it(read, cells, fault, option, values):
    with pytest.raises(FedthornError, match=fault):
        read(text_of(pay=cells))
    assert read(text_of(pay=cells), **option).features["pay"].tolist()[:1] == values


def test_another_column_settles_the_decimal_mark(read):
    dataset = read(text_of(pay=["1.234", "987", "2.500", "3"], âge=["1,5", "2", "3", "4"]))
    assert dataset.features["pay"].tolist() == [1234, 987, 2500, 3]


def test_a_word_among_numbers_is_named_by_its_place_and_not_its_value():
    frame = pd.DataFrame({"n": ["1", "2", "Secret7", "2", "5", "8"]})
    with pytest.raises(FedthornError, match=r"row 3, column 'n'.*'xxxxxx9'") as caught:
        of_frame(frame)
    assert "Secret" not in str(caught.value)
    with pytest.raises(FedthornError, match="'Secret7'"):
        of_frame(frame, show_values=True)
    assert of_frame(frame, missing="secret7").features["n"].tolist() == [1, 2, 2, 2, 5, 8]
    assert of_frame(frame, numeric="n").features["n"].tolist() == [1, 2, 2, 2, 5, 8]
    assert of_frame(frame, categorical="N").features["n"].nunique() == 5


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ("", "is empty"),
        ("a,b,outcome\n", "no rows below"),
        (text_of()[:-20], "line 5 has 3 cells"),
        (text_of() + "1,2,3,4,5,6\n", "line 6 has 6 cells"),
        (text_of().replace("Oslo", '"Oslo', 1), "line 3 is not valid CSV"),
        (text_of().replace("outcome", "outcomes"), "did you mean 'outcomes'"),
        (text_of().split("\n", 1)[1], "no header"),
        (text_of().replace("city", "OUTCOME"), "2 different columns are named"),
        (text_of(outcome="yes"), "same in every row"),
        (text_of(outcome=list("abcd")), "too many to be classes"),
        (text_of(pay=["1.5", "2,5", "3", "4"]), "spell all numbers one way"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(read, content, fault):
    with pytest.raises(FedthornError, match=fault) as caught:
        read(content)
    assert "Zürich" not in str(caught.value)


@pytest.mark.parametrize("name", ["table.xlsx", "table.parquet", "table.csv.gz"])
def test_a_file_of_another_kind_is_refused(read, name):
    with pytest.raises(FedthornError, match="damaged"):
        read(text_of(), name)


def test_identifiers_constants_and_rare_values_are_noted():
    rows = np.arange(100)
    frame = pd.DataFrame(
        {
            "row": rows,
            "patient_id": rows * 7919,
            "cost": rows * 7919,
            "email": [f"p{row}@example.org" for row in rows],
            "site": "north",
            "job": [f"j{min(row, 30)}" for row in rows],
        }
    )
    before = frame.copy()
    dataset = of_frame(frame, max_levels=3)
    assert list(dataset.features) == ["cost", "job"]
    assert dataset.features["job"].value_counts().to_dict() == {"j30": 70, "(other)": 29, "j0": 1}
    kinds = [note.kind for note in dataset.notes]
    assert kinds == ["left out", "left out", "number", "left out", "left out", "category", "label"]
    assert frame.equals(before)


def test_rows_without_a_label_are_counted(read):
    dataset = read(text_of() + "Total,,,,\n")
    assert_clean(dataset)
    assert dataset.unlabelled == 1
    assert dataset.notes[-1].detail == "2 classes; rows left out for lack of one: 1"


def test_classes_follow_their_order(read):
    assert read(text_of(outcome=[10, 9, 9, 10])).labels.tolist() == [1, 0, 0, 1]
    assert read(text_of(), label_order="yes, no").labels.tolist() == [0, 1, 1, 0]
    with pytest.raises(FedthornError, match=r"line 2.*does not list"):
        read(text_of(), label_order="no, maybe")


def test_limits_are_refused_before_any_row_is_parsed(read, monkeypatch):
    monkeypatch.setattr(files, "assemble", None)
    monkeypatch.setattr(grid, "MAX_ROWS", 3)
    with pytest.raises(FedthornError, match="limit of 3 rows"):
        read(text_of())
    monkeypatch.setattr(files, "MAX_BYTES", 10)
    with pytest.raises(FedthornError, match="more than the limit"):
        read(text_of())


def test_a_column_of_bytes_is_named_and_can_be_ignored(tmp_path):
    path = tmp_path / "scans.parquet"
    pd.DataFrame(ROWS, columns=HEADER).assign(scan=[b"\xff\xd8", b"\xfe"] * 2).to_parquet(path)
    with pytest.raises(FedthornError, match="column 'scan' holds bytes"):
        read_table(path, TableOptions(label="outcome"))
    assert len(read_table(path, TableOptions.of({"label": "outcome", "ignore": "scan"}))) == 4
