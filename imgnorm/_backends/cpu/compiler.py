"""Compiling kernels with Numba, and the cures for the ways in which that goes wrong."""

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

# A child forked while another thread compiles would inherit a lock that nobody can release.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )

_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}


def array_type(dtype: str, ndim: int, *, writable: bool = False) -> Any:
    """An argument type that takes any strides, so that they need no specialisations."""
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "A", readonly=not writable)


def is_kernel_safe(array: np.ndarray) -> bool:
    """Whether a kernel would read the array right. Numba lets the others through in silence."""
    return type(array) is np.ndarray and array.dtype.isnative and array.flags.aligned


def compile_kernel(function: Any, variant: tuple, signature: tuple) -> Callable[..., Any]:
    """Compile one specialisation, or load it from the disk cache if that works."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "NUMBA_DISABLE_JIT is set, but imgnorm's CPU kernels cannot run uncompiled. "
            "Unset it, or pass backend='torch'."
        )
    with _ctrl_c_postponed(), global_compiler_lock:
        try:
            # The name is the cache's file name. Processes that shared one would overwrite each
            # other's machine code, and Numba would not notice an edit to a helper's file.
            digest = hashlib.sha256(_build_id() + repr(variant).encode()).hexdigest()
            function.__qualname__ = f"{function.__name__}_{digest[:20]}"
            kernel = numba.njit(cache=True, **_OPTIONS)(function)
            with _verified(Path(kernel.stats.cache_path), function.__qualname__):
                kernel.compile(signature)
        except Exception:  # no writable folder, or a full disk; a real fault is raised again here
            kernel = numba.njit(**_OPTIONS)(function)
            kernel.compile(signature)
        kernel.disable_compile()
    return kernel


@contextmanager
def _verified(folder: Path, name: str) -> Iterator[None]:
    """Discard a kernel's cached files unless they are as written. Numba would run any bytes."""

    def files() -> list[Path]:
        return sorted(folder.glob(f"*.{name}-*.nb[ci]"))

    def checksum() -> bytes:
        return hashlib.sha256(b"".join(path.read_bytes() for path in files())).digest()

    record = folder / f"{name}.sha256"
    recorded = record.read_bytes() if record.exists() else None
    if recorded != checksum():
        for path in files():
            path.unlink(missing_ok=True)
    yield
    if recorded != (now := checksum()):
        with suppress(OSError):
            record.write_bytes(now)


@contextmanager
def _ctrl_c_postponed() -> Iterator[None]:
    """Inside the compiler, Ctrl-C leaves objects half made, and in LLVM's callbacks it is lost."""
    handler = signal.getsignal(signal.SIGINT)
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
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    machine = numba.config.CPU_NAME or binding.get_host_cpu_name()
    return hashlib.sha256(b"".join([*sources, machine.encode()])).digest()
