import signal

import pytest


@pytest.fixture
def ctrl_c(ctrl_c_is_heard):
    """A function that presses Ctrl-C."""
    return lambda: signal.raise_signal(signal.SIGINT)
