"""Normalising inside torch models and loaders."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

import numpy as np

from imgnorm._backends.host import view_as_tensor
from imgnorm._core import parameters
from imgnorm._estimators.padding import check_pad_value
from imgnorm._modules.normalize import Normalize
from imgnorm._public import ImageNetNormalizer, Padded, ZNormalizer, pad_images
from imgnorm._sources import records

__all__ = ["Normalize", "PadCollate", "make_imagenet_normalizer", "make_z_normalizer"]


def make_z_normalizer(dataloader: Any) -> Normalize:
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
    normalizer: Any = None
    key: Any = None

    def __post_init__(self) -> None:
        check_pad_value(self.pad_value)
        parameters.check_key(self.key)
        if self.snap_size_to is not None:
            parameters.check_count("snap_size_to", self.snap_size_to)

    def __call__(self, samples: Sequence[Any]) -> Any:
        if self.key is not None and samples and all(map(records.is_record, samples)):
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

    def _pad_records(self, samples: Sequence[Any]) -> Any:
        def column(key: Any) -> list[Any]:
            return [records.entry_of(each, key, f"Sample {n}") for n, each in enumerate(samples)]

        first, keys = samples[0], self.key
        is_mapping = isinstance(first, Mapping)
        names = [key for each in samples for key in (each if is_mapping else range(len(each)))]
        batch: dict[Any, Any] = {key: column(key) for key in dict.fromkeys(names)}
        for key in keys if isinstance(keys, list | tuple) else [keys]:
            if not (is_mapping or isinstance(key, Integral)):
                raise TypeError(f"The samples are tuples, so key must be an index; got {key!r}.")
            images = self._pad(column(key))
            batch[key if is_mapping else key % len(first)] = images
        return batch if is_mapping else tuple(batch.values())

    def _pad(self, images: Sequence[Any]) -> Padded:
        padded = pad_images(images, self.pad_value, self.snap_size_to, normalizer=self.normalizer)
        return (
            Padded(*map(view_as_tensor, padded)) if isinstance(padded.sizes, np.ndarray) else padded
        )
