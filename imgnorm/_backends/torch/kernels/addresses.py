# mypy: disable-error-code="no-untyped-def"
"""Where pixels lie in memory: what the kernels compute, and what their launchers find out."""

import torch
import triton
import triton.language as tl

FEW_CHANNELS = tl.constexpr(4)  # for which a kernel is unrolled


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
