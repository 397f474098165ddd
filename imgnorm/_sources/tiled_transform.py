"""Transforming a store, or into one, a tile at a time."""

import math
from typing import Any

import numpy as np

from imgnorm._core.arrays import Array, numpy_type, type_name
from imgnorm._core.formula import PerImageTerms
from imgnorm._engine import outputs
from imgnorm._engine.batch import Batch, index_of
from imgnorm._engine.transform import Plan
from imgnorm._sources.tiles import Region, chunks_by_letter, regions, release_pages

# So many tiles are read in search of one that shows the range. It bounds the cost of a blank store.
_MAX_CHECKED_TILES = 16


def apply_in_tiles(plan: Plan, batch: Batch, out: Any, terms: PerImageTerms | None) -> Array:
    """Transform the batch into ``out``, or into a new array if that is None, and return it."""
    if plan.formula.n_channels == 3:
        batch = batch.in_colour()
    x = batch.values
    is_users_out = out is not None
    if is_users_out:
        outputs.check_out_kind(out)
    elif not plan.copy and isinstance(x, np.ndarray) and outputs.is_writable(x):
        return plan(batch, None, terms)  # a memory map, in place

    result = plan.describe(batch, out)
    if out is None:
        out = np.empty(result.shape, numpy_type(result.dtype))
    outputs.check_out_memory(out, x)
    if not plan.inverse:  # a tile for a store is computed apart from it, but in its type
        plan = plan.with_options(dtype=result.dtype)

    whole_images = plan.formula.needs_whole_images or terms is not None
    out_chunks = chunks_by_letter(out, result.axes, writing=True)
    all_regions = list(
        regions(batch, whole_images=whole_images, itemsize=out.dtype.itemsize, chunks=out_chunks)
    )
    if is_users_out:  # a new array is simply dropped after an error
        _check_domain_of_tiles(plan, batch, all_regions, result.dtype)

    for number, region in enumerate(all_regions):
        tile = batch.tile(region)
        if number == 0 and not plan.shows_range(tile):
            _check_other_tiles(plan, batch, all_regions[1:], terms)
        plan.write_into(tile, out, index_of(region, result.axes), _terms_of(terms, region))
        release_pages(x)
        release_pages(out)
        # No values are judged once writing has begun, since a refusal would leave half a result.
        if plan.formula.options.on_mismatch != "ignore":
            plan = plan.with_options(on_mismatch="ignore")
    return out


def _terms_of(terms: PerImageTerms | None, region: Region) -> PerImageTerms | None:
    """Select the terms of the images that a region covers."""
    if terms is None:
        return None
    return terms.select(region.get("N", slice(None)))


def _check_other_tiles(
    plan: Plan, batch: Batch, others: list[Region], terms: PerImageTerms | None
) -> None:
    """Check tiles from all over a store whose first tile is dark or blank, as a border often is.

    One tile that shows the range is enough. If none does, all of the sample is checked.
    """
    step = max(math.ceil(len(others) / _MAX_CHECKED_TILES), 1)
    chosen = others[::step]
    for region in chosen:
        shows_range = plan.shows_range(batch.tile(region))
        release_pages(batch.values)
        if shows_range:
            chosen = [region]
            break
    for region in chosen:
        plan.check_values(batch.tile(region), _terms_of(terms, region))
        release_pages(batch.values)


def _check_domain_of_tiles(
    plan: Plan, batch: Batch, all_regions: list[Region], target: str
) -> None:
    """Check that every pixel has a value under the plan's stretch, if it has one.

    This reads every tile before any is written, so that a refusal leaves ``out`` as it was.
    """
    check = plan.domain_check(type_name(batch.values), target)
    if check is None:
        return
    for region in all_regions:
        check(plan.pixels_to_check(batch.tile(region)), batch.colour, batch.name)
        release_pages(batch.values)
