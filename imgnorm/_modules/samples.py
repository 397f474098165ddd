"""Finding the images in a sample, as torchvision's v2 transforms do."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from imgnorm._core.arrays import is_instance, type_name
from imgnorm._core.layout import Padded
from imgnorm._core.messages import DataWarning, warn
from imgnorm._core.parameters import Key
from imgnorm._sources import records
from imgnorm._sources.base import is_pil

_TV = "torchvision.tv_tensors"


def map_images(
    function: Callable[[Any], Any], sample: Any, layout: str, key: Key, mirrors: bool
) -> Any:
    """Apply ``function`` to the images in a sample. Masks, boxes and labels pass through."""
    if isinstance(sample, Mapping) and not isinstance(sample, dict):
        sample = dict(sample)
    leaves, structure = _flatten(sample)
    has_targets = any(map(_is_target, leaves))
    if mirrors and has_targets:
        warn(
            "The images may be mirrored, but their masks and boxes are not. Leave mirror off, "
            "and use torchvision's RandomHorizontalFlip."
        )
    chosen = [leaf for leaf in leaves if _is_declared_image(leaf)]
    keys = key if isinstance(key, tuple) else (key,)
    if key is not None and _is_record(sample, keys):
        return _map_at(function, sample, keys)
    if not chosen and any(map(_could_be_image, leaves)):
        without_targets = [0 if _is_target(leaf) else leaf for leaf in leaves]
        chosen = _undeclared_images(tree_unflatten(without_targets, structure), layout)
    if not chosen and not has_targets:
        raise TypeError(f"Expected a tensor or a PIL image, but got {records.describe(sample)}.")

    results, others, images = [], [], list(chosen)
    for leaf in leaves:
        is_next = bool(chosen) and leaf is chosen[0]
        results.append(_rewrapped(function, chosen.pop(0)) if is_next else leaf)
        if not is_next and _could_be_image(leaf):
            others.append(leaf)
    if images and others:
        _warn_of_other_images(sample, images, others, layout)
    return tree_unflatten(results, structure)


def _is_record(sample: Any, keys: tuple[Any, ...]) -> bool:
    """A list of plain images is none, unless it is indexed."""
    if not records.is_record(sample):
        return False
    parts = [sample] if isinstance(sample, Mapping) else sample
    return isinstance(keys[0], int) or any(isinstance(part, Mapping) for part in parts)


def _map_at(function: Callable[[Any], Any], record: Any, keys: tuple[Any, ...]) -> Any:
    """Everything under the keys is an image."""
    is_mapping = isinstance(record, Mapping)
    entries = dict(record) if is_mapping else list(record)
    if is_mapping or all(isinstance(key, int) for key in keys):
        for key in keys:
            leaves, structure = _flatten(records.entry_of(record, key, "The sample"))
            results = [None if leaf is None else _rewrapped(function, leaf) for leaf in leaves]
            entries[key] = tree_unflatten(results, structure)
    else:
        records.entry_of(record, keys[0], "The sample")  # which some mapping in it must have
        entries = [
            _map_at(function, each, keys) if records.holds(each, keys[0]) else each
            for each in record
        ]
    if is_mapping:
        return entries
    return type(record)(*entries) if hasattr(record, "_fields") else type(record)(entries)


def _flatten(sample: Any) -> tuple[list[Any], Any]:
    return tree_flatten(sample, is_leaf=lambda value: isinstance(value, Padded))


def _is_declared_image(value: Any) -> bool:
    return any(is_instance(value, _TV, name) for name in ("Image", "Video"))


def _is_target(value: Any) -> bool:
    return is_instance(value, _TV, "TVTensor") and not _is_declared_image(value)


def _could_be_image(value: Any) -> bool:
    plain = isinstance(value, torch.Tensor | np.ndarray | Padded) and not _is_target(value)
    return plain or is_pil(value)


def _undeclared_images(sample: Any, layout: str) -> list[Any]:
    """By the rule for a loader's items, but a list of single images is taken whole."""
    candidates = list(filter(_could_be_image, _flatten(sample)[0]))
    keyed = isinstance(sample, dict) and any(key in sample for key in records.IMAGE_KEYS)
    if len(candidates) == 1:
        return candidates
    if isinstance(sample, dict) and not keyed:
        return _first_entry(sample, layout)
    single = len(layout.replace("N", ""))
    if isinstance(sample, list) and all(
        element is None or is_pil(element) or getattr(element, "ndim", None) == single
        for element in sample
    ):
        records.refuse_labels(sample, "The sample")
        return candidates
    try:
        found = records.images_in(sample, layout, "The sample")
    except TypeError:
        raise TypeError(
            f"Cannot tell which of {records.describe(sample)} are images. Wrap those in "
            "torchvision's tv_tensors.Image, or pass them alone."
        ) from None
    return list(filter(_could_be_image, _flatten(found)[0]))


def _first_entry(sample: dict[Any, Any], layout: str) -> list[Any]:
    """torchvision's rule, but a list of like images is taken whole."""
    for value in sample.values():
        if candidates := list(filter(_could_be_image, _flatten(value)[0])):
            are_alike = len({records.signature(each, layout) for each in candidates}) == 1
            return candidates if isinstance(value, list | tuple) and are_alike else candidates[:1]
    return []


def _warn_of_other_images(sample: Any, images: list[Any], others: list[Any], layout: str) -> None:
    """Of what is like the images; or of any pixels at all, if only their place chose them."""
    is_guess = isinstance(sample, dict) and not (
        sample.keys() & set(records.IMAGE_KEYS) or _is_declared_image(images[0])
    )
    signatures, rank = {records.signature(x, layout) for x in images}, len(layout.replace("N", ""))
    left = [
        x
        for x in others
        if _has_pixels(x, rank) and (is_guess or records.signature(x, layout) in signatures)
    ]
    if not left:
        return
    entries = list(sample.items() if isinstance(sample, dict) else enumerate(sample))

    def keys_of(leaves: list[Any]) -> list[Any]:
        ids = set(map(id, leaves))
        return [key for key, value in entries if not ids.isdisjoint(map(id, _flatten(value)[0]))]

    taken, raw = keys_of(images)[0], keys_of(left)[-1]
    warn(
        f"The sample's entry {taken!r} was taken for its image, but {raw!r} could be one too, and "
        f"was left as it is. Say which are, with key={taken!r}, key={raw!r} or a list of keys.",
        DataWarning,
    )


def _has_pixels(value: Any, rank: int) -> bool:
    """Label maps and tables do not."""
    if is_pil(value):
        return value.mode not in ("P", "1")
    is_padded = isinstance(value, Padded)
    return is_padded or (value.ndim >= rank and type_name(value) not in records.LABEL_TYPES)


def _rewrapped(function: Callable[[Any], Any], image: Any) -> Any:
    return torch.from_numpy(function(image)) if is_pil(image) else function(image)
