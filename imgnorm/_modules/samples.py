"""Finding the images in a sample, as torchvision's v2 transforms do."""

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

_TV = "torchvision.tv_tensors"
_LABEL_MAP = re.compile(r"(^|[^a-z])(mask|label|seg|segmentation)(s|_?maps?)?$", re.IGNORECASE)
# Not "attention_mask" or "label", which may have nothing to do with a place in the image.
_PLACES = re.compile(r"^masks?$|(^|[^a-z])(b?box|keypoint|landmark)(e?s)?$", re.IGNORECASE)


class _Leaf(NamedTuple):
    keys: list[object]  # from the sample down to it
    value: Any


def is_label_map(key: object, value: Any) -> bool:
    """By its name or its type, if there are images beside it."""
    has_labels = hasattr(value, "dtype") and type_name(value) in records.LABEL_TYPES
    is_named = _LABEL_MAP.search(str(key)) is not None
    return is_named or has_labels or (is_pil(value) and value.mode in ("P", "1"))


def map_images(
    function: Callable[[Any], object], sample: object, options: Options, mirrors: bool
) -> Any:
    """Apply ``function`` to the images in a sample. Masks, boxes and labels pass through."""
    keys = options.key if isinstance(options.key, tuple) else (options.key,)
    if isinstance(sample, Mapping):  # pytree would not look inside other mappings
        sample = sample if type(sample) in pytree.SUPPORTED_NODES else dict(sample)
    elif options.key is not None:
        sample = pytree.tree_map_only(Mapping, dict, sample, is_leaf=_is_whole)
    paths, structure = pytree.tree_flatten_with_path(sample, is_leaf=_is_whole)
    leaves = [_Leaf([_key_of(step) for step in path], value) for path, value in paths]
    if options.key is not None and _is_record(sample, keys):
        chosen = _under_keys(sample, leaves, structure, keys)
    else:
        chosen = _without_keys(sample, leaves, structure, options)
    if mirrors and chosen:
        report(options.on_mismatch, _left_unmirrored(leaves, chosen, options.layout))
    results = [function(x) if n in chosen else x for n, (_, x) in enumerate(leaves)]
    return pytree.tree_unflatten(results, structure)


def _key_of(step: object) -> object:
    """In a dict, a named tuple or a sequence."""
    return getattr(step, "key", getattr(step, "name", getattr(step, "idx", None)))


def _is_whole(value: object) -> bool:
    return isinstance(value, Padded)


def _leaves_of(part: object) -> list[Any]:
    return pytree.tree_leaves(part, is_leaf=_is_whole)


def _is_record(sample: Any, keys: tuple[object, ...]) -> bool:
    """A list of plain images is none, unless it is indexed."""
    if not records.is_record(sample):
        return False
    parts = [sample] if isinstance(sample, Mapping) else sample
    return isinstance(keys[0], int) or any(isinstance(part, Mapping) for part in parts)


def _under_keys(
    sample: object, leaves: list[_Leaf], structure: pytree.TreeSpec, keys: tuple[object, ...]
) -> list[int]:
    """Everything there is an image, but for what torchvision's classes say is none."""
    for key in keys:
        records.entry_of(sample, key, "The sample")
    numbers = [None if leaf.value is None else n for n, leaf in enumerate(leaves)]
    numbered = pytree.tree_unflatten(numbers, structure)
    found = _leaves_of([records.entry_of(numbered, key, "The sample") for key in keys])
    return [n for n in found if n is not None and not _is_declared_target(leaves[n].value)]


def _without_keys(
    sample: object, leaves: list[_Leaf], structure: pytree.TreeSpec, options: Options
) -> list[int]:
    if declared := [n for n, leaf in enumerate(leaves) if _is_declared_image(leaf.value)]:
        return declared
    candidates = [n for n, leaf in enumerate(leaves) if _could_be_image(leaf.value)]
    if not candidates and not any(_is_declared_target(leaf.value) for leaf in leaves):
        raise TypeError(f"Expected a tensor or a PIL image, but got {records.describe(sample)}.")
    if len(candidates) <= 1:
        return candidates
    values = [0 if _is_declared_target(x) else x for _, x in leaves]
    found = _undeclared_images(pytree.tree_unflatten(values, structure), options.layout)
    chosen = []
    for n in candidates:  # in order, since a sample may hold one tensor twice
        if found and leaves[n].value is found[0]:
            chosen.append(n)
            del found[0]
    others = [leaves[n] for n in candidates if n not in chosen]
    images = [leaves[n] for n in chosen]
    is_guess = _has_no_usual_key(sample)
    report(options.on_mismatch, _left_raw(images, others, options.layout, is_guess))
    return chosen


