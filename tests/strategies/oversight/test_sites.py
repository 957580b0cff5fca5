from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ConfigRecord

from fedthorn.aggregation import Defense, Verdict
from fedthorn.errors import FedthornError
from fedthorn.strategies import Defended, Median
from tests.flower_grid import LocalGrid
from tests.strategies.support import honest, initial, record


class Noting(Defense):
    def aggregate(self, updates):
        self.seen = list(zip(updates.counts.tolist(), updates.vouched.tolist(), strict=True))
        return Verdict.weighted(updates, updates.counts)


def lying(message, context):
    """Node 1 inflates its count, node 2 gives none, and node 4 goes by another site's name."""
    reply = honest(message, context)
    reply.content["metrics"]["loss"] = float(context.node_id == 1)
    if context.node_id == 1:
        reply.content["metrics"]["num-examples"] = 10**9
    if context.node_id == 2:
        del reply.content["metrics"]["num-examples"]
    if context.node_id == 4:
        reply.content["about"] = ConfigRecord({"site": "Cork"})
    return reply


def test_vouched_counts_replace_claims_by_id_or_by_a_name_that_the_node_did_not_choose():
    grid, rule = LocalGrid(lying, [1, 2, 3, 4, 5]), Noting()
    grid.get_nodes = lambda: [
        SimpleNamespace(node_id=n, name="Cork" * (n == 3)) for n in grid.nodes
    ]
    sizes = {np.int64(1): np.int64(7), "2": 30, "Cork": 40, "Evora": 10}
    strategy = Defended(rule, sizes=sizes, names={5: "Evora"})
    result = strategy.start(grid, record(initial()), 2)
    assert rule.seen == [(7, True), (30, True), (40, True), (13, False), (10, True)]
    assert result.train_metrics_clientapp[2]["loss"] == pytest.approx(7 / 100)


@pytest.mark.parametrize(("rows", "loss"), [(10**9, 1), (10**8, 0)])
def test_a_vast_site_counts_in_the_evaluation_if_its_size_is_vouched_for(rows, loss):
    strategy = Median(sizes={1: rows})
    result = strategy.start(LocalGrid(lying, [1, 3, 5]), record(initial()), 1)
    assert result.evaluate_metrics_clientapp[1]["loss"] == pytest.approx(loss)


def test_sizes_under_partition_ids_are_refused_before_training():
    asked = []
    with pytest.raises(FedthornError, match="not from partition ids"):
        grid = LocalGrid(lambda message, context: asked.append(message), 3)
        Median(sizes={0: 5, 1: 5, 2: 5}).start(grid, record(initial()))
    assert not asked


def test_a_site_that_has_not_come_yet_is_only_warned_of(caplog):
    Median(sizes={1: 5, "Cork": 5}).start(LocalGrid(honest, [1, 2]), record(initial()), 1)
    assert "sizes has counts for Cork, but no node" in caplog.text


@pytest.mark.parametrize("sizes", [[5, 5], {1: 0}, {1: np.nan}, {1: "5"}, {1.5: 5}, {"": 5}])
def test_bad_sizes_are_refused(sizes):
    with pytest.raises(FedthornError, match=r"sizes must|node id or its name"):
        Median(sizes=sizes)
