"""Both halves of fedthorn on bundled data, with no download: `make demo`."""

import textwrap
from datetime import datetime
from pathlib import Path

from fedthorn.experiments import audit, run
from fedthorn.experiments.auditing import Watcher
from fedthorn.report.audit import VERDICTS, flags

ROUNDS = 100
DEFENSES = {"FedAvg": "fedavg", "FedRoLA": "fedrola-pcsi", "Thorn": "thorn", "Oracle": "oracle"}
FLAGGED = {"attackers flagged": "tpr", "honest flagged": "fpr"}
FOUND = {"patients read": "exact_rows", "members found": "membership_tpr", "accuracy": "accuracy"}
SHOWN_COLUMNS, SHOWN_ROWS = 3, 3


def say(text: str) -> None:
    print(f"\n{textwrap.fill(text, 88)}\n", flush=True)


def line(label: str, *cells: str | float | None) -> None:
    """One row of a table, in which a number is a share."""
    texts = [f"{cell:.0%}" if isinstance(cell, float) else cell or "-" for cell in cells]
    print(f"  {label:<20}" + "".join(f"{text:>18}" for text in texts), flush=True)


def contest(attack: str, figures: dict[str, str], out: Path) -> list[Path]:
    """Play each defence against an attack, and show these figures of its summary."""
    line("", *figures)
    reports = []
    for label, defense in DEFENSES.items():
        folder = run(defense=defense, attack=attack, rounds=ROUNDS, out=out / defense)
        line(label, *(folder.summary[name] for name in figures.values()))
        reports.append(folder.report)
    return reports


def poisoning(out: Path) -> list[Path]:
    say(
        "1. Poisoning. 128 clients learn to read digits, 32 in each round. A quarter of them "
        "collude, and send updates that point against the honest ones. The oracle is told who "
        "they are, and leaves them out."
    )
    return contest("ipm(epsilon=4)", {"accuracy": "accuracy", **FLAGGED}, out / "poisoning")


def backdoor(out: Path) -> list[Path]:
    say(
        "2. A backdoor. Now the colluders teach the model to read any digit with a small mark on "
        "it as the one that they chose. Thorn has suspects sit the round out, and flags one only "
        "on stronger evidence."
    )
    figures = {"accuracy": "accuracy", "backdoor works": "backdoor_success", **FLAGGED}
    return contest("badnets", figures, out / "backdoor")


class Findings(Watcher):
    def found(self, finding: dict) -> None:
        verdict = VERDICTS[finding["verdict"]].short.lower()
        line(finding["title"], *(finding[name] for name in FOUND.values()), verdict)


def leakage(out: Path) -> list[Path]:
    say(
        "3. Leakage. A hospital holds 64 patients of a public breast cancer table, and sends an "
        "update on 32 of them in each round. The server tries to read the patients out of one "
        "update, and to tell from all of them who is a member of the table."
    )
    line("", *FOUND, "verdict")
    training = {"site_rows": 64, "local_steps": 1, "rounds": 20}
    folder = audit(
        **training, trials=2, effort=0.5, show_values=True, watcher=Findings(), out=out / "audit"
    )
    summary = folder.summary

    say(
        f"Without its updates, the same attack finds {summary['membership_control_tpr']:.0%} of "
        "the members. Here are some of the patients, and what the server read from the "
        "unprotected update:"
    )
    columns = summary["examples"][:SHOWN_COLUMNS]
    line("", *(column["name"] for column in columns))
    for row in range(SHOWN_ROWS):
        for side in ("true", "recovered"):
            line(side, *(f"{float(column[side][row]):.4g}" for column in columns))
    if advice := summary["recommended"]:
        print(f"\nThe audit recommends {flags(advice['changes'])}.")
    return [folder.report]


def main() -> None:
    out = Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}-demo")
    reports = poisoning(out) + backdoor(out) + leakage(out)
    say("Open the reports in a browser:")
    for report in reports:
        print(f"  {report}")


if __name__ == "__main__":
    main()
