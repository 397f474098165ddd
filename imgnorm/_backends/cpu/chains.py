"""Applying a ``Chain`` to NumPy arrays, on threads.

For integers of up to 16 bits, any map of single values is a table, so the whole chain is one
look-up. Everything else goes through the chain a tile at a time, while the tile is in the cache.
"""

import math
from collections.abc import Hashable

import numpy as np

from imgnorm._backends.cpu import blocks, curves, levels, mixing
from imgnorm._backends.cpu.apply import Launcher
from imgnorm._backends.cpu.threads import run_tasks
from imgnorm._core.affine import replace
from imgnorm._core.arrays import (
    INTEGER_RANGES,
    NARROW_TYPES,
    cache_put,
    form_of,
    is_tensor,
    to_numpy,
    type_name,
)
from imgnorm._core.chain import Chain, Mixing
from imgnorm._core.distributions import FLOAT64_TOLERANCE
from imgnorm._core.pixels import Pixels, are_single_pixels, as_one_image, split

# Elements in a tile. It must fit in the cache, and yet repay the few calls that it takes.
_TILE_SIZE = 1 << 17
# A look-up table with more entries than this would miss the cache too often to be quick.
_MAX_TABLE_SIZE = 1 << 21
# The BLAS multiplies more channels than this on threads of its own.
_MAX_CHANNELS_ON_THREADS = 16
# float32 is right to 1e-5 if no later step magnifies its rounding by more than this.
_MAX_MAGNIFICATION = 32
# Smaller floors and scales, and their reciprocals, come too near the end of float32's range.
_SMALLEST_FLOAT32_CONSTANT = 1e-18

Index = tuple[slice, ...]


