import base64
import gzip
import io
import json
import re

import pytest
from PIL import Image
from typer.testing import CliRunner

from fedthorn.cli import app
from fedthorn.errors import FedthornError
from fedthorn.federation.scoring import score_round, summarise
from fedthorn.report import draw
from fedthorn.report.clients import STATES
from fedthorn.runs.folder import OutputFolder
from fedthorn.settings.federation import RunSettings

HOSTILE = '</script><img src=x onerror="alert(1)">'


def client(round, number, *, malicious=0, flagged=0, dropped=0, reason=""):
    truth = {"round": round, "client": number, "malicious": malicious, "attacking": malicious}
    return {**truth, "weight": 0.25, "flagged": flagged, "dropped": dropped, "reason": reason}


def folder_of(path, rounds, status="completed", **extra):
    settings = RunSettings.of({"attack": "lie", "clients": 8, "malicious": 2, "rounds": 4})
    folder = OutputFolder.create(path, "run", {**settings.to_dict(), "model": HOSTILE})
    for number, clients in enumerate(rounds, 1):
        scores = {"round": number, "accuracy": 0.4 * min(number, 2), "backdoor_success": None}
        times = {"failure": "", "defense_seconds": 0.1, "seconds": 0.2}
        folder.append("clients", clients)
        folder.append("rounds", [{**scores, **score_round(clients), **times}])
    if status != "running":
        folder.write_summary({"status": status, **summarise(folder), **extra})
    return folder


TWO_ROUNDS = [
    [client(1, 0, malicious=1, flagged=1, reason=HOSTILE), client(1, 5)],
    [
        client(2, 0, malicious=1),
        client(2, 5, flagged=1, reason="too long"),
        client(2, 7, flagged=None, dropped=1, reason="not finite"),
    ],
]


def words(folder):
    return " ".join(draw(folder).read_text("utf-8").split())


def test_the_page_states_the_result_and_needs_no_other_file(tmp_path):
    page = words(folder_of(tmp_path, TWO_ROUNDS))
    assert "The model reached 80.0% accuracy" in page
    assert "flagged 50.0% of the attackers' updates and 50.0% of the honest ones" in page
    assert '<polyline points="0,60 100,20"' in page  # 40% then 80%, measured from the top
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}


def test_users_text_stays_text(tmp_path):
    page = words(folder_of(tmp_path, TWO_ROUNDS, "failed", cause=HOSTILE))
    assert "<img src=x" not in page
    assert "&lt;/script&gt;&lt;img src=x" in page


def test_the_map_has_each_decision_and_its_reason(tmp_path):
    page = words(folder_of(tmp_path, TWO_ROUNDS))
    png = base64.b64decode(re.search(r'base64,([^"]+)', page)[1])
    image = Image.open(io.BytesIO(png)).convert("RGBA")
    expected = [
        *("attacker, flagged", "attacker, accepted"),
        *("honest, accepted", "honest, flagged"),
        *("not sampled", "reply dropped"),
    ]
    assert image.size == (2, 3)
    assert image.tobytes().hex() == "".join(STATES[state][1:] for state in expected)
    packed = base64.b64decode(re.search(r'data-reasons="([^"]+)', page)[1])
    reasons = json.loads(gzip.decompress(packed))
    assert reasons == [{"1": HOSTILE}, {"2": "too long"}, {"2": "not finite"}]


@pytest.mark.parametrize("rounds", [[], TWO_ROUNDS[:1], TWO_ROUNDS])
@pytest.mark.parametrize(
    ("status", "headline"),
    [("running", "has played"), ("failed", "stopped after"), ("collapsed", "destroyed the model")],
)
def test_an_unfinished_run_says_so(tmp_path, rounds, status, headline):
    page = words(folder_of(tmp_path, rounds, status, cause="the disk is full"))
    assert headline in page
    assert ("the disk is full" in page) == (status != "running")


def test_a_line_cut_short_by_a_kill_is_left_out(tmp_path):
    folder = folder_of(tmp_path, TWO_ROUNDS, "running")
    with folder.table("rounds").open("a") as file:
        file.write("3,0.")
    assert "has played 2 of 4 rounds" in words(folder)


@pytest.mark.slow
def test_a_large_run_gives_a_small_page(tmp_path):
    def played(round):
        for number in range(round % 4, 1280, 4):
            bad = int(number < 320)
            reason = f"{(round * 7919 + number * 104729) % 997 / 100} deviations off" * bad
            yield client(round, number, malicious=bad, flagged=bad, reason=reason)

    folder = folder_of(tmp_path, [list(played(round)) for round in range(1, 501)])
    assert draw(folder).stat().st_size < 600_000


def test_the_command_redraws_a_folder_and_refuses_anything_else(tmp_path):
    folder = folder_of(tmp_path / "run", TWO_ROUNDS)
    assert str(folder.report) in CliRunner().invoke(app, ["report", str(folder.path)]).output
    assert folder.report.exists()
    with pytest.raises(FedthornError, match="not a fedthorn output folder"):
        draw(OutputFolder(tmp_path))
