# mypy: disable-error-code="no-untyped-def"
"""What the kernels share: where pixels lie in memory, and launches that skip Triton's look-up."""

import subprocess
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime.errors import PTXASError

FEW_CHANNELS = tl.constexpr(4)  # for which a kernel is unrolled

Launch = Callable[..., None]


@triton.jit
def position(pixel, width, MANY_ROWS: tl.constexpr):
    if MANY_ROWS:
        row, column = pixel // width, pixel % width
    else:
        row, column = 0, pixel
    return row, column


@triton.jit
def address(array, strides, n, c, row, column):
    """``n`` and ``c`` are 64-bit. Rows and columns are so only where ``is_huge``."""
    return array + n * strides[0] + c * strides[1] + (row * strides[2] + column * strides[3])


def steps_of(view: torch.Tensor | None) -> tuple[int, ...] | None:
    """The strides, with 0 for an axis of length 1, which spoils no alignment."""
    if view is None:
        return None
    return tuple([step * (n > 1) for n, step in zip(view.shape, view.stride(), strict=True)])


def woven_channels(view: torch.Tensor) -> int | None:
    """How many channels share a dense run: 1 in dense planes, C in dense pixels, or else None."""
    if view[0, 0].is_contiguous():
        return 1
    return view.shape[1] if view[0].permute(1, 2, 0).is_contiguous() else None


def has_channels_last(view: torch.Tensor) -> bool:
    return view.shape[1] > 1 and view.stride(1) < view.stride(3)


def is_huge(*views: torch.Tensor | None) -> bool:
    """Whether offsets within one image come near the end of 32 bits."""
    return any(
        view.shape[2] * view.shape[3] * max(view.stride(3), 1) >= 2**30
        or view.shape[2] * view.stride(2) >= 2**30
        for view in views
        if view is not None
    )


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
