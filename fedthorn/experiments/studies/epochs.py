"""Thesis §4.4: as §4.3, with several passes over the batches."""

from fedthorn.experiments.studies.batches import FEW_ROWS, FIGURE_4_3, THESIS_ROWS, line
from fedthorn.experiments.studies.cases import Case, Study


def cases(full: bool) -> list[Case]:
    sizes = (FEW_ROWS, THESIS_ROWS) if full else (FEW_ROWS,)
    return [case for rows in sizes for epochs in FIGURE_4_3 for case in line(rows, epochs)]


STUDY = Study(
    question="Do more local epochs protect a client's rows?",
    method=(
        "A client makes 1, 5 or 10 passes over its batches with Adam at 0.001, from an untrained "
        "network, and sends the mean of the steps' gradients. "
        "The thesis's figures are for 1,024 rows."
    ),
    x_label="batches",
    cases=cases,
)
