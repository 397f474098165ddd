import pytest

from tests.backends.torch import gpus


@pytest.fixture(params=gpus.PARAMS)
def gpu(request, monkeypatch):
    """Runs a test on the pretend device, and on a real one: see gpus.py."""
    with gpus.activated(request.param, monkeypatch) as gpu:
        yield gpu
