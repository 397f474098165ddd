import contextlib
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import every_backend

# Seeded, and with no deadline: a first example may have to compile a kernel.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def disk_with_room_for():
    """A context in which no file can grow beyond so many bytes."""
    resource = pytest.importorskip("resource")

    @contextlib.contextmanager
    def limited(nbytes):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited


@pytest.fixture(scope="session")
def reference_data():
    """The folder of other people's files that IMGNORM_TEST_DATA names."""
    folder = os.environ.get("IMGNORM_TEST_DATA")
    if not folder:
        pytest.skip("IMGNORM_TEST_DATA is not set")
    assert Path(folder).is_dir(), f"IMGNORM_TEST_DATA={folder} is not a folder"
    return Path(folder)


@pytest.fixture
def ctrl_c_is_heard():
    """A test run in the background starts with it ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=every_backend.PARAMS)
def backend(request, monkeypatch):
    """Runs a test on each back end: see tests/every_backend.py."""
    return every_backend.activate(request.param, monkeypatch)


def pytest_ignore_collect(collection_path, config):
    """With ``-m cuda``, leave out files without such tests, which may need more packages."""
    if config.option.markexpr == "cuda" and collection_path.match("test_*.py"):
        source = collection_path.read_text(encoding="utf-8")
        if not re.search(r"mark\.cuda|def \w+\([^)]*\b(backend|gpu)\b", source):
            return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    interpreted = set()
    for item in items:
        # Triton's interpreter is slow, so only the first case of each test is quick.
        if getattr(getattr(item, "callspec", None), "params", {}).get("backend") == "interpreter":
            if item.function in interpreted or hasattr(item.function, "hypothesis"):
                item.add_marker(pytest.mark.slow)
            interpreted.add(item.function)
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="there is no CUDA device"))
