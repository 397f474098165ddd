# mypy: disable-error-code="no-untyped-def"
"""The kernel behind every transform: one pass that converts, reorders, computes and casts."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import types

from imgnorm._backends.cpu.compiler import array_type, compile_kernel
from imgnorm._backends.cpu.elements import STORAGE_TYPES, decode, encode, is_valid, pointer
from imgnorm._backends.cpu.streaming import bytes_to_line, fence, stream

# Elements of all channels in one run, which stays in the first-level cache.
_RUN = 3072
_STREAMED_RUN = 1536


class Variant(NamedTuple):
    """What a kernel is compiled for. A step is in elements along a row; 0 means any."""

    source: str
    target: str
    source_step: int
    target_step: int
    mask_step: int | None
    nodata: bool
    guarded: bool  # clips, and fills missing pixels
    image: str | None  # "centre" or "bias"
    staged: bool  # a run is complete before any of it is written
    mirrors: bool
    streams: bool  # a staged run goes around the caches, so the output must have no gaps in it


@cache
def apply_kernel(variant: Variant, real_name: str) -> Callable[..., None]:
    """``real_name`` is the type of the arithmetic, which can change with the constants."""
    source, target, source_step, target_step, mask_step = variant[:5]
    guarded, staged = variant.guarded, variant.staged
    mirrors, streams = variant.mirrors, variant.streams
    real = np.dtype(real_name).type
    masked = mask_step is not None
    centre_image, bias_image = variant.image == "centre", variant.image == "bias"
    # A pixel's channels are adjacent in the output, and a fixed count lets their stores vectorise.
    interleaved = target_step > 1
    in_runs, run_size = staged or source_step != 1, _STREAMED_RUN if streams else _RUN

    def apply(x, missing, nodata, terms, image, order, mirror, fill, out):
        n_images, n_channels, n_rows, width = out.shape
        step = source_step if source_step else x.strides[3] // x.itemsize
        missing_step = 0
        if masked:
            missing_step = mask_step if mask_step else missing.strides[3]
        run = max(run_size // n_channels // 64 * 64, 64) if in_runs else width
        if staged:
            stage = np.empty((n_channels, run), out.dtype)
        if streams:
            packed = np.empty(n_channels * run, out.dtype)

        for n in range(n_images):
            own = n if terms.shape[1] > 1 else 0
            for row in range(n_rows):
                lead = 0
                if streams and target_step == 1:  # so that later runs start on a line
                    lead = -(bytes_to_line(pointer(out, (n, 0, row, 0))) // out.itemsize) % run
                for boundary in range(-lead, width, run):
                    start = max(boundary, 0)
                    length = min(boundary + run, width) - start
                    for c in range(n_channels):
                        pixels = pointer(x, (n, order[c], row, start))
                        mask = pointer(missing, (n, order[c], row, start))
                        upper = pointer(image, (0, c, row, start))
                        lower = pointer(image, (1, c, row, start))
                        if staged:
                            results = pointer(stage, (c, 0))
                        else:
                            results = pointer(out, (n, c, row, start))
                        centre, gain, bias = terms[0, own, c], terms[1, own, c], terms[2, own, c]
                        low, high = terms[3, own, c], terms[4, own, c]
                        for i in range(length):
                            value = real(decode(pixels[i * step], source))
                            y = value - centre
                            if centre_image:
                                y = (y - upper[i]) - lower[i]
                            y = y * gain + bias
                            if bias_image:
                                y = (y + lower[i]) + upper[i]
                            if guarded:
                                y = low if y < low else y
                                y = high if y > high else y
                                y = (
                                    y
                                    if is_valid(value, nodata, mask, i * missing_step, 0)
                                    else fill
                                )
                            results[i] = encode(y, target)
                    if not staged:
                        continue

                    flips = False
                    if mirrors:
                        flips = mirror[n if len(mirror) > 1 else 0]
                    first = width - start - length if flips else start
                    if target_step == 1:
                        for c in range(n_channels):
                            ready, results = (
                                pointer(stage, (c, 0)),
                                pointer(out, (n, c, row, first)),
                            )
                            if flips:
                                turned = pointer(packed, (0,)) if streams else results
                                for i in range(length):
                                    turned[i] = ready[length - 1 - i]
                                ready = turned
                            if streams:
                                stream(results, ready, length)
                            elif not flips:
                                for i in range(length):
                                    results[i] = ready[i]
                        continue

                    for c in range(n_channels if flips else 0):
                        ready = pointer(stage, (c, 0))
                        for i in range(length // 2):
                            ready[i], ready[length - 1 - i] = ready[length - 1 - i], ready[i]
                    ready, corner = pointer(stage, (0, 0)), pointer(out, (n, 0, row, first))
                    results = pointer(packed, (0,)) if streams else corner
                    if interleaved:
                        for i in range(length):
                            for c in range(target_step):
                                results[i * target_step + c] = ready[c * run + i]
                    else:
                        c_step = out.strides[1] // out.itemsize
                        out_step = out.strides[3] // out.itemsize
                        for c in range(n_channels):
                            for i in range(length):
                                results[c * c_step + i * out_step] = ready[c * run + i]
                    if streams:
                        stream(corner, results, length * n_channels)
        if streams:
            fence()

    real_type = getattr(types, real_name)
    signature = (
        array_type(STORAGE_TYPES.get(source, source), 4),
        array_type("uint8", 4) if masked else types.none,
        real_type if variant.nodata else types.none,
        array_type(real_name, 3),
        array_type(real_name, 4) if variant.image else types.none,
        array_type("intp", 1),
        array_type("bool", 1) if mirrors else types.none,
        real_type,
        array_type(STORAGE_TYPES.get(target, target), 4, writable=True),
    )
    return compile_kernel(apply, (variant, real_name), signature)
