"""A batch of images of different sizes."""

from typing import Any, NamedTuple

from imgnorm._core.arrays import Array, to_numpy


class Padded(NamedTuple):
    """Images padded to one size, with the size that each had.

    ``pad_images`` makes one. ``fit`` leaves its padding out, and ``transform`` keeps it as it is.
    """

    images: Array
    """The batch, an array or a tensor, with each image in the top left of its slot."""

    sizes: Array
    """The ``(height, width)`` of each image as ``(N, 2)`` int64, on the host; zeros for None."""


def slots(padded: Padded, layout: str) -> tuple[str, list[tuple[Any, ...] | None]]:
    """The batch's axes, and the index of each image in it; None for an empty slot."""
    shape, sizes = tuple(padded.images.shape), to_numpy(padded.sizes)
    axes = layout if "N" in layout else "N" + layout
    if len(shape) == len(axes) - 1:
        axes = axes.replace("C", "")
    if len(shape) != len(axes) or "H" not in axes or "W" not in axes:
        raise ValueError(
            f"A padded batch of shape {shape} does not fit layout={layout!r}, "
            "which must have its axes, H and W among them."
        )
    n_images, height, width = (shape[axes.index(letter)] for letter in "NHW")
    if (sizes.size or n_images) and (
        sizes.shape != (n_images, 2)
        or sizes.dtype.kind not in "iu"
        or not ((sizes >= 0) & (sizes <= (height, width))).all()
    ):
        raise ValueError(
            f"sizes must be {n_images} pairs of integers, none beyond the batch's "
            f"{(height, width)} under layout={layout!r}; got {sizes.tolist()!r:.200}."
        )
    return axes, [
        slot(axes, n, h, w) if h or w else None for n, (h, w) in enumerate(sizes.tolist())
    ]


def batch_axes(image_axes: str, layout: str) -> str:
    """The axes of a batch of such images. N leads, unless the layout has a place for it."""
    letters = layout if "N" in layout else "N" + layout
    return "".join(letter for letter in letters if letter in image_axes + "N")


def slot(axes: str, n: int, height: int, width: int) -> tuple[Any, ...]:
    return _index(axes, N=n, H=slice(height), W=slice(width))


def margins(axes: str, n: int, height: int, width: int) -> list[tuple[Any, ...]]:
    """The padding below an image, and the padding to its right."""
    return [
        _index(axes, N=n, H=slice(height, None)),
        _index(axes, N=n, H=slice(height), W=slice(width, None)),
    ]


def _index(axes: str, **parts: int | slice) -> tuple[Any, ...]:
    return tuple(parts.get(letter, slice(None)) for letter in axes)
