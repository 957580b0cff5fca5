import csv
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedthorn.experiments.reporting import redraw
from fedthorn.report.drawing.axes import Axis
from fedthorn.report.drawing.charts import Bar, Series, bar_chart, line_chart
from fedthorn.report.drawing.pages import interval
from fedthorn.report.drawing.tables import Entry, Table
from fedthorn.runs.sweep_folder import Cell, SweepFolder
from fedthorn.settings.sweep import SweepGrid

TABLE = Table(
    "t",
    "50% & more",
    "",
    ["Defence", "a|b"],
    [[Entry("=my_rule<i>"), Entry("-1.5", "0.2")], [Entry("\\input{x}"), Entry()]],
)


def test_tables_escape_names_in_every_format():
    assert list(csv.reader(TABLE.csv().splitlines())) == [
        ["Defence", "a|b", "a|b ±"],
        ["'=my_rule<i>", "-1.5", "0.2"],
        ["\\input{x}", "", ""],
    ]
    assert r"a\|b" in TABLE.markdown()
    assert r"=my\_rule\<i\> | -1.5 ± 0.2 |" in TABLE.markdown()
    assert r"50\% \& more" in TABLE.latex()
    assert r"\textbackslash{}input\{x\}" in TABLE.latex()
    assert r"$-$1.5 $\pm$ 0.2 \\" in TABLE.latex()
    assert "=my_rule&lt;i&gt;" in TABLE.html()


def test_a_wide_latex_table_goes_on_in_others_that_repeat_the_names():
    header = ["Defence", *(f"lie(z={z}, noise=1)" for z in range(16))]
    row = [Entry("median"), *(Entry(f"{z}.5") for z in range(16))]
    text = Table("loss", "Loss", "", header, [row]).latex()
    rows = [line.strip("\\").split("&") for line in text.splitlines() if line.startswith("median")]
    assert [len(cells) - 1 for cells in rows] == [6, 6, 4]
    assert [float(cell) for cells in rows for cell in cells[1:]] == [z + 0.5 for z in range(16)]
    assert (text.count(r"\label{loss}"), text.count("Loss (continued)")) == (1, 2)
    assert r"\shortstack[r]{lie\\(z=0,\\noise=1)}" in text


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=5))
def test_an_axis_holds_its_values_with_a_few_distinct_ticks(values):
    axis = Axis.around(values)
    slack = (axis.high - axis.low) * 1e-5
    assert axis.low - slack <= min(values) <= max(values) <= axis.high + slack
    assert 2 <= len({label for _, label in axis.ticks}) == len(axis.ticks) <= 8


def test_a_logarithmic_axis_spaces_powers_evenly():
    assert Axis.along([0.01, 0.1, 1], log=True).place(0.1) == 50


def test_charts_skip_missing_values_and_escape_names():
    line = Series("<b>", ["x", "y", "z"], [0.0, None, 1.0])
    chart = line_chart("t", [line], x_label="kind")
    assert 'points="16.67,100 83.33,0"' in chart
    assert "<b>" not in chart
    assert line_chart("t", [Series("none", [1], [None])], x_label="round") == ""
    assert "width:25.0%" in bar_chart("t", [Bar("a", 0.25), Bar("b", None)])


@pytest.fixture
def swept(tmp_path):
    """A sweep's page, where accuracy is a hundredth of the clients plus a point per seed."""

    def page(**settings):
        grid = SweepGrid.load(None, {"defense": "median", "seeds": 3, **settings})
        cells = [Cell(point.values, str(i), str(i)) for i, point in enumerate(grid.points())]
        folder = SweepFolder.open(tmp_path, grid.to_dict(), cells)
        for cell in cells:
            accuracy = (cell.values["clients"] + cell.values["seed"]) / 100
            summary = f'{{"format": 1, "status": "completed", "settled_accuracy": {accuracy}}}'
            origin = (tmp_path / "settings.json").read_text()
            folder.store(cell.run, {"summary.json": summary, "settings.json": origin})
        return redraw(folder).read_text("utf-8")

    return page


def test_each_value_of_a_setting_gets_a_table_and_a_point_on_a_curve(swept, tmp_path):
    page = swept(clients=[20, 60])
    assert re.findall(r'title="median: ([\d.]+%)', page) == ["21.0%", "61.0%"]
    assert "61.0 ± 1.0" in (tmp_path / "tables" / "accuracy_clients-60.md").read_text("utf-8")


def test_settings_that_change_together_make_one_curve(swept):
    page = swept(case=[{"clients": 20, "per-round": 5}, {"clients": 60, "per-round": 15}])
    assert page.count('aria-label="none by clients"') == 1


def test_rounding_never_narrows_an_interval():
    assert interval(0.686, 0.923) == "68% to 93%"
