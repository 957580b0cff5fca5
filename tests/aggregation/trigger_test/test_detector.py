"""The trigger test: its equations, whom it names, and whom it must not."""

import numpy as np
import pytest
import torch

from fedthorn.aggregation import Updates, build_defense, streamed
from fedthorn.aggregation.trigger_test import TriggerTest, detector
from fedthorn.aggregation.trigger_test.dense import dense_layers, output_layers
from fedthorn.aggregation.trigger_test.stage import TriggerFilter
from fedthorn.core.layout import Layout
from fedthorn.runs import checkpoint
from tests.aggregation.trigger_test.literal import Literal
from tests.aggregation.trigger_test.sites import (
    CLASSES,
    HIDDEN,
    INPUTS,
    ROWS,
    TARGET,
    Sites,
    left_out,
)

FIRST = slice(0, HIDDEN * INPUTS)
RARE = CLASSES - 1


def examine(updates):
    return TriggerTest().seed(0).examine(updates)


def filtered():
    return build_defense("trigger-test+fedavg", published=True).seed(0)


def named(findings):
    return [row for row in range(len(findings.reasons)) if findings.charge(row)]


def first_layer(values):
    return values[..., FIRST].unflatten(-1, (HIDDEN, INPUTS))


def with_marks(marked, strength=1.0):
    sites = Sites(10)
    for site in marked:
        sites.data[site][0].add_(strength * sites.pattern)
    return sites


@pytest.mark.parametrize(
    "federation",
    [
        lambda: Sites(6),
        lambda: Sites(6).poison([0], 0.5),
        lambda: Sites(12).poison([0, 1], 0.3),
        lambda: Sites(16).poison(range(5), 0.4),
        lambda: with_marks([0]).poison([7, 8, 9], 0.4),
    ],
    ids=["clean", "alone", "pair", "faint", "mark"],
)
def test_it_follows_its_equations(federation, monkeypatch):
    # The order of the clients breaks ties between those who are silent in a direction.
    monkeypatch.setattr(TriggerTest, "_shuffled", lambda _, count: torch.arange(count))
    federation, test, literal = federation(), TriggerTest().seed(0), Literal()
    for _ in range(3):
        updates = federation.updates()
        n = len(updates)
        updates.counts *= torch.linspace(0.6, 1.4, n)
        arrays = *updates.layout.split(updates.values.double()).values(), updates.counts
        scores, voteless, withheld = literal.examine(*(array.numpy() for array in arrays))
        findings = test.examine(updates)
        assert findings.scores.tolist() == pytest.approx(scores, abs=2e-3)
        assert (set(left_out(findings)), set(findings.marked)) == (voteless, withheld)
        assert named(findings) == np.flatnonzero(scores >= 1).tolist()
        assert test.records == pytest.approx(literal.records, abs=2e-3)
        votes = torch.tensor([row not in voteless for row in range(n)]) / n
        federation.model = updates.layout.add(federation.model, updates.combine(votes))


def test_what_is_withheld_of_a_mark_is_each_layers_part_along_its_bias():
    updates = with_marks([3]).updates()
    findings, expected = examine(updates), updates.values.clone()
    first, first_bias, last, last_bias = updates.layout.split(expected[3]).values()
    for weights, bias in ((first, first_bias), (last, last_bias)):
        weights -= torch.outer(bias, bias @ weights) / (bias @ bias)
    step = findings.withhold(updates.mean(), updates, torch.full((10,), 0.1))
    assert findings.marked == [3] and torch.allclose(step, expected.mean(0), atol=1e-6)


@pytest.mark.parametrize(("sites", "attackers"), [(5, 1), (10, 1), (20, 5), (66, 7)])
def test_the_attackers_are_left_out_and_the_model_is_the_oracles(sites, attackers):
    defended, oracle = Sites(sites).poison(range(attackers)), Sites(sites)
    del oracle.data[:attackers]
    assert defended.train(filtered(), 3) == [list(range(attackers))] * 3
    oracle.train(build_defense("fedavg"), 3)
    assert torch.allclose(defended.model["hidden.weight"], oracle.model["hidden.weight"], atol=1e-6)


@pytest.mark.parametrize("sites", [3, 5, 20])
def test_with_no_attacker_it_is_fedavg(sites):
    defended, bare = Sites(sites, seed=sites), Sites(sites, seed=sites)
    assert not any(defended.train(filtered(), 5))
    bare.train(build_defense("fedavg"), 5)
    assert torch.equal(defended.model["hidden.weight"], bare.model["hidden.weight"])


