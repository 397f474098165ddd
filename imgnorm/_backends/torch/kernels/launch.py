# mypy: disable-error-code="no-untyped-def"
"""What the kernels share: where pixels lie in memory, and launches that skip Triton's look-up."""

import subprocess
import tempfile
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime.errors import PTXASError

# Loops over channels are unrolled for up to this many, which covers RGBA.
FEW_CHANNELS = tl.constexpr(4)

# Offsets within an image have 32 bits, which is faster. From this size on they get 64. It is half
# of their range, since the last tile reaches beyond the image.
_SMALLEST_HUGE = 2**30

_BUILD_ADVICE = "The kernels need a C compiler, Python's headers and the CUDA driver."

Launch = Callable[..., None]


@triton.jit
def position(pixel, width, MANY_ROWS: tl.constexpr):
    """Return the row and the column of a pixel, without dividing if there is only one row."""
    if MANY_ROWS:
        row = pixel // width
        column = pixel % width
    else:
        row = 0
        column = pixel
    return row, column


@triton.jit
def address(array, strides, n, c, row, column):
    """Return the address of ``array[n, c, row, column]``.

    ``n`` and ``c`` must have 64 bits. The row and the column need them only if ``is_huge``.
    """
    return array + n * strides[0] + c * strides[1] + (row * strides[2] + column * strides[3])


def kernel_strides(view: torch.Tensor | None) -> tuple[int, ...] | None:
    """Return a tensor's strides, with 0 for each axis of length 1.

    Such an axis may have any stride, and an odd one would make Triton assume the worst alignment.
    """
    if view is None:
        return None
    axes = zip(view.shape, view.stride(), strict=True)
    return tuple([stride if length > 1 else 0 for length, stride in axes])


def channels_per_run(view: torch.Tensor) -> int | None:
    """Return 1 for dense planes, C for dense images with their channels last, and else None."""
    if view[0, 0].is_contiguous():
        return 1
    if view[0].permute(1, 2, 0).is_contiguous():
        return view.shape[1]
    return None


def has_channels_last(view: torch.Tensor) -> bool:
    """Return whether a pixel's channels lie closer together than neighbouring pixels do."""
    return view.shape[1] > 1 and view.stride(1) < view.stride(3)


def is_huge(*views: torch.Tensor | None) -> bool:
    """Return whether offsets within one image of any of the tensors need more than 32 bits."""
    for view in views:
        if view is None:
            continue
        _, _, n_rows, width = view.shape
        span_of_pixels = n_rows * width * max(view.stride(3), 1)
        span_of_rows = n_rows * view.stride(2)
        if max(span_of_pixels, span_of_rows) >= _SMALLEST_HUGE:
            return True
    return False


@lru_cache(maxsize=256)
def cached_launch(kernel: Any, n_programs: int, num_warps: int, **fixed: Any) -> Launch:
    """Return a function that launches the kernel, given its first arguments, which are tensors.

    ``fixed`` has all the other arguments. Triton would inspect every argument at each launch to
    find the compiled code. This function remembers that code, and inspects only the tensors.
    """
    grid = (n_programs, 1, 1)
    others = [fixed[name] for name in kernel.arg_names[-len(fixed) :]]
    compiled: dict[tuple[Any, ...], Launch] = {}

    def launch(*tensors: Any) -> None:
        device = tensors[0].get_device()
        # Triton compiles for each pointer's type, and for whether it is a multiple of 16.
        pointers = [
            None if tensor is None else (tensor.dtype, tensor.data_ptr() % 16 == 0)
            for tensor in tensors
        ]
        key = (device, *pointers)
        with torch.cuda.device(device):
            if key in compiled:
                compiled[key](*tensors, *others)  # on the current stream
                return
            binary = kernel[grid](*tensors, *others, num_warps=num_warps)
            if binary is not None:  # Triton's interpreter compiles nothing
                compiled[key] = binary[grid]

    return launch


@triton.jit
def empty_kernel():
    """Do nothing. Launching this shows whether Triton can build a kernel at all."""


def find_obstacle(device: torch.device) -> str | None:
    """Return why Triton cannot build kernels for this device and what would help, or else None.

    An error that may pass, such as a lack of memory on the device, is raised instead.
    """
    # A cache that was filled earlier may hold the empty kernel but not the others, so launching
    # that kernel does not show whether the folder can be written.
    cache_folder = triton.knobs.cache.dir
    try:
        Path(cache_folder).mkdir(parents=True, exist_ok=True)
        Path(tempfile.mkdtemp(dir=cache_folder)).rmdir()
    except OSError as error:
        return (
            f"Triton cannot write to its cache, {cache_folder} ({error.strerror}). "
            "Set TRITON_CACHE_DIR to a writable folder."
        )

    current_device = -1
    try:
        with torch.cuda.device(current_device if device.index is None else device.index):
            empty_kernel[(1,)]()
    except (FileNotFoundError, subprocess.CalledProcessError, PTXASError) as error:
        return f"A compiler is missing or unusable ({error}). {_BUILD_ADVICE}"
    except (RuntimeError, AssertionError) as error:
        # Triton has no types of error for these two, so only the text tells them apart.
        if "C compiler" in str(error) or "libcuda.so" in str(error):
            return f"Triton cannot build its launcher ({error}). {_BUILD_ADVICE}"
        raise
    return None
