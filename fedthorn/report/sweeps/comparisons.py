"""The tables of one group of a sweep: its ranking, and a defence × attack table for each score."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fedthorn.catalog import ORACLE
from fedthorn.core.estimates import Estimate
from fedthorn.report.drawing.pages import MISSING, duration, plural
from fedthorn.report.drawing.tables import Entry, Table
from fedthorn.report.sweeps import backdoors, published
from fedthorn.runs import sweep_figures
from fedthorn.runs.sweep_figures import Contest, Group
from fedthorn.runs.sweep_folder import SweepFolder

RUINOUS_LOSS = 0.3
"""A loss of accuracy this large gets the deepest shade."""


@dataclass(frozen=True)
class Score:
    """A key of a run's summary, and how to show it."""

    key: str
    name: str
    title: str
    note: str
    best: float | None = None
    """The ideal value. None for an accuracy, which is shaded against the best in its column."""


ACCURACY = Score(sweep_figures.ACCURACY, "accuracy", "Accuracy", "over the last ten rounds")
SCORES = (
    ACCURACY,
    Score(
        "balanced_accuracy", "balanced", "Balanced accuracy", "as a mean of the classes' recalls"
    ),
    Score("worst_recall", "worst-recall", "Worst class's recall", "over the last ten rounds"),
    Score("relative_error", "error", "Relative error", "of the error of predicting the mean", 0),
    Score("backdoor_success", "backdoor", "Backdoor success", "of inputs with the trigger", 0),
    Score("tpr", "tpr", "Attackers flagged (TPR)", "of the attackers' updates", 1),
    Score("fpr", "fpr", "Honest clients flagged (FPR)", "of the honest updates", 0),
)


