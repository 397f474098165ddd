"""A batch of images padded to one size, and where each image and its padding lie in it."""

from typing import Any, NamedTuple

import numpy as np

from imgnorm._core.arrays import Array, to_numpy

Index = tuple[Any, ...]


class Padded(NamedTuple):
    """Images padded to one size, with the size that each had.

    ``pad_images`` makes one. ``fit`` leaves its padding out, and ``transform`` keeps it as it is.
    """

    images: Array
    """The batch, an array or a tensor, with each image in the top left of its slot."""

    sizes: Array
    """The ``(height, width)`` of each image as ``(N, 2)`` int64, on the host; zeros for None."""


def slots(padded: Padded, layout: str) -> tuple[str, list[Index | None]]:
    """Return the batch's axes, and the index of each image in it. An empty slot gives None."""
    shape = tuple(padded.images.shape)
    axes = _with_batch_axis(layout)
    if len(shape) == len(axes) - 1:
        axes = axes.replace("C", "")
    if len(shape) != len(axes) or "H" not in axes or "W" not in axes:
        raise ValueError(
            f"A padded batch of shape {shape} does not fit layout={layout!r}, "
            "which must have its axes, H and W among them."
        )
    sizes = to_numpy(padded.sizes)
    _check_sizes(sizes, dict(zip(axes, shape, strict=True)), layout)

    indices: list[Index | None] = []
    for n, (height, width) in enumerate(sizes.tolist()):
        if height == 0 and width == 0:
            indices.append(None)
        else:
            indices.append(slot(axes, n, height, width))
    return axes, indices


def _check_sizes(sizes: np.ndarray, lengths: dict[str, int], layout: str) -> None:
    """Check that each image has a size that fits in a batch whose axes have these lengths."""
    n_images = lengths["N"]
    if n_images == 0 and sizes.size == 0:
        return
    largest = (lengths["H"], lengths["W"])
    are_pairs = sizes.shape == (n_images, 2) and sizes.dtype.kind in "iu"
    if not are_pairs or (sizes < 0).any() or (sizes > largest).any():
        raise ValueError(
            f"sizes must be {n_images} pairs of integers, none beyond the batch's "
            f"{largest} under layout={layout!r}; got {sizes.tolist()!r:.200}."
        )


def batch_axes(image_axes: str, layout: str) -> str:
    """Return the axes of a batch of images that have ``image_axes``, in the layout's order."""
    return "".join(letter for letter in _with_batch_axis(layout) if letter in image_axes + "N")


def _with_batch_axis(layout: str) -> str:
    """Put N first in a layout that has no place for it."""
    return layout if "N" in layout else "N" + layout


def slot(axes: str, n: int, height: int, width: int) -> Index:
    """Return the index of image ``n``, without its padding."""
    return _index(axes, N=n, H=slice(height), W=slice(width))


def margins(axes: str, n: int, height: int, width: int) -> list[Index]:
    """Return the indices of the padding below image ``n``, and of the padding to its right."""
    below = _index(axes, N=n, H=slice(height, None))
    right = _index(axes, N=n, H=slice(height), W=slice(width, None))
    return [below, right]


def _index(axes: str, **parts: int | slice) -> Index:
    """Build an index from parts that are given by letter, taking all of the other axes."""
    return tuple(parts.get(letter, slice(None)) for letter in axes)