class ChainWriter:
    """Writes the result of a ``Chain``. ``out`` may overlap the pixels only if ``in_place``."""

    def __init__(self, n_threads: int | None, in_place: bool = False) -> None:
        self._n_threads = n_threads
        self._in_place = in_place
        self._launchers: dict[Hashable, Launcher] = {}

    def __call__(self, pixels: Pixels, chain: Chain, out: np.ndarray) -> None:
        if out.size == 0:
            return
        chain = _on_host(chain)
        if are_single_pixels(out) and chain.treats_pixels_alike:
            pixels = pixels.map(as_one_image)  # a table's rows, which are far quicker as one image
            out = as_one_image(out)
        n_threads = blocks.thread_count(self._n_threads, out.size)

        is_table = chain.mixing is None and levels.can_look_up(pixels.values, out)
        if is_table and chain.matches_each_image:
            self._match_integers(pixels, chain, out, n_threads)
        elif is_table and chain.treats_pixels_alike and _table_size(pixels) <= _MAX_TABLE_SIZE:
            self._look_up_integers(pixels, chain, out, n_threads)
        else:
            real = _arithmetic_type(chain, type_name(pixels.values), type_name(out))
            if (
                _only_mixes(chain, pixels)
                and mixing.can_mix(pixels.values, out)
                and not self._in_place
            ):
                _mix_directly(pixels.values, chain, out, real, n_threads)
            else:
                self._write_tiles(pixels, chain, out, real, n_threads)

    def _write_tiles(
        self, pixels: Pixels, chain: Chain, out: np.ndarray, real: str, n_threads: int
    ) -> None:
        """Take the pixels through the chain's steps in floats of the type ``real``."""
        tolerance = FLOAT64_TOLERANCE if type_name(pixels.values) == "float64" else 0.0

        is_constant = chain.treats_pixels_alike

        def write_tile(index: Index) -> None:
            part = chain if is_constant else chain.select(index[0])
            if part.valid is not None:
                part = replace(part, valid=np.ascontiguousarray(part.valid))
            target = out[index]
            floats = np.empty(target.shape, real)
            self._write_end("first", pixels.select(index), part, floats)
            tile = floats.reshape(*floats.shape[:2], -1)
            with np.errstate(all="ignore"):  # a table also has levels outside a curve's domain
                if chain.is_inverse:
                    tile = curves.undo_steps(tile, part)
                else:
                    tile = curves.apply_steps(tile, part, tolerance)
            self._write_end("last", Pixels(tile.reshape(target.shape)), part, target)

        uncut_axes = [1]
        if chain.matches_each_image:
            uncut_axes = list(range(1, out.ndim))
        elif chain.first.mirror is not None or chain.last.mirror is not None:
            uncut_axes.append(out.ndim - 1)
        if chain.mixing is not None and out.shape[1] > _MAX_CHANNELS_ON_THREADS:
            n_threads = 1
        run_tasks(write_tile, split(out.shape, _TILE_SIZE, uncut_axes), n_threads)

    def _write_end(self, end: str, pixels: Pixels, chain: Chain, out: np.ndarray) -> None:
        """Apply the chain's "first" or "last" affine to a tile. Like tiles share a launcher."""
        affine = getattr(chain, end)
        mask_form = None if pixels.missing is None else form_of(pixels.missing)
        key = (end, form_of(pixels.values), mask_form, form_of(out))
        launcher = self._launchers.get(key)
        if launcher is None:
            launcher = cache_put(self._launchers, key, Launcher(pixels, affine, out, 1, False))
        launcher(pixels, affine, out)

    def _look_up_integers(
        self, pixels: Pixels, chain: Chain, out: np.ndarray, n_threads: int
    ) -> None:
        """Look every pixel up in one table, which the first call makes."""
        source = pixels.values.dtype
        lowest, highest = INTEGER_RANGES[source.name]
        key = ("table", source, out.dtype)
        if key not in chain.prepared:
            all_levels = np.tile(np.arange(lowest, highest + 1, dtype=source), (1, out.shape[1], 1))
            table = np.empty(all_levels.shape, out.dtype)
            self._write_tiles(Pixels(all_levels), chain, table, "float64", n_threads=1)
            chain.prepared[key] = table

        def write_block(index: Index) -> None:
            self._look_up(pixels.select(index), chain.prepared[key], lowest, chain, out[index])

        run_tasks(write_block, split(out.shape, blocks.task_size(out.size, n_threads)), n_threads)

    def _match_integers(
        self, pixels: Pixels, chain: Chain, out: np.ndarray, n_threads: int
    ) -> None:
        """Count each image's levels, make its table from the counts, and look its pixels up."""
        reference = chain.quantiles
        assert reference is not None
        nodata = chain.first.nodata

        def write_images(index: Index) -> None:
            block = pixels.select(index)
            lowest, highest = _range_of_levels(block.values)
            counted = _with_one_mask(block, chain.select(index[0]).valid)
            counts = levels.count_levels(counted, nodata, lowest, highest - lowest + 1)
            if chain.first.order is not None:
                counts = counts[:, chain.first.order]
            own_levels = np.arange(lowest, highest + 1, dtype=np.float64)
            matched = curves.match_levels(own_levels, counts, reference)
            if nodata is not None:
                matched[:, :, own_levels == nodata] = np.nan
            tables = np.empty(matched.shape, out.dtype)
            self._write_end("last", Pixels(matched), chain, tables)
            self._look_up(block, tables, lowest, chain, out[index])

        # A task's images should still be in the cache when they are read again, as should their
        # tables, which for small images of 16 bits are the larger part.
        image_size = out[0].size
        n_images = max(8 * _TILE_SIZE // max(image_size, 4 * _table_size(pixels)), 1)
        tasks = [(slice(start, start + n_images),) for start in range(0, len(out), n_images)]
        run_tasks(write_images, tasks, n_threads)

    def _look_up(
        self, block: Pixels, tables: np.ndarray, lowest: int, chain: Chain, out: np.ndarray
    ) -> None:
        """Write a block's entries from the tables, and the fill value where it is masked."""
        order = chain.first.order or chain.last.order
        values = block.values.copy() if self._in_place else block.values
        levels.look_up(values, tables, lowest, order, out)
        if block.missing is not None:
            # The kernel rounds the fill value to the result's type, which NumPy may lack.
            fill = np.empty((1, out.shape[1], 1), out.dtype)
            self._write_end("last", Pixels(np.full(fill.shape, np.nan)), chain, fill)
            np.copyto(out, fill[0, 0, 0], where=block.in_order(order).missing)


def _only_mixes(chain: Chain, pixels: Pixels) -> bool:
    """Tell whether a chain does no more to these pixels than to reorder, centre and mix them."""
    if chain.mixing is None or chain.stretches is not None or chain.is_inverse:
        return False
    if pixels.missing is not None or chain.first.fills or chain.last.fills:
        return False
    gains = (to_numpy(chain.first.gain), to_numpy(chain.last.gain))
    return chain.treats_pixels_alike and all((gain == 1).all() for gain in gains)


def _mix_directly(
    values: np.ndarray, chain: Chain, out: np.ndarray, real: str, n_threads: int
) -> None:
    """Mix the channels in one pass, with no tile in between."""
    assert chain.mixing is not None
    # Reordering the constants has the effect of reordering the pixels.
    columns = np.argsort(chain.first.order or range(out.shape[1]))
    centre = chain.mixing.centre[columns].astype(real)
    matrix = chain.mixing.matrix[:, columns].astype(real, order="C")
    indices = split(out.shape, blocks.task_size(out.size, n_threads))
    run_tasks(lambda at: mixing.mix(values[at], centre, matrix, out[at]), indices, n_threads)


def _table_size(pixels: Pixels) -> int:
    """Count the entries of a table for every level of every channel."""
    return pixels.values.shape[1] * 256**pixels.values.itemsize


def _range_of_levels(values: np.ndarray) -> tuple[int, int]:
    """Return bounds on integers. Most 16-bit images use few of their levels, so those are read."""
    if values.itemsize == 1:
        return INTEGER_RANGES[type_name(values)]
    return int(values.min()), int(values.max())


def _with_one_mask(pixels: Pixels, valid: np.ndarray | None) -> Pixels:
    """Join the mask of valid pixels with that of missing ones, as a kernel takes only one."""
    if valid is None:
        return pixels
    if pixels.missing is not None:
        valid = valid & ~pixels.missing
    return Pixels(pixels.values, valid=valid)


def _on_host(chain: Chain) -> Chain:
    """Return the chain with arrays in the place of tensors, which a module's constants are."""
    if not any(map(is_tensor, (chain.first.gain, chain.valid))):
        return chain
    quantiles = chain.quantiles
    if quantiles is not None:
        quantiles = quantiles._replace(
            levels=to_numpy(quantiles.levels), shares=to_numpy(quantiles.shares)
        )
    return replace(
        chain,
        quantiles=quantiles,
        mixing=chain.mixing and Mixing(*map(to_numpy, chain.mixing)),
        valid=None if chain.valid is None else to_numpy(chain.valid),
    )


def _arithmetic_type(chain: Chain, source: str, target: str) -> str:
    """Choose float32, which is twice as fast, where its rounding could not show in the result."""
    are_narrow = source in NARROW_TYPES and target in NARROW_TYPES
    # The inverse of a logarithm magnifies rounding, and 16-bit integers must come back exactly.
    if not are_narrow or chain.is_inverse or chain.quantiles is not None:
        return "float64"
    for stretch in filter(None, chain.stretches or ()):
        constants = (stretch.scale, 1 / stretch.scale, abs(stretch.floor or 1))
        if min(constants) < _SMALLEST_FLOAT32_CONSTANT:
            return "float64"

    # A curve's rounding is in proportion to its value, and to 1 where a logarithm is near 0.
    if chain.mixing is None:
        sizes = abs(to_numpy(chain.last.centre)) + 1
        magnification = (sizes * to_numpy(chain.last.gain)).max()
    else:
        if "magnification" not in chain.prepared:
            matrix = chain.mixing.matrix
            of_centre = (abs(matrix) @ (abs(chain.mixing.centre) + 1)).max()
            chain.prepared["magnification"] = max(of_centre, np.linalg.cond(matrix))
        magnification = chain.prepared["magnification"]
    is_safe = math.isfinite(magnification) and magnification <= _MAX_MAGNIFICATION
    return "float32" if is_safe else "float64"
