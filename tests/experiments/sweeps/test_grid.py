import pytest

from fedthorn.catalog import SWEEPS
from fedthorn.errors import FedthornError
from fedthorn.settings.placement import Placement
from fedthorn.settings.sweep import SweepGrid


@pytest.fixture
def load(tmp_path):
    def load(text, **overrides):
        (tmp_path / "grid.toml").write_text(text)
        return SweepGrid.load(tmp_path / "grid.toml", overrides)

    return load


def taken(grid, *names):
    return [tuple(point.values[name] for name in names) for point in grid.points()]


def test_lists_are_swept_and_single_values_are_fixed(load):
    grid = load('rounds = 5\ndefense = ["median", "krum"]\nseeds = 2')
    assert taken(grid, "defense", "seed", "rounds") == [
        ("median", 0, 5),
        ("median", 1, 5),
        ("krum", 0, 5),
        ("krum", 1, 5),
    ]


def test_spellings_of_one_value_are_one_cell(load):
    grid = load('Defense = ["Median", " median"]\nper_round = [8, "8"]\nattack = "LIE( z = 1 )"')
    assert taken(grid, "defense", "per-round", "attack") == [("median", 8, "lie(z=1)")]


def test_an_option_fills_its_placeholder_and_the_name_keeps_it(load):
    points = load('defense = "fedrola-pcsi(top-k={k})"\n[options]\nk = [1, 5]').points()
    assert [p.settings.defense for p in points] == [f"fedrola-pcsi(top-k={k})" for k in (1, 5)]
    assert {p.values["defense"] for p in points} == {"fedrola-pcsi(top-k={k})"}


def test_cases_change_settings_together_and_overrides_beat_them(load):
    text = "[[case]]\nclients = 10\nmalicious = 2\n[[case]]\nclients = [20, 30]"
    assert taken(load(text), "clients", "malicious") == [(10, 2), (20, None), (30, None)]
    assert taken(load(text, clients=40), "clients", "malicious") == [(40, 2), (40, None)]


def test_a_file_extends_a_bundled_sweep_and_takes_one_more_defence(load):
    grid = load('extends = "paper-main"\nseed = 7').adding("defense", ["mine:Mean"])
    assert len(grid.points()) == (9 + 1) * 5
    assert set(taken(grid, "seed", "published")) == {(7, True)}
    assert grid.title == "grid"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('defence = ["median"]', "did you mean 'defense'"),
        ('defense = ["median", "kurm"]', "did you mean 'krum'"),
        ("defense = [1]", "defense = 1"),
        ("clients = [64, 8]\nper-round = 16", r"per-round \(16\) cannot exceed clients \(8\)"),
        ("alpha = []", "alpha has no values"),
        ("seeds = 0", "seed has no values"),
        ("seeds = 1\nseed = 2", "not both"),
        ("[grid]\nalpha = [1]", r"no \[grid\] table"),
        ('out = "here"', "use --out"),
        ('attack = "lie(z={z})"', "{z} has no values"),
        ("[options]\nk = [1, 2]", "no name has {k}"),
        ("[options]\nalpha = [1]", "a name that no setting has"),
        ('defense = "median"\n[options]\nk = [1]\nrounds = 3', r"above \[options\]"),
        ("case = 3", r"\[\[case\]\]"),
        ('extends = "grid.toml"', "extends itself"),
        ('extends = "arena-quik"', "did you mean 'arena-quick'"),
        ("seeds = 1000\nrounds = " + str(list(range(1, 200))), "199,000 cells"),
        ("alpha = [", "is not TOML"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(load, text, message):
    with pytest.raises(FedthornError, match=message):
        load(text).points()


@pytest.mark.parametrize("name", SWEEPS.entries)
def test_bundled_sweeps_hold_valid_settings(name):
    points = SweepGrid.load(name, {"seeds": 1}).points()
    assert {point.settings.published for point in points} == {name.startswith("paper-")}


def test_shards_share_out_every_run_once():
    runs = list(range(10))
    assert sorted(r for i in "123" for r in runs[Placement.of({"shard": f"{i}/3"}).share]) == runs


@pytest.mark.parametrize("shard", ["0/3", "4/3", "1/0", "2", "a/b"])
def test_an_impossible_shard_is_refused(shard):
    with pytest.raises(FedthornError, match="I from 1 to N"):
        Placement.of({"shard": shard})
