import pytest


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """Privacy accounts last, so each test has a home folder of its own."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
