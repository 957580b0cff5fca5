import pytest

from fedthorn.experiments.studies.tally import tally
from fedthorn.runs.folder import OutputFolder


def test_distances_and_mean_shares_are_stored_for_the_page(tmp_path):
    folder = OutputFolder.create(tmp_path, "study", {})
    young = {(0, "true rows"): 0.5, (0, "ours"): 0.75, (1, "true rows"): 0.5, (1, "ours"): 0.45}
    for (seed, source), share in young.items():
        place = {"dataset": "d", "seed": seed, "column": "age", "label": 0, "source": source}
        shares = {"young": share, "old": 1 - share}
        folder.append(
            "distributions", [place | {"value": v, "share": s} for v, s in shares.items()]
        )
    tally(folder)
    figures = folder.figures(dict)
    # A quarter of the rows would have to move on one seed, and a twentieth on the other.
    assert [row["distance"] for row in figures["distances"]] == [pytest.approx(0.15)]
    means = {(row["source"], row["value"]): row["share"] for row in figures["distributions"]}
    assert means["ours", "young"] == pytest.approx(0.6)
