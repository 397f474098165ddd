"""Transforming any X: each kind goes through a ``Plan`` in parts, and comes back as that kind."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from imgnorm._backends.host import is_tracked, view_as_array
from imgnorm._core.arrays import Array, is_tensor, namespace, to_numpy
from imgnorm._core.dtypes import INTEGER_RANGES, numpy_type, saturation_limits, type_name
from imgnorm._core.formula import Draws
from imgnorm._core.layout import rearrange
from imgnorm._core.padded import Padded, batch_axes, margins, slot, slots
from imgnorm._engine import dask, xarray
from imgnorm._engine.plan import Plan
from imgnorm._engine.shortcut import take_shortcut
from imgnorm._formats.images import ImageFiles, decode_files
from imgnorm._inputs import kinds, outputs, records, stores
from imgnorm._inputs.batches import images_in_slots, is_collection
from imgnorm._inputs.images import Images, as_images, from_picture, warn_of_wide_table

Draw = Callable[[int], Draws]  # jitter for so many images


def transform(plan: Plan, X: Any, out: Any = None, draw: Draw | None = None) -> Any:
    if out is None and draw is None and (result := take_shortcut(plan, X)) is not None:
        return result
    if not (isinstance(X, np.ndarray) or is_tensor(X)):
        kinds.refuse_stream(X)
        if kinds.is_xarray(X):
            return _data_array(plan, X, out, draw)
        files = kinds.as_files(X)
        if files is not None or is_collection(X):
            if out is not None:
                raise ValueError(
                    "out takes one array, but X is a collection. Stack its images, or use "
                    "pad_images(X, normalizer=...) to normalise them into one batch."
                )
            if isinstance(X, Padded):
                return _padded(plan, X, draw)
            return _collection(plan, X if files is None else files, draw)

    images = as_images(X, plan.source_layout, table=True)
    return _array(plan, images, out, _drawn(draw, images))


def _array(plan: Plan, images: Images, out: Any, draws: Draws | None) -> Any:
    warn_of_wide_table(images, plan.source_layout)
    if not isinstance(images.values, np.ndarray) and kinds.is_dask_array(images.values):
        return dask.transform(plan, images, out, draws)
    if stores.is_sliced(images.values) or (out is not None and stores.is_sliced(out)):
        return _in_slabs(plan, images, out, draws)
    return plan(images, out, draws)


def _drawn(draw: Draw | None, images: Images) -> Draws | None:
    return None if draw is None else draw(images.length("N"))


def _collection(plan: Plan, X: Any, draw: Draw | None) -> list[Any]:
    """Every entry is checked before any is written, so that an error leaves them all intact."""
    layout, found = plan.source_layout, []

    def load(entry: Any, name: str) -> Any:
        if entry is None or isinstance(entry, Padded):
            return entry
        if isinstance(entry, ImageFiles):
            decoded = decode_files(entry, plan.backend.thread_count(), piecewise=False)
            return [
                None if picture is None else keep(from_picture(picture, layout, path))  # type: ignore[arg-type]
                for path, picture in decoded
            ]
        if isinstance(entry, list) and not kinds.is_numbers(entry):
            return [load(element, name) for element in entry]
        lazy = kinds.is_store(entry) or kinds.is_dask_array(entry) or kinds.is_xarray(entry)
        return keep(as_images(np.asarray(entry) if lazy else entry, layout, name))

    def keep(images: Images) -> Images:
        found.append(images)
        return images

    if isinstance(X, ImageFiles):
        loaded = load(X, "X")
    else:
        records.refuse_labels(X)
        names = [f"X[{number}]" for number in range(len(X))]
        loaded = [load(records.images_in(e, layout, n), n) for e, n in zip(X, names, strict=True)]
    colour = any(images.picture and images.length("C") == 3 for images in found)
    # An array that is listed twice would be normalised twice in place.
    copy = plan.copy or outputs.any_overlap([images.values for images in found])

    def prepare(entry: Any) -> Callable[[], Any]:
        if isinstance(entry, Images):
            entry = entry.in_colour() if colour else entry
            return plan.prepare(entry, None, _drawn(draw, entry), copy=copy)
        if isinstance(entry, list):
            jobs = [prepare(element) for element in entry]
            return lambda: [job() for job in jobs]
        if entry is None and draw is not None:
            draw(1)  # so that the draws line up with the list
        result = None if entry is None else _padded(plan, entry, draw)
        return lambda: result

    return prepare(loaded)()


def _padded(plan: Plan, padded: Padded, draw: Draw | None) -> Padded:
    """Each image is normalised in its slot, and the padding keeps its values."""
    source_axes = slots(padded, plan.source_layout)[0]
    batch, sizes = as_images(padded.images, source_axes), to_numpy(padded.sizes).tolist()
    entries = list(images_in_slots(padded, plan.source_layout, "X"))
    present = [entry for _, entry in entries if entry is not None]
    if not present:
        raise ValueError("The padded batch holds no image, only padding.")
    image_axes, _, target = plan.describe(present[0])
    axes = batch_axes(image_axes, plan.target_layout)
    x = rearrange(batch.values, source_axes, axes)
    keep_order = plan.formula.options.output_layout is None
    out = outputs.allocate(x, target, None if keep_order else tuple(x.shape))
    for n, (_, entry) in enumerate(entries):
        for margin in margins(axes, n, *sizes[n]):
            out[margin] = _saturated(x[margin], target)
        draws = None if draw is None else draw(1)
        if entry is not None:
            write_into(plan, entry, out, slot(axes, n, *sizes[n]), draws)
    return Padded(out, padded.sizes)


def _saturated(padding: Array, target: str) -> Array:
    padding = padding.detach() if is_tensor(padding) else padding
    if target not in INTEGER_RANGES or type_name(padding) == target:
        return padding
    floats = padding.float() if is_tensor(padding) else padding.astype(np.float64)
    return namespace(floats).nan_to_num(floats).clip(*saturation_limits(target)).round()


def write_into(
    plan: Plan, images: Images, out: Array, index: tuple[Any, ...], draws: Draws | None = None
) -> None:
    """Put the result in ``out[index]``: straight there, where it can be."""
    x = images.values
    tracked = any(is_tensor(array) and is_tracked(array) for array in (x, out))
    if plan.inverse or kinds.is_store(out) or tracked:
        result = plan.prepare(images, None, draws, copy=True)()
        out[index] = view_as_array(result) if is_tensor(result) and not is_tensor(out) else result
    else:
        plan(images, out[index], draws)


def _in_slabs(plan: Plan, images: Images, out: Any, draws: Draws | None) -> Array:
    images = plan.with_expected_colour(images)
    axes, shape, target = plan.describe(images, out)
    if out is None:
        x = images.values
        if not plan.copy and isinstance(x, np.ndarray) and outputs.is_writable(x):
            return plan(images, None, draws)
        out = np.empty(shape, numpy_type(target))
    if not plan.inverse:  # a slab for a store is computed apart from it, but in its type
        options = plan.formula.options._replace(dtype=target)
        plan = replace(plan, formula=replace(plan.formula, options=options))
    for slab in stores.slabs(
        images,
        whole_images=plan.formula.needs_whole_images or draws is not None,
        itemsize=out.dtype.itemsize,
        chunks=stores.chunks_by_letter(out, axes, writing=True),
    ):
        own = None if draws is None else draws.select(slab.get("N", slice(None)))
        write_into(plan, stores.read_slab(images, slab), out, stores.index_of(slab, axes), own)
        stores.release_pages(images.values)
        stores.release_pages(out)
    return out


def _data_array(plan: Plan, X: Any, out: Any, draw: Draw | None) -> Any:
    images = as_images(X.data, plan.source_layout, table=True)
    draws = _drawn(draw, images)
    result = _array(plan, images, out, draws)
    if out is not None and not isinstance(out, np.ndarray):
        return out  # a DataArray would read a store back into memory
    return xarray.labelled_like(X, result, plan, images, draws)
