"""Finding the images in a sample, as torchvision's v2 transforms do."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from imgnorm._core.arrays import is_instance
from imgnorm._core.padded import Padded
from imgnorm._core.warnings import warn
from imgnorm._inputs import kinds, records

_TV = "torchvision.tv_tensors"


def map_images(function: Callable[[Any], Any], sample: Any, mirrors: bool) -> Any:
    """Apply ``function`` to the images in a sample. Masks, boxes and labels pass through."""
    leaves, structure = tree_flatten(sample, is_leaf=lambda value: isinstance(value, Padded))
    targets = [
        leaf for leaf in leaves if is_instance(leaf, _TV, "TVTensor") and not _is_image(leaf)
    ]
    if mirrors and targets:
        warn(
            "The images may be mirrored, but their masks and boxes are not. Leave mirror off, "
            "and use torchvision's RandomHorizontalFlip."
        )
    chosen = [leaf for leaf in leaves if _is_image(leaf)] or _plain_images(sample)
    if not chosen and not targets:
        raise TypeError(f"Expected a tensor or a PIL image, but got {records.describe(sample)}.")
    results = [
        _rewrapped(function, leaf) if any(leaf is image for image in chosen) else leaf
        for leaf in leaves
    ]
    return tree_unflatten(results, structure)


def _is_image(value: Any) -> bool:
    declared = is_instance(value, _TV, "Image") or is_instance(value, _TV, "Video")
    return declared or kinds.is_pil(value) or isinstance(value, Padded)


def _is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and not is_instance(value, _TV, "TVTensor")


def _plain_images(sample: Any) -> list[Any]:
    """Where no type says what is an image: a list of like tensors, a key, or the first tensor."""
    if _is_plain(sample):
        return [sample]
    if isinstance(sample, dict):
        keyed = [sample[key] for key in records.IMAGE_KEYS if key in sample]
        sample = keyed or list(sample.values())
    elif isinstance(sample, list | tuple):
        present = [element for element in sample if element is not None]
        alike = all(map(_is_plain, present)) and len({(e.ndim, e.dtype) for e in present}) == 1
        if alike and isinstance(sample, list):
            return present
    else:
        return []
    return next(filter(None, map(_plain_images, sample)), [])


def _rewrapped(function: Callable[[Any], Any], image: Any) -> Any:
    if is_instance(image, _TV, "TVTensor"):
        return function(image.as_subclass(torch.Tensor)).as_subclass(type(image))
    return torch.from_numpy(function(image)) if kinds.is_pil(image) else function(image)
