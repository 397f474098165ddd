"""Applying an ``Affine`` to host arrays."""

import math
from typing import Any, NamedTuple

import numpy as np

from imgnorm._backends.cpu import blocks
from imgnorm._backends.cpu.apply_kernel import Variant, apply_kernel
from imgnorm._backends.cpu.elements import STORAGE_TYPES
from imgnorm._backends.cpu.threads import run_tasks
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import to_numpy
from imgnorm._core.dtypes import type_name
from imgnorm._core.pixels import Pixels, Rows, are_single_pixels, as_one_image, split

# Bytes. A smaller result is better left in the cache, for whatever reads it next.
SMALLEST_STREAMED = 16 << 20
_SHORTEST_STREAMED_ROW = 256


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

    whole_axes: tuple[int, ...] = (1,)  # which no block cuts
    largest_block = blocks.TASK_SIZE

    def __init__(
        self, pixels: Pixels, affine: Affine, out: np.ndarray, n_threads: int | None, in_place: bool
    ) -> None:
        self._key = ("cpu", type_name(pixels.values), type_name(out), out.shape[1])
        self._n_threads, self._in_place = n_threads, in_place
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
        whole_axes = (*self.whole_axes, 3) if self._mirrors else self.whole_axes
        indices = (
            (*index[:2], *plane, *index[2:])
            for plane in self._rows.planes()
            for index in split(shape, min(limit, self.largest_block), whole_axes)
        )
        run_tasks(lambda index: self.run(whole.select(index)), indices, n_threads)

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
