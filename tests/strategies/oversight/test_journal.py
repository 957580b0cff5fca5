"""`out=`, and what a strategy carries across a restart."""

import gc
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Context, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping

from fedthorn.aggregation import Defense, Verdict
from fedthorn.errors import FedthornError
from fedthorn.report import draw
from fedthorn.runs import checkpoint
from fedthorn.runs.folder import OutputFolder
from fedthorn.strategies import Attacked, Defended, FedSGD, Legacy, Median, MultiKrum, Ring
from fedthorn.strategies.oversight import journal
from tests.flower_grid import LocalGrid
from tests.strategies.support import CLASSES, STEP, arrays_of, build, honest, initial, record

NODES = [11, 12, 13, 14, 15, 16, 2**64 - 1]
NAMES = {11: "Cork", 12: "Ghent"}
FILES = {"settings.json", "summary.json", "report.html"}
FILES |= {f"{table}.csv" for table in ("rounds", "clients", "sites", "metrics")}


class Longest(Defense):
    """Scores an update by its norm over three times the median, and flags from 1."""

    def aggregate(self, updates):
        scores = updates.norms() / (3 * updates.norms().median())
        reasons = ["it is too long" if score >= 1 else "" for score in scores]
        verdict = Verdict.weighted(updates, updates.counts * (scores < 1), reasons)
        return Verdict(verdict.aggregate, verdict.weights, reasons, scores)


def client(message, context):
    """Node 11 sends a spoilt array, and node 13 calls itself by a hostile name."""
    reply = honest(message, context)
    if context.node_id == 11 and "arrays" in reply.content:
        arrays = arrays_of(reply.content["arrays"])
        reply.content["arrays"] = record(arrays | {"head.weight": arrays["head.weight"] + 1})
    if context.node_id == 13:
        reply.content["about"] = ConfigRecord({"site": "=<script>\nCork"})
    return reply


def play(strategy, rounds=2, arrays=None, client=client, **options):
    return strategy.start(LocalGrid(client, NODES), arrays or record(initial()), rounds, **options)


def headline(path):
    page = (path / "report.html").read_text("utf-8")
    return " ".join(re.search("<h1>(.*?)</h1>", page, re.DOTALL)[1].split())


def column(path, table, name):
    return [row[name] for row in OutputFolder(path).rows(table)]


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir() if file.name != ".lock"}


@pytest.mark.parametrize("enforce", [True, False])
def test_the_folder_says_which_site_needs_a_look_and_why(tmp_path, enforce):
    strategy = Defended(Longest(), out=tmp_path, names=NAMES, enforce=enforce)
    play(strategy, evaluate_fn=lambda round, arrays: MetricRecord({"accuracy": round / 4}))

    folder = OutputFolder(tmp_path)
    assert contents(tmp_path).keys() == FILES
    assert folder.summary["status"] == "completed"
    assert folder.summary["needs_a_look"] == [
        {"client": "11", "site": "Cork", "finding": "flagged"}
    ]
    cork, ghent, *_, last = folder.rows("clients")[: len(NODES)]
    assert (cork["site"], cork["flagged"], cork["reason"]) == ("Cork", "1", "it is too long")
    assert float(cork["weight"]) == 0 and float(cork["fedavg_weight"]) == pytest.approx(10 / 91)
    assert float(ghent["weight"]) == pytest.approx(11 / 81)
    assert float(ghent["score"]) < 1 < float(cork["score"])
    assert last["client"] == str(2**64 - 1)
    server = [row["value"] for row in folder.rows("metrics") if row["source"] == "server"]
    assert server == ["0.0", "0.25", "0.5"]

    page = folder.report.read_text("utf-8")
    assert headline(tmp_path) == "Cork needs a look"
    assert "Flagged in 2 of its 2 rounds" in page and "it is too long" in page
    assert ("not protected" in page) != enforce
    assert draw(folder).read_text("utf-8") == page


def test_a_name_that_a_site_gives_itself_is_marked_and_stays_text(tmp_path):
    play(Median(out=tmp_path), rounds=1)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<script>" not in page and "&lt;script&gt; Cork <small>node 13, named by itself" in page
    assert "'=<script> Cork" in column(tmp_path, "sites", "site")


def test_a_rule_that_flags_no_one_gives_no_all_clear(tmp_path):
    play(Median(out=tmp_path / "median"), rounds=1)
    play(Defended(Longest(), out=tmp_path / "clean"), rounds=1, client=honest)
    assert headline(tmp_path / "median") == "Median does not judge single sites"
    assert headline(tmp_path / "clean") == "No site stands out"


