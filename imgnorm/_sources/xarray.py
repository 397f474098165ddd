"""An xarray ``DataArray``: its data is a source, and the result gets its labels."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from imgnorm._core.arrays import INTEGER_RANGES, Array, as_held_by, type_name
from imgnorm._core.formula import PerImageTerms
from imgnorm._core.messages import Cure, DataWarning, Message, warn
from imgnorm._engine.batch import Batch
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.transform import Plan
from imgnorm._sources.array import ArraySource, StoreSource
from imgnorm._sources.base import NextTerms, Source, is_dask_array, is_xarray
from imgnorm._sources.dask import DaskArraySource

_NEW_DIMENSION = "channel"


class DataArraySource(Source):
    accepts = staticmethod(is_xarray)

    def _data(self) -> ArraySource:
        data = _with_fill_masked(self.X)
        kind = next((k for k in (DaskArraySource, StoreSource) if k.accepts(data)), ArraySource)
        return kind(data, self.layout, self.name, self.is_entry)

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        self._data().measure(accumulator, _aligned(mask, self.X))

    def apply(self, plan: Plan, out: Any = None, draw: NextTerms | None = None) -> Any:
        data = self._data()
        batch = data.batch()
        draws = None if draw is None else draw(batch.length("N"))
        plan = _filling_gaps(plan, data.X, self.name)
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


def channel_labels(X: Any, layout: str) -> list[list[str]]:
    """The channel coordinate of a ``DataArray``, or of each in a list, where there is one."""
    if isinstance(X, list | tuple) and X and is_xarray(X[0]):
        return [labels for each in X for labels in channel_labels(each, layout)]
    if not is_xarray(X) or "C" not in layout:
        return []
    axes = layout if X.ndim == len(layout) else layout.replace("N", "")
    dimension = X.dims[axes.index("C")] if X.ndim == len(axes) else None
    if dimension not in X.coords:
        return []
    labels = X[dimension].values
    if labels.dtype.kind != "f":
        return [list(map(str, labels))]
    # 500 and 500.0 are one level, and so are a float32 and the float64 that it was rounded from.
    return [[str(int(x)) if x.is_integer() else f"{x:.6g}" for x in labels.tolist()]]


def _with_fill_masked(X: Any) -> Array:
    data, keys = X.data, X.attrs.keys() & {"_FillValue", "missing_value"}
    declared = [value for key in keys for value in np.ravel(X.attrs[key]).tolist()]
    held = [
        as_held_by(type_name(data), value) for value in declared if isinstance(value, int | float)
    ]
    fills = [value for value in held if value is not None and not math.isnan(value)]
    if not fills:
        return data
    if is_dask_array(data):
        return data.map_blocks(_masked, fills, meta=np.ma.empty((0,) * data.ndim, data.dtype))
    masked = _masked(np.asarray(data), fills)
    return masked if masked.mask.any() else data


def _masked(values: np.ndarray, fills: list[float]) -> np.ma.MaskedArray:
    return np.ma.MaskedArray(values, reduce(np.logical_or, [values == fill for fill in fills]))


def _filling_gaps(plan: Plan, data: Array, name: str) -> Plan:
    """Integers have no NaN. Unless the user has named a value for missing pixels, they become 0."""
    options = plan.formula.options
    target = plan.inverse_type if plan.inverse else options.dtype
    if target not in INTEGER_RANGES or options.nodata is not None:
        return plan
    cause = f"{name} has missing pixels, which become 0 in {target}. To mark them otherwise, "
    if plan.inverse:
        if isinstance(data, np.ndarray) and np.isnan(data).any():
            warn(Message(cause, Cure("nodata"), " to the normaliser."), DataWarning)
        return plan
    if options.fill_value is not None or not np.ma.isMaskedArray(getattr(data, "_meta", data)):
        return plan
    warn(Message(cause, Cure("fill_value"), "."), DataWarning)
    return replace(plan, formula=replace(plan.formula, options=options._replace(fill_value=0)))


def _aligned(mask: Any, X: Any) -> Any:
    """A mask whose dimensions are X's goes by their names and labels, and any other by position."""
    if not is_xarray(mask) or not set(mask.dims) <= set(X.dims):
        return mask
    if mask.dims == tuple(f"dim_{n}" for n in range(mask.ndim)):  # xarray's, for want of names
        return mask
    for name in mask.indexes.keys() & X.indexes.keys() & set(mask.dims):
        ours, theirs = X.indexes[name], mask.indexes[name]
        if not ours.equals(theirs) and theirs.is_unique and ours.isin(theirs).all():
            mask = mask.sel({name: ours})
    mask = mask.reset_coords(drop=True)
    return mask.expand_dims([name for name in X.dims if name not in mask.dims]).transpose(*X.dims)


def _labelled_like(
    X: Any, result: Array, plan: Plan, batch: Batch, draws: PerImageTerms | None
) -> Any:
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