def _has_no_usual_key(sample: object) -> bool:
    return isinstance(sample, dict) and not any(key in sample for key in records.IMAGE_KEYS)


def _is_declared_image(value: object) -> bool:
    return any(is_instance(value, _TV, name) for name in ("Image", "Video"))


def _is_declared_target(value: object) -> bool:
    return is_instance(value, _TV, "TVTensor") and not _is_declared_image(value)


def _could_be_image(value: object) -> bool:
    is_array = isinstance(value, torch.Tensor | np.ndarray | Padded)
    return is_pil(value) or (is_array and not _is_declared_target(value))


def _undeclared_images(sample: Any, layout: str) -> list[object]:
    """By the rule for a loader's items, but a list of single images is taken whole."""
    if _has_no_usual_key(sample):
        # torchvision's rule: the first entry.
        entry = next(v for v in sample.values() if any(map(_could_be_image, _leaves_of(v))))
        images = list(filter(_could_be_image, _leaves_of(entry)))
        are_alike = len({records.signature(each, layout) for each in images}) == 1
        return images if isinstance(entry, list | tuple) and are_alike else images[:1]
    single = len(layout.replace("N", ""))
    if isinstance(sample, list) and all(
        element is None or is_pil(element) or getattr(element, "ndim", None) == single
        for element in sample
    ):
        records.refuse_labels(sample, "The sample")
        return list(filter(_could_be_image, sample))
    try:
        found = records.images_in(sample, layout, "The sample")
    except TypeError:
        raise TypeError(
            f"Cannot tell which of {records.describe(sample)} are images. Wrap those in "
            "torchvision's tv_tensors.Image, or pass them alone."
        ) from None
    return list(filter(_could_be_image, _leaves_of(found)))


def _left_raw(images: list[_Leaf], others: list[_Leaf], layout: str, is_guess: bool) -> str | None:
    """What is like the images; or any pixels at all, if only their place chose them."""
    signatures = {records.signature(x, layout) for _, x in images}
    rank = len(layout.replace("N", ""))
    for keys, x in reversed(others if images else []):
        is_labels = any(is_label_map(key, x) for key in keys)
        has_pixels = getattr(x, "ndim", rank) >= rank and not is_labels
        if has_pixels and (is_guess or records.signature(x, layout) in signatures):
            first, other = images[0].keys[0], keys[0]
            return (
                f"The sample's entry {first!r} would be taken for its image, but {other!r} could "
                f"be one too. Say which are, with key={first!r}, key={other!r} or a list of keys."
            )
    return None


def _left_unmirrored(leaves: list[_Leaf], chosen: list[int], layout: str) -> str | None:
    """A target, or anything else of an image's height and width."""
    sizes = {_size(leaves[n].value, channels_last=layout.endswith("C")) for n in chosen}
    for n, leaf in enumerate(leaves):
        is_named = leaf.value is not None and any(_PLACES.search(str(key)) for key in leaf.keys)
        is_target = is_named or _is_declared_target(leaf.value)
        if n not in chosen and (is_target or _size(leaf.value) in sizes):
            return (
                f"The images may be mirrored, but the sample's entry {leaf.keys[0]!r} would not "
                "be. Leave mirror off, and use torchvision's RandomHorizontalFlip."
            )
    return None


def _size(value: Any, *, channels_last: bool = False) -> tuple[int, ...]:
    if is_pil(value):
        return value.height, value.width
    shape = tuple(getattr(value.images if isinstance(value, Padded) else value, "shape", ()))
    return shape[-3:-1] if channels_last else shape[-2:]
