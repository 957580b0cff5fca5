import runpy
from pathlib import Path

import pytest

from fedthorn.runs.folder import OutputFolder

DEMO = Path(__file__).parents[1] / "examples" / "demo.py"


@pytest.mark.slow
def test_the_demo_shows_what_it_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(DEMO), run_name="__main__")
    reports = [Path(word) for word in capsys.readouterr().out.split() if word.endswith(".html")]
    assert all(report.exists() for report in reports)
    summaries = [OutputFolder(report.parent).summary for report in reports]
    poisoning, backdoor, audit = summaries[:4], summaries[4:8], summaries[8]

    wrecked, *defended, oracle = (each["accuracy"] for each in poisoning)
    assert wrecked < 0.3
    assert min(defended) > oracle - 0.05

    fedavg, _, thorn, oracle = backdoor
    assert fedavg["backdoor_success"] > 0.9
    assert thorn["backdoor_success"] < 0.1
    assert thorn["accuracy"] > oracle["accuracy"] - 0.05

    assert audit["exact_rows"] > 0.9
    assert audit["membership_tpr"] > 0.9 > 0.1 > audit["membership_control_tpr"]
    assert min(finding["exact_rows"] for finding in audit["findings"]) == 0
