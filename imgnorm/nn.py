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
        lengths = {len(s) if isinstance(s, list | tuple) else 0 for s in samples}
        if len(lengths) > 1 or any(isinstance(sample, Mapping) for sample in samples):
            raise TypeError(
                "Samples must all be images, or all be tuples of one length that start with one; "
                f"got {records.describe(list(samples))}. Or say where the images are with key."
            )
        if lengths <= {0}:
            return self._pad(samples)
        images, *targets = map(list, zip(*samples, strict=True))
        return self._pad(images), *targets

    def _pad_records(self, samples: Sequence[Any]) -> dict[object, object] | tuple[object, ...]:
        first, is_mapping = samples[0], isinstance(samples[0], Mapping)

        def columns(keys: Any) -> dict[object, list[object]]:
            found = {}
            for key in keys if isinstance(keys, list | tuple) else [keys]:
                if not (is_mapping or isinstance(key, Integral)):
                    raise TypeError(f"The samples are tuples, so keys are indices; got {key!r}.")
                column = [records.entry_of(x, key, f"Sample {n}") for n, x in enumerate(samples)]
                found[key if is_mapping else key % len(first)] = column
            return found

        names = [key for each in samples for key in (each if is_mapping else range(len(each)))]
        batch: dict[object, object] = {**columns([*dict.fromkeys(names)])}
        masks = {} if self.mask_key is None else columns(self.mask_key)
        usual = next((k for k in records.IMAGE_KEYS if k in names), "image") if is_mapping else 0
        images = columns(usual if self.key is None else self.key)
        images = {key: column for key, column in images.items() if key not in masks}
        if not images:
            raise ValueError("key and mask_key name the same entries. Name the images with key.")
        labels = [key for key, column in images.items() if is_label_map(key, _first(column))]
        if len(labels) == len(images):  # some must be images, whatever they are called
            labels = []
        padded = {key: self._pad(images[key], normalizes=key not in labels) for key in images}
        batch |= padded
        for key, column in masks.items():
            batch[key] = self._pad_masks(column, key, _first(padded.values()))
        return batch if is_mapping else tuple(batch.values())

    def _pad(self, images: Sequence[object], *, normalizes: bool = True) -> Padded:
        is_mask = is_instance(_first(images), "torchvision.tv_tensors", "Mask")
        normalizer = self.normalizer if normalizes and not is_mask else None
        padded = pad_images(images, self.pad_value, self.snap_size_to, normalizer=normalizer)
        return _as_tensors(padded)

    def _pad_masks(self, masks: Sequence[Any], key: object, images: Padded) -> Padded:
        masks = [np.array(mask) if is_pil(mask) else mask for mask in masks]  # indices, not colours
        if hasattr(first := _first(masks), "dtype"):
            check_pad_value(self.mask_pad_value, type_name(first), "mask_pad_value")
        size = batch_size(images.sizes.numpy(), None, self.snap_size_to, [None] * len(masks))
        for n, (mask, wanted) in enumerate(zip(masks, images.sizes.tolist(), strict=True)):
            if mask is not None and list(np.shape(mask)[-2:]) != wanted:
                raise ValueError(
                    f"Sample {n}'s {key!r} has shape {tuple(np.shape(mask))}, but must end in its "
                    f"image's size, {tuple(wanted)}. Resize it, or put its channels first."
                )
        return _as_tensors(pad_images(masks, self.mask_pad_value, size=size))


def _first(values: Iterable[object]) -> Any:
    return next((value for value in values if value is not None), None)


def _as_tensors(padded: Padded) -> Padded:
    return Padded(*map(view_as_tensor, padded)) if isinstance(padded.sizes, np.ndarray) else padded
