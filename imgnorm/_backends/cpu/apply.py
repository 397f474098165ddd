# mypy: disable-error-code="no-untyped-def"
"""Applying an ``Affine`` to host arrays: one pass converts, reorders, computes and casts."""

import math
from collections.abc import Callable
from functools import cache
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
from numba import types

from imgnorm._backends.cpu import blocks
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
from imgnorm._backends.cpu.threads import run_tasks
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import to_numpy, type_name
from imgnorm._core.pixels import Pixels, Rows, are_single_pixels, as_one_image, split

# Elements of all channels in one run, which stays in the first-level cache.
_RUN = 3072
_STREAMED_RUN = 1536

# Bytes. A smaller result is better left in the cache, for whatever reads it next.
SMALLEST_STREAMED = 16 << 20
_SHORTEST_STREAMED_ROW = 256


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


class _Terms(NamedTuple):
    """An ``Affine`` as the kernel's arguments."""

    real: str
    table: np.ndarray
    image: np.ndarray | None
    image_role: str | None
    order: np.ndarray
    mirror: np.ndarray | None
    nodata: float | None
    fill: float
    guarded: bool

    def select(self, images: slice) -> "_Terms":
        if self.mirror is not None and len(self.mirror) > 1:
            self = self._replace(mirror=self.mirror[images])
        return self._replace(table=self.table[:, images]) if self.table.shape[1] > 1 else self


class Block(NamedTuple):
    """Some of the work, with its arrays as rows."""

    terms: _Terms
    out: np.ndarray
    values: np.ndarray
    missing: np.ndarray | None
    image: np.ndarray | None

    def select(self, index: tuple[Any, ...]) -> "Block":
        terms, out, values, missing, image = self
        return Block(
            terms.select(index[0]),
            out[index],
            values[index],
            None if missing is None else missing[index],
            None if image is None else image[(slice(None), *index[1:])],
        )


class Launcher:
    """Writes mapped pixels, with the views and the kernel chosen once for arrays of one form.

    ``out`` overlaps the pixels only ``in_place``. It holds on to no array.
    """

    def __init__(
        self, pixels: Pixels, affine: Affine, out: np.ndarray, n_threads: int | None, in_place: bool
    ) -> None:
        self._key = ("cpu", type_name(pixels.values), type_name(out), out.shape[1])
        self._n_threads, self._in_place, self._leading = n_threads, in_place, out.shape[:2]
        self._direct = blocks.is_readable(pixels) and blocks.is_direct(out)
        self._joins = are_single_pixels(out) and affine.per_channel
        if self._joins:
            pixels, out = pixels.map(as_one_image), as_one_image(out)
        terms = _prepare(affine, self._key)
        self._mirrors = terms.mirror is not None
        arrays = (out, pixels.values, pixels.missing, affine.cropped(terms.image, out.shape[2:]))
        self._rows = Rows.of(arrays, keep_order=terms.image is not None, keep_last=self._mirrors)
        self._is_one_block = (
            self._direct and len(self._rows.size) == 2 and out.size < blocks.SMALLEST_SHARED
        )
        self._variant: Variant | None = None

    def __call__(self, pixels: Pixels, affine: Affine, out: np.ndarray) -> None:
        if out.size == 0:
            return
        if self._joins:
            pixels, out = pixels.map(as_one_image), as_one_image(out)
        terms, view = affine.prepared.get(self._key) or _prepare(affine, self._key), self._rows.view
        whole = Block(
            terms,
            view(out),
            view(pixels.values),
            None if pixels.missing is None else view(pixels.missing),
            None if terms.image is None else view(affine.cropped(terms.image, out.shape[2:])),
        )
        if self._direct and self._variant is None:
            self._variant = _variant(whole, self._in_place)
        if self._is_one_block:
            self.run(whole)
            return
        n_threads = blocks.thread_count(self._n_threads, out.size, not self._direct)
        limit = blocks.task_size(out.size, n_threads) if self._direct else blocks.CONVERTED_SIZE
        shape = out.shape[:2] + self._rows.size[-2:]
        whole_axes = (1, 3) if self._mirrors else (1,)
        indices = (
            (*index[:2], *plane, *index[2:])
            for plane in self._rows.planes()
            for index in split(shape, limit, whole_axes)
        )
        run_tasks(lambda index: self.run(whole.select(index)), indices, n_threads)

    def with_affine(self, affine: Affine) -> Callable[[np.ndarray, np.ndarray], None] | None:
        """After a first call, the kernel with all its arguments but the pixels and the result."""
        variant, (axes, size) = self._variant, self._rows
        view = self._rows.view if axes else methodcaller("reshape", self._leading + size)
        if variant is None or not self._is_one_block or self._joins or affine.image is not None:
            return None
        if variant.source in STORAGE_TYPES or variant.target in STORAGE_TYPES:
            return None
        real, table, _, _, order, mirror, nodata, fill, _ = _prepare(affine, self._key)
        kernel, nodata = apply_kernel(variant, real), None if nodata is None else float(nodata)
        return lambda x, out: kernel(
            view(x), None, nodata, table, None, order, mirror, fill, view(out)
        )

    def run(self, block: Block) -> None:
        if self._variant is None:
            _run_converted(block)
        else:
            _run(block, self._variant)


