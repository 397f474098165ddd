"""Keeping the decoders' harmless log messages off the terminal."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_this_thread = threading.local()


@contextmanager
def ignoring_log(logger_name: str, pattern: str) -> Iterator[None]:
    """Drop the messages from this thread in which ``pattern`` is found."""
    logging.getLogger(logger_name).addFilter(_is_wanted)  # Adding it again does nothing.
    _this_thread.pattern = pattern
    try:
        yield
    finally:
        _this_thread.pattern = None


def _is_wanted(record: logging.LogRecord) -> bool:
    pattern = getattr(_this_thread, "pattern", None)
    return pattern is None or not re.search(pattern, record.getMessage())
