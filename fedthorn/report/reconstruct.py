"""The report on a recording: which updates gave up their rows, and the rows themselves."""

from fedthorn.report.drawing.pages import render
from fedthorn.runs.folder import FORMULA_STARTS, OutputFolder, number

MOST_ROWS_SHOWN = 500
OUR_COLUMNS = 4
"""The first columns of rows.csv, which say where a row is from and how sure it is."""


def page(folder: OutputFolder) -> str:
    rows = folder.rows("rows")
    columns = list(rows[0])[OUR_COLUMNS:] if rows else []
    surest = sorted(rows, key=lambda row: row["certified"], reverse=True)[:MOST_ROWS_SHOWN]
    return render(
        "reconstruct.html",
        folder=folder,
        summary=folder.summary,
        updates=[{**row, "mismatch": number(row["mismatch"])} for row in folder.rows("updates")],
        columns=[_unguarded(name) for name in columns],
        rows=[(row, [_unguarded(row[name]) for name in columns]) for row in surest],
        total_rows=len(rows),
    )


def _unguarded(cell: str) -> str:
    """Without the apostrophe that stops a spreadsheet from running the cell."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(FORMULA_STARTS) else cell
