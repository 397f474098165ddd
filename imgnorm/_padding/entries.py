"""Checking the images that are to share a batch, and sizing it."""

from typing import Any

import numpy as np

from imgnorm._core import parameters
from imgnorm._core.arrays import Array, is_tensor, to_numpy
from imgnorm._core.dtypes import as_held_by, type_name
from imgnorm._core.layout import check_layouts
from imgnorm._engine.batch import Batch
from imgnorm._engine.plan import Plan
from imgnorm._sources import kinds, open_source
from imgnorm._sources.array import ArraySource


def read_entries(images: Any, layout: str, plan: Plan | None) -> list[Batch | None]:
    check_layouts(layout)
    if "H" not in layout or "W" not in layout:
        raise ValueError(f"Padding needs a layout with H and W; got {layout!r}.")
    is_array = kinds.is_array_like(images) and not kinds.is_column_of_files(images)
    if is_array or kinds.is_numbers(images):
        if "N" in layout[1:] and not isinstance(images, list | tuple):
            raise ValueError(f"Pass a list of images: a batch in layout={layout!r} is not one.")
        images = iter(images)
    key = None if plan is None else plan.key
    found = open_source(images, layout, "images", key=key).images()
    entries = [
        None if each is None else _as_one_image(each, layout, plan is None) for each in found
    ]
    present = [entry for entry in entries if entry is not None]
    if not present:
        raise ValueError("There is no image to take the type and channels from: pass at least one.")
    colour = any(entry.length("C") == 3 for entry in present)
    if colour or (plan is not None and plan.formula.n_channels == 3):
        return [None if entry is None else entry.in_colour() for entry in entries]
    return entries


def _as_one_image(image: ArraySource, layout: str, may_lack_channels: bool) -> Batch:
    """Label maps are padded too."""
    image.layout = layout.replace("N", "")
    is_plain = may_lack_channels and type(image) is ArraySource
    if is_plain and np.ndim(image.X) == len(image.layout) - 1:
        image.layout = image.layout.replace("C", "")
    return image.batch()


def common_slot(
    entries: list[Batch | None], plan: Plan | None
) -> tuple[str, tuple[int, ...], str, Array]:
    """The axes, shape and type that every entry has in its slot, and one of their arrays."""
    first = None
    for entry in filter(None, entries):
        x = entry.values
        if plan is None and entry.missing is not None:
            raise ValueError(
                f"{entry.name} is masked, and a batch is not. Fill it, or normalise it."
            )
        axes, shape, dtype = plan.describe(entry) if plan else (entry.axes, x.shape, type_name(x))
        traits = {
            "rank": len(axes),
            "channel count": entry.length("C"),
            "size beside H and W": [n for a, n in zip(axes, shape, strict=True) if a not in "HW"],
            "type": dtype,
            "device": f"{x.device}" if is_tensor(x) else "none, as a NumPy array",
        }
        first = first or (entry, traits, (axes, tuple(shape), dtype, x))
        for trait, value in traits.items():
            if value != first[1][trait]:
                raise ValueError(
                    f"The {trait} of {entry.name} is {value}, but that of {first[0].name} is "
                    f"{first[1][trait]}. All the images in a batch need the same."
                )
    assert first is not None
    return first[2]


def check_pad_value(pad_value: Any, dtype: str = "float64") -> float:
    """The value as the batch holds it. True and False count, since masks are padded too."""
    number = int(pad_value) if isinstance(pad_value, bool | np.bool_) else pad_value
    held = as_held_by(dtype, parameters.check_number("pad_value", number))
    if held is None:
        raise ValueError(
            f"The batch is {dtype}, which cannot hold pad_value={pad_value}. "
            "Choose another pad_value, or convert the images."
        )
    return held


def sizes_of(entries: list[Batch | None]) -> np.ndarray:
    pairs = [(0, 0) if e is None else (e.length("H"), e.length("W")) for e in entries]
    return np.array(pairs, dtype=np.int64)


def batch_size(
    sizes: np.ndarray, size: Any, snap_size_to: Any, entries: list[Batch | None]
) -> tuple[int, int]:
    step = 1 if snap_size_to is None else parameters.check_count("snap_size_to", snap_size_to)
    snapped = -(-sizes.max(0) // step) * step
    height, width = snapped.tolist() if size is None else check_size("size", size)
    for entry, (h, w) in zip(entries, sizes.tolist(), strict=True):
        if entry is not None and (h > height or w > width):
            raise ValueError(
                f"{entry.name} is {(h, w)}, which does not fit in size={(height, width)}. "
                "Pass a larger size, or crop the image."
            )
    return height, width


def check_size(name: str, size: Any) -> tuple[int, int]:
    if np.shape(size) != (2,):
        raise ValueError(f"{name} must be (height, width); got {size!r}.")
    height, width = (parameters.check_count(name, n) for n in to_numpy(size).tolist())
    return height, width
