"""Normalising inside torch models and loaders."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

import numpy as np

from imgnorm._backends.host import view_as_tensor
from imgnorm._core import parameters
from imgnorm._core.arrays import is_instance, type_name
from imgnorm._core.typing import Images, Keys
from imgnorm._estimators.base import Transformer
from imgnorm._estimators.padding import batch_size, check_pad_value
from imgnorm._modules.normalize import Normalize
from imgnorm._modules.plain import PlainNormalize
from imgnorm._modules.samples import is_label_map
from imgnorm._public import ImageNetNormalizer, Padded, ZNormalizer, pad_images
from imgnorm._sources import records
from imgnorm._sources.detect import is_pil

__all__ = [
    "Normalize",
    "PadCollate",
    "PlainNormalize",
    "make_imagenet_normalizer",
    "make_z_normalizer",
]


def make_z_normalizer(dataloader: Images) -> Normalize:
    """Learn a module from a loader by mednet's recipe, reading it once.

    The recipe averages each image's own variance, which leaves out the spread between images.
    For the true standard deviation, use ``ZNormalizer().fit(dataloader).to_torch()``.

    Parameters
    ----------
    dataloader : iterable
        Of batches, or of records such as ``(x, y)`` and ``({"image": x}, meta)``.

    Returns
    -------
    Normalize

    Examples
    --------
    >>> import torch
    >>> from imgnorm.nn import make_z_normalizer
    >>> x = torch.tensor([[[[0.0, 1.0, 2.0]]], [[[10.0, 11.0, 12.0]]]])
    >>> make_z_normalizer([({"image": x}, {"name": ["a", "b"]})])
    Normalize(mean=[6.0], std=[1.0], max_value=None)
    """
    return ZNormalizer(std_method="mean_of_variances", ddof=1).fit(dataloader).to_torch()


def make_imagenet_normalizer() -> Normalize:
    """Make a module for ImageNet weights, which takes RGB bytes and floats in 0..1 alike.

    Returns
    -------
    Normalize

    Examples
    --------
    >>> from imgnorm.nn import make_imagenet_normalizer
    >>> make_imagenet_normalizer()
    Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225], max_value='auto')
    """
    return ImageNetNormalizer().to_torch()


@dataclass(eq=False)
class PadCollate:
    """A ``collate_fn`` that pads images of different sizes into one tensor.

    Images give a ``Padded``, and pairs give ``(Padded, [y, ...])``. Each further element of a
    sample gives a further list.

    Parameters
    ----------
    pad_value : float, default=0
        The value of the padding.
    snap_size_to : int, default=None
        Round the batch's height and width up to a multiple of this.
    normalizer : normaliser or Normalize, default=None
        Normalise each image straight into its slot. It never jitters.
    key : str, int or list of them, default=None
        Where each sample's images are. Those become a ``Padded``, and every other entry a list,
        in a dict if the samples are dicts.
    mask_key : str, int or list of them, default=None
        Where each sample's label maps are. They become a ``Padded`` of the images' size, in their
        own type, and are never normalised.
    mask_pad_value : float, default=255
        The value of their padding, such as the loss's ``ignore_index``.

    Examples
    --------
    >>> import torch
    >>> from imgnorm.nn import PadCollate
    >>> padded, labels = PadCollate()([(torch.ones(3, 2, 5), 7), (torch.ones(3, 4, 3), 9)])
    >>> padded.images.shape, labels
    (torch.Size([2, 3, 4, 5]), [7, 9])
    """

    pad_value: float = 0
    snap_size_to: int | None = None
    _: KW_ONLY
    normalizer: Transformer | Normalize | None = None
    key: Keys = None
    mask_key: Keys = None
    mask_pad_value: float = 255

    def __post_init__(self) -> None:
        check_pad_value(self.pad_value)
        check_pad_value(self.mask_pad_value, name="mask_pad_value")
        parameters.check_key(self.key)
        parameters.check_key(self.mask_key)
        if self.snap_size_to is not None:
            parameters.check_count("snap_size_to", self.snap_size_to)

    def __call__(self, samples: Sequence[Any]) -> Any:
        has_keys = self.key is not None or self.mask_key is not None
        if has_keys and samples and all(map(records.is_record, samples)):
            return self._pad_records(samples)

        are_tuples = [isinstance(sample, list | tuple) for sample in samples]
        has_mappings = any(isinstance(sample, Mapping) for sample in samples)
        if not any(are_tuples) and not has_mappings:
            return self._pad(samples)
        if not all(are_tuples) or len(set(map(len, samples))) > 1 or not samples[0]:
            raise TypeError(
                "Samples must all be images, or all be tuples of one length that start with one; "
                f"got {records.describe(list(samples))}. Or say where the images are with key."
            )
        images, *targets = map(list, zip(*samples, strict=True))
        return self._pad(images), *targets

    def _pad_records(self, samples: Sequence[Any]) -> dict[object, object] | tuple[object, ...]:
        """Collate dicts or tuples by their keys: pad the images and masks, and list the rest."""
        are_mappings = isinstance(samples[0], Mapping)
        all_keys = _keys_of(samples)
        batch: dict[object, object] = {**_columns(samples, all_keys)}
        masks = {} if self.mask_key is None else _columns(samples, self.mask_key)

        image_keys = self.key
        if image_keys is None:
            image_keys = _usual_key(all_keys) if are_mappings else 0
        images = _columns(samples, image_keys)
        images = {key: column for key, column in images.items() if key not in masks}
        if not images:
            raise ValueError("key and mask_key name the same entries. Name the images with key.")

        label_keys = [key for key, column in images.items() if is_label_map(key, _first(column))]
        if len(label_keys) == len(images):  # Some must be images, whatever they are called.
            label_keys = []
        padded = {key: self._pad(images[key], normalizes=key not in label_keys) for key in images}
        batch |= padded
        for key, column in masks.items():
            batch[key] = self._pad_masks(column, key, _first(padded.values()))
        return batch if are_mappings else tuple(batch.values())

    def _pad(self, images: Sequence[object], *, normalizes: bool = True) -> Padded:
        """Pad images into one tensor, and normalise them unless they are masks."""
        is_mask = is_instance(_first(images), "torchvision.tv_tensors", "Mask")
        normalizer = self.normalizer if normalizes and not is_mask else None
        padded = pad_images(images, self.pad_value, self.snap_size_to, normalizer=normalizer)
        return _as_tensors(padded)

    def _pad_masks(self, masks: Sequence[Any], key: object, images: Padded) -> Padded:
        """Pad label maps to the size of their padded images, in their own type."""
        # As an array, a picture with a palette gives its indices and not its colours.
        masks = [np.array(mask) if is_pil(mask) else mask for mask in masks]
        first = _first(masks)
        if hasattr(first, "dtype"):
            check_pad_value(self.mask_pad_value, type_name(first), "mask_pad_value")
        size = batch_size(images.sizes.numpy(), None, self.snap_size_to, [None] * len(masks))
        for n, (mask, wanted) in enumerate(zip(masks, images.sizes.tolist(), strict=True)):
            if mask is not None and list(np.shape(mask)[-2:]) != wanted:
                raise ValueError(
                    f"Sample {n}'s {key!r} has shape {tuple(np.shape(mask))}, but must end in its "
                    f"image's size, {tuple(wanted)}. Resize it, or put its channels first."
                )
        return _as_tensors(pad_images(masks, self.mask_pad_value, size=size))


def _keys_of(samples: Sequence[Any]) -> list[object]:
    """Return every key or index that any of the samples has, in order."""
    are_mappings = isinstance(samples[0], Mapping)
    keys: list[object] = []
    for sample in samples:
        keys.extend(sample if are_mappings else range(len(sample)))
    return list(dict.fromkeys(keys))


def _usual_key(keys: list[object]) -> str:
    """Return the first of the usual names for images that is among the keys."""
    for key in records.IMAGE_KEYS:
        if key in keys:
            return key
    return "image"  # The error for a missing entry then names this one.


def _columns(samples: Sequence[Any], keys: Any) -> dict[object, list[object]]:
    """Gather the samples' entries under one key, or under each of a list of keys."""
    if not isinstance(keys, list | tuple):
        keys = [keys]
    are_mappings = isinstance(samples[0], Mapping)
    columns = {}
    for key in keys:
        if not (are_mappings or isinstance(key, Integral)):
            raise TypeError(f"The samples are tuples, so keys are indices; got {key!r}.")
        column = [records.entry_of(sample, key, f"Sample {n}") for n, sample in enumerate(samples)]
        if not are_mappings:
            key %= len(samples[0])  # A negative index names the same entry as a positive one.
        columns[key] = column
    return columns


def _first(values: Iterable[object]) -> Any:
    """Return the first value that is not None, or None if there is none."""
    return next((value for value in values if value is not None), None)


def _as_tensors(padded: Padded) -> Padded:
    """Return a padded batch as tensors, which share the memory of any arrays."""
    if isinstance(padded.sizes, np.ndarray):
        return Padded(*map(view_as_tensor, padded))
    return padded