@pytest.mark.parametrize(
    ("spoilt", "finding"), [({2, 9}, ""), ({2, 3, 4}, "flagged"), ({20}, "flagged")]
)
def test_a_stray_flag_needs_no_look_but_a_streak_or_a_new_one_does(
    tmp_path, monkeypatch, spoilt, finding
):
    def sometimes(message, context):
        chosen = client if message.content["config"]["server-round"] in spoilt else honest
        return chosen(message, context)

    monkeypatch.setattr(journal, "FEW_ROWS", 0)
    play(Defended(Longest(), out=tmp_path, fraction_evaluate=0), 20, client=sometimes)
    assert column(tmp_path, "sites", "finding") == [finding] + [""] * 6


def test_rounds_are_written_as_they_finish_and_an_error_is_recorded(tmp_path):
    def evaluate(round, arrays):
        if round:
            assert column(tmp_path, "rounds", "round")[-1] == str(round)
            assert headline(tmp_path) == "node 11 needs a look"
        if round == 2:
            raise KeyError("no test set")

    with pytest.raises(KeyError):
        play(Defended(Longest(), out=tmp_path), 5, evaluate_fn=evaluate)
    summary = OutputFolder(tmp_path).summary
    assert (summary["status"], summary["cause"], summary["rounds"]) == (
        "failed",
        "'no test set'",
        2,
    )


def test_a_full_disk_does_not_end_training(tmp_path, monkeypatch, caplog):
    def full_in_round_two(folder, table, rows, append=OutputFolder.append):
        if table == "clients" and rows[0]["round"] == 2:
            with folder.table(table).open("a") as file:
                file.write("2,11,cut sho")
            raise OSError("No space left on device")
        append(folder, table, rows)

    monkeypatch.setattr(OutputFolder, "append", full_in_round_two)
    assert play(Median(out=tmp_path), 3).arrays["norm.num_batches_tracked"].numpy() == 12
    assert "Cannot write round 2" in caplog.text
    assert column(tmp_path, "clients", "round") == ["1"] * 7 + ["3"] * 7


def test_a_ring_and_wrapped_strategies_keep_a_record_too(tmp_path):
    play(Ring(out=tmp_path / "ring"))
    play(Attacked(MultiKrum(out=tmp_path / "attacked"), "sign-flip", 1))
    for name in ("ring", "attacked"):
        summary = OutputFolder(tmp_path / name).summary
        assert (summary["status"], summary["rounds"], summary["sites"]) == ("completed", 2, 7)


def test_a_report_that_is_behind_is_drawn_when_the_strategy_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "FEW_ROWS", 0)
    weights = record({"head.weight": initial()["head.weight"]})
    play(DifferentialPrivacyServerSideFixedClipping(Median(out=tmp_path), 0, 1, 7), 3, weights)
    gc.collect()
    assert OutputFolder(tmp_path).summary["rounds"] == 3


def test_the_saved_model_is_the_one_with_a_wrappers_noise(tmp_path):
    inner, weights = Median(out=tmp_path, checkpoint=True), record({"w": np.zeros(9)})
    result = play(DifferentialPrivacyServerSideFixedClipping(inner, 1, 1, 7), 1, weights, honest)
    restored = Median()
    restored.load_state_dict(checkpoint.load(tmp_path / "checkpoint.safetensors"))
    assert restored.last_arrays["w"].data == result.arrays["w"].data


def test_a_folder_of_format_1_is_continued(tmp_path):
    """It holds two rounds of `client`, from a model of one zero array, under server momentum."""
    shutil.copytree(Path(__file__).parent / "format-1", tmp_path, dirs_exist_ok=True)
    strategy = Defended(Longest(), out=tmp_path, names=NAMES, server_optimizer="fedavgm")
    strategy.load_state_dict(checkpoint.load(tmp_path / "checkpoint.safetensors"))
    result = play(strategy, 1, strategy.last_arrays)
    assert strategy.times_flagged == {11: 3}
    assert column(tmp_path, "rounds", "round") == ["1", "2", "3"]
    assert headline(tmp_path) == "Cork needs a look"
    steps = 1 + (1 + 0.9) + (1 + 0.9 + 0.81)
    assert result.arrays["head.weight"].numpy().mean() == pytest.approx(steps * STEP, rel=0.1)


