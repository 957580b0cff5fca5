import math

import pytest
from flwr.app import MetricRecord

from fedthorn.strategies import Median
from tests.flower_grid import LocalGrid
from tests.strategies.support import honest, initial, record

NAN = math.nan


def evaluated(metrics, **keywords):
    """The averages of a round in which client i has 10·(i + 1) rows and reports `metrics[i]`."""

    def client(message, context):
        reply, number = honest(message, context), context.node_config["partition-id"]
        reply.content["metrics"] = MetricRecord(
            {"num-examples": 10 * (number + 1), **metrics[number]}
        )
        return reply

    result = Median(**keywords).start(LocalGrid(client, len(metrics)), record(initial()), 1)
    return dict(result.evaluate_metrics_clientapp.get(1, {}))


@pytest.mark.parametrize("odd", [{"auc": NAN}, {"auc": math.inf}, {"auc": [0.1]}, {}])
def test_an_undefined_metric_costs_a_site_no_other(odd, caplog):
    found = evaluated([{"acc": 0.3, **odd}, {"acc": 0.6, "auc": 0.5}, {"acc": 0.9, "auc": 1.0}])
    assert found == pytest.approx({"acc": (3 + 12 + 27) / 60, "auc": (10 + 30) / 50})
    assert "'auc' is missing, misshapen or not finite at node" in caplog.text


def test_a_list_is_averaged_place_by_place():
    found = evaluated([{"recall": [NAN, 0.3, NAN]}, {"recall": [0.5, 0.6, NAN]}])
    assert found["recall"] == pytest.approx([0.5, 0.5, NAN], nan_ok=True)


def test_a_loss_that_is_nan_everywhere_stays_and_is_warned_of(caplog):
    assert math.isnan(evaluated([{"loss": NAN}] * 3)["loss"])
    assert "'loss' is missing, misshapen or not finite at 3 of 3 nodes" in caplog.text


def test_a_metric_that_most_lack_is_left_out_aloud(caplog):
    assert evaluated([{"acc": 1.0, "auc": 0.5}, {"acc": 1.0}, {"acc": 1.0}]) == {"acc": 1.0}
    assert "most nodes lack are left out: 'auc'" in caplog.text


def test_the_users_function_gets_every_site_and_its_nan():
    def undefined(replies, key):
        aucs = [reply["metrics"]["auc"] for reply in replies]
        rows = sum(reply["metrics"][key] for reply in replies)
        return MetricRecord({"undefined": sum(map(math.isnan, aucs)), "rows": rows})

    found = evaluated([{"auc": NAN}, {"auc": 0.5}], evaluate_metrics_aggr_fn=undefined)
    assert found == {"undefined": 1, "rows": 30}


def test_an_error_in_the_users_function_costs_only_the_metrics(caplog):
    assert evaluated([{}, {}], evaluate_metrics_aggr_fn=lambda replies, key: 1 / 0) == {}
    assert "ZeroDivisionError" in caplog.text
