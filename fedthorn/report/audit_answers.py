"""An audit's verdict and its four answers in plain words, for its page and for the terminal."""

from collections.abc import Callable
from dataclasses import dataclass

from fedthorn.report.drawing.pages import interval, percent, plural
from fedthorn.runs.folder import Row

LEAKED = ("exposed", "partly-exposed")


@dataclass(frozen=True)
class Wording:
    short: str
    tone: str
    answer: str
    headline: str = ""


VERDICTS = {
    "exposed": Wording("Exposed", "bad", "Yes"),
    "partly-exposed": Wording("Partly exposed", "warn", "In part"),
    "attack-failed": Wording(
        "These attacks failed",
        "",
        "Not by this attack",
        "These attacks failed, but nothing guarantees that others would",
    ),
    "guaranteed": Wording(
        "Guarantee",
        "good",
        "Not by this attack",
        "The attacks failed, and DP-SGD limits what any other could learn",
    ),
    "inconclusive": Wording(
        "Inconclusive", "warn", "Inconclusive", "Inconclusive: this audit is no sign of privacy"
    ),
    "not-applicable": Wording("Nothing to ask", "", "Nothing to ask"),
    "not-tried": Wording("Not tried", "", "Not asked"),
}


@dataclass(frozen=True)
class Question:
    """`deed` ends the sentence "The server could ...". `detail` words an answer's figures."""

    short: str
    text: str
    deed: str
    detail: Callable[[Row], str]


def _interval(answer: Row) -> str:
    return "" if answer["low"] is None else f" ({interval(answer['low'], answer['high'])})"


def _rows(answer: Row) -> str:
    if answer.get("combined_rounds"):
        source = f"the mean of {plural(answer['combined_rounds'], 'round')}"
    else:
        rows = plural(answer["read_rows"], "record")
        trained = answer.get("trained_rounds")
        source = f"one update of {rows}" + (f" after {plural(trained, 'round')}" if trained else "")
    margin = answer["excess_interval"]
    text = (
        f"From {source}: {percent(answer['share'])}{_interval(answer)} of whole records, where "
        f"guessing gets {percent(answer['control'])}; and {percent(answer['cell_accuracy'])}"
        f"{'' if margin is None else f' (± {100 * margin:.1f})'} of single values, against "
        f"{percent(answer['control_accuracy'])}."
    )
    if answer["verdict"] == "partly-exposed" and answer.get("leaking_column"):
        text += f" “{answer['leaking_column']}” leaks most, and these averages understate it."
    if answer.get("combined_excess") is not None and not answer["combined_rounds"]:
        text += " Combining rounds gave no more."
    return text


def _membership(answer: Row) -> str:
    faint = answer["verdict"] == "partly-exposed" and answer["stand_out"]
    return (
        f"It finds {percent(answer['share'])}{_interval(answer)} of the site's people, while "
        f"wrongly naming 1 in 100 others. The control finds {percent(answer['control'])}."
    ) + faint * f" It ranks a member above a stranger {percent(answer['auc'], 0)} of the time."


def _attribute(answer: Row) -> str:
    worst = (
        f", the worst of {len(answer['columns'])} columns," if len(answer["columns"]) > 1 else ""
    )
    return (
        f"It gets “{answer['column']}”{worst} right for {percent(answer['share'])}"
        f"{_interval(answer)}. Imputation alone gets {percent(answer['control'])}."
    )


def _rare(answer: Row) -> str:
    return (
        f"Asked about {plural(answer['levels'] + answer['labels'], 'value')} that a site may hold"
        f", it is right for {percent(answer['share'])}{_interval(answer)}. "
        f"Guessing gets {percent(answer['control'])}."
    )


QUESTIONS = {
    "rows": Question("Records read", "Can the server read records?", "read {}", _rows),
    "membership": Question(
        "Members found",
        "Can it tell that a person is in a site's table?",
        "tell who is in a site's table",
        _membership,
    ),
    "attribute": Question(
        "Column inferred",
        "Can it infer a sensitive column of a person it knows?",
        "infer a known person's data",
        _attribute,
    ),
    "rare": Question(
        "Rare values told",
        "Does it learn which rare categories and labels a site holds?",
        "tell which rare categories a site holds",
        _rare,
    ),
}


def answers(finding: Row) -> dict[str, Row]:
    """A finding's four answers. Audits up to version 0.1 asked the first question only."""
    if "questions" in finding:
        return finding["questions"]
    unasked = {"verdict": "not-tried", "share": None, "reason": "This audit predates the question."}
    rows = {"share": finding["exact_rows"], "low": None, "control": finding["control_rows"]}
    return dict.fromkeys(QUESTIONS, unasked) | {
        "rows": {**finding, **rows, "read_rows": finding["update_rows"]}
    }


def explanation(name: str, answer: Row) -> str:
    """The figures behind an answer, and anything that leaves it open."""
    parts = [QUESTIONS[name].detail(answer)] if answer["share"] is not None else []
    if count := answer.get("inconclusive_trials"):
        parts.append(f"{count} of {plural(answer['trials'], 'trial')} came out inconclusive.")
    return " ".join(filter(None, [*parts, answer["reason"]]))


def stated(summary: Row) -> list[Row]:
    """The findings on what the user stated."""
    return [each for each in summary["findings"] if each.get("stated", each["name"] == "stated")]


def headline(summary: Row) -> str:
    """The verdict on the stated training, in one sentence."""
    if summary["verdict"] not in LEAKED:
        return VERDICTS[summary["verdict"]].headline
    leaks = [
        (name, answer)
        for name in QUESTIONS
        for answer in (answers(finding)[name] for finding in stated(summary))
        if answer["verdict"] == summary["verdict"]
    ]
    share = max((answer["share"] for name, answer in leaks if name == "rows"), default=0)
    # Rounding must not turn nearly all into all.
    rounded = "100%" if share == 1 else f"{min(share, 0.99):.0%}"
    read = f"{rounded} of the records" if summary["verdict"] == "exposed" else "part of this data"
    deeds = list(dict.fromkeys(QUESTIONS[name].deed.format(read) for name, _ in leaks))
    partly = summary["verdict"] != "exposed" and leaks[0][0] != "rows"
    return f"The server could{', in part,' * partly} {' and '.join(deeds[:2])}"
