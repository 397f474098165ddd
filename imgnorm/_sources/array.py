"""An array or a tensor in memory, or anything that NumPy can make one of."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.utils import check_array

from imgnorm._core.arrays import Array, is_tensor
from imgnorm._core.dtypes import REAL_TYPES, type_name
from imgnorm._core.formula import PerImage
from imgnorm._core.layout import axes_of
from imgnorm._engine.accumulator import Accumulator
from imgnorm._engine.batch import Batch
from imgnorm._engine.plan import Plan
from imgnorm._sources import kinds, masks, tiles
from imgnorm._sources.source import Draw, Source


class ArraySource(Source):
    is_lazy = False

    @staticmethod
    def accepts(X: Any) -> bool:
        if isinstance(X, np.ndarray):
            if X.dtype.kind in "OSTU" and kinds.is_column_of_files(X):
                return False
            return X.nbytes <= tiles.TILE_BYTES or not tiles.is_read_in_tiles(X)
        return is_tensor(X)

    def batch(self, *, single: bool = True) -> Batch:
        """X, checked. Unless it is an entry, it is one image only if ``single`` allows that."""
        values, missing = (self.X, None) if type(self.X) is np.ndarray else self._converted()
        if type_name(values) not in REAL_TYPES:
            values = self._as_table(values)
        axes = axes_of(
            values.shape, self.layout, not self.is_entry, single or self.is_entry, self.name
        )
        return Batch(values, axes, missing, None, None, self.name)

    def _converted(self) -> tuple[Array, np.ndarray | None]:
        """The values, and a masked array's mask."""
        X = self.X
        if is_tensor(X):
            if X.is_nested or X.layout is not sys.modules["torch"].strided:
                raise TypeError(
                    f"{self.name} is a sparse or nested tensor; pass a dense one, or a list."
                )
            return X, None
        if hasattr(X, "toarray") or hasattr(X, "columns"):
            return _checked_table(X), None
        array = np.asanyarray(X)
        if isinstance(array, np.ma.MaskedArray):
            # One without a mask still counts as masked, so that no rule depends on the values.
            return np.asarray(array.data), np.broadcast_to(array.mask, array.shape)
        if array.ndim == 0:
            raise TypeError(f"{self.name} must be an image or a batch of them; got {X!r:.80}.")
        return np.asarray(array), None

    def _as_table(self, values: Array) -> np.ndarray:
        """A table of objects may hold numbers, as scikit-learn's checks expect."""
        if isinstance(values, np.ndarray) and values.ndim == 2 and values.dtype.kind in "Oc":
            return _checked_table(values)
        raise ValueError(
            f"{self.name} must hold real numbers, but its type is {type_name(values)}. Convert it "
            "with astype, or pass list(X) if its elements are images or paths."
        )

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        batch = self.batch(single=accumulator.takes_one_image)
        if mask is not None:
            accumulator.check(batch)
            batch = masks.applied(masks.checked(mask, batch), batch)
        accumulator.add(batch)

    def apply(self, plan: Plan, out: Any = None, draw: Draw | None = None) -> Any:
        batch = self.batch()
        if batch.axes == "NC":
            batch.warn_if_wide_table(self.layout)
        draws = None if draw is None else draw(batch.length("N"))
        if self.is_lazy or (out is not None and tiles.is_read_in_tiles(out)):
            return self._apply_in_parts(plan, batch, out, draws)
        return plan.prepare(batch, out, draws)()

    def _apply_in_parts(self, plan: Plan, batch: Batch, out: Any, draws: PerImage | None) -> Any:
        return tiles.apply_in_tiles(plan, batch, out, draws)

    def peek(self) -> Iterator[Batch | None]:
        yield self.batch(single=False)

    def count(self) -> int | None:
        shape = getattr(self.X, "shape", ())
        has_images = "N" in self.layout and len(shape) == len(self.layout)
        return shape[self.layout.index("N")] if has_images else None


class LazyArraySource(ArraySource):
    """An array that is not in memory, and stays as it is until a part is read."""

    is_lazy = True

    def _converted(self) -> tuple[Array, np.ndarray | None]:
        return self.X, None

    def load(self, n_threads: int | None = None) -> ArraySource:
        return ArraySource(np.asanyarray(self.X), self.layout, self.name, self.is_entry)


def _checked_table(table: Any) -> np.ndarray:
    return check_array(table, ensure_all_finite=False, ensure_min_samples=0, input_name="X")
