"""Three of an audit's four questions: who is a member, a hidden column, and rare categories."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.experiments.auditing import verdict
from fedthorn.experiments.auditing.questions.imputation import Imputed, impute
from fedthorn.experiments.auditing.scenarios.base import Scenario
from fedthorn.leakage.inference import rates
from fedthorn.leakage.inference.attributes import HiddenColumn, infer_values
from fedthorn.leakage.inference.fedmia import fedmia_scores
from fedthorn.leakage.inference.gradients import Candidates
from fedthorn.leakage.inference.membership import membership_scores
from fedthorn.leakage.inference.rare import held_labels, held_levels
from fedthorn.leakage.inference.transcript import Transcript
from fedthorn.tables import Table
from fedthorn.tables.columns import CategoricalColumn
from fedthorn.tables.encodings import Floats

Answer = dict[str, Any]

MOST_MEMBERS, MOST_NON_MEMBERS = 20_000, 2000
FEW_COLUMNS, PEOPLE, PEOPLE_FOR_FEW = 4, 256, 512
"""The people whose columns are inferred: more if there are few columns."""
PUBLIC_ROWS = 1000
RARE_SHARE, RARE_COUNT = 0.01, 3
"""A level is rare below this share, or if a site is expected to hold fewer rows with it."""
NO_SIGNAL = "The model has no dense layer with a finite, non-zero update for the attack to read."
NO_WEIGHTS = "The attack needs weights of its own for each level: one-hot inputs or embeddings."
TOO_FEW = "The attack on rare values was never wrong, but they are too few to rule out luck."


def membership(scenario: Scenario, baselines: bool) -> Answer:
    """Is a person in the site's table? `baselines` adds FedMIA, and a server with fewer members."""
    site, control, *_ = scenario.transcripts
    members = _first_persons(scenario.cohorts.members, MOST_MEMBERS)
    others = _first_persons(scenario.cohorts.held_out, MOST_NON_MEMBERS)

    def attack(transcript: Transcript, known: Table) -> tuple[Floats, Floats] | None:
        scores = membership_scores(scenario.network, transcript, _joined(scenario, known, others))
        return _by_person(scores, known, others)

    if (found := attack(site, members)) is None:
        return verdict.unanswered(NO_SIGNAL)
    rate = rates.membership_rate(*found, _true_positives(attack(control, members)) or 0.0)
    auc, luck = rates.area_under_curve(*found)
    answer = verdict.judge_membership(rate, auc, luck) | {"non_members": len(found[1])}
    if baselines:
        rows = _joined(scenario, members, others)
        published = fedmia_scores(scenario.network, site, scenario.peers, rows)
        answer["fedmia"] = _true_positives(_by_person(published, members, others))
        answer["quarter"] = _true_positives(
            attack(site, _first_persons(members, len(members) // 4))
        )
    return answer


def attribute(scenario: Scenario, names: Sequence[str]) -> Answer:
    """Can a known member's column be inferred better than by imputation? The worst column's."""
    cohorts = scenario.cohorts
    people = _people(cohorts.members, PEOPLE if len(names) > FEW_COLUMNS else PEOPLE_FOR_FEW)
    imputed = [impute(name, people, cohorts.public) for name in names]
    answers = infer_values(
        scenario.network,
        scenario.transcripts[0],
        scenario.candidates(people),
        [_hidden(scenario, each) for each in imputed],
        scenario.candidates(cohorts.public).take(slice(PUBLIC_ROWS)),
    )
    if answers is None:
        return verdict.unanswered(NO_SIGNAL)
    columns = []
    for name, each, values in zip(names, imputed, answers, strict=True):
        right, guessed = values.cpu().numpy() == each.truth, each.prior.argmax(1) == each.truth
        judged = verdict.judge_rate(rates.paired_rate(right, guessed), tests=len(names))
        columns.append({"column": name, **judged})
    columns.sort(key=lambda c: (verdict.rank(c), c["share"] - c["control"]), reverse=True)
    return columns[0] | {"columns": columns}


def rare(scenario: Scenario) -> Answer:
    """Which rare levels and labels does a site hold? Asked of each site whose rows are known."""
    cohorts, transcripts = scenario.cohorts, scenario.transcripts
    sites = (cohorts.members, *cohorts.others)[: len(transcripts)]
    shares = _level_shares(scenario)
    chosen = (shares > 0) & (shares < max(RARE_SHARE, RARE_COUNT / len(cohorts.members)))
    if not chosen.any():
        return verdict.unanswered(
            "The table has no rare category or label.", verdict.NOT_APPLICABLE
        )
    guesses = np.stack([_guess_held(scenario, transcript) for transcript in transcripts])
    tested = chosen & (guesses[0] >= 0)
    if not tested.any():
        return verdict.unanswered(NO_WEIGHTS)
    truth = np.stack([_level_counts(site) > 0 for site in sites])
    likely = np.stack([(1 - shares) ** len(site) < 0.5 for site in sites])
    own, swapped = guesses[: len(sites)] > 0, np.roll(guesses, -1, axis=0)[: len(sites)] > 0
    if transcripts[0].noise:
        # Noise can hide a level, so finding no trace of it is no reason to doubt a likely one.
        own, swapped = own | likely, swapped | likely
    right = ((guess == truth)[:, tested].ravel() for guess in (own, likely, swapped))
    answer = verdict.judge_rate(rates.paired_rate(*right))
    labels = int(tested[len(tested) - len(cohorts.members.classes) :].sum())
    if not verdict.leaks(answer) and (chosen & ~tested)[: _levels(cohorts.members)].any():
        return verdict.unanswered(NO_WEIGHTS)
    if not (verdict.leaks(answer) or transcripts[0].noise) and answer["share"] == 1:
        answer |= {"verdict": verdict.INCONCLUSIVE, "reason": TOO_FEW}
    return answer | {"levels": int(tested.sum()) - labels, "labels": labels, "sites": len(sites)}


def _first_persons(rows: Table, count: int) -> Table:
    """About `count` rows from the start, which were drawn at random, with no person split."""
    if count >= len(rows):
        return rows
    if rows.persons is None:
        return rows.take(slice(max(1, count)))
    return rows.take(np.flatnonzero(np.isin(rows.persons, rows.persons[: max(1, count)])))


@lru_cache(maxsize=2)
def _people(members: Table, count: int) -> Table:
    """One row each of at most `count` persons."""
    if members.persons is None:
        return members.take(slice(count))
    return members.take(np.sort(np.unique(members.persons, return_index=True)[1])[:count])


def _joined(scenario: Scenario, *tables: Table) -> Candidates:
    return Candidates(*map(torch.cat, zip(*map(scenario.candidates, tables), strict=True)))


def _by_person(
    scores: Tensor | None, members: Table, others: Table
) -> tuple[Floats, Floats] | None:
    """The members' scores and the others'. A person's is the sum of their k rows' over √k."""
    if scores is None:
        return None

    def summed(values: Floats, rows: Table) -> Floats:
        if rows.persons is None:
            return values
        _, person, counts = np.unique(rows.persons, return_inverse=True, return_counts=True)
        return np.bincount(person, values) / np.sqrt(counts)

    inside, outside = np.split(scores.double().cpu().numpy(), [len(members)])
    return summed(inside, members), summed(outside, others)


def _true_positives(scores: tuple[Floats, Floats] | None) -> float | None:
    return None if scores is None else rates.true_positive_rate(*scores)


def _hidden(scenario: Scenario, imputed: Imputed) -> HiddenColumn:
    network, place = scenario.network, imputed.place
    codes = torch.as_tensor(imputed.codes).to(network.targets).reshape(len(imputed.codes), -1)
    if place is None:
        place = slice(scenario.encoder.width, None)
        codes = network.targets_of(network.classes(imputed.codes, len(codes)))
    return HiddenColumn(place, codes, torch.as_tensor(imputed.prior, device=codes.device))


def _categories(rows: Table) -> dict[int, CategoricalColumn]:
    columns = enumerate(rows.encoder.columns)
    return {number: column for number, column in columns if isinstance(column, CategoricalColumn)}


def _levels(rows: Table) -> int:
    return sum(len(column.levels) for column in _categories(rows).values())


def _level_counts(rows: Table) -> NDArray[np.int64]:
    """How many rows have each level of each category, and then each class."""
    counts = [
        np.bincount(column.cells(rows.features[column.name]), minlength=len(column.levels))
        for column in _categories(rows).values()
    ]
    classes = np.bincount(rows.labels, minlength=len(rows.classes))[: len(rows.classes)]
    return np.concatenate([*counts, classes])


def _level_shares(scenario: Scenario) -> Floats:
    """What the server knows of each level and class: its share in the schema or in public rows."""
    public = scenario.cohorts.public
    counts = _level_counts(public)[_levels(public) :] + 0.5
    return np.concatenate([*(c.shares for c in _categories(public).values()), counts / len(public)])


def _guess_held(scenario: Scenario, transcript: Transcript) -> NDArray[np.int64]:
    """For each level and class: 1 if held, 0 if not, and −1 where the attack does not apply."""
    public, network = scenario.cohorts.public, scenario.network
    probe = scenario.candidates(public).inputs[:PUBLIC_ROWS]
    levels = held_levels(network, transcript, public.encoder, probe)
    found = [(levels.get(number), len(c.levels)) for number, c in _categories(public).items()]
    if public.classes:
        found.append((held_labels(network, transcript, probe), len(public.classes)))
    return np.concatenate(
        [
            np.full(size, -1) if held is None or len(held) != size else held.long().numpy()
            for held, size in found
        ]
    )