class Comparison:
    """Lays out one group's figures. Given the sweep's folder, it sets the paper's beside them."""

    def __init__(self, group: Group, folder: SweepFolder | None = None) -> None:
        self.group = group
        self.label = describe(group.where)
        self.standings = group.standings
        self._contests = {(each.defense, each.attack): each for each in group.contests}
        self._paper: dict[tuple[str, str], Mapping[str, str]] = {}
        self._paper_note = ""
        if folder:
            self._find_published(folder)

    def tables(self) -> list[Table]:
        """The ranking if there is one, then each score that any run has."""
        accuracy, *others = (self._score_table(score) for score in SCORES)
        against_backdoors = backdoors.tables(self.group, self.label)
        tables = [self._ranking(), *against_backdoors, self._loss_table(), accuracy, *others]
        return [table for table in tables if table.rows]

    def _ranking(self) -> Table:
        seeds = self.group.whole_seeds
        header = ["Defence", "Worst loss", "Worst attack", "Clean cost", "Clean FPR", "FPR", "TPR"]
        rows = []
        for place, standing in enumerate(self.standings, 1):
            missing = standing.runs_missing
            name = Entry(f"{place}. {standing.defense}")
            if missing:
                name = Entry(standing.defense, note=f"{plural(missing, 'run')} missing")
            seconds = standing.seconds_per_round
            rates = (standing.clean_fpr, standing.fpr, standing.tpr)
            rows.append(
                [
                    name,
                    _loss(standing.worst_loss, seeds),
                    Entry(standing.worst_attack),
                    _loss(standing.clean_cost, seeds),
                    *(Entry(_points(rate.mean) + "%") if rate else Entry() for rate in rates),
                    Entry(duration(seconds.mean) if seconds else MISSING),
                ]
            )
        note = (
            "Points of accuracy lost against the oracle, which leaves out exactly the attackers, "
            f"under the untargeted attack that hurts most: {_over(seeds, 'paired', '95% interval')}"
            ". Clean cost is the loss against FedAvg with no attack. FPR, TPR and the defence's "
            "time per round are means over the untargeted attacks."
        )
        return Table("ranking", self._title("Ranking by worst case"), note, [*header, "Time"], rows)

    def _loss_table(self) -> Table:
        seeds = self.group.whole_seeds
        entries = {
            key: replace(_loss(contest.loss, seeds), link=_link(contest))
            for key, contest in self._contests.items()
            if contest.loss and contest.defense != ORACLE
        }
        note = f"Points of accuracy: {_over(seeds, 'paired', '95% interval')}."
        return self._grid("loss", "Loss against the oracle", note, entries)

    def _score_table(self, score: Score) -> Table:
        seeds = self.group.seeds
        found = {key: contest.scores.get(score.key) for key, contest in self._contests.items()}
        best = {
            attack: max(each.mean for key, each in found.items() if each and key[1] == attack)
            for attack in {attack for (_, attack), each in found.items() if each}
        }
        entries = {}
        for key, contest in self._contests.items():
            if value := found[key]:
                gap = best[contest.attack] - value.mean
                harm = _shade(gap) if score.best is None else min(abs(value.mean - score.best), 1)
                paper = self._paper.get(key, {}).get(score.key)
                collapses = f"{contest.collapsed} collapsed" if contest.collapsed else ""
                notes = [paper and f"paper {paper}", _short_of(value, seeds), collapses]
                note = "; ".join(filter(None, notes))
                text, spread = _points(value.mean), _points(value.deviation)
                entries[key] = Entry(text, spread, harm, note, _link(contest))
            elif score is ACCURACY and contest.failed:
                entries[key] = Entry("failed")
        note = f"Percent {score.note}: {_over(seeds, '', 'standard deviation')}."
        if any(score.key in figures for figures in self._paper.values()):
            note += self._paper_note
        return self._grid(score.name, score.title, note, entries)

    def _grid(
        self, name: str, title: str, note: str, entries: Mapping[tuple[str, str], Entry]
    ) -> Table:
        """A row for each defence and a column for each attack that has an entry."""
        defenses, attacks = ({key[part] for key in entries} for part in (0, 1))
        ranked = [each.defense for each in self.standings] + [d for d, _ in self._contests]
        columns = [each for each in dict.fromkeys(a for _, a in self._contests) if each in attacks]
        rows = [
            [Entry(defense), *(entries.get((defense, attack), Entry()) for attack in columns)]
            for defense in dict.fromkeys([ORACLE, *ranked])
            if defense in defenses
        ]
        return Table(name, self._title(title), note, ["Defence", *columns], rows)

    def _find_published(self, folder: SweepFolder) -> None:
        for key, contest in self._contests.items():
            settings = folder.run(contest.run).settings if contest.run else {}
            if figures := published.published(settings):
                self._paper[key] = figures
                self._paper_note = (
                    f" The paper's figures ({published.CITATION}) are for "
                    f"{published.MODELS[settings['task']]}; ours are for {settings['model']} "
                    f"after {plural(settings['rounds'], 'round')}."
                )

    def _title(self, title: str) -> str:
        return f"{title}, {self.label}" if self.label else title


def describe(where: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {'default' if at is None else at}" for name, at in where.items())


def _loss(loss: Estimate | None, seeds: int) -> Entry:
    if loss is None:
        return Entry()
    text, spread = _points(loss.mean), _points(loss.interval)
    return Entry(text, spread, _shade(loss.mean), _short_of(loss, seeds))


def _points(share: float | None) -> str:
    return "" if share is None else f"{100 * share:z.1f}"


def _shade(loss: float) -> float:
    """A square root, so that a loss of one or two points shows beside a collapse."""
    return min(max(loss, 0.0) / RUINOUS_LOSS, 1.0) ** 0.5


def _over(seeds: int, kind: str, spread: str) -> str:
    if seeds == 1:
        return "one seed"
    return f"mean ± {spread} over {plural(seeds, f'{kind} seed'.strip())}"


def _short_of(value: Estimate, seeds: int) -> str:
    return f"{value.count} of {seeds} seeds" if value.count < seeds else ""


def _link(contest: Contest) -> str:
    return f"runs/{contest.run}/report.html" if contest.run else ""
