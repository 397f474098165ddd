"""An xarray ``DataArray``: its data is a source, and the result gets its labels."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from imgnorm import _sources
from imgnorm._core.arrays import Array
from imgnorm._core.formula import Draws
from imgnorm._engine.accumulator import Accumulator
from imgnorm._engine.batch import Batch
from imgnorm._engine.plan import Plan
from imgnorm._sources import kinds
from imgnorm._sources.array import ArraySource
from imgnorm._sources.source import Draw, Source

_NEW_DIMENSION = "channel"


class DataArraySource(Source):
    accepts = staticmethod(kinds.is_xarray)

    def _data(self) -> ArraySource:
        data = _sources.open_source(self.X.data, self.layout, self.name, is_entry=self.is_entry)
        assert isinstance(data, ArraySource)
        return data

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        self._data().measure(accumulator, mask)

    def apply(self, plan: Plan, out: Any = None, draw: Draw | None = None) -> Any:
        data = self._data()
        batch = data.batch()
        draws = None if draw is None else draw(batch.length("N"))
        result = data.apply(plan, out, None if draws is None else lambda _: draws)
        if out is not None and not isinstance(out, np.ndarray):
            return out  # a DataArray would read a store back into memory
        return _labelled_like(self.X, result, plan, batch, draws)

    def load(self, n_threads: int | None = None) -> ArraySource:
        return self._data().load()

    def stacked(self) -> Array:
        return self.X.data

    def peek(self) -> Iterator[Batch | None]:
        return self._data().peek()

    def count(self) -> int | None:
        return self._data().count()

    def progress_bar(self, accumulator: Accumulator) -> Any:
        return self._data().progress_bar(accumulator)


def _labelled_like(X: Any, result: Array, plan: Plan, batch: Batch, draws: Draws | None) -> Any:
    """Coordinates follow their pixels. Attributes such as units no longer hold, so they go."""
    axes = plan.describe(batch).axes
    names = dict(zip(batch.axes, X.dims, strict=True))
    labels = X.coords.to_dataset()

    moved: dict[Any, Any] = {}
    order = plan.formula.units.channel_order(batch.length("C"))
    if order is not None:
        moved[names["C"]] = np.argsort(order) if plan.inverse else list(order)
    if "C" in names and "C" not in axes:
        moved[names["C"]] = 0
    if "W" in names and plan.formula.mirror:
        moved[names["W"]] = slice(None, None, -1)
    elif "W" in names and draws is not None and draws.mirror is not None:
        # Only some images are mirrored, so no coordinate along W is true of them all.
        labels = labels.drop_dims(names["W"], errors="ignore")
    labels = labels.isel(moved, missing_dims="ignore")

    if "C" in axes and "C" not in names and _NEW_DIMENSION in labels.coords:
        labels = labels.expand_dims(_NEW_DIMENSION)  # as left by X.sel(channel=...)
    dims = [names.get(letter, _NEW_DIMENSION) for letter in axes]
    return type(X)(result, coords=labels.coords, dims=dims, name=X.name)
