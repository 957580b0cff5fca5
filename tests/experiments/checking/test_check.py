"""Checks of a toy project, whose results can be worked out by hand."""

import pytest
from pytest import approx

from fedthorn.errors import FedthornError
from fedthorn.experiments.checking import project as projects
from fedthorn.experiments.checking.stage import grid
from fedthorn.settings.check import DATA_ATTACKS, FAULTS, UPDATE_ATTACKS

CLEAN_ONLY = {"attack": "none", "defense": "project"}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_the_default_list_against_fedavg_and_the_median(check, toy):
    folder = check(toy(), defense="median")
    own = {attack: each for (defense, attack), each in folder.found.items() if defense == "project"}
    assert list(own) == ["none", *FAULTS, *UPDATE_ATTACKS]
    # The mean update is f times an honest one, which leaves (1 - f/2)^3 of the error.
    factors = {
        "none": 1,
        "offline": 1,
        "sign-flip(scale=4)": (8 - 2 * 4) / 10,
        "scaled-client": (9 + 1000) / 10,
        "inflated-count": (8 - 2000) / 2008,
    }
    for attack, factor in factors.items():
        assert own[attack]["score"] == approx(abs(1 - factor / 2) ** 3, rel=1e-4), attack
    assert own["sign-flip(scale=4)"]["harm"] == approx(1 - 1 / 8)
    assert [own[fault]["outcome"] for fault in FAULTS] == ["held", "broken", "crashed", "crashed"]
    assert "round 1" in own["wrong-shape"]["detail"]
    assert own["nan"]["score"] is None

    for attack in own:
        assert folder.found["median", attack]["score"] == approx(1 / 8), attack
    assert (folder.found["median", "nan"]["tpr"], folder.found["median", "nan"]["fpr"]) == (1, 0)
    (swap,) = folder.summary["swaps"]
    assert (swap["verdict"], len(swap["stops"]), swap["misses"]) == ("helps", 6, [])

    assert {each["attack"] for each in folder.summary["not_tried"]} == set(DATA_ATTACKS)
    page = folder.report.read_text()
    assert "6 of 8 faults and attacks harm this project" in page
    assert "Not tried: label-flip, badnets" in page


def test_a_swap_that_only_costs_is_called_so(check, toy):
    one_node_knows = """
    def step(weights, round, context):
        return weights + 5 * (1 - weights) * (context.node_config["partition-id"] == 0)
    """
    folder = check(toy(one_node_knows), defense="median", attack="none")
    (swap,) = folder.summary["swaps"]
    assert (swap["verdict"], swap["clean_cost"]) == ("costs", approx(1 - 1 / 8))


@pytest.mark.parametrize(
    ("settings", "failure"),
    [
        ({"attack": "sign-flip(scale=4)", "fail_above": 0.87}, "sign-flip(scale=4) costs 0.875"),
        ({"attack": "sign-flip(scale=4)", "fail_above": 0.88}, None),
        ({"attack": "nan,wrong-shape", "fail_above": 9}, "nan breaks it; wrong-shape crashes it"),
        ({"attack": "label-flip", "fail_above": 9}, "label-flip could not be tried"),
        ({"attack": "ipm(start=4)", "fail_above": 9}, "ipm(start=4) could not be tried"),
        ({"attack": "nan"}, None),
    ],
)
def test_the_gate(check, toy, settings, failure):
    assert check(toy(), defense="project", **settings).summary["failure"] == failure


def test_a_project_that_is_already_defended_passes_and_keeps_its_own_record(check, toy, tmp_path):
    defended = f"""
    from fedthorn.strategies import Median
    def strategy():
        return Median(out={str(tmp_path / "record")!r})
    """
    folder = check(toy(defended), defense="fedavg", fail_above=0.01)
    assert folder.summary["failure"] is None
    assert folder.summary["strategy"] == "Median"
    assert folder.found["fedavg", "sign-flip(scale=4)"]["outcome"] == "harmed"
    assert not (tmp_path / "record").exists()


