"""Thesis §4.5: peers train in turn, and one attacks the change since its own last turn."""

from dataclasses import replace

from torch import nn

from fedthorn.core.seeds import stream
from fedthorn.experiments import tabular
from fedthorn.experiments.studies.cases import ADULT, Case, CaseRun, Study
from fedthorn.leakage import Training

FIGURE_4_5 = {2: 93.2, 4: 80.9, 8: 75.4, 16: 76.2}
"""By peers, on Adult: the mean of rounds 2 to 15."""
THESIS_ACCURACY = {2: 0.53, 4: 0.75, 8: 0.75, 16: 0.66}
ROUNDS = 15
BATCH = 16


def others_turns(peers: int, batch_size: int) -> Training:
    """What a peer sees between two of its own turns."""
    return Training(sends="weights", batch_size=batch_size, clients=peers - 1, topology="ring")


def go_round(case_run: CaseRun, model: nn.Module, rounds: range) -> None:
    """Train with every peer, the attacker included."""
    others = case_run.case.training
    everyone = replace(others, clients=others.clients + 1)
    rows = case_run.case.rows // others.clients * everyone.clients
    tabular.train(model, case_run.rows, everyone, rows, rounds, case_run.seed)


def play(case_run: CaseRun) -> None:
    model = case_run.network()
    attacked = int(stream(case_run.seed, "round").integers(1, ROUNDS))
    go_round(case_run, model, range(attacked))
    case_run.attack(model)
    go_round(case_run, model, range(attacked, ROUNDS))
    case_run.grade_network(f"{case_run.case.x} peers, {case_run.case.setting}", model)


def cases(full: bool) -> list[Case]:
    """The thesis's code shares one batch among the peers; its text gives each of them one."""
    return [
        Case(
            f"{BATCH} rows {'in all' if shared else 'each'}",
            x=peers,
            rows=each * (peers - 1),
            training=others_turns(peers, each),
            thesis={ADULT: published} if shared else {},
            play=play,
        )
        for shared in (True, False)
        for peers, published in FIGURE_4_5.items()
        for each in [BATCH // peers if shared else BATCH]
    ]


STUDY = Study(
    question="Does passing a model round a ring of peers protect their rows?",
    method=(
        "Each peer takes one SGD step at 0.01 and passes the weights on. In a random one of rounds "
        "2 to 15, one peer attacks the change that all the others made. Models are tested after "
        "round 15."
    ),
    x_label="peers",
    cases=cases,
    thesis_models={
        ADULT: [
            {"model": f"{peers} peers, {BATCH} rows in all", "accuracy": accuracy}
            for peers, accuracy in THESIS_ACCURACY.items()
        ]
    },
)
