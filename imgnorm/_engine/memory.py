"""Using the memory of a large result again, once nothing refers to it.

The system zeroes new memory page by page, which takes longer than normalising does. The C
allocator reuses smaller blocks by itself.
"""

import contextlib
import mmap
import os
import weakref
from collections import deque

import numpy as np

SMALLEST = 32 << 20  # bytes
_MAX_IDLE_BYTES = 1 << 30
_HUGE_PAGE = 2 << 20

# No lock: a result can die, and so come here, on any thread and in the middle of any function.
_idle: deque[mmap.mmap] = deque(maxlen=4)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def large_array(nbytes: int) -> np.ndarray:
    """Bytes of any content. Every view of them, however it was made, keeps this array alive."""
    if os.environ.get("IMGNORM_REUSE_MEMORY") == "0" or nbytes > _MAX_IDLE_BYTES:
        _idle.clear()
        return np.empty(nbytes, np.uint8)
    block = _take_idle(nbytes)
    if block is None:
        try:
            block = mmap.mmap(-1, nbytes + -nbytes % _HUGE_PAGE, access=mmap.ACCESS_COPY)
        except OSError as error:
            if _idle:  # which may be all that stands in the way
                _idle.clear()
                return large_array(nbytes)
            raise MemoryError(f"There is not enough memory for {nbytes:,} bytes.") from error
        _advise(block, "MADV_HUGEPAGE")
    array = np.frombuffer(block, np.uint8, nbytes)
    weakref.finalize(array, _retire, block).atexit = False
    return array


def _take_idle(nbytes: int) -> mmap.mmap | None:
    """If none fits, all but the newest are freed, so that ever new sizes do not pile up."""
    others: list[mmap.mmap] = []
    with contextlib.suppress(IndexError):
        while True:
            block = _idle.pop()
            if nbytes <= len(block) <= nbytes * 1.25:
                _idle.extend(others)
                return block
            others.append(block)
    _idle.extend(others[:1])
    return None


def _retire(block: mmap.mmap) -> None:
    _advise(block, "MADV_FREE")  # the system may take the pages if it runs short
    _idle.append(block)
    with contextlib.suppress(IndexError):
        while sum(map(len, _idle.copy())) > _MAX_IDLE_BYTES:
            _idle.popleft()


def _advise(block: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # not every system takes it
        block.madvise(getattr(mmap, advice))
