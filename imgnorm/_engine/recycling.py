"""Using the memory of large results again, once nothing refers to them.

The system zeroes new memory page by page, which takes longer than normalising does. So a large
result lives in a memory map of its own, which becomes idle when the last view of it dies.
"""

import contextlib
import mmap
import os
import weakref
from collections import deque

import numpy as np

# In bytes. The C allocator recycles smaller blocks by itself.
SMALLEST_RECYCLED = 32 << 20

# These bound the memory that is held while no result uses it.
_MAX_IDLE_BYTES = 1 << 30
_MAX_IDLE_BLOCKS = 4

# A block serves a smaller result too, unless it is more than this many times the result's size.
_MAX_OVERSIZE = 1.25

# Blocks are whole huge pages, which take far fewer page faults than ordinary ones.
_HUGE_PAGE = 2 << 20

# The idle blocks, oldest first. A result can die on any thread and in the middle of any function,
# so a lock could deadlock. Each operation on a deque is atomic, and this file relies on that.
_idle: deque[mmap.mmap] = deque(maxlen=_MAX_IDLE_BLOCKS)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def empty_bytes(nbytes: int) -> np.ndarray:
    """Return an array of uninitialised bytes, in an idle block if one fits.

    Every view of the array, however it was made, keeps it alive and so keeps the block in use.
    """
    if os.environ.get("IMGNORM_REUSE_MEMORY") == "0" or nbytes > _MAX_IDLE_BYTES:
        _idle.clear()
        return np.empty(nbytes, np.uint8)
    block = _take_idle_block(nbytes)
    if block is None:
        block = _new_block(nbytes)
    array = np.frombuffer(block, np.uint8, nbytes)
    finalizer = weakref.finalize(array, _make_idle, block)
    finalizer.atexit = False  # at exit, the array may still be in use
    return array


def _take_idle_block(nbytes: int) -> mmap.mmap | None:
    """Remove and return the newest idle block that fits, or return None.

    If none fits, all but the newest are freed, so that ever new sizes do not pile up.
    """
    unsuitable: list[mmap.mmap] = []
    while True:
        try:
            block = _idle.pop()
        except IndexError:
            _idle.extend(unsuitable[:1])
            return None
        if nbytes <= len(block) <= nbytes * _MAX_OVERSIZE:
            _idle.extend(unsuitable)
            return block
        unsuitable.append(block)


def _new_block(nbytes: int) -> mmap.mmap:
    """Map at least ``nbytes`` of new memory, giving up the idle blocks if that is what it takes."""
    size = nbytes + -nbytes % _HUGE_PAGE  # rounded up to whole pages
    try:
        # The map is private, so that a forked child cannot write to its parent's results.
        block = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        if not _idle:
            raise MemoryError(f"There is not enough memory for {nbytes:,} bytes.") from error
        _idle.clear()
        return _new_block(nbytes)
    _advise(block, "MADV_HUGEPAGE")
    return block


def _make_idle(block: mmap.mmap) -> None:
    """Offer a dead result's block to later results, and free the oldest if too much is idle."""
    _advise(block, "MADV_FREE")  # the system may take the pages if it runs short
    _idle.append(block)
    with contextlib.suppress(IndexError):  # another thread may take the last one
        while sum(map(len, _idle.copy())) > _MAX_IDLE_BYTES:
            _idle.popleft()


def _advise(block: mmap.mmap, advice: str) -> None:
    """Give the system the named ``madvise`` hint about a block, if it has that hint."""
    with contextlib.suppress(AttributeError, OSError):
        block.madvise(getattr(mmap, advice))
