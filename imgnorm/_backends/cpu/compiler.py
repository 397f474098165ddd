"""Compiling kernels with Numba, safely across processes, forks, damaged caches and Ctrl-C."""

import hashlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock

# A child that is forked while another thread compiles would inherit a lock that nobody can
# release. So a fork waits for the compiler.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )

_OPTIONS = {
    "nogil": True,  # so that threads run side by side
    "error_model": "numpy",  # division by zero raises nothing, so it needs no branch
    "fastmath": {"contract"},  # allows fused multiply-add, but keeps NaN and the order of sums
}


def array_type(dtype: str, ndim: int, *, writable: bool = False) -> Any:
    """Return a Numba array type that accepts any strides, so that one kernel serves them all."""
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "A", readonly=not writable)


def is_kernel_safe(array: np.ndarray) -> bool:
    """Return whether a kernel would read the array correctly.

    Numba itself lets an unaligned or byte-swapped array through, without an error.
    """
    return type(array) is np.ndarray and array.dtype.isnative and array.flags.aligned


def compile_kernel(function: Any, variant: tuple, signature: tuple) -> Callable[..., Any]:
    """Compile a function for one signature, using the disk cache if that is possible.

    ``variant`` must hold every choice that the function's code depends on.
    """
    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "NUMBA_DISABLE_JIT is set, but imgnorm's CPU kernels cannot run uncompiled. "
            "Unset it, or pass backend='torch'."
        )
    with _ctrl_c_postponed(), global_compiler_lock:
        try:
            kernel = _compile_with_cache(function, variant, signature)
        except Exception:
            # There may be no writable folder, or the disk may be full. If the fault is in the
            # kernel instead, compiling without the cache raises it again.
            kernel = numba.njit(**_OPTIONS)(function)
            kernel.compile(signature)
        # Arguments of other types are now converted or refused, and never compiled for.
        kernel.disable_compile()
    return kernel


def _compile_with_cache(function: Any, variant: tuple, signature: tuple) -> Any:
    """Load a kernel from Numba's disk cache, or compile it and store it there."""
    # Numba names its cache files after the function. If variants shared a name, processes could
    # overwrite each other's machine code. The name also covers this package's source, because
    # Numba would not notice an edit to a helper in another file.
    digest = hashlib.sha256(_build_id() + repr(variant).encode()).hexdigest()
    function.__qualname__ = f"{function.__name__}_{digest[:20]}"
    kernel = numba.njit(cache=True, **_OPTIONS)(function)
    with _verified_cache(Path(kernel.stats.cache_path), function.__qualname__):
        kernel.compile(signature)
    return kernel


@contextmanager
def _verified_cache(folder: Path, name: str) -> Iterator[None]:
    """Delete a kernel's cache files if they are damaged, and afterwards record their checksum.

    Numba runs whatever bytes it finds in its cache, so a damaged file could crash the process.
    """

    def cache_files() -> list[Path]:
        return sorted(folder.glob(f"*.{name}-*.nb[ci]"))

    def checksum() -> bytes:
        return hashlib.sha256(b"".join(path.read_bytes() for path in cache_files())).digest()

    record = folder / f"{name}.sha256"
    recorded = record.read_bytes() if record.exists() else None
    if recorded != checksum():
        for path in cache_files():
            path.unlink(missing_ok=True)
    yield
    current = checksum()
    if recorded != current:
        with suppress(OSError):  # without a record, the next process compiles again
            record.write_bytes(current)


@contextmanager
def _ctrl_c_postponed() -> Iterator[None]:
    """Hold back Ctrl-C until the block ends.

    Inside the compiler it would leave objects half made, and in LLVM's callbacks it would be lost.
    """
    handler = signal.getsignal(signal.SIGINT)
    # Only the main thread receives signals, and only a handler in Python can be called later.
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])


@cache
def _build_id() -> bytes:
    """Return a hash of what the machine code depends on: this folder's source and the processor."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    processor = numba.config.CPU_NAME or binding.get_host_cpu_name()
    return hashlib.sha256(b"".join([*sources, processor.encode()])).digest()
