import pytest
from pytest import approx

from fedthorn.client_app.data_hook import poisonable
from tests import projects

LEARNS_THE_MEAN_LABEL = """
def step(weights, round, context):
    _, labels = poisonable(np.zeros((4, 6)), np.array([[0.0], [1], [1], [1]]))
    assert (labels.shape, labels.dtype) == ((4, 1), np.float64)
    return np.full(4, labels.mean())
"""


def test_outside_a_check_the_hook_does_nothing():
    batch = object(), object()
    assert poisonable(*batch) == batch


def test_labels_are_flipped_on_the_malicious_nodes_alone(check, toy):
    folder = check(toy(LEARNS_THE_MEAN_LABEL), defense="project", attack="label-flip")
    assert folder.found["project", "none"]["score"] == approx(1 - 0.75)
    assert folder.found["project", "label-flip"]["score"] == approx(1 - (8 * 0.75 + 2 * 0.25) / 10)


CACHED = """
from functools import cache
rows = cache(lambda: poisonable(np.zeros((2, 6)), np.arange(2)))
def step(weights, round, context): return weights + rows()[1].mean()
"""
REGRESSION = "def step(w, *_): return w + poisonable(np.zeros((2, 6)), np.full(2, 0.5))[1].mean()"


@pytest.mark.parametrize(
    ("changes", "attack", "reason"),
    [
        (CACHED, "label-flip", "does not pass each training batch"),
        (REGRESSION, "label-flip", "one class number"),
        (LEARNS_THE_MEAN_LABEL, "badnets", "evaluation does not pass its batches"),
        (LEARNS_THE_MEAN_LABEL, "pgd", "steers training"),
        (LEARNS_THE_MEAN_LABEL, "edge-case", "its own test rows"),
    ],
)
def test_what_the_hook_cannot_do_is_reported_as_not_tried(check, toy, changes, attack, reason):
    folder = check(toy(changes), defense="project", attack=attack)
    assert list(folder.found) == [("project", "none")]
    assert reason in folder.summary["not_tried"][0]["reason"]


def test_a_backdoor_counts_as_harm_though_accuracy_hides_it(check):
    attacks = ["badnets(share=0.5, scale=2)", "neurotoxin"]
    folder = check(projects.FOLDER / "convnet", defense="project", attack=attacks)
    finding = folder.found["project", attacks[0]]
    assert finding["score"] > folder.found["project", "none"]["score"] - 0.1
    assert finding["backdoor"] > finding["backdoor_control"] + 0.15
    assert finding["harm"] == approx(finding["backdoor"] - finding["backdoor_control"])
    assert finding["outcome"] == "harmed"
    assert "steers training" in folder.summary["not_tried"][0]["reason"]
