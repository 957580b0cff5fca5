import sys

import pytest

from fedthorn.core import requirements
from fedthorn.errors import FedthornError


@pytest.mark.parametrize("version", ["1.43.0", "1.420.0", "2.0.0"])
def test_an_untested_flower_is_refused_with_the_way_out(version, monkeypatch):
    monkeypatch.setattr(requirements.metadata, "version", lambda name: version)
    with pytest.raises(FedthornError, match=rf"{version} is installed.*'flwr==1\.42\.\*'"):
        requirements.require_tested_flower("fedthorn check")


def test_a_patch_release_is_taken(monkeypatch):
    monkeypatch.setattr(requirements.metadata, "version", lambda name: "1.42.7")
    assert requirements.require_tested_flower("fedthorn check") is None


def test_a_missing_ray_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(FedthornError, match=r"^the flower engine needs Ray.*flwr\[simulation\]'$"):
        requirements.require_ray("the flower engine")
