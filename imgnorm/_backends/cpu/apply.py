"""Applying an ``Affine`` to NumPy arrays: choosing the kernel, and sharing the work among threads.

The kernel itself is in ``apply_kernel.py``.
"""

import math
from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from imgnorm._backends.cpu import blocks
from imgnorm._backends.cpu.apply_kernel import Variant, apply_kernel
from imgnorm._backends.cpu.intrinsics import STORAGE_TYPES
from imgnorm._backends.cpu.threads import run_tasks
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import to_numpy, type_name
from imgnorm._core.pixels import Pixels, Rows, are_single_pixels, as_one_image, split

# Streaming stores bypass the caches, which makes writing a large result 1.6 times as fast.
# A result of fewer bytes than this is better left in the cache, for whatever reads it next.
SMALLEST_STREAMED = 16 << 20

# Only whole cache lines are streamed, and a row of fewer bytes than this has too few of them.
_SHORTEST_STREAMED_ROW = 256


class _Terms(NamedTuple):
    """An ``Affine`` as the kernel's arguments. See ``Affine.rounded`` for the table and image."""

    real: str  # the type of the arithmetic
    table: np.ndarray
    image: np.ndarray | None
    image_role: str | None
    order: np.ndarray
    mirror: np.ndarray | None
    nodata: float | None
    fill: float
    clips_or_fills: bool

    def select(self, images: slice) -> "_Terms":
        """Return the terms for some of the images. Those that all images share stay as they are."""
        terms = self
        if self.mirror is not None and len(self.mirror) > 1:
            terms = terms._replace(mirror=self.mirror[images])
        if self.table.shape[1] > 1:
            terms = terms._replace(table=self.table[:, images])
        return terms


class _Block(NamedTuple):
    """All that one call of the kernel reads and writes, with the arrays viewed as rows."""

    terms: _Terms
    out: np.ndarray
    values: np.ndarray
    missing: np.ndarray | None
    image: np.ndarray | None  # the part of the mean image that lies under the values

    def select(self, index: tuple[Any, ...]) -> "_Block":
        """Return the part of this block at ``index``, whose first entry selects images."""
        terms, out, values, missing, image = self
        if missing is not None:
            missing = missing[index]
        if image is not None:
            # The mean image's first axis holds its rounded part and its remainder, not images.
            image = image[(slice(None), *index[1:])]
        return _Block(terms.select(index[0]), out[index], values[index], missing, image)


class Launcher:
    """Writes the result of an ``Affine``, for any arrays with the layout of the first ones.

    It chooses the views and the kernel once, so later arguments must have the same shapes, strides
    and types. ``out`` may overlap the pixels only if ``in_place`` is true. A launcher holds no
    reference to any array, so caching it keeps no pixels alive.
    """

    def __init__(
        self, pixels: Pixels, affine: Affine, out: np.ndarray, n_threads: int | None, in_place: bool
    ) -> None:
        self._terms_key = ("cpu", type_name(pixels.values), type_name(out), out.shape[1])
        self._n_threads = n_threads
        self._in_place = in_place
        self._images_and_channels = out.shape[:2]
        self._is_direct = blocks.is_readable(pixels) and blocks.is_direct(out)

        # Images of one pixel each would make rows of length 1, so they are joined into one image.
        self._joins_images = are_single_pixels(out) and affine.per_channel
        if self._joins_images:
            pixels = pixels.map(as_one_image)
            out = as_one_image(out)

        terms = _cached_terms(affine, self._terms_key)
        self._mirrors = terms.mirror is not None
        image = affine.cropped(terms.image, out.shape[2:])
        self._rows = Rows.of(
            (out, pixels.values, pixels.missing, image),
            keep_order=image is not None,
            keep_last=self._mirrors,
        )
        self._is_one_block = (
            self._is_direct and len(self._rows.size) == 2 and out.size < blocks.SMALLEST_SHARED
        )
        self._variant: Variant | None = None  # chosen by the first call, if the arrays are direct

    def __call__(self, pixels: Pixels, affine: Affine, out: np.ndarray) -> None:
        if out.size == 0:
            return
        if self._joins_images:
            pixels = pixels.map(as_one_image)
            out = as_one_image(out)

        terms = _cached_terms(affine, self._terms_key)
        view = self._rows.view
        missing = None if pixels.missing is None else view(pixels.missing)
        image = None
        if terms.image is not None:
            image = view(affine.cropped(terms.image, out.shape[2:]))
        whole = _Block(terms, view(out), view(pixels.values), missing, image)

        if self._is_direct and self._variant is None:
            self._variant = _choose_variant(whole, self._in_place)
        if self._is_one_block:
            self._write(whole)
            return
        n_threads = blocks.thread_count(self._n_threads, out.size, converting=not self._is_direct)
        indices = self._block_indices(out, n_threads)
        run_tasks(lambda index: self._write(whole.select(index)), indices, n_threads)

    def with_affine(self, affine: Affine) -> Callable[[np.ndarray, np.ndarray], None] | None:
        """Return a function of the pixels and the result that does nothing but call the kernel.

        This is what makes repeated calls on small arrays fast. It is for pixels without a mask,
        after a first call. Return None if a call takes any more than that.
        """
        variant = self._variant
        if variant is None or not self._is_one_block:
            return None
        if self._joins_images or affine.image is not None:
            return None
        if variant.source in STORAGE_TYPES or variant.target in STORAGE_TYPES:
            return None

        view: Callable[[np.ndarray], np.ndarray] = self._rows.view
        if not self._rows.order:  # a reshape is then enough, and this way it runs no Python
            view = methodcaller("reshape", self._images_and_channels + self._rows.size)
        terms = _cached_terms(affine, self._terms_key)
        kernel = apply_kernel(variant, terms.real)
        nodata = terms.nodata
        table = terms.table
        order = terms.order
        mirror = terms.mirror
        fill = terms.fill

        def write(x: np.ndarray, out: np.ndarray) -> None:
            kernel(view(x), None, nodata, table, None, order, mirror, fill, view(out))

        return write

    def _block_indices(self, out: np.ndarray, n_threads: int) -> Iterator[tuple[Any, ...]]:
        """Cut the result into blocks for the threads, and yield the index of each in its rows."""
        limit = blocks.task_size(out.size, n_threads) if self._is_direct else blocks.CONVERTED_SIZE
        # A block needs all channels in order to reorder them, and whole rows to mirror them.
        uncut_axes = (1, 3) if self._mirrors else (1,)
        shape = out.shape[:2] + self._rows.size[-2:]
        for plane in self._rows.planes():
            for images, channels, rows, columns in split(shape, limit, uncut_axes):
                yield (images, channels, *plane, rows, columns)

    def _write(self, block: _Block) -> None:
        """Write one block, converting it first if no kernel can take it as it is."""
        if self._variant is None:
            _run_converted(block)
        else:
            _run(block, self._variant)


