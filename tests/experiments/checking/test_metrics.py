import pytest

from fedthorn.experiments.checking.metrics import Metric, choose

RISING, FALLING = {1: 0.1, 2: 0.2}, {1: 0.2, 2: 0.1}


@pytest.mark.parametrize(
    ("keys", "wanted", "chosen"),
    [
        (
            "evaluate:eval_acc server:loss server:accuracy_top3 server:accuracy",
            None,
            "server:accuracy",
        ),
        ("server:loss evaluate:valAccuracy", None, "evaluate:valAccuracy"),
        ("train:train_acc evaluate:test_logloss", None, "evaluate:test_logloss"),
        ("train:loss evaluate:loss server:loss", "loss", "server:loss"),
        ("train:loss evaluate:loss server:loss", "evaluate:loss", "evaluate:loss"),
    ],
)
def test_the_most_telling_metric_is_chosen(keys, wanted, chosen):
    assert choose(dict.fromkeys(keys.split(), RISING), wanted, None).key == chosen


@pytest.mark.parametrize(
    ("name", "curve", "better", "higher"),
    [
        ("macro-F1", FALLING, None, True),
        ("val_RMSE", RISING, None, False),
        ("dice_loss", RISING, None, False),
        ("neg_log_loss", FALLING, None, True),
        ("distance", FALLING, None, False),
        ("power", RISING, None, True),
        ("loss", FALLING, "higher", True),
    ],
)
def test_which_way_is_better(name, curve, better, higher):
    assert choose({f"server:{name}": curve}, name, better).higher_is_better is higher


def test_the_clients_name_for_the_servers_metric():
    metric = Metric("server", "accuracy", higher_is_better=True)
    assert metric.counterpart(["eval_loss", "eval_acc"]) == "eval_acc"
    assert metric.counterpart(["eval_loss"]) is None
