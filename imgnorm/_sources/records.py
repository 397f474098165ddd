"""Finding the images in the entries of a list and the items of a loader."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from imgnorm._core.arrays import type_name
from imgnorm._core.padded import Padded
from imgnorm._io import ImageFiles
from imgnorm._io.storage import is_file
from imgnorm._sources.detect import is_array_like, is_numbers, is_path, is_pil

IMAGE_KEYS = ("image", "images", "pixel_values", "img")
LABEL_TYPES = ("int64", "int32", "bool")


def images_in(item: object, layout: str, name: str) -> object:
    """The image, batch or ``Padded`` that an item holds, or a list of several."""
    if item is None or _is_images(item) or is_array_of_numbers(item):
        return item
    if isinstance(item, Mapping):
        keys = [key for key in IMAGE_KEYS if key in item]
        keys = keys or [key for key in item if isinstance(item[key], Padded)]
        if len(keys) != 1:
            raise TypeError(
                f"{name} has the keys {list(item)}, but needs exactly one of {IMAGE_KEYS} to say "
                f"where its images are. Name them with key, such as key={next(iter(item), 0)!r}."
            )
        return read_whole(item[keys[0]], layout, name)
    if isinstance(item, list | tuple):
        if all(_is_image_mapping(element) for element in item):
            return [images_in(element, layout, name) for element in item]
        padded = [element for element in item if isinstance(element, Padded)]
        if len(padded) == 1 and not is_array_like(item[0]):
            return padded[0]
        _refuse_if_ambiguous(item, layout, name)
        return read_whole(item[0], layout, name)
    raise _not_understood(item, name)


def is_record(item: object) -> bool:
    if isinstance(item, Mapping):
        return not is_file(item)
    return isinstance(item, list | tuple) and not (_is_images(item) or is_array_of_numbers(item))


def entry_of(record: Any, key: Any, name: str) -> Any:
    """What a record, or a data frame, has under a key or at an index."""
    if not isinstance(record, list | tuple):
        if key not in (keys := list(getattr(record, "columns", record))):
            raise ValueError(f"{name} has no {key!r}. Its keys are {keys!r:.300}: name one.")
        return record[key]
    if isinstance(key, int):
        if not -len(record) <= key < len(record):
            raise ValueError(f"{name} is {describe(record)}, which has no index {key}.")
        return record[key]
    # A list of records, or one beside other things, as in (sample, meta).
    found = [each and each[key] for each in record if each is None or holds(each, key)]
    if all(each is None for each in found):
        raise ValueError(
            f"{name} is {describe(record)}, which has no {key!r}. Name a key, or an index."
        )
    if len(found) == len(record):
        return found
    present = [each for each in found if each is not None]
    return present if len(present) > 1 else present[0]


def holds(value: object, key: object) -> bool:
    return isinstance(value, Mapping) and key in value


def holds_anywhere(item: object, key: object) -> bool:
    parts = item if isinstance(item, list | tuple) else [item]
    return any(holds(part, key) for part in parts)


def read_whole(value: object, layout: str, name: str) -> object:
    if isinstance(value, list | tuple) and not (_is_images(value) or is_numbers(value)):
        refuse_labels(value, name)
        return [read_whole(element, layout, name) for element in value]
    return images_in(value, layout, name)


def _is_images(value: object) -> bool:
    if is_array_like(value):
        return getattr(value, "ndim", None) != 0
    return isinstance(value, Padded | ImageFiles) or is_file(value)


def is_array_of_numbers(value: object) -> bool:
    """Whether nested lists hold only numbers, in rows of one length."""
    try:
        return is_numbers(value) and np.asarray(value).dtype.kind in "biufc"
    except (TypeError, ValueError):
        return False


def _is_image_mapping(value: object) -> bool:
    return isinstance(value, Mapping) and any(key in value for key in IMAGE_KEYS)


def _refuse_if_ambiguous(record: Sequence[object], layout: str, name: str) -> None:
    present = [element for element in record if element is not None]
    signatures = {signature(element, layout) for element in present}
    if (len(present) > 1 and len(signatures) == 1) or (
        record[0] is None and any(map(_is_picture_or_array, present))
    ):
        raise TypeError(
            f"{name} is {describe(record)}, which could be an image with its targets, or several "
            "images. Say which with key=0 or key=[0, 1], or pass a generator of just the images, "
            "such as (image for item in X for image in item) for all."
        )


def _is_picture_or_array(value: object) -> bool:
    return is_pil(value) or getattr(value, "ndim", 0) >= 2


def signature(value: Any, layout: str) -> object:
    """What two elements share if they could both be images of one collection."""
    if is_pil(value):
        # A palette usually means a label map. These are all read as RGB.
        return "RGB" if value.mode in ("RGBA", "RGBX", "CMYK", "YCbCr") else value.mode
    if is_path(value):
        return os.path.isfile(value)  # noqa: PTH113 (Path raises on text that is too long)
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        axes = layout if len(value.shape) == len(layout) else layout.replace("N", "")
        fits = "C" in axes and len(axes) == len(value.shape)
        return len(value.shape), value.shape[axes.index("C")] if fits else 1, type_name(value)
    if isinstance(value, Mapping):
        return _is_image_mapping(value)
    if isinstance(value, list | tuple):
        return frozenset(signature(element, layout) for element in value)
    return type(value)


def refuse_labels(entries: Any, name: str = "X") -> None:
    """Catch ``[x, y]``, where the rank or the type of ``y`` gives it away."""
    is_one_type = len({getattr(entry, "dtype", None) for entry in entries}) < 2
    if is_one_type or not all(hasattr(entry, "ndim") for entry in entries):
        return
    x, pair = entries[0], len(entries) == 2
    for y in entries[1:]:
        suspect = type_name(y) in LABEL_TYPES or (pair and x.ndim != y.ndim)
        if suspect and type_name(x) != type_name(y):
            raise ValueError(
                f"{name} holds {describe(entries)}, which looks like images and their labels. "
                "Every entry would be read as images: pass them alone, or in one type."
            )


def describe(value: object) -> str:
    """The structure of an item, for a message."""
    if isinstance(value, list | tuple):
        shown = [describe(element) for element in value[:3]] + ["..."] * (len(value) > 3)
        return f"({', '.join(shown)})"
    if isinstance(value, Mapping):
        return f"{{{', '.join(map(repr, value))}}}"
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{type_name(value)}{list(value.shape)}"
    return type(value).__name__


def _not_understood(value: object, name: str) -> TypeError:
    return TypeError(
        f"Expected an image in {name}, but found {describe(value)}. An item must be an array, a "
        f"tensor, a PIL image or a path, or hold one first or under one of {IMAGE_KEYS}. "
        "Labels go in y, not in X."
    )
