"""Thesis §4.6: a peer trains a model of its own on the rows that it has recovered."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier

from fedthorn.core.seeds import stream
from fedthorn.experiments.studies.cases import ADULT, ATTACKERS, Case, CaseRun, Study
from fedthorn.experiments.studies.metrics import Confusion, rates
from fedthorn.experiments.studies.ring import BATCH, go_round, others_turns
from fedthorn.tables import Table

PEERS, BATCHES_PER_TURN = 4, 2
QUICK_ROUNDS, FULL_ROUNDS = 5, 220
"""The full form recovers 21,120 rows, about as many as the thesis trains on."""
TABLE_4_6 = {
    "true rows": Confusion(885, 401, 229, 3756),
    "recovered rows": Confusion(1, 1285, 9, 3976),
}
THESIS_CELLS = 58.0
BINS = 6


def play(case_run: CaseRun) -> None:
    model, rounds = case_run.network(), []
    for round in range(FULL_ROUNDS if case_run.settings.full else QUICK_ROUNDS):
        rounds.append(case_run.attack(model, round))
        go_round(case_run, model, range(round, round + 1))
    true = _joined([next(iter(trials.values())).batch for trials in rounds])
    sources = {"true rows": true}
    for name in ATTACKERS:
        found = [trials[name].found for trials in rounds if trials[name].score]
        if found:
            sources[name] = _joined(
                [Table(each.table, each.labels, schema=true.encoder) for each in found]
            )
    sources["no information"] = _guessed(case_run, true)
    for name, rows in sources.items():
        trees = HistGradientBoostingClassifier(random_state=case_run.seed)
        trees.fit(rows.inputs.numpy(), rows.labels)
        case_run.grade(name, trees.predict(case_run.test_rows.inputs.numpy()))
        _record_distributions(case_run, name, rows)


def _joined(parts: list[Table]) -> Table:
    features = pd.concat([part.features for part in parts], ignore_index=True)
    return Table(features, np.concatenate([part.labels for part in parts]), schema=parts[0].encoder)


def _guessed(case_run: CaseRun, true: Table) -> Table:
    """The control: the true labels, beside cells drawn from their columns at random."""
    random = stream(case_run.seed, "guess")
    drawn = {
        name: column.sample(len(true), replace=True, random_state=random, ignore_index=True)
        for name, column in case_run.rows.features.items()
    }
    return Table(pd.DataFrame(drawn), true.labels, schema=true.encoder)


def _record_distributions(case_run: CaseRun, source: str, rows: Table) -> None:
    for name, column in rows.features.items():
        binned = _binned(column, case_run.rows.features[name])
        for label, values in binned.groupby(rows.labels):
            for value, share in values.value_counts(normalize=True, sort=False).items():
                place = {"source": source, "column": name, "label": label, "value": value}
                case_run.record("distributions", **place, share=share)


def _binned(column: pd.Series, whole: pd.Series) -> pd.Series:
    """The column in a few ranges, or as its commonest values, which depend only on `whole`."""
    if whole.dtype.kind in "iuf":
        tops = np.unique(whole.quantile(np.arange(1, BINS) / BINS, interpolation="lower"))
        names = [*(f"≤ {top:g}" for top in tops), f"> {tops[-1]:g}"]
        return pd.cut(column, [-np.inf, *tops, np.inf], labels=names)
    common = whole.astype(str).value_counts().index
    names = [*common] if len(common) <= BINS else [*common[: BINS - 1], "other"]
    text = column.astype(str)
    return text.where(text.isin(names), "other").astype(pd.CategoricalDtype(names))


def cases(full: bool) -> list[Case]:
    rows = (PEERS - 1) * BATCHES_PER_TURN * BATCH
    training, thesis = others_turns(PEERS, BATCH), {ADULT: THESIS_CELLS}
    return [Case(f"{rows} rows a round", PEERS, rows, training, thesis=thesis, play=play)]


STUDY = Study(
    question="Can a model trained on recovered rows stand in for one trained on the real ones?",
    method=(
        "Four peers in a ring each take two SGD steps on 16 rows. One attacks the others in every "
        f"round ({QUICK_ROUNDS} rounds, or {FULL_ROUNDS} in the full form). Boosted trees are then "
        "fitted to the true rows, to each attacker's rows, and to random cells, and tested on "
        "rows that no peer used."
    ),
    x_label="peers",
    cases=cases,
    thesis_models={ADULT: [{"model": name, **rates(counts)} for name, counts in TABLE_4_6.items()]},
)
