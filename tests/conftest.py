import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Seeded, and with no deadline: a first example may have to compile a kernel.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference_data():
    """The folder of other people's files that IMGNORM_TEST_DATA names."""
    folder = os.environ.get("IMGNORM_TEST_DATA")
    if not folder:
        pytest.skip("IMGNORM_TEST_DATA is not set")
    assert Path(folder).is_dir(), f"IMGNORM_TEST_DATA={folder} is not a folder"
    return Path(folder)
