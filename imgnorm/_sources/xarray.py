"""An xarray ``DataArray``: its data is a source, and the result gets its labels."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from imgnorm._core.arrays import Array, as_held_by, type_name
from imgnorm._core.formula import PerImageTerms
from imgnorm._core.layout import Names
from imgnorm._core.messages import LayoutWarning, report
from imgnorm._engine.batch import Batch, scales_as_text
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.transform import Plan
from imgnorm._sources.array import ArraySource, StoreSource
from imgnorm._sources.base import NextTerms, Source
from imgnorm._sources.dask import DaskArraySource
from imgnorm._sources.detect import is_dask_array, is_xarray

_NEW_DIMENSION = "channel"
_CHANNEL_NAMES = ("band", "bands", "channel", "channels")


class DataArraySource(Source):
    accepts = staticmethod(is_xarray)

    def _data(self) -> ArraySource:
        data = _with_fill_masked(self.X)
        kind = next((k for k in (DaskArraySource, StoreSource) if k.accepts(data)), ArraySource)
        source = kind(data, self.layout, self.name, self.is_entry)
        source.scales = _declared_scales(self.X)
        return source

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        mask = labelled_mask(mask, self.X, self.layout, accumulator.names)
        self.X = aligned(self.X, self.layout, accumulator.names, accumulator.options.on_mismatch)
        if not any(accumulator.names):
            accumulator.names = names_of(self.X, self.layout)
        self._data().measure(accumulator, _aligned_mask(mask, self.X))

    def apply(self, plan: Plan, out: object = None, next_terms: NextTerms | None = None) -> Any:
        data = self._data()
        batch = data.batch()
        terms = None if next_terms is None else next_terms(batch.length("N"))
        result = data.apply(plan, out, None if terms is None else lambda _: terms)
        if out is not None and not isinstance(out, np.ndarray):
            return out  # a DataArray would read a store back into memory
        return _labelled_like(self.X, result, plan, batch, terms)

    def load(self, plan: Plan | None = None) -> ArraySource:
        return self._data().load()

    def stacked(self) -> Array:
        return self.X.data

    def peek(self) -> Iterator[Batch | None]:
        return self._data().peek()

    def count(self) -> int | None:
        return self._data().count()

    def progress_bar(self, accumulator: Accumulator) -> Any:
        return self._data().progress_bar(accumulator)


def names_of(X: Any, layout: str) -> Names:
    """Those of a ``DataArray``, or of the first one in a list."""
    X = next(filter(is_xarray, X), None) if isinstance(X, list | tuple) else X
    axes = _axes_of(X, layout) if is_xarray(X) else None
    if axes is None:
        return Names()
    dimensions = dict(zip(axes, X.dims, strict=True))
    named = {a: str(name) for a, name in dimensions.items() if not str(name).startswith("dim_")}
    return Names(named, _labels_along(X, dimensions.get("C")))


def aligned(X: Any, layout: str, names: Names, on_mismatch: str) -> Any:
    """A ``DataArray``, or each in a list, with its axes and its channels in the named order."""
    if isinstance(X, list | tuple) and any(map(is_xarray, X)):
        names = names if any(names) else names_of(X, layout)
        return [aligned(each, layout, names, on_mismatch) for each in X]
    axes = _axes_of(X, layout) if is_xarray(X) else None
    if axes is None:
        return X
    wanted = [names.dimensions.get(letter) for letter in axes]
    others = iter([name for name in X.dims if name not in wanted])  # which go by position
    X = X.transpose(*[name if name in X.dims else next(others) for name in wanted])
    for letter, name in zip(axes, X.dims, strict=True):
        if letter != "C" and str(name).lower() in _CHANNEL_NAMES and X.sizes[name] > 1:
            cause = (
                f"X has the dimensions {X.dims}, so layout={layout!r} takes {name!r} for {letter}"
            )
            cure = "Transpose it, or pass a layout with C in that place."
            report(on_mismatch, f"{cause}, and not for the channels. {cure}", LayoutWarning)
    dimension = X.dims[axes.index("C")] if "C" in axes else None
    labels = _labels_along(X, dimension)
    if labels != names.labels and sorted(set(labels)) == sorted(labels) == sorted(names.labels):
        return X.isel({dimension: [labels.index(label) for label in names.labels]}) if labels else X
    report(on_mismatch, other_labels(names.labels, labels))
    return X


def other_labels(fitted: Sequence[str], given: Sequence[str]) -> str | None:
    if not fitted or not given or list(fitted) == list(given):
        return None
    cure = "Select those, in that order" if set(given) >= set(fitted) else "Fit on these"
    return (
        f"The channels are labelled {given!r:.200}, but those that were fitted were "
        f"{fitted!r:.200}. {cure}, or drop the coordinate to match them by position."
    )


def _axes_of(X: Any, layout: str) -> str | None:
    return next((axes for axes in (layout, layout.replace("N", "")) if len(axes) == X.ndim), None)


def _labels_along(X: Any, dimension: object) -> list[str]:
    if dimension not in X.coords:
        return []
    labels = X[dimension].values
    if labels.dtype.kind != "f":
        return list(map(str, labels))
    # 500 and 500.0 are one level, and so are a float32 and the float64 that it was rounded from.
    return [str(int(x)) if x.is_integer() else f"{x:.6g}" for x in labels.tolist()]


def _with_fill_masked(X: Any) -> Array:
    data, keys = X.data, X.attrs.keys() & {"_FillValue", "missing_value", "nodata"}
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


def _declared_scales(X: Any) -> str | None:
    """Return the scale and offset of packed values as text, as a GeoTIFF's are compared."""
    names = ("scale_factor", "add_offset")
    if any(name in X.attrs for name in names):
        scale = np.ravel(X.attrs.get("scale_factor", 1))
        offset = np.ravel(X.attrs.get("add_offset", 0))
        return scales_as_text(list(np.broadcast(scale, offset)))
    was_decoded = any(name in X.encoding for name in names)
    return scales_as_text([(1, 0)]) if was_decoded else None


