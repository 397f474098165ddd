# mypy: disable-error-code="no-untyped-def"
"""The kernel behind every transform. One pass converts, reorders, computes and casts.

The kernel cuts each row into *runs* that fit in the first-level cache, and computes a run one
channel at a time. In the simplest case, the results go straight to the output. Otherwise they are
*staged*: they wait in a small buffer until all channels of the run are done, and are then copied
out. Staging lets the kernel work in place, mirror, interleave the channels and use streaming
stores, all with the same arithmetic loop.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import njit, types

from imgnorm._backends.cpu.compiler import array_type, compile_kernel
from imgnorm._backends.cpu.intrinsics import (
    STORAGE_TYPES,
    bytes_to_line,
    decode,
    encode,
    fence,
    is_valid,
    pointer,
    stream,
)

# The elements in a run, over all its channels. As float32 they take 12 kB, so they stay in the
# first-level cache. A streamed run may pass through two buffers, so it is half as long.
_RUN_SIZE = 3072
_STREAMED_RUN_SIZE = 1536

# A run's length is a multiple of this, so that it fills whole vectors and whole cache lines.
_RUN_MULTIPLE = 64


class Variant(NamedTuple):
    """The choices that ``apply_kernel`` is compiled for."""

    source: str  # the input's type
    target: str  # the output's type
    source_step: int
    target_step: int  # above 1 only if a pixel's channels are adjacent in the output
    mask_step: int | None  # None if there is no mask
    has_nodata: bool
    clips_or_fills: bool
    image_role: str | None  # the term that a mean image is added to: "centre" or "bias"
    staged: bool
    mirrors: bool
    streams: bool  # whether stores bypass the caches, which needs rows without gaps


@cache
def apply_kernel(variant: Variant, real_name: str) -> Callable[..., None]:
    """Compile the kernel that computes ``(x - centre) * gain + bias``.

    ``real_name`` is the type of the arithmetic. It is not part of the variant because it depends
    on the size of the terms, which can change from call to call.

    The kernel's ``terms`` and ``image`` come from ``Affine.rounded``. ``order`` has the input
    channel of each output channel, and ``mirror`` has a flag for each image, or one for all.
    """
    # Numba treats plain local variables as constants, but not the fields of a tuple.
    source = variant.source
    target = variant.target
    source_step = variant.source_step
    target_step = variant.target_step
    mask_step = variant.mask_step
    clips_or_fills = variant.clips_or_fills
    staged = variant.staged
    mirrors = variant.mirrors
    streams = variant.streams
    real = np.dtype(real_name).type
    has_mask = mask_step is not None
    has_centre_image = variant.image_role == "centre"
    has_bias_image = variant.image_role == "bias"
    interleaves = target_step > 1
    # Interleaved input is read once for each channel, so it too must stay in the cache.
    cuts_rows = staged or source_step != 1
    run_size = _STREAMED_RUN_SIZE if streams else _RUN_SIZE

    def apply(x, missing, nodata, terms, image, order, mirror, fill, out):
        n_images, n_channels, n_rows, width = out.shape
        step = source_step or x.strides[3] // x.itemsize
        missing_step = 0
        if has_mask:
            missing_step = mask_step or missing.strides[3]
        if cuts_rows:
            run = max(run_size // n_channels // _RUN_MULTIPLE * _RUN_MULTIPLE, _RUN_MULTIPLE)
        else:
            run = width
        if staged:
            stage = np.empty((n_channels, run), out.dtype)
        if streams:
            # A run is put in its final order here, so that it can be streamed in one piece.
            packed = np.empty(n_channels * run, out.dtype)

        for n in range(n_images):
            terms_row = n if terms.shape[1] > 1 else 0
            for row in range(n_rows):
                lead = 0
                if streams and target_step == 1:
                    # Shorten the first run, so that the others start on a cache line.
                    lead = -(bytes_to_line(pointer(out, (n, 0, row, 0))) // out.itemsize) % run
                for boundary in range(-lead, width, run):
                    start = max(boundary, 0)
                    length = min(boundary + run, width) - start

                    # Compute the run, one channel at a time.
                    for c in range(n_channels):
                        pixels = pointer(x, (n, order[c], row, start))
                        mask = pointer(missing, (n, order[c], row, start))
                        image_rounded = pointer(image, (0, c, row, start))
                        image_remainder = pointer(image, (1, c, row, start))
                        if staged:
                            results = pointer(stage, (c, 0))
                        else:
                            results = pointer(out, (n, c, row, start))
                        centre = terms[0, terms_row, c]
                        gain = terms[1, terms_row, c]
                        bias = terms[2, terms_row, c]
                        low = terms[3, terms_row, c]
                        high = terms[4, terms_row, c]
                        for i in range(length):
                            value = real(decode(pixels[i * step], source))
                            y = value - centre
                            if has_centre_image:
                                y = (y - image_rounded[i]) - image_remainder[i]
                            y = y * gain + bias
                            if has_bias_image:
                                y = (y + image_remainder[i]) + image_rounded[i]
                            if clips_or_fills:
                                y = low if y < low else y
                                y = high if y > high else y
                                valid = is_valid(value, nodata, mask, i * missing_step, 0)
                                y = y if valid else fill
                            results[i] = encode(y, target)
                    if not staged:
                        continue

                    # Copy the staged run out. If it is mirrored, it goes to the row's other end.
                    flips = False
                    if mirrors:
                        flips = mirror[n if len(mirror) > 1 else 0]
                    first = width - start - length if flips else start

                    # Planar output takes one channel at a time.
                    if target_step == 1:
                        for c in range(n_channels):
                            ready = pointer(stage, (c, 0))
                            results = pointer(out, (n, c, row, first))
                            if flips:
                                flipped = pointer(packed, (0,)) if streams else results
                                _copy_reversed(flipped, ready, length)
                                ready = flipped
                            if streams:
                                stream(results, ready, length)
                            elif not flips:
                                _copy(results, ready, length)
                        continue

                    # Any other output takes all channels at once.
                    if flips:
                        for c in range(n_channels):
                            _reverse(pointer(stage, (c, 0)), length)
                    ready = pointer(stage, (0, 0))
                    destination = pointer(out, (n, 0, row, first))
                    results = pointer(packed, (0,)) if streams else destination
                    if interleaves:
                        # The step equals the number of channels. Since it is a constant, the
                        # compiler unrolls the inner loop and vectorises the outer one.
                        for i in range(length):
                            for c in range(target_step):
                                results[i * target_step + c] = ready[c * run + i]
                    else:
                        channel_step = out.strides[1] // out.itemsize
                        pixel_step = out.strides[3] // out.itemsize
                        for c in range(n_channels):
                            for i in range(length):
                                results[c * channel_step + i * pixel_step] = ready[c * run + i]
                    if streams:
                        stream(destination, results, length * n_channels)
        if streams:
            fence()

    return compile_kernel(apply, (variant, real_name), _signature(variant, real_name))


def _signature(variant: Variant, real_name: str) -> tuple:
    """Return the Numba types of the kernel's arguments."""
    real = getattr(types, real_name)
    x = array_type(STORAGE_TYPES.get(variant.source, variant.source), 4)
    missing = types.none if variant.mask_step is None else array_type("uint8", 4)
    nodata = real if variant.has_nodata else types.none
    terms = array_type(real_name, 3)
    image = array_type(real_name, 4) if variant.image_role else types.none
    order = array_type("intp", 1)
    mirror = array_type("bool", 1) if variant.mirrors else types.none
    fill = real
    out = array_type(STORAGE_TYPES.get(variant.target, variant.target), 4, writable=True)
    return x, missing, nodata, terms, image, order, mirror, fill, out


@njit(inline="always")
def _copy(target, source, length):
    """Copy ``length`` elements from one pointer to another."""
    for i in range(length):
        target[i] = source[i]


@njit(inline="always")
def _copy_reversed(target, source, length):
    """Copy ``length`` elements from one pointer to another, the last one first."""
    for i in range(length):
        target[i] = source[length - 1 - i]


@njit(inline="always")
def _reverse(elements, length):
    """Reverse the ``length`` elements at a pointer, in place."""
    for i in range(length // 2):
        last = elements[length - 1 - i]
        first = elements[i]
        elements[i] = last
        elements[length - 1 - i] = first
