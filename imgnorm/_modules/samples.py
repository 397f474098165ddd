"""Finding the images in a sample, as torchvision's v2 transforms do."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from imgnorm._core.arrays import is_instance
from imgnorm._core.padded import Padded
from imgnorm._core.warnings import warn
from imgnorm._sources import kinds, records

_TV = "torchvision.tv_tensors"


def map_images(function: Callable[[Any], Any], sample: Any, layout: str, mirrors: bool) -> Any:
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
    if not chosen and any(map(_could_be_image, leaves)):
        without_targets = [0 if _is_target(leaf) else leaf for leaf in leaves]
        chosen = _undeclared_images(tree_unflatten(without_targets, structure), layout)
    if not chosen and not has_targets:
        raise TypeError(f"Expected a tensor or a PIL image, but got {records.describe(sample)}.")

    results = []
    for leaf in leaves:
        is_next = bool(chosen) and leaf is chosen[0]
        results.append(_rewrapped(function, chosen.pop(0)) if is_next else leaf)
    return tree_unflatten(results, structure)


def _flatten(sample: Any) -> tuple[list[Any], Any]:
    return tree_flatten(sample, is_leaf=lambda value: isinstance(value, Padded))


def _is_declared_image(value: Any) -> bool:
    return any(is_instance(value, _TV, name) for name in ("Image", "Video"))


def _is_target(value: Any) -> bool:
    return is_instance(value, _TV, "TVTensor") and not _is_declared_image(value)


def _could_be_image(value: Any) -> bool:
    plain = isinstance(value, torch.Tensor | np.ndarray | Padded) and not _is_target(value)
    return plain or kinds.is_pil(value)


def _undeclared_images(sample: Any, layout: str) -> list[Any]:
    """By the rule for a loader's items, but a list of single images is taken whole."""
    candidates = list(filter(_could_be_image, _flatten(sample)[0]))
    keyed = isinstance(sample, dict) and any(key in sample for key in records.IMAGE_KEYS)
    if len(candidates) == 1 or (isinstance(sample, dict) and not keyed):
        return candidates[:1]  # torchvision's rule
    single = len(layout.replace("N", ""))
    if isinstance(sample, list) and all(
        element is None or kinds.is_pil(element) or getattr(element, "ndim", None) == single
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


def _rewrapped(function: Callable[[Any], Any], image: Any) -> Any:
    if is_instance(image, _TV, "TVTensor"):
        return function(image.as_subclass(torch.Tensor)).as_subclass(type(image))
    return torch.from_numpy(function(image)) if kinds.is_pil(image) else function(image)
