"""How a sweep's defences do against backdoors: tables of gains, and charts of success."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from markupsafe import Markup

from fedthorn.catalog import ORACLE
from fedthorn.core.estimates import Estimate
from fedthorn.report.drawing.axes import Axis
from fedthorn.report.drawing.charts import COLOURS, GREY, Series, line_chart
from fedthorn.report.drawing.pages import render
from fedthorn.report.drawing.tables import Entry, Table
from fedthorn.runs.sweep_figures import ACCURACY, Group

GAIN = (
    "A gain is the backdoor's success less that against the oracle, on the same trigger and seed, "
    "in points: mean ± standard deviation."
)


@dataclass(frozen=True)
class Summary:
    """One defence against all of a group's backdoors."""

    defense: str
    gains: dict[str, Estimate]
    accuracy: float
    worst_success: float

    @property
    def worst_attack(self) -> str:
        return max(self.gains, key=lambda attack: self.gains[attack].mean)


def tables(group: Group, label: str) -> list[Table]:
    """The ranking by worst gain, and every gain beside the oracle's success. None without one."""
    found = {each.defense: each for each in _summaries(group) if each.gains}
    if not (oracle := found.pop(ORACLE, None)):
        return []
    ranked = sorted(found.values(), key=lambda each: each.gains[each.worst_attack].mean)
    attacks, where = list(oracle.gains), f", {label}" if label else ""
    losses = {(each.defense, each.attack): each.loss for each in group.contests}
    successes = {
        each.attack: each.scores["backdoor_success"].mean
        for each in group.contests
        if each.defense == ORACLE and each.attack in attacks
    }

    def standing(each: Summary) -> list[Entry]:
        missing = len(attacks) - len(each.gains)
        lost = [loss.mean for attack in attacks if (loss := losses.get((each.defense, attack)))]
        return [
            Entry(each.defense, note=f"{missing} of the backdoors missing" if missing else ""),
            _entry(each.gains[each.worst_attack]),
            Entry(each.worst_attack),
            Entry(_points(max(lost))) if lost else Entry(),
        ]

    ranking = Table(
        "backdoor-ranking",
        f"Ranking by worst backdoor{where}",
        f"{GAIN} A defence can also stop a backdoor by not learning, which the loss shows.",
        ["Defence", "Worst gain", "Worst backdoor", "Worst loss of accuracy"],
        [standing(each) for each in ranked],
    )
    baseline = [Entry("oracle's success"), *(Entry(_points(successes[a])) for a in attacks)]
    rows = [[Entry(each.defense), *(_entry(each.gains.get(a)) for a in attacks)] for each in ranked]
    title, header = f"Backdoor success over the oracle's{where}", ["Defence", *attacks]
    return [ranking, Table("backdoor-gain", title, GAIN, header, [baseline, *rows])]


def against_accuracy(group: Group, label: str) -> Markup:
    """A dot for each defence, at its mean accuracy and the success of its worst backdoor."""
    summaries = list(_summaries(group))
    if len(summaries) < 2:
        return Markup()
    across = Axis.around((each.accuracy for each in summaries), percent=True)
    up = Axis.around((0, 1), percent=True)
    others = [each.defense for each in summaries if each.defense != ORACLE]
    colours = {defense: COLOURS[index % len(COLOURS)] for index, defense in enumerate(others)}
    dots = [
        {
            "name": each.defense,
            "colour": colours.get(each.defense, GREY),
            "dashed": each.defense == ORACLE,
            "path": "",
            "band": "",
            "dots": [
                (
                    across.place(each.accuracy),
                    up.place(each.worst_success),
                    f"success {each.worst_success:.1%} at an accuracy of {each.accuracy:.1%}",
                )
            ],
        }
        for each in summaries
    ]
    title = "Worst backdoor's success"
    return render("lines.html", title=title, note=label, lines=dots, x=across, y=up, by="accuracy")


def by_round(group: Group, label: str) -> Iterator[Markup]:
    """For each backdoor, a line of success for each defence."""
    for attack in dict.fromkeys(each.attack for each in group.backdoors):
        lines = [
            Series(
                each.defense,
                list(each.by_round),
                list(each.by_round.values()),
                reference=each.defense == ORACLE,
            )
            for each in group.backdoors
            if each.attack == attack
        ]
        yield line_chart(attack, lines, x_label="round", note=label, y_range=(0, 1))


def _summaries(group: Group) -> Iterator[Summary]:
    scores = {(each.defense, each.attack): each.scores for each in group.contests}
    for defense in dict.fromkeys(each.defense for each in group.backdoors):
        own = [each for each in group.backdoors if each.defense == defense]
        yield Summary(
            defense,
            gains={each.attack: each.gain for each in own if each.gain},
            accuracy=fmean(scores[defense, each.attack][ACCURACY].mean for each in own),
            worst_success=max(scores[defense, e.attack]["backdoor_success"].mean for e in own),
        )


def _entry(gain: Estimate | None) -> Entry:
    if gain is None:
        return Entry()
    return Entry(_points(gain.mean), _points(gain.deviation), min(max(gain.mean, 0), 1))


def _points(share: float | None) -> str:
    return "" if share is None else f"{100 * share:z.1f}"
