"""Thesis §4.1 and §4.2: one-hot against binary encoding, for leakage and for accuracy."""

from fedthorn.experiments import tabular
from fedthorn.experiments.studies.cases import ADULT, LAW, Case, CaseRun, Study
from fedthorn.leakage import Training

BATCH_SIZES = (4, 8, 16, 32, 64, 128)
FIGURE_4_1: dict[str, dict[str, tuple[float, ...]]] = {
    "one-hot": {ADULT: (100, 100, 91.5, 81.5, 75.4, 73.5), LAW: (100, 100, 95.5, 87.5, 79.5, 78.9)},
    "binary": {
        ADULT: (54.6, 48.2, 42.9, 43.3, 50.1, 50.7),
        LAW: (39.3, 46.4, 47.3, 52.2, 55.1, 55.6),
    },
}
TABLE_4_5 = {
    ADULT: {"one-hot": (108, 0.8592), "binary": (36, 0.8635)},
    LAW: {"one-hot": (39, 0.8809), "binary": (17, 0.8796)},
}
FUTURE_WORK = ("ordinal", "target")
ONE_EPOCH = Training(
    sends="weights", batch_size=500, shuffle=True, local_optimizer="adam", learning_rate=0.01
)


def cases(full: bool) -> list[Case]:
    attacked = [*FIGURE_4_1, *(FUTURE_WORK if full else ())]
    leakage = [
        Case(
            f"{name} encoding",
            x=size,
            rows=size,
            encoding=name,
            thesis={table: figures[place] for table, figures in FIGURE_4_1.get(name, {}).items()},
        )
        for name in attacked
        for place, size in enumerate(BATCH_SIZES)
    ]
    trained = [*FIGURE_4_1, *FUTURE_WORK]
    return leakage + [Case(name, training=ONE_EPOCH, encoding=name, play=train) for name in trained]


def train(case_run: CaseRun) -> None:
    model = case_run.network()
    tabular.train(model, case_run.rows, ONE_EPOCH, len(case_run.rows), range(1), case_run.seed)
    case_run.grade_network(f"{case_run.case.encoding} encoding", model)


STUDY = Study(
    question="Does binary encoding protect a table, and what does it cost in accuracy?",
    method=(
        "A client sends one gradient of an untrained network. For accuracy, the same network is "
        "trained for one epoch in batches of 500 with Adam at 0.01. The thesis's accuracies come "
        "from a random forest."
    ),
    x_label="rows in the batch",
    cases=cases,
    thesis_models={
        table: [
            {"model": f"{name} encoding", "inputs": inputs, "accuracy": accuracy}
            for name, (inputs, accuracy) in models.items()
        ]
        for table, models in TABLE_4_5.items()
    },
)
