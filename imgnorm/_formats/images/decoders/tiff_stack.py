"""A TIFF of several pages, as the channels and the depth of one image."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from imgnorm._core.messages import Cure, ForPython, Message
from imgnorm._formats.images.errors import Damaged, Refusal
from imgnorm._formats.images.raster import Raster, WindowedImage

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

_LOAD_IT = "load it with tifffile.imread, and pass the array with the layout that it has"


class TiffStack(WindowedImage):
    """``planes`` holds, by channel and depth, the numbers that ``open_plane`` takes."""

    def __init__(self, planes: np.ndarray, open_plane: Callable[[int], WindowedImage]) -> None:
        self._planes, self._open_plane = planes, open_plane
        last = open_plane(int(planes.max()))
        n_channels, depth = planes.shape
        self.size = (depth, *last.size) if depth > 1 else last.size
        self.block = (1, *last.block) if depth > 1 else last.block
        self.pixel_bytes = n_channels * last.pixel_bytes

    def read(self, *window: range) -> Raster:
        *depths, rows, columns = window
        planes = self._planes[:, depths[0]] if depths else self._planes
        stacks: dict[str, Any] = {}
        scales: dict[int, Any] = {}
        alpha_may_be_data = False
        for (channel, depth), number in np.ndenumerate(planes):
            raster = self._open_plane(int(number)).read(rows, columns)
            alpha_may_be_data |= raster.alpha_may_be_data
            if scales.setdefault(channel, raster.declared.scales) != raster.declared.scales:
                raise Refusal("its slices declare different scales. Save each as a file.")
            for field in ("colour", "alpha", "missing"):
                if (part := getattr(raster, field)) is not None:
                    n_samples = len(part if field == "alpha" else raster.colour)
                    if field not in stacks:
                        shape = (len(planes) * n_samples, planes.shape[1], *part.shape[1:])
                        stacks[field] = np.zeros(shape, part.dtype)
                    stacks[field][channel * n_samples : (channel + 1) * n_samples, depth] = part
        arrays = {field: stack if depths else stack[:, 0] for field, stack in stacks.items()}
        declared = raster.declared._replace(scales=sum(scales.values(), ()))
        return raster._replace(**arrays, declared=declared, alpha_may_be_data=alpha_may_be_data)


def arrange_pages(tiff: TiffFile, pages: list[TiffPage], role: str | None) -> np.ndarray:
    """Return the positions in ``pages`` by channel and depth. Z and T are both depth."""
    numbers, axes = _declared_axes(tiff, pages)
    if len({(page.shaped, page.dtype, page.photometric, page.extrasamples) for page in pages}) > 1:
        raise Refusal(
            f"its {len(pages)} pages differ in size or type. Save each image as a file of its own."
        )
    if set(axes) - set("CZT") and role is None:
        # Their size gives away an (H, W, C) array that was saved with a page for each row.
        cause = f"it holds {numbers.size} pages of shape {pages[0].shape}, and does not say what "
        cause += "they are. If they are bands, "
        bands, slices = Cure("pages", "channels"), Cure("pages", "depth")
        other = ForPython(f". Otherwise, {_LOAD_IT}")
        raise Refusal(Message(cause, bands, "; if slices or times, ", slices, other, "."))
    channels = [
        axis
        for axis, letter in enumerate(axes)
        if letter == "C" or (letter not in "ZT" and role == "channels")
    ]
    n_channels = math.prod(numbers.shape[axis] for axis in channels)
    return np.moveaxis(numbers, channels, range(len(channels))).reshape(n_channels, -1)


def _declared_axes(tiff: TiffFile, pages: list[TiffPage]) -> tuple[np.ndarray, str]:
    """Return the positions in ``pages`` in the shape that the file gives them, and its letters."""
    first = pages[0]
    if first.imagedepth > 1:
        raise Refusal(f"its tiles have depth. Save it as pages, or {_LOAD_IT}.")
    if len(pages) == 1 and not _may_hide_a_stack(tiff, first):
        return np.array(0), ""

    series = tiff.series[0]
    n_planes = series.size // first.size
    if n_planes <= 1 or n_planes < len(pages):
        if n_planes > 1 and len(tiff.series) > 1 and (series.kind == "ome" or "C" in series.axes):
            raise Refusal(f"it holds {len(tiff.series)} separate images. Save each as a file.")
        return (np.arange(len(pages)), "I") if len(pages) > 1 else (np.array(0), "")

    numbers = np.arange(n_planes)
    if len(pages) > 1:  # OME may store them in any order.
        positions = {page.index: position for position, page in enumerate(pages)}
        if n_planes > len(pages) or any(page is None for page in series):
            raise Damaged(f"the TIFF has {len(pages)} of the {n_planes} pages that it declares")
        numbers = np.array([positions[page.index] for page in series])

    lengths = [(a, n) for a, n in zip(series.axes, series.shape, strict=True) if n > 1]
    outer = lengths[: len(lengths) - sum(n > 1 for n in first.shape)]
    if any(a in "YX" for a, _ in outer) or any(a in "ZT" for a, _ in lengths[len(outer) :]):
        raise Refusal(f"its pages cut across its axes, {series.axes}. To use it, {_LOAD_IT}.")
    return numbers.reshape([n for _, n in outer]), "".join(a for a, _ in outer)


def _may_hide_a_stack(tiff: TiffFile, page: TiffPage) -> bool:
    """Whether more planes may lie behind the only page.

    A page that was split off a stack may keep its description, but has no second plane behind it.
    """
    if not (page.is_final and (tiff.is_imagej or tiff.is_shaped)):
        return tiff.is_stk
    n_stored = (tiff.filehandle.size - page.dataoffsets[0]) // page.nbytes
    # tifffile would take a cut stack of ImageJ's for a single image.
    if tiff.is_imagej and 1 < n_stored < (n_declared := tiff.imagej_metadata.get("images", 1)):
        raise Damaged(f"the TIFF has {n_stored} of the {n_declared} pages that it declares")
    return n_stored > 1 or '"truncated": true' in (page.shaped_description or "")
