"""Making symbolic links, on the systems that allow it."""

import pytest


def make_link(link, target):
    """Make a symbolic link, or skip the test. Windows may refuse, and Wine makes nothing."""
    try:
        link.symlink_to(target)
    except OSError:
        pytest.skip("this user may not make symbolic links")
    if not link.is_symlink():
        pytest.skip("this system has no symbolic links")
