"""Finding the images in a sample, as torchvision's v2 transforms do.

A sample is any nest of dicts, lists and tuples. Its *leaves* are the things at the bottom, and are
known here by their positions in one flat list. *Targets* are masks, boxes and the like.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from imgnorm._core.arrays import is_instance, type_name
from imgnorm._core.messages import report
from imgnorm._core.options import Options
from imgnorm._core.padded import Padded
from imgnorm._sources import records
from imgnorm._sources.detect import is_pil

_TV_TENSORS = "torchvision.tv_tensors"
# Keys such as "mask", "gt_labels" and "seg_map".
_LABEL_MAP_KEY = re.compile(r"(^|[^a-z])(mask|label|seg|segmentation)(s|_?maps?)?$", re.IGNORECASE)
# Keys of what a mirror would have to move too. "attention_mask" and "label" are not among them,
# since they may have nothing to do with a place in the image.
_SPATIAL_KEY = re.compile(r"^masks?$|(^|[^a-z])(b?box|keypoint|landmark)(e?s)?$", re.IGNORECASE)


class _Leaf(NamedTuple):
    keys: list[object]  # from the sample down to the leaf
    value: Any


def is_label_map(key: object, value: Any) -> bool:
    """Tell whether an entry that lies beside images is a label map, by its name or its type."""
    if _LABEL_MAP_KEY.search(str(key)) is not None:
        return True
    if is_pil(value):
        return value.mode in ("P", "1")
    return hasattr(value, "dtype") and type_name(value) in records.LABEL_TYPES


def map_images(
    function: Callable[[Any], object], sample: object, options: Options, may_mirror: bool
) -> Any:
    """Apply ``function`` to the images in a sample. Masks, boxes and labels pass through."""
    sample = _with_plain_dicts(sample, has_key=options.key is not None)
    paths, structure = pytree.tree_flatten_with_path(sample, is_leaf=_is_padded)
    leaves = [_Leaf(list(map(_key_of, path)), value) for path, value in paths]

    keys = options.key if isinstance(options.key, tuple) else (options.key,)
    if options.key is not None and _can_have_keys(sample, keys):
        images = _find_by_keys(sample, leaves, structure, keys)
    else:
        images = _find_without_keys(sample, leaves, structure, options)
    if may_mirror and images:
        report(options.on_mismatch, _unmirrored_target(leaves, images, options.layout))

    results = []
    for position, leaf in enumerate(leaves):
        results.append(function(leaf.value) if position in images else leaf.value)
    return pytree.tree_unflatten(results, structure)


def _with_plain_dicts(sample: object, has_key: bool) -> object:
    """Turn the mappings that pytree would not look inside into dicts."""
    if isinstance(sample, Mapping):
        return sample if type(sample) in pytree.SUPPORTED_NODES else dict(sample)
    if has_key:  # The key may be in a mapping within a tuple, as in (record, label).
        return pytree.tree_map_only(Mapping, dict, sample, is_leaf=_is_padded)
    return sample


def _key_of(step: Any) -> object:
    """Return the key, the field's name or the index that one step of a pytree's path takes."""
    if hasattr(step, "key"):
        return step.key
    if hasattr(step, "name"):
        return step.name
    return getattr(step, "idx", None)


def _is_padded(value: object) -> bool:
    """Tell whether this is a ``Padded``, which is one leaf although it is a tuple."""
    return isinstance(value, Padded)


def _leaves_of(part: object) -> list[Any]:
    """Return the leaves of a part of a sample."""
    return pytree.tree_leaves(part, is_leaf=_is_padded)


def _can_have_keys(sample: Any, keys: tuple[object, ...]) -> bool:
    """Tell whether the keys can apply: an index to any record, and a name to one with a mapping."""
    if not records.is_record(sample):
        return False
    if isinstance(keys[0], int) or isinstance(sample, Mapping):
        return True
    return any(isinstance(part, Mapping) for part in sample)


def _find_by_keys(
    sample: object, leaves: list[_Leaf], structure: pytree.TreeSpec, keys: tuple[object, ...]
) -> list[int]:
    """Return the positions of the leaves under the keys, except for torchvision's targets."""
    for key in keys:
        records.entry_of(sample, key, "The sample")  # It raises if the entry is not there.

    # Look the keys up in a copy of the sample that has each leaf's position in its place.
    positions = [None if leaf.value is None else n for n, leaf in enumerate(leaves)]
    numbered = pytree.tree_unflatten(positions, structure)
    found = _leaves_of([records.entry_of(numbered, key, "The sample") for key in keys])
    return [n for n in found if n is not None and not _is_torchvision_target(leaves[n].value)]


