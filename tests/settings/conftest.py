import pytest


@pytest.fixture(autouse=True)
def _no_cache_dir(monkeypatch):
    """The suite sets this variable, and these tests compare whole settings with their defaults."""
    monkeypatch.delenv("FOVEAL_CACHE_DIR", raising=False)
