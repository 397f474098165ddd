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
from imgnorm._sources.base import NextTerms, Source, take_terms
from imgnorm._sources.dask import DaskArraySource
from imgnorm._sources.detect import is_dask_array, is_xarray

# The name of a channel axis that ``output_layout`` adds.
_NEW_DIMENSION = "channel"
# A dimension with one of these names holds channels, whatever the layout says.
_CHANNEL_NAMES = ("band", "bands", "channel", "channels")
# The attributes that netCDF and rasterio name the value of missing pixels by.
_FILL_ATTRIBUTES = ("_FillValue", "missing_value", "nodata")


class DataArraySource(Source):
    accepts = staticmethod(is_xarray)

    def _data(self) -> ArraySource:
        """Return a source of the array inside X, with what X's attributes declare about it."""
        data = _data_with_fill_masked(self.X)
        kind = ArraySource
        if DaskArraySource.accepts(data):
            kind = DaskArraySource
        elif StoreSource.accepts(data):
            kind = StoreSource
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
        # The terms are taken here, because the result's coordinates depend on them too.
        terms = take_terms(next_terms, batch.length("N"))
        if terms is None:
            result = data.apply(plan, out)
        else:
            result = data.apply(plan, out, lambda n_images: terms)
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
    """Return the names of a ``DataArray``'s axes and channels, or of the first one in a list."""
    if isinstance(X, list | tuple):
        X = next(filter(is_xarray, X), None)
    axes = _axes_of(X, layout)
    if axes is None:
        return Names()
    dimensions = dict(zip(axes, X.dims, strict=True))
    named = {}
    for letter, name in dimensions.items():
        if not str(name).startswith("dim_"):  # as xarray calls a dimension that was given no name
            named[letter] = str(name)
    return Names(named, _labels_along(X, dimensions.get("C")))


def aligned(X: Any, layout: str, names: Names, on_mismatch: str) -> Any:
    """Put the axes and channels of a ``DataArray``, or of each in a list, in the named order."""
    if isinstance(X, list | tuple) and any(map(is_xarray, X)):
        if not any(names):
            names = names_of(X, layout)
        return [aligned(each, layout, names, on_mismatch) for each in X]
    axes = _axes_of(X, layout)
    if axes is None:
        return X
    X = _with_axes_in_order(X, [names.dimensions.get(letter) for letter in axes])
    _check_channel_dimension(X, axes, layout, on_mismatch)
    if "C" not in axes:
        return X
    return _with_channels_in_order(X, X.dims[axes.index("C")], names.labels, on_mismatch)


def _with_axes_in_order(X: Any, wanted: list[str | None]) -> Any:
    """Transpose X to put the wanted dimensions in their places. The rest keep their order."""
    others = iter([name for name in X.dims if name not in wanted])
    order = []
    for name in wanted:
        if name in X.dims:
            order.append(name)
        else:
            order.append(next(others))
    return X.transpose(*order)


def _check_channel_dimension(X: Any, axes: str, layout: str, on_mismatch: str) -> None:
    """Report a dimension that is named for channels, but that the layout takes for another axis."""
    for letter, name in zip(axes, X.dims, strict=True):
        if letter != "C" and str(name).lower() in _CHANNEL_NAMES and X.sizes[name] > 1:
            message = (
                f"X has the dimensions {X.dims}, so layout={layout!r} takes {name!r} for {letter}, "
                "and not for the channels. Transpose it, or pass a layout with C in that place."
            )
            report(on_mismatch, message, LayoutWarning)


def _with_channels_in_order(
    X: Any, dimension: object, fitted: Sequence[str], on_mismatch: str
) -> Any:
    """Reorder X's channels if they have the fitted labels, and report them if they have others."""
    labels = _labels_along(X, dimension)
    if labels == list(fitted):
        return X
    are_distinct = len(set(labels)) == len(labels)
    if are_distinct and sorted(labels) == sorted(fitted):
        return X.isel({dimension: [labels.index(label) for label in fitted]})
    report(on_mismatch, other_labels(fitted, labels))
    return X


def other_labels(fitted: Sequence[str], given: Sequence[str]) -> str | None:
    """Return a message if both sets of channels have labels, and those differ."""
    if not fitted or not given or list(fitted) == list(given):
        return None
    cure = "Fit on these"
    if set(given) >= set(fitted):
        cure = "Select those, in that order"
    return (
        f"The channels are labelled {given!r:.200}, but those that were fitted were "
        f"{fitted!r:.200}. {cure}, or drop the coordinate to match them by position."
    )


def _axes_of(X: Any, layout: str) -> str | None:
    """Return the letters of X's axes, or None unless it is a ``DataArray`` that fits the layout."""
    if not is_xarray(X):
        return None
    for axes in (layout, layout.replace("N", "")):
        if len(axes) == X.ndim:
            return axes
    return None


def _labels_along(X: Any, dimension: object) -> list[str]:
    """Return a dimension's coordinate as text, or nothing if it has none."""
    if dimension not in X.coords:
        return []
    labels = X[dimension].values
    if labels.dtype.kind == "f":
        return [_float_as_label(label) for label in labels.tolist()]
    return [str(label) for label in labels]