def _cached_terms(affine: Affine, key: tuple[str, str, str, int]) -> _Terms:
    """Return the affine as the kernel's arguments, which are made once and stored on the affine.

    The key is "cpu", the input's type, the output's type and the number of channels.
    """
    terms = affine.prepared.get(key)
    if terms is not None:
        return terms

    _, source, target, n_channels = key
    on_host = affine if isinstance(affine.gain, np.ndarray) else affine.converted(to_numpy)
    real = on_host.arithmetic_type(source, target)
    table, image = on_host.rounded(np.dtype(real))
    if table.shape[2] != n_channels:  # the kernel does not broadcast over channels
        table = table.repeat(n_channels, axis=2)
    terms = _Terms(
        real=real,
        table=table,
        image=image,
        image_role=on_host.image_role,
        order=np.array(on_host.order or range(n_channels), dtype=np.intp),
        mirror=on_host.mirror,
        nodata=None if on_host.nodata is None else float(on_host.nodata),
        fill=float(on_host.fill),
        clips_or_fills=on_host.clip is not None or on_host.fills,
    )
    affine.prepared[key] = terms
    return terms


def _choose_variant(block: _Block, in_place: bool) -> Variant:
    """Choose the variant of the kernel that suits this block's types, strides and terms."""
    terms, out, values, missing, _ = block
    n_channels = out.shape[1]
    channels_are_adjacent = out.strides[1] == out.itemsize

    target_step = blocks.literal_step(out)
    if target_step > 1 and not (channels_are_adjacent and target_step == n_channels):
        target_step = 0  # the output has gaps, so the kernel must follow its strides

    # Streaming overwrites a stretch of memory whole, so the output may have no gaps within a row.
    # In place it gains nothing, because reading has already brought that memory into the cache.
    has_long_rows = target_step == 1 and out.shape[-1] * out.itemsize >= _SHORTEST_STREAMED_ROW
    is_interleaved = channels_are_adjacent and out.strides[-1] == out.itemsize * n_channels
    streams = out.nbytes >= SMALLEST_STREAMED and (has_long_rows or is_interleaved) and not in_place

    mirrors = terms.mirror is not None
    return Variant(
        source=type_name(values),
        target=type_name(out),
        source_step=blocks.literal_step(values),
        target_step=target_step,
        mask_step=None if missing is None else blocks.literal_step(missing),
        has_nodata=terms.nodata is not None,
        clips_or_fills=terms.clips_or_fills or missing is not None,
        image_role=terms.image_role,
        staged=in_place or mirrors or streams or target_step != 1,
        mirrors=mirrors,
        streams=streams,
    )


def _run(block: _Block, variant: Variant) -> None:
    """Call the kernel on one block. It takes 16-bit floats as their bits, and a mask as bytes."""
    terms, out, values, missing, image = block
    if variant.source in STORAGE_TYPES:
        values = values.view(np.uint16)
    if variant.target in STORAGE_TYPES:
        out = out.view(np.uint16)
    if missing is not None:
        missing = missing.view(np.uint8)
    kernel = apply_kernel(variant, terms.real)
    kernel(
        values,
        missing,
        terms.nodata,
        terms.table,
        image,
        terms.order,
        terms.mirror,
        terms.fill,
        out,
    )


def _run_converted(block: _Block) -> None:
    """Write a block whose input or output no kernel can take, by way of copies in floats."""
    terms, out, values, missing, image = block
    # The copy marks every missing pixel as NaN, so it needs neither the mask nor nodata.
    floats = blocks.as_floats(Pixels(values, missing), terms.nodata)
    if blocks.is_direct(out):
        converted = _Block(terms._replace(nodata=None), out, floats, None, image)
        _run(converted, _choose_variant(converted, in_place=False))
        return

    # Missing pixels stay NaN in these results, and ``store`` fills them in the output's own type.
    results = np.empty(out.shape)
    converted = _Block(terms._replace(nodata=None, fill=math.nan), results, floats, None, image)
    _run(converted, _choose_variant(converted, in_place=False))
    blocks.store(results, out, terms.fill)