def test_the_older_api_keeps_a_record_and_a_state(tmp_path):
    class Client(NumPyClient):
        def __init__(self, node):
            self.node = node

        def fit(self, parameters, config):
            step = 9.0 if self.node == 11 else 0.1
            return [parameters[0] + step], 10, {"site": f"ward {self.node}"}

        def evaluate(self, parameters, config):
            return 0.25, 10, {}

    def run(state=None):
        defense = Defended(Longest(), out=tmp_path)
        strategy = Legacy(defense, min_available_clients=3)
        if state:
            strategy.load_state_dict(state)
        strategy.initial_parameters = strategy.last_parameters or ndarrays_to_parameters(
            [np.zeros(2)]
        )
        app = ClientApp(client_fn=lambda context: Client(context.node_id).to_client())
        context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(2), strategy)
        DefaultWorkflow()(LocalGrid(app, NODES[:3]), context)
        return strategy

    strategy = run(run().state_dict())
    assert strategy.strategy.times_flagged == {11: 4}
    np.testing.assert_allclose(strategy.strategy.last_arrays["0"].numpy(), 0.4, rtol=1e-6)
    assert headline(tmp_path) == "ward 11 needs a look"
    assert column(tmp_path, "metrics", "round") == ["1", "2", "3", "4"]
    assert column(tmp_path, "metrics", "value") == ["0.25"] * 4


@pytest.mark.parametrize("name", [*CLASSES, "Ring", "FedSGD"])
def test_a_restart_changes_nothing(name, tmp_path):
    def make():
        if name == "FedSGD":
            return FedSGD(Median(fraction_evaluate=0), 0.1, decay=0.5)
        if name == "Ring":
            return Ring(fraction_evaluate=0)
        return build(name, server_optimizer="fedadam", fraction_evaluate=0)

    whole, first, second = make(), make(), make()
    due = play(whole, 4).arrays
    play(first, 2)
    checkpoint.save(tmp_path / "state", first.state_dict())
    second.load_state_dict(checkpoint.load(tmp_path / "state"))
    assert (second.flagged, second.last_round) == (first.flagged, 2)

    found = play(second, 2, second.last_arrays).arrays
    assert [array.data for array in found.values()] == [array.data for array in due.values()]
    assert second.times_flagged == whole.times_flagged


def test_a_state_is_a_copy_and_fits_only_its_own_method():
    strategy = build("FoolsGold")
    play(strategy, 1)
    state = strategy.state_dict()
    before = checkpoint.to_bytes(state)
    other = build("FoolsGold")
    other.load_state_dict(state)
    play(strategy, 1), play(other, 1)
    assert checkpoint.to_bytes(state) == before
    with pytest.raises(FedthornError, match="FoolsGold, not of Median"):
        Median().load_state_dict(state)
    with pytest.raises(FedthornError, match="not what a fedthorn strategy's state_dict returns"):
        Median().load_state_dict({"weight": torch.zeros(1)})


def test_a_folder_continues_from_its_checkpoint_and_may_switch_the_defence_on(tmp_path):
    crash(MultiKrum(out=tmp_path, checkpoint=True, enforce=False))
    with (tmp_path / "clients.csv").open("a") as file:
        file.write("3,11,cut sho")
    strategy = MultiKrum(out=tmp_path, checkpoint=True)
    strategy.load_state_dict(checkpoint.load(tmp_path / "checkpoint.safetensors"))
    result = play(strategy, 2, strategy.last_arrays)
    np.testing.assert_allclose(result.arrays["norm.bias"].numpy().mean(), 4 * STEP, rtol=0.12)
    assert column(tmp_path, "rounds", "enforced") == ["0", "0", "1", "1"]
    assert column(tmp_path, "clients", "round") == [str(r) for r in (1, 2, 3, 4) for _ in NODES]
    assert strategy.times_flagged[11] == 4


def crash(strategy):
    with pytest.raises(ZeroDivisionError):
        play(strategy, 5, evaluate_fn=lambda round, arrays: 1 / (round - 2) and None)


def test_a_crashed_run_is_continued_even_without_its_state(tmp_path, caplog):
    crash(Median(out=tmp_path))
    play(Median(out=tmp_path))
    assert column(tmp_path, "rounds", "round") == ["1", "2", "3", "4"]
    assert "starts with no memory" in caplog.text


def test_other_results_are_never_written_over(tmp_path):
    finished, crashed, saved, foreign = (tmp_path / name for name in "abcd")
    owner = Median(out=finished)
    play(owner)
    crash(Median(out=crashed))
    crash(Median(out=saved, checkpoint=True))
    OutputFolder.create(foreign, "run", {})

    def restored(path):
        strategy = Median(out=path)
        strategy.load_state_dict(owner.state_dict())
        return strategy

    for path, make, cause in [
        (finished, Median, "holds a finished run"),
        (crashed, MultiKrum, "other settings"),
        (crashed, lambda out: restored(out), "another state"),
        (saved, Median, "holds a checkpoint"),
        (foreign, Median, "holds something else"),
    ]:
        before, asked = contents(path), []
        with pytest.raises(FedthornError, match=cause):
            play(make(out=path), client=lambda message, context, asked=asked: asked.append(1))
        assert (contents(path), asked) == (before, [])
    with pytest.raises(FedthornError, match="holds something else"):
        Median(out=tmp_path)
    assert json.loads((finished / "summary.json").read_text())["status"] == "completed"
