"""Large memory maps, h5py datasets and zarr arrays, which are read a tile at a time."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from imgnorm._core.arrays import Array
from imgnorm._engine.accumulator import Accumulator
from imgnorm._engine.batch import Batch
from imgnorm._sources import masks, tiles
from imgnorm._sources.array import ArraySource, LazyArraySource


class StoreSource(LazyArraySource):
    @staticmethod
    def accepts(X: Any) -> bool:
        return tiles.is_read_in_tiles(X)

    def _converted(self) -> tuple[Array, np.ndarray | None]:
        return ArraySource._converted(self) if isinstance(self.X, np.ndarray) else (self.X, None)

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        batch = self.batch(single=accumulator.takes_one_image)
        accumulator.check(batch)
        mask = None if mask is None else masks.checked(mask, batch)
        regions = tiles.regions(batch, whole_images=accumulator.wanted.whole_images)
        for rows, group in itertools.groupby(regions, lambda region: region.get("N", slice(0, 1))):
            accumulator.add_tiles(_read(batch, mask, group), rows.stop - rows.start)


def _read(batch: Batch, mask: Any, regions: Iterator[dict[str, slice]]) -> Iterator[Batch]:
    for region in regions:
        yield masks.applied(masks.part_of(mask, region, batch.axes), batch.tile(region))
        tiles.release_pages(batch.values)
        tiles.release_pages(mask)