def labelled_mask(mask: Any, X: Any, layout: str, names: Names) -> object:
    """An array of a ``DataArray``'s shape takes its names, so that the two are reordered alike."""
    if mask is None or is_xarray(mask) or not is_xarray(X):
        return mask
    if type(mask) is np.ndarray and mask.shape == X.shape:
        return type(X)(mask, coords=X.coords, dims=X.dims)
    if (fitted := aligned(X, layout, names, "ignore").dims) != X.dims:
        raise ValueError(
            f"X's dimensions are put in the order {fitted}, but the mask has no names to follow "
            "them by. Make it a DataArray, or transpose X yourself."
        )
    return mask


def _aligned_mask(mask: Any, X: Any) -> Any:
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
    X: Any, result: Array, plan: Plan, batch: Batch, terms: PerImageTerms | None
) -> Any:
    """Coordinates follow their pixels. Attributes such as units no longer hold, so they go."""
    if plan.keeps_units:
        # Masked values are the fill value that the attributes name, as they were in X.
        return X.copy(data=np.ma.getdata(result) if np.ma.isMaskedArray(result) else result)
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
    elif "W" in names and terms is not None and terms.mirror is not None:
        # Only some images are mirrored, so no coordinate along W is true of them all.
        labels = labels.drop_dims(names["W"], errors="ignore")
    labels = labels.isel(moved, missing_dims="ignore")

    if "C" in axes and "C" not in names and _NEW_DIMENSION in labels.coords:
        labels = labels.expand_dims(_NEW_DIMENSION)  # as left by X.sel(channel=...)
    dims = [names.get(letter, _NEW_DIMENSION) for letter in axes]
    return type(X)(result, coords=labels.coords, dims=dims, name=X.name)
