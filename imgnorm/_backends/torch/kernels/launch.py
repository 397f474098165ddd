# mypy: disable-error-code="no-untyped-def"
"""Launching a kernel again without Triton's look-up, which takes longer than a small batch."""

import subprocess
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import triton
from triton.runtime.errors import PTXASError

Launch = Callable[..., None]


@lru_cache(maxsize=256)
def keep_launch(kernel: Any, n_programs: int, num_warps: int, **fixed: Any) -> Launch:
    """A function of the kernel's first arguments, its tensors. ``fixed`` names all the others."""
    grid = (n_programs, 1, 1)
    others = [fixed[name] for name in kernel.arg_names[-len(fixed) :]]
    compiled: dict[tuple[Any, ...], Launch] = {}

    def launch(*tensors: Any) -> None:
        device = tensors[0].get_device()
        # Triton compiles for each pointer's type, and for whether it is a multiple of 16.
        key = (device, *[t if t is None else (t.dtype, t.data_ptr() % 16 == 0) for t in tensors])
        with torch.cuda.device(device):
            if key in compiled:
                compiled[key](*tensors, *others)  # on the current stream
                return
            binary = kernel[grid](*tensors, *others, num_warps=num_warps)
            if binary is not None:  # the interpreter makes none
                compiled[key] = binary[grid]

    return launch


@triton.jit
def empty_kernel():
    pass


def check_compilers(device: torch.device) -> None:
    """Raise ImportError if Triton lacks a tool to build any kernel at all for this device."""
    try:
        with torch.cuda.device(-1 if device.index is None else device.index):
            empty_kernel[(1,)]()
    except (FileNotFoundError, subprocess.CalledProcessError, PTXASError) as error:
        raise ImportError(f"a compiler is missing or unusable: {error}") from error
    except (RuntimeError, AssertionError) as error:
        if "C compiler" in str(error) or "libcuda.so" in str(error):
            raise ImportError(str(error)) from error
        raise