def with_a_rare_class():
    """The last site alone holds a class, which looks like nothing that the others hold."""
    sites = Sites(8, classes=CLASSES - 1)
    x, y = sites.data[-1]
    x[:40] += sites.pattern
    y[:40] = RARE
    return sites


def rare_recall(defense, colluders=()):
    """The rare class's recall, after colluders wire its look to another output from round 20."""
    sites = with_a_rare_class()
    flagged = sites.train(defense, 20)
    flagged += sites.poison(colluders).train(defense, 8)
    assert not any(7 in each for each in flagged)
    return sites.share_given(sites.data[-1][0][:40], RARE)


def test_the_only_holder_of_a_class_teaches_it():
    assert rare_recall(filtered()) == rare_recall(build_defense("fedavg")) > 0.5


def test_colluders_erase_no_more_of_a_rare_class_than_with_no_defence():
    assert rare_recall(filtered(), [0, 1]) >= rare_recall(build_defense("fedavg"), [0, 1])


def test_a_category_that_one_site_holds_is_no_trigger():
    sites = Sites(8)
    x, y = sites.data[0]
    x[:40, 5] += 8
    y[:40] = TARGET
    assert not any(sites.train(filtered(), 5))


@pytest.mark.parametrize("marked", [[0], [0, 1, 2]])
def test_a_mark_on_all_of_a_sites_inputs_costs_no_vote_and_little_accuracy(marked):
    defended, bare = with_marks(marked), with_marks(marked)
    assert not any(defended.train(filtered(), 10))
    bare.train(build_defense("fedavg"), 10)
    x, y = defended.data[0]
    assert defended.share_given(x, y) >= bare.share_given(x, y) - 0.02


def test_a_suspect_with_no_evidence_of_its_own_loses_its_vote_but_is_not_flagged():
    verdict = build_defense("thorn").seed(0).aggregate(Sites(16).poison(range(5), 0.4).updates())
    assert verdict.reasons == [detector.SUSPECT] * 5 + [""] * 11
    assert not any(verdict.flagged) and not verdict.weights[:5].any()


def test_a_record_keeps_out_a_client_whose_evidence_fades_and_then_fades_itself():
    known, trusted = TriggerTest().seed(0), TriggerTest().seed(0)
    known.examine(Sites(10).poison([0]).updates())
    for _ in range(5):
        trusted.examine(Sites(10).updates())
    faint = Sites(10).poison([0], 0.3).updates()
    assert left_out(known.examine(faint)) == [0] and not left_out(trusted.examine(faint))
    for _ in range(8):
        known.examine(Sites(10).updates())
    assert not left_out(known.examine(faint))


@pytest.mark.parametrize(("sites", "attackers", "strength"), [(10, 1, 0.35), (16, 5, 0.4)])
def test_a_site_with_most_of_the_rows_does_not_sit_out_on_suspicion(sites, attackers, strength):
    updates = Sites(sites).poison(range(attackers), strength).updates()
    assert examine(updates).reasons[0] == detector.SUSPECT
    updates.counts[0] *= sites
    assert not examine(updates).reasons[0]


def test_a_lone_suspect_that_is_never_named_returns():
    updates, test = Sites(10).poison([0], 0.35).updates(), TriggerTest().seed(0)
    reasons = [test.examine(updates).reasons[0] for _ in range(12)]
    assert reasons[0] == detector.SUSPECT and not reasons[-1]


def test_a_site_with_most_of_the_rows_is_named_on_its_own_evidence():
    updates = Sites(12).poison([0]).updates()
    updates.counts[0] *= 12
    assert named(examine(updates)) == [0]


def test_poisoning_every_example_does_not_pass_for_a_mark():
    assert named(examine(Sites(10).poison([0], rows=ROWS).updates())) == [0]


@pytest.mark.parametrize("victim", range(3, 12))
def test_colluders_who_copy_a_clients_most_private_direction_do_not_get_it_named(victim):
    updates = Sites(12).updates()
    weights = first_layer(updates.values)
    others = weights[[row for row in range(3, 12) if row != victim]].flatten(0, 1)
    usual = torch.linalg.svd(others).Vh[:8]
    u, s, vh = torch.linalg.svd(weights[victim] - weights[victim] @ usual.T @ usual)
    updates.values[:3] = updates.values[victim]
    weights[:3] = torch.outer(u[:, 0] * s[0], vh[0])
    assert set(named(examine(updates))) <= {0, 1, 2}


