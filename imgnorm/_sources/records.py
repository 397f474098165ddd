"""Finding the images in the items of a list or a loader.

An item is an image or a batch, or else a *record*: a mapping or a tuple that holds images beside
other things, such as ``{"image": x, "label": y}`` or ``(x, y)``.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from imgnorm._core.arrays import type_name
from imgnorm._core.padded import Padded
from imgnorm._io import ImageFiles
from imgnorm._io.storage import is_file
from imgnorm._sources.detect import is_array_like, is_numbers, is_path, is_pil

# The keys under which common libraries and datasets keep their images.
IMAGE_KEYS = ("image", "images", "pixel_values", "img")
# The types that labels usually have, and images seldom.
LABEL_TYPES = ("int64", "int32", "bool")
# PIL's modes, other than RGB itself, that are read as RGB. A palette usually means a label map.
_COLOUR_MODES = ("RGBA", "RGBX", "CMYK", "YCbCr")
# A message describes only so many elements of a list, to stay short.
_MAX_DESCRIBED = 3


def images_in(item: object, layout: str, name: str) -> object:
    """Return the image, batch or ``Padded`` that an item holds, or a list of several."""
    if item is None or _is_images(item) or is_array_of_numbers(item):
        return item
    if isinstance(item, Mapping):
        return all_images_in(item[_image_key(item, name)], layout, name)
    if isinstance(item, list | tuple):
        return _images_in_sequence(item, layout, name)
    raise TypeError(
        f"Expected an image in {name}, but found {describe(item)}. An item must be an array, a "
        f"tensor, a PIL image or a path, or hold one first or under one of {IMAGE_KEYS}. "
        "Labels go in y, not in X."
    )


def all_images_in(value: object, layout: str, name: str) -> object:
    """Return the images in a record's entry. A list there is all images, and is not a record."""
    if isinstance(value, list | tuple) and not (_is_images(value) or is_numbers(value)):
        refuse_labels(value, name)
        return [all_images_in(element, layout, name) for element in value]
    return images_in(value, layout, name)


def _image_key(record: Mapping[Any, Any], name: str) -> object:
    """Return the one key of a mapping that is a usual name for images, or holds a ``Padded``."""
    keys = [key for key in IMAGE_KEYS if key in record]
    if not keys:
        keys = [key for key in record if isinstance(record[key], Padded)]
    if len(keys) != 1:
        example = next(iter(record), 0)
        raise TypeError(
            f"{name} has the keys {list(record)}, but needs exactly one of {IMAGE_KEYS} to say "
            f"where its images are. Name them with key, such as key={example!r}."
        )
    return keys[0]


def _images_in_sequence(record: Sequence[object], layout: str, name: str) -> object:
    """Return the images of a list or a tuple, which are usually its first element."""
    if all(_is_image_mapping(element) for element in record):  # a batch that was not collated
        return [images_in(element, layout, name) for element in record]
    padded = [element for element in record if isinstance(element, Padded)]
    if len(padded) == 1 and not is_array_like(record[0]):
        return padded[0]
    _refuse_if_ambiguous(record, layout, name)
    return all_images_in(record[0], layout, name)


def is_record(item: object) -> bool:
    """Tell whether an item holds images among other things, rather than being images itself."""
    if isinstance(item, Mapping):
        return not is_file(item)
    if isinstance(item, list | tuple):
        return not (_is_images(item) or is_array_of_numbers(item))
    return False


def entry_of(record: Any, key: Any, name: str) -> Any:
    """Return what a record, or a data frame, has under a key or at an index."""
    if not isinstance(record, list | tuple):
        keys = list(getattr(record, "columns", record))
        if key not in keys:
            raise ValueError(f"{name} has no {key!r}. Its keys are {keys!r:.300}: name one.")
        return record[key]
    if not isinstance(key, int):
        return _entry_of_elements(record, key, name)
    if not -len(record) <= key < len(record):
        raise ValueError(f"{name} is {describe(record)}, which has no index {key}.")
    return record[key]


def _entry_of_elements(elements: Sequence[Any], key: object, name: str) -> Any:
    """Look a key up in a list of mappings, or in a mapping beside other things.

    The first gives a list with a value for each. The second, as in ``(sample, meta)``, gives the
    one value.
    """
    found: list[Any] = []
    for element in elements:
        if element is None:
            found.append(None)
        elif has_key(element, key):
            found.append(element[key])
    present = [value for value in found if value is not None]
    if not present:
        raise ValueError(
            f"{name} is {describe(elements)}, which has no {key!r}. Name a key, or an index."
        )
    if len(found) == len(elements):
        return found
    if len(present) == 1:
        return present[0]
    return present


