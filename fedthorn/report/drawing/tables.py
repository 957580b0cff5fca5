"""Tables of figures, as a heat map in a page and as CSV, Markdown, LaTeX and plain text."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from fedthorn.report.drawing.pages import MISSING, render
from fedthorn.runs.folder import csv_text

LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    MISSING: "--",
}
MOST_LATEX_COLUMNS = 7
"""Beside the names. More would be too small to read, so they go on in another table."""
MINUS = re.compile(r"^-(?=\d)")
BEFORE_OPTION = re.compile(r"(?=\()|(?<=,) ")
CSV_PARTS = {"text": "", "spread": " ±", "note": " note"}
MARKDOWN_SPECIALS = re.compile(r"[\\`*_\[\]<>|&~$]")


@dataclass(frozen=True)
class Entry:
    """One cell. In a page it may also be shaded, carry a note, and lead to a run's report."""

    text: str = MISSING
    spread: str = ""
    harm: float | None = None
    """From 0 for the best to 1 for the worst."""
    note: str = ""
    link: str = ""

    def __str__(self) -> str:
        text = f"{self.text} ± {self.spread}" if self.spread else self.text
        return f"{text} ({self.note})" if self.note else text


@dataclass(frozen=True)
class Table:
    """A header, and rows whose first entry names them."""

    name: str
    """The stem of its files."""
    title: str
    note: str
    header: Sequence[str]
    rows: Sequence[Sequence[Entry]]

    def html(self) -> Markup:
        return render("table.html", table=self)

    def csv(self) -> str:
        """Spreads and notes get columns of their own, so that figures stay numbers."""
        columns = []
        for name, *entries in zip(self.header, *self.rows, strict=True):
            for part, ending in CSV_PARTS.items():
                if any(cells := [getattr(entry, part) for entry in entries]):
                    columns.append([f"{name}{ending}", *map(_for_spreadsheet, cells)])
        return csv_text(zip(*columns, strict=True))

    def markdown(self) -> str:
        header, *rows = _aligned(self._lines(_for_markdown))
        rule = ["-" * max(2, len(name) - 1) + ":" for name in header]
        rule[0] = rule[0][::-1]
        lines = [f"| {' | '.join(line)} |" for line in (header, rule, *rows)]
        title, note = _for_markdown(self.title), _for_markdown(self.note)
        return "\n".join([f"**{title}**", "", *lines, "", note, ""])

    def latex(self) -> str:
        """`table` environments that fit the line, and need the packages booktabs and graphicx."""
        header, *rows = self._lines(_for_latex)
        lines = _aligned([[_stacked(name) for name in header], *rows])
        parts = math.ceil((len(header) - 1) / MOST_LATEX_COLUMNS)
        width = math.ceil((len(header) - 1) / parts)
        caption = rf"\caption{{{_for_latex(f'{self.title}. {self.note}')}}}\label{{{self.name}}}"
        tables = []
        for first in range(1, len(header), width):
            tables.append(_float(caption, [[row[0], *row[first : first + width]] for row in lines]))
            caption = rf"\caption{{{_for_latex(self.title)} (continued).}}"
        return "\n".join(tables)

    def text(self) -> str:
        return "".join("  ".join(line) + "\n" for line in _aligned(self._lines(str)))

    def _lines(self, escape: Callable[[str], str]) -> list[list[str]]:
        lines: Iterable[Sequence[object]] = (self.header, *self.rows)
        return [[escape(" ".join(str(cell).split())) for cell in line] for line in lines]


def _aligned(lines: Sequence[Sequence[str]]) -> list[list[str]]:
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return [[name.ljust(first), *map(str.rjust, rest, widths)] for name, *rest in lines]


def _for_spreadsheet(text: str) -> str | float:
    if re.fullmatch(r"-?\d+\.\d+", text):
        return float(text)
    return "" if text == MISSING else text


def _for_markdown(text: str) -> str:
    return MARKDOWN_SPECIALS.sub(r"\\\g<0>", text)


def _for_latex(text: str) -> str:
    return MINUS.sub("$-$", text.translate(str.maketrans(LATEX)))


def _stacked(name: str) -> str:
    """A column's name with each of its options on a line of its own."""
    lines = BEFORE_OPTION.split(name)
    return r"\shortstack[r]{" + r"\\".join(lines) + "}" if len(lines) > 1 else name


def _float(caption: str, lines: Sequence[Sequence[str]]) -> str:
    header, *rows = (" & ".join(line) + r" \\" for line in lines)
    text = [
        *(r"\begin{table}", r"\centering", caption),
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(lines[0]) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(text) + "\n"