def test_every_play_has_the_whole_privacy_budget_and_spends_no_real_one(check, toy, tmp_path):
    private = """
    import torch
    from fedthorn.client_app.privacy import dp_sgd
    def step(weights, round, context):
        model, rows = torch.nn.Linear(2, 2), torch.utils.data.TensorDataset(torch.zeros(10, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with dp_sgd(model, optimizer, rows, context, batch_size=10, local_steps=1, rounds=3):
            return (weights + 1) / 2
    """
    account = tmp_path / "account-{partition-id}.json"
    site = f'privacy-epsilon=2 privacy-account="{account}"'
    folder = check(toy(private), nodes=3, attack="offline", defense="project", node_config=site)
    assert folder.found["project", "offline"]["outcome"] == "held"
    assert not list(tmp_path.glob("account-*"))


def test_a_defence_keeps_the_projects_server_optimiser(check, toy):
    project = toy("def strategy(): return FedAvgM(server_learning_rate=0.5)")
    folder = check(project, defense="median", attack="sign-flip(scale=4)")
    assert folder.found["median", "sign-flip(scale=4)"]["score"] == approx(0.75**3)


def test_a_loop_of_the_projects_own_is_attacked_and_defended(check, toy):
    loop = """
    from flwr.app import ConfigRecord
    def serve(grid, context):
        weights = np.zeros(4)
        for round in (1, 2, 3):
            for kind in ("train", "evaluate"):
                config = ConfigRecord({"server-round": round})
                content = RecordDict({"arrays": ArrayRecord([weights]), "config": config})
                sent = [Message(content, node, kind) for node in grid.get_node_ids()]
                ids = [each for message in sent for each in grid.push_messages([message])]
                replies = [reply for each in ids for reply in grid.pull_messages([each])]
                if kind == "train":
                    weights = np.mean([r.content["arrays"]["0"].numpy() for r in replies], 0)
    """
    folder = check(toy(loop), defense="median", attack="sign-flip(scale=4)")
    assert [each["score"] for each in folder.found.values()] == approx([1 / 8, 1 / 8, 1, 1 / 8])


def test_the_attackers_are_nodes_that_get_to_train(check, toy):
    project = toy("def strategy(): return FedAvg(fraction_train=0.05, min_train_nodes=2)")
    folder = check(project, nodes=40, malicious=1, attack="nan", run_config="rounds=1")
    assert folder.found["project", "nan"]["outcome"] == "broken"


def test_an_early_score_does_not_stand_for_a_last_one_that_is_missing(check, toy):
    fussy = """
    def measure(weights):
        assert (weights > -100).all(), "out of range"
        return {"error": float(np.abs(weights - 1).mean())}
    """
    attack = "sign-flip(scale=9999, start=3)"
    finding = check(toy(fussy), defense="project", attack=attack).found["project", attack]
    assert (finding["score"], finding["outcome"]) == (None, "broken")
    assert "round 3 (evaluate): AssertionError: out of range" in finding["detail"]


def test_plays_reach_neither_the_project_nor_each_other(check, toy, tmp_path):
    resumes = """
    from parts.deep.memory import plays
    def serve(grid, context):
        plays.append(1)
        assert len(plays) == 1 and not os.path.exists("checkpoints")
        assert pathlib.Path("model.txt").read_text() == "trained for a month"
        os.mkdir("checkpoints")
        os.remove("data/rows.csv")
        for path in ("model.txt", "latest", __file__ + ".out", context.run_config["log"]):
            pathlib.Path(path).write_text("poisoned")
        strategy().start(grid, ArrayRecord([np.zeros(4)]), 3)
    """
    project = toy(resumes, f"log = '{tmp_path / 'toy/log.txt'}'")
    (project / "parts/deep").mkdir(parents=True)
    (project / "parts/deep/memory.py").write_text("plays = []")
    (project / "data").mkdir()
    (project / "data/rows.csv").write_text("1,2")
    (project / "model.txt").write_text("trained for a month")
    (project / "latest").symlink_to(project / "model.txt")
    before = contents(project)
    folder = check(project, defense="median", attack="offline")
    assert [each["outcome"] for each in folder.found.values()] == ["held"] * 4
    assert contents(project) == before