def has_key(value: object, key: object) -> bool:
    """Tell whether a value is a mapping with this key."""
    return isinstance(value, Mapping) and key in value


def has_key_anywhere(item: object, key: object) -> bool:
    """Tell whether an item, or any element of it, is a mapping with this key."""
    if isinstance(item, list | tuple):
        return any(has_key(element, key) for element in item)
    return has_key(item, key)


def _is_images(value: object) -> bool:
    """Tell whether a value is itself one or more images. An array without axes is a label."""
    if is_array_like(value):
        return getattr(value, "ndim", None) != 0
    return isinstance(value, Padded | ImageFiles) or is_file(value)


def is_array_of_numbers(value: object) -> bool:
    """Tell whether nested lists hold only numbers, in rows of one length."""
    try:
        return is_numbers(value) and np.asarray(value).dtype.kind in "biufc"
    except (TypeError, ValueError):
        return False


def _is_image_mapping(value: object) -> bool:
    """Tell whether a value is a mapping with one of the usual keys for images."""
    return isinstance(value, Mapping) and any(key in value for key in IMAGE_KEYS)


def _refuse_if_ambiguous(record: Sequence[object], layout: str, name: str) -> None:
    """Refuse a tuple that may be several images, since all but the first would be left out."""
    present = [element for element in record if element is not None]
    signatures = {signature(element, layout) for element in present}
    are_all_alike = len(present) > 1 and len(signatures) == 1
    has_image_after_gap = record[0] is None and any(map(_could_be_image, present))
    if are_all_alike or has_image_after_gap:
        raise TypeError(
            f"{name} is {describe(record)}, which could be an image with its targets, or several "
            "images. Say which with key=0 or key=[0, 1], or pass a generator of just the images, "
            "such as (image for item in X for image in item) for all."
        )


def _could_be_image(value: object) -> bool:
    """Tell whether a value is a PIL image, or an array with at least two axes."""
    return is_pil(value) or getattr(value, "ndim", 0) >= 2


def signature(value: Any, layout: str) -> object:
    """Return a value that is equal for two elements that could be images of one collection."""
    if is_pil(value):
        return "RGB" if value.mode in _COLOUR_MODES else value.mode
    if is_path(value):
        return os.path.isfile(value)  # noqa: PTH113 (Path raises on text that is too long)
    if _is_array(value):
        return len(value.shape), _count_channels(value.shape, layout), type_name(value)
    if isinstance(value, Mapping):
        return _is_image_mapping(value)
    if isinstance(value, list | tuple):
        return frozenset(signature(element, layout) for element in value)
    return type(value)


def _is_array(value: object) -> bool:
    """Tell whether a value has a shape and a type, as an array of any library does."""
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _count_channels(shape: tuple[int, ...], layout: str) -> int:
    """Return the channels of a batch or an image in this layout, or 1 if it is neither."""
    for axes in (layout, layout.replace("N", "")):
        if len(axes) == len(shape) and "C" in axes:
            return shape[axes.index("C")]
    return 1


def refuse_labels(entries: Any, name: str = "X") -> None:
    """Refuse ``[x, y]`` as a list of images, if the type or rank of ``y`` is that of labels."""
    types = {getattr(entry, "dtype", None) for entry in entries}
    if len(types) < 2 or not all(hasattr(entry, "ndim") for entry in entries):
        return
    x = entries[0]
    for y in entries[1:]:
        if type_name(y) == type_name(x):
            continue
        is_pair_of_two_ranks = len(entries) == 2 and x.ndim != y.ndim
        if type_name(y) in LABEL_TYPES or is_pair_of_two_ranks:
            raise ValueError(
                f"{name} holds {describe(entries)}, which looks like images and their labels. "
                "Every entry would be read as images: pass them alone, or in one type."
            )


def describe(value: Any) -> str:
    """Describe the structure of an item for a message, such as ``(uint8[3, 8, 8], int)``."""
    if isinstance(value, list | tuple):
        parts = [describe(element) for element in value[:_MAX_DESCRIBED]]
        if len(value) > _MAX_DESCRIBED:
            parts.append("...")
        return "(" + ", ".join(parts) + ")"
    if isinstance(value, Mapping):
        return "{" + ", ".join(map(repr, value)) + "}"
    if _is_array(value):
        return f"{type_name(value)}{list(value.shape)}"
    return type(value).__name__