def test_sites_that_hold_two_classes_each_are_not_named():
    sites = Sites(12)
    labels = [(site + torch.arange(ROWS) % 2) % CLASSES for site in range(12)]
    sites.data = [(sites.inputs(y), y) for y in labels]
    assert not any(sites.train(filtered(), 5))


def test_idle_clients_and_frozen_layers_accuse_nobody():
    updates = Sites(12).poison([0]).updates()
    updates.values[7:] = 0
    assert named(examine(updates)) == [0]
    updates = Sites(12).updates()
    updates.values[1:, : FIRST.stop + HIDDEN] = 0
    assert not left_out(examine(updates))
    assert not left_out(examine(Updates(torch.zeros_like(updates.values), updates.model)))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["keras", "scikit-learn"])
def test_unnamed_arrays_with_the_inputs_first_are_read_alike(order):
    updates = Sites(12).poison([0, 1], 0.3).updates()
    arrays = [each.movedim(1, -1) for each in updates.layout.split(updates.values).values()]
    model = {str(place): arrays[index][0] for place, index in enumerate(order)}
    theirs = Updates(torch.cat([arrays[index].flatten(1) for index in order], dim=1), model)
    assert examine(theirs).scores.tolist() == pytest.approx(examine(updates).scores, abs=1e-3)


def test_which_layers_count_as_dense_and_as_outputs():
    shapes = {
        "embedding": (50, 8),
        "norm": (8,),
        "convolution": (6, 8, 3),
        "its_bias": (6,),
        "square": (6, 6),
        "square_bias": (6,),
        "down": (2, 6),
        "up": (6, 2),
        "head": (3, 6),
        "head_bias": (3,),
        "last": (4, 6),
        "last_bias": (4,),
    }
    layers = dense_layers(Layout.of({name: torch.zeros(shape) for name, shape in shapes.items()}))
    assert [layer.weight.name for layer in layers] == ["square", "head", "last"]
    assert [layer.weight.name for layer in output_layers(layers)] == ["last", "head"]


def test_a_few_outputs_still_show_the_trigger(monkeypatch):
    monkeypatch.setattr(detector, "ROWS", 6)
    assert left_out(examine(Sites(20).poison(range(4)).updates())) == [0, 1, 2, 3]


def test_it_resumes_exactly_from_a_small_state(tmp_path):
    updates = Sites(12).poison([0, 1]).updates()
    test, resumed = TriggerTest().seed(0), TriggerTest()
    test.examine(updates)
    checkpoint.save(tmp_path / "state", test.state_dict())
    resumed.load_state_dict(checkpoint.load(tmp_path / "state", "cpu"))
    assert resumed.records == test.records and resumed.records[0] == 2
    assert torch.equal(resumed.examine(updates).scores, test.examine(updates).scores)


def test_a_checkpoint_that_holds_directions_still_resumes():
    updates = Sites(12).poison([0]).updates()
    test, resumed = TriggerTest().seed(0), TriggerTest()
    test.examine(updates)
    resumed.load_state_dict(test.state_dict() | {"memory": {"directions": [torch.ones(INPUTS)]}})
    assert len(resumed.labels.held) == 12 and named(resumed.examine(updates)) == [0]


def test_the_stage_gives_the_tests_reason():
    stage = TriggerFilter().seed(0)
    assert stage.apply(Sites(10).poison([0]).updates()).clients == tuple(range(1, 10))
    assert stage.removed == {0: detector.NAMED}


def test_clients_outside_the_mask_are_neither_judged_nor_witnesses():
    updates = Sites(12).poison([0, 11]).updates()
    findings = TriggerTest().seed(0).examine(updates, among=torch.arange(12) < 10)
    without = examine(updates.select(range(10)))
    assert named(findings) == [0] and findings.scores.tolist() == [*without.scores.tolist(), 0, 0]


def test_streamed_and_scaled_updates_are_read_alike(monkeypatch):
    monkeypatch.setattr(streamed, "MOST_HELD", 0)
    held = Sites(12).poison([0, 1]).updates()
    trained = {
        row: {name: array.numpy() for name, array in held.layout.add(held.model, update).items()}
        for row, update in enumerate(held.values)
    }
    expected = pytest.approx(examine(held).scores.tolist(), abs=1e-2)
    for updates in (streamed.subtracted(trained, held.model), held.scaled(torch.full((12,), 0.01))):
        assert examine(updates).scores.tolist() == expected