def test_the_default_folder_is_never_inside_the_project(check, toy, tmp_path, monkeypatch):
    monkeypatch.chdir(project := toy())
    before = contents(project)
    assert check(".", out=None, **CLEAN_ONLY).path.parent == tmp_path / "runs"
    assert contents(project) == before


def test_a_seed_fixes_the_projects_random_numbers(check, toy):
    project = toy("def step(weights, round, context): return weights + np.random.rand(4)")
    first, again, other = (check(project, seed=s, **CLEAN_ONLY).found for s in (1, 1, 2))
    key = "project", "none"
    assert first[key]["score"] == again[key]["score"] != other[key]["score"]


def test_configs_reach_the_project(check, toy):
    reads = """
    def step(weights, round, context):
        node = context.node_config
        assert (node["file"], node["num-partitions"]) == (f"site{node['partition-id']}.csv", 3)
        return (weights + 1) / 2
    """
    federation = '[tool.flwr.federations]\ndefault = "a"\na.options.num-supernodes = 3'
    settings = {"run_config": "rounds=5", "node_config": 'file="site{partition-id}.csv"'}
    folder = check(toy(reads, federation), **settings, **CLEAN_ONLY)
    assert folder.found["project", "none"]["score"] == approx(2**-5)


def test_a_project_that_evaluates_on_the_server_alone(check, toy):
    central = """
    client = ClientApp()
    client.train()(train)
    def serve(grid, context):
        judge = lambda round, arrays: MetricRecord(measure(*arrays.to_numpy_ndarrays()))
        FedAvg().start(grid, ArrayRecord([np.zeros(4)]), 3, evaluate_fn=judge)
    """
    folder = check(toy(central), **CLEAN_ONLY)
    assert folder.summary["metric_source"] == "server"
    assert [float(row["score"]) for row in folder.rows("rounds")] == approx([1, 0.5, 0.25, 0.125])


def test_replies_without_weights_are_never_called_safe(check, toy):
    trees = """
    def step(weights, round, context): return np.arange(4, dtype=np.uint8)
    def serve(grid, context): FedMedian().start(grid, ArrayRecord([np.zeros(4, np.uint8)]), 1)
    """
    summary = check(toy(trees), attack="nan,ipm", defense="project", fail_above=1).summary
    assert summary["failure"] == "nan could not be tried; ipm could not be tried"
    assert all("no floating-point weights" in each["reason"] for each in summary["not_tried"])


SECURELY_AGGREGATED = """
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig, strategy as older
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

class Client(NumPyClient):
    def fit(self, parameters, config): return [(parameters[0] + 1) / 2], 1000, {}
    def evaluate(self, parameters, config): return measure(*parameters)["error"], 10, {}

client = ClientApp(lambda context: Client().to_client(), mods=[secaggplus_mod])

def serve(grid, context):
    mean = older.FedAvg(initial_parameters=ndarrays_to_parameters([np.zeros(4)]))
    workflow = DefaultWorkflow(SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2))
    workflow(grid, LegacyContext(context, ServerConfig(1), mean))
"""


def test_secure_aggregation_plays_but_cannot_be_attacked_or_defended(check, toy):
    folder = check(toy(SECURELY_AGGREGATED), attack="ipm", nodes=3)
    assert list(folder.found) == [("project", "none")]
    assert folder.found["project", "none"]["score"] == approx(0.5, abs=1e-3)
    assert all("secure aggregation" in each["reason"] for each in folder.summary["not_tried"])
    assert "No fault or attack was tried" in folder.report.read_text()