def _find_without_keys(
    sample: object, leaves: list[_Leaf], structure: pytree.TreeSpec, options: Options
) -> list[int]:
    """Return the positions of the images: by torchvision's classes, or else by their place."""
    values = [leaf.value for leaf in leaves]
    declared = [n for n, value in enumerate(values) if _is_torchvision_image(value)]
    if declared:
        return declared
    candidates = [n for n, value in enumerate(values) if _could_be_image(value)]
    if not candidates and not any(map(_is_torchvision_target, values)):
        raise TypeError(f"Expected a tensor or a PIL image, but got {records.describe(sample)}.")
    if len(candidates) <= 1:
        return candidates

    # The rule for records knows no targets, so it sees a number in the place of each.
    without_targets = [0 if _is_torchvision_target(value) else value for value in values]
    found = _images_by_place(pytree.tree_unflatten(without_targets, structure), options.layout)
    chosen = []
    for position in candidates:  # They are paired in order, since one tensor may be there twice.
        if found and values[position] is found[0]:
            chosen.append(position)
            del found[0]

    images = [leaves[n] for n in chosen]
    others = [leaves[n] for n in candidates if n not in chosen]
    finding = _overlooked_image(images, others, options.layout, _has_no_usual_key(sample))
    report(options.on_mismatch, finding)
    return chosen


def _has_no_usual_key(sample: object) -> bool:
    """Tell whether the sample is a dict in which no key, such as "image", names the images."""
    return isinstance(sample, dict) and not any(key in sample for key in records.IMAGE_KEYS)


def _is_torchvision_image(value: object) -> bool:
    return any(is_instance(value, _TV_TENSORS, name) for name in ("Image", "Video"))


def _is_torchvision_target(value: object) -> bool:
    return is_instance(value, _TV_TENSORS, "TVTensor") and not _is_torchvision_image(value)


def _could_be_image(value: object) -> bool:
    """Tell whether a leaf is a picture, or an array that is not marked as a target."""
    is_array = isinstance(value, torch.Tensor | np.ndarray | Padded)
    return is_pil(value) or (is_array and not _is_torchvision_target(value))


def _possible_images_in(part: object) -> list[object]:
    """Return the leaves of a part of a sample that could be images."""
    return [leaf for leaf in _leaves_of(part) if _could_be_image(leaf)]


def _images_by_place(sample: Any, layout: str) -> list[object]:
    """Return a sample's images by the rule for a loader's items, or by two rules for samples."""
    if _has_no_usual_key(sample):
        return _images_in_first_entry(sample, layout)
    if _is_list_of_single_images(sample, layout):
        records.refuse_labels(sample, "The sample")
        return _possible_images_in(sample)
    try:
        found = records.images_in(sample, layout, "The sample")
    except TypeError:
        raise TypeError(
            f"Cannot tell which of {records.describe(sample)} are images. Wrap those in "
            "torchvision's tv_tensors.Image, or pass them alone."
        ) from None
    return _possible_images_in(found)


def _images_in_first_entry(sample: dict[object, object], layout: str) -> list[object]:
    """Return the first possible image, as torchvision does, or all of a list of like ones."""
    entry = next(entry for entry in sample.values() if _possible_images_in(entry))
    images = _possible_images_in(entry)
    are_alike = len({records.signature(image, layout) for image in images}) == 1
    if isinstance(entry, list | tuple) and are_alike:
        return images
    return images[:1]


def _is_list_of_single_images(sample: object, layout: str) -> bool:
    """Tell whether the sample is a list that holds nothing but single images, or None for one."""
    if not isinstance(sample, list):
        return False
    n_axes = len(layout.replace("N", ""))
    return all(
        element is None or is_pil(element) or getattr(element, "ndim", None) == n_axes
        for element in sample
    )


def _overlooked_image(
    images: list[_Leaf], others: list[_Leaf], layout: str, were_guessed: bool
) -> str | None:
    """Describe another leaf that could be an image too, and would stay as it is, or return None.

    It must be like the images, unless those were only guessed from their place in a dict.
    """
    if not images:
        return None
    signatures = {records.signature(image.value, layout) for image in images}
    n_axes = len(layout.replace("N", ""))
    for keys, value in reversed(others):
        is_labels = any(is_label_map(key, value) for key in keys)
        has_pixels = getattr(value, "ndim", n_axes) >= n_axes and not is_labels
        if has_pixels and (were_guessed or records.signature(value, layout) in signatures):
            first = images[0].keys[0]
            other = keys[0]
            return (
                f"The sample's entry {first!r} would be taken for its image, but {other!r} could "
                f"be one too. Say which are, with key={first!r}, key={other!r} or a list of keys."
            )
    return None


def _unmirrored_target(leaves: list[_Leaf], images: list[int], layout: str) -> str | None:
    """Describe a leaf that would no longer fit the images after a mirror, or return None.

    That is a target, or anything else that has an image's height and width.
    """
    channels_last = layout.endswith("C")
    sizes = {_height_and_width(leaves[n].value, channels_last) for n in images}
    for position, (keys, value) in enumerate(leaves):
        if position in images or value is None:
            continue
        has_spatial_key = any(_SPATIAL_KEY.search(str(key)) for key in keys)
        if has_spatial_key or _is_torchvision_target(value) or _height_and_width(value) in sizes:
            return (
                f"The images may be mirrored, but the sample's entry {keys[0]!r} would not "
                "be. Leave mirror off, and use torchvision's RandomHorizontalFlip."
            )
    return None


def _height_and_width(value: Any, channels_last: bool = False) -> tuple[int, ...]:
    """Return the size of a picture or an array. What has no shape gives an empty tuple."""
    if is_pil(value):
        return value.height, value.width
    if isinstance(value, Padded):
        value = value.images
    shape = tuple(getattr(value, "shape", ()))
    return shape[-3:-1] if channels_last else shape[-2:]