def _float_as_label(value: float) -> str:
    """Write a number so that 500.0 matches 500, and a float32 the float64 that it came from."""
    if value.is_integer():
        return str(int(value))
    return f"{value:.6g}"  # float32 keeps six digits


def _data_with_fill_masked(X: Any) -> Array:
    """Return X's data, as a masked array if it may hold a fill value that X declares."""
    data = X.data
    fills = _declared_fills(X.attrs, type_name(data))
    if not fills:
        return data
    if is_dask_array(data):
        meta = np.ma.empty((0,) * data.ndim, data.dtype)
        return data.map_blocks(_mask_fills, fills, meta=meta)
    masked = _mask_fills(np.asarray(data), fills)
    return masked if masked.mask.any() else data


def _declared_fills(attributes: dict[str, Any], dtype: str) -> list[float]:
    """Return the fill values that the type can hold, except NaN, which is missing anyway."""
    fills = []
    for key in _FILL_ATTRIBUTES:
        for value in np.ravel(attributes.get(key, [])).tolist():
            if not isinstance(value, int | float):
                continue
            held = as_held_by(dtype, value)
            if held is not None and not math.isnan(held):
                fills.append(held)
    return fills


def _mask_fills(values: np.ndarray, fills: list[float]) -> np.ma.MaskedArray:
    """Return the values, masked where they equal any of the fill values."""
    is_fill = reduce(np.logical_or, [values == fill for fill in fills])
    return np.ma.MaskedArray(values, is_fill)


def _declared_scales(X: Any) -> str | None:
    """Return the scale and offset of packed values as text, as a GeoTIFF's are compared."""
    names = ("scale_factor", "add_offset")
    if any(name in X.attrs for name in names):
        scale = np.ravel(X.attrs.get("scale_factor", 1))
        offset = np.ravel(X.attrs.get("add_offset", 0))
        return scales_as_text(list(np.broadcast(scale, offset)))
    was_decoded = any(name in X.encoding for name in names)
    if was_decoded:  # xarray has applied them already
        return scales_as_text([(1, 0)])
    return None


def labelled_mask(mask: Any, X: Any, layout: str, names: Names) -> object:
    """Give a mask of a ``DataArray``'s shape its names, so that both are reordered alike."""
    if mask is None or is_xarray(mask) or not is_xarray(X):
        return mask
    if type(mask) is np.ndarray and mask.shape == X.shape:
        return type(X)(mask, coords=X.coords, dims=X.dims)
    fitted = aligned(X, layout, names, "ignore").dims
    if fitted != X.dims:
        raise ValueError(
            f"X's dimensions are put in the order {fitted}, but the mask has no names to follow "
            "them by. Make it a DataArray, or transpose X yourself."
        )
    return mask


def _aligned_mask(mask: Any, X: Any) -> Any:
    """Order a mask as X is, if it names X's dimensions. Any other mask goes by position."""
    if not is_xarray(mask) or not set(mask.dims) <= set(X.dims):
        return mask
    if mask.dims == tuple(f"dim_{n}" for n in range(mask.ndim)):  # xarray's, for want of names
        return mask
    for name in mask.indexes.keys() & X.indexes.keys() & set(mask.dims):
        wanted = X.indexes[name]
        present = mask.indexes[name]
        if not wanted.equals(present) and present.is_unique and wanted.isin(present).all():
            mask = mask.sel({name: wanted})
    mask = mask.reset_coords(drop=True)
    lacking = [name for name in X.dims if name not in mask.dims]
    return mask.expand_dims(lacking).transpose(*X.dims)


def _labelled_like(
    X: Any, result: Array, plan: Plan, batch: Batch, terms: PerImageTerms | None
) -> Any:
    """Return the result as a ``DataArray`` whose coordinates have followed their pixels.

    X's attributes, such as its units, are dropped unless the result is still in those units.
    """
    if plan.keeps_units:
        # Masked values are the fill value that the attributes name, as they were in X.
        if np.ma.isMaskedArray(result):
            result = np.ma.getdata(result)
        return X.copy(data=result)
    result_axes = plan.describe(batch).axes
    names = dict(zip(batch.axes, X.dims, strict=True))
    labels = X.coords.to_dataset()

    indexers: dict[Any, Any] = {}
    order = plan.formula.units.channel_order(batch.length("C"))
    if order is not None:
        indexers[names["C"]] = np.argsort(order) if plan.inverse else list(order)
    if "C" in names and "C" not in result_axes:
        indexers[names["C"]] = 0
    if "W" in names and plan.formula.mirror:
        indexers[names["W"]] = slice(None, None, -1)
    elif "W" in names and terms is not None and terms.mirror is not None:
        # Only some images are mirrored, so no coordinate along W is true of them all.
        labels = labels.drop_dims(names["W"], errors="ignore")
    labels = labels.isel(indexers, missing_dims="ignore")

    adds_channels = "C" in result_axes and "C" not in names
    if adds_channels and _NEW_DIMENSION in labels.coords:
        labels = labels.expand_dims(_NEW_DIMENSION)  # as left by X.sel(channel=...)
    dims = [names.get(letter, _NEW_DIMENSION) for letter in result_axes]
    return type(X)(result, coords=labels.coords, dims=dims, name=X.name)