def _prepare(affine: Affine, key: tuple[str, str, str, int]) -> _Terms:
    if key not in affine.prepared:
        _, source, target, n_channels = key
        host = affine if isinstance(affine.gain, np.ndarray) else affine.converted(to_numpy)
        real = host.arithmetic_type(source, target)
        table, image = host.rounded(np.dtype(real))
        affine.prepared[key] = _Terms(
            real=real,
            table=table if table.shape[2] == n_channels else table.repeat(n_channels, 2),
            image=image,
            image_role=host.image_role,
            order=np.array(host.order or range(n_channels), dtype=np.intp),
            mirror=host.mirror,
            nodata=host.nodata,
            fill=float(host.fill),
            guarded=host.clip is not None or host.fills,
        )
    return affine.prepared[key]


def _variant(block: Block, in_place: bool) -> Variant:
    terms, out, values, missing, _ = block
    target_step = blocks.literal_step(out)
    if target_step > 1 and (target_step != out.shape[1] or out.strides[1] != out.itemsize):
        target_step = 0
    mirrors = terms.mirror is not None
    is_planar = target_step == 1 and out.shape[-1] * out.itemsize >= _SHORTEST_STREAMED_ROW
    is_packed = (out.strides[1], out.strides[-1]) == (out.itemsize, out.itemsize * out.shape[1])
    streams = out.nbytes >= SMALLEST_STREAMED and (is_planar or is_packed) and not in_place
    return Variant(
        type_name(values),
        type_name(out),
        blocks.literal_step(values),
        target_step,
        None if missing is None else blocks.literal_step(missing),
        terms.nodata is not None,
        terms.guarded or missing is not None,
        terms.image_role,
        in_place or mirrors or streams or target_step != 1,
        mirrors,
        streams,
    )


def _run(block: Block, variant: Variant) -> None:
    terms, out, values, missing, image = block
    apply_kernel(variant, terms.real)(
        values.view(np.uint16) if variant.source in STORAGE_TYPES else values,
        None if missing is None else missing.view(np.uint8),
        None if terms.nodata is None else float(terms.nodata),
        terms.table,
        image,
        terms.order,
        terms.mirror,
        terms.fill,
        out.view(np.uint16) if variant.target in STORAGE_TYPES else out,
    )


def _run_converted(block: Block) -> None:
    terms, out, values, missing, image = block
    floats = blocks.as_floats(Pixels(values, missing), terms.nodata)
    direct = blocks.is_direct(out)
    results = out if direct else np.empty(out.shape)
    own = terms._replace(nodata=None, fill=terms.fill if direct else math.nan)
    converted = Block(own, results, floats, None, image)
    _run(converted, _variant(converted, False))
    if not direct:
        blocks.store(results, out, terms.fill)
