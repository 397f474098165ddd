"""A lock for each estimator, kept outside of it so that it can still be copied and pickled."""

import os
import threading
from typing import Any
from weakref import WeakKeyDictionary

_locks: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)  # the threads that held them are gone


def lock_of(estimator: Any) -> Any:
    """Held through ``partial_fit``, which reads the state and then replaces it."""
    return _locks.setdefault(estimator, threading.RLock())