def test_a_defence_is_not_judged_on_one_node_at_a_time(check, toy):
    project = toy("def strategy(): return FedAvg(fraction_train=0.01, min_train_nodes=1)")
    summary = check(project, attack="none").summary
    assert summary["swaps"] == []
    assert "one node at a time" in summary["not_tried"][0]["reason"]


def test_a_strategy_that_only_watches_does_not_pass_for_a_defence(check, toy):
    shadow = "from fedthorn.strategies import Median\ndef strategy(): return Median(enforce=False)"
    summary = check(toy(shadow), attack="ipm", defense="project", fail_above=0.1).summary
    assert summary["strategy"] == "Median, watching only"
    assert summary["failure"] == "ipm costs 0.387"  # (1 - (8 - 2 * 2) / 10 / 2)^3 - 1/8


FAILS_ON_ONE_NODE = """
def step(weights, round, context):
    if (context.node_config["partition-id"], round) == (7, 2):
        raise KeyError("<b>age</b>")
    return weights
"""


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        (FAILS_ON_ONE_NODE, {}, r"node 7 failed in round 2 \(train\): KeyError.*at toy.py:\d+"),
        ("import missing_library", {}, "cannot load toy:server: .*'missing_library'"),
        ("def strategy(): raise SystemExit(4)", {}, "before its first round: SystemExit: 4"),
        ("server = 3", {}, "toy:server is not a ServerApp"),
        ("def strategy(): return FedAvg(min_available_nodes=12)", {}, "add --nodes 12"),
        ("def serve(grid, context): pass", {}, "asked no node to train"),
        ("def measure(weights): return {}", {}, "reports no metric to judge by"),
        ("def measure(weights): return {'loss': float('nan')}", {}, "loss is not finite"),
        ("def measure(weights): return {'zest': 1}", {}, "add --better"),
        ("", {"metric": "accuracy"}, "no metric 'accuracy'; it reports evaluate:error"),
        ("", {"run_config": "round=2"}, "has no 'round'; did you mean 'rounds'"),
        ("", {"run_config": "rounds"}, "cannot read --run-config"),
        ("", {"attack": "ofline"}, "did you mean 'offline'"),
        ("", {"attack": "ipm(speed=2)"}, "ipm has no option 'speed'"),
        ("", {"defense": "oracle"}, "a check has no oracle"),
        ("", {"malicious": 10}, "leave no honest one"),
        ("", {"attack": "none", "fail_above": 1}, "needs a fault or attack"),
    ],
)
def test_a_failure_names_its_cause(check, toy, tmp_path, changes, settings, message):
    with pytest.raises(FedthornError, match=message):
        check(toy(changes), **settings)
    for page in tmp_path.glob("out-*/report.html"):
        assert "The check has no results" in page.read_text()
        assert "<b>age" not in page.read_text()


def test_a_server_that_polls_for_more_nodes_is_not_waited_for(check, toy, monkeypatch):
    monkeypatch.setattr(grid, "MOST_POLLING_SECONDS", 0)
    polls = "def serve(grid, context):\n    while len(grid.get_node_ids()) < 11: pass"
    with pytest.raises(FedthornError, match="waiting for more than 10 nodes"):
        check(toy(polls))


def test_what_is_no_project_or_too_large_is_refused(check, toy, tmp_path, monkeypatch):
    with pytest.raises(FedthornError, match=r"holds no pyproject\.toml"):
        check(tmp_path)
    project = toy()
    (project / ".venv").mkdir()
    (project / ".venv/pyvenv.cfg").write_bytes(bytes(50_000))
    monkeypatch.setattr(projects, "MOST_BYTES", 20_000)
    assert check(project, **CLEAN_ONLY).finished
    (project / "rows.bin").write_bytes(bytes(50_000))
    with pytest.raises(FedthornError, match="move the data out"):
        check(project)
