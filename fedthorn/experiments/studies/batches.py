"""Thesis §4.3: a client trains on several batches and sends the mean of their gradients."""

from fedthorn.experiments.studies.cases import ADULT, Case, CaseRun, Study
from fedthorn.experiments.studies.membership import infer_membership
from fedthorn.leakage import Training

BATCH_COUNTS = (1, 8, 16, 64)
FIGURE_4_3 = {
    1: (72.5, 65.4, 61.1, 52.3),
    5: (67.5, 58.1, 53.9, 46.6),
    10: (64.9, 51.3, 48.4, 45.5),
}
"""By epochs, on Adult. The line for one epoch is also figure 4.2."""
THESIS_ROWS, QUICK_ROWS = 1024, 256
FEW_ROWS = 64
"""A size at which one batch leaks in full, so that a defence has something to show."""


def _attack_rows_and_membership(run: CaseRun) -> None:
    model = run.network()
    run.attack(model)
    infer_membership(run, model)


def line(rows: int, epochs: int) -> list[Case]:
    """A case for each number of batches."""
    return [
        Case(
            f"{rows:,} rows, {epochs} epoch{'s' * (epochs > 1)}",
            x=count,
            rows=rows,
            training=Training(
                batch_size=rows // count,
                local_epochs=epochs,
                local_optimizer="adam",
                learning_rate=0.001,
            ),
            thesis={ADULT: published},
            play=_attack_rows_and_membership,
        )
        for count, published in zip(BATCH_COUNTS, FIGURE_4_3[epochs], strict=True)
    ]


def cases(full: bool) -> list[Case]:
    return line(FEW_ROWS, epochs=1) + line(THESIS_ROWS if full else QUICK_ROWS, epochs=1)


STUDY = Study(
    question="Does splitting a client's rows into more batches protect them?",
    method=(
        "A client steps through its rows with Adam at 0.001, from an untrained network, and sends "
        "the mean of the steps' gradients. The thesis's figures are for 1,024 rows."
    ),
    x_label="batches",
    cases=cases,
)
