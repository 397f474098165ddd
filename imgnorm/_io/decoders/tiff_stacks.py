"""TIFFs that hold a stack of images: which are channels and which are slices, and reading them.

A *plane* is one image of a stack. Usually each plane is a page. ImageJ, MetaMorph and tifffile
may instead write only the first page, and store the other planes' pixels straight after its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from imgnorm._core.messages import Cure, ForPython, Message
from imgnorm._io.errors import Damaged, Refusal
from imgnorm._io.raster import Raster, WindowedImage

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage, TiffPageSeries

# tifffile names each axis with a letter.
_CHANNEL_AXIS = "C"
_DEPTH_AXES = "ZT"  # Slices and times.
_UNKNOWN_AXIS = "I"

_LOAD_IT = "load it with tifffile.imread, and pass the array with the layout that it has"


class TiffStack(WindowedImage):
    """Several planes, read as one image or as one volume.

    ``planes`` has the shape (channels, depth), and holds the numbers that ``open_plane`` takes.
    """

    def __init__(self, planes: np.ndarray, open_plane: Callable[[int], WindowedImage]) -> None:
        self._planes = planes
        self._open_plane = open_plane

        n_channels, depth = planes.shape
        last_plane = open_plane(int(planes.max()))
        self.size = last_plane.size
        self.block = last_plane.block
        self.pixel_bytes = n_channels * last_plane.pixel_bytes
        if depth > 1:
            self.size = (depth, *self.size)
            self.block = (1, *self.block)

    def read(self, *window: range) -> Raster:
        is_volume = len(window) == 3
        rows, columns = window[-2:]
        planes = self._planes[:, window[0]] if is_volume else self._planes

        arrays: dict[str, Any] = {}
        scales_by_channel: dict[int, Any] = {}
        alpha_may_be_data = False
        for (channel, depth), number in np.ndenumerate(planes):
            raster = self._open_plane(int(number)).read(rows, columns)
            scales = scales_by_channel.setdefault(channel, raster.declared.scales)
            if scales != raster.declared.scales:
                raise Refusal("its slices declare different scales. Save each as a file.")
            alpha_may_be_data |= raster.alpha_may_be_data
            _copy_into_stack(raster, arrays, planes.shape, channel, depth)

        if not is_volume:
            arrays = {field: array[:, 0] for field, array in arrays.items()}
        all_scales = tuple(pair for scales in scales_by_channel.values() for pair in scales)
        # The rest, such as the orientation, is taken from the last plane.
        declared = raster.declared._replace(scales=all_scales)
        return raster._replace(**arrays, declared=declared, alpha_may_be_data=alpha_may_be_data)


def _copy_into_stack(
    plane: Raster, arrays: dict[str, Any], grid: tuple[int, ...], channel: int, depth: int
) -> None:
    """Copy a plane's colour, alpha and mask to their place in the (C, D, h, w) ``arrays``.

    The stack's planes form a ``grid`` of (channels, depth). A plane with several samples, such as
    RGB, fills that many channels. Each array is allocated when a plane first needs it.
    """
    for field in ("colour", "alpha", "missing"):
        part = getattr(plane, field)
        if part is None:
            continue
        # A mask of one channel is repeated for each colour.
        n_samples = len(part) if field == "alpha" else len(plane.colour)
        if field not in arrays:
            shape = (grid[0] * n_samples, grid[1], *part.shape[1:])
            arrays[field] = np.zeros(shape, part.dtype)
        first = channel * n_samples
        arrays[field][first : first + n_samples, depth] = part


def arrange_planes(tiff: TiffFile, pages: list[TiffPage], role: str | None) -> np.ndarray:
    """Return the numbers of a file's planes, in an array of shape (channels, depth).

    ``role`` is the user's word, "channels" or "depth", for any axis that the file does not explain.
    """
    numbers, axes = _declared_axes(tiff, pages)
    kinds = {(page.shaped, page.dtype, page.photometric, page.extrasamples) for page in pages}
    if len(kinds) > 1:
        raise Refusal(
            f"its {len(pages)} pages differ in size or type. Save each image as a file of its own."
        )

    channel_axes = []
    for axis, letter in enumerate(axes):
        if letter in _DEPTH_AXES:
            continue
        if letter == _CHANNEL_AXIS or role == "channels":
            channel_axes.append(axis)
        elif role is None:
            raise _unexplained_pages(numbers.size, pages[0].shape)

    n_channels = math.prod(numbers.shape[axis] for axis in channel_axes)
    numbers = np.moveaxis(numbers, channel_axes, range(len(channel_axes)))
    return numbers.reshape(n_channels, -1)


def _unexplained_pages(n_pages: int, shape: tuple[int, ...]) -> Refusal:
    """Return the error that asks the user what a file's pages are.

    It gives their shape, which reveals an (H, W, C) array that was saved with a page for each row.
    """
    message = Message(
        f"it holds {n_pages} pages of shape {shape}, and does not say what they are. ",
        "If they are bands, ",
        Cure("pages", "channels"),
        "; if slices or times, ",
        Cure("pages", "depth"),
        ForPython(f". Otherwise, {_LOAD_IT}"),
        ".",
    )
    return Refusal(message)


def _declared_axes(tiff: TiffFile, pages: list[TiffPage]) -> tuple[np.ndarray, str]:
    """Return the planes' numbers in the shape that the file declares, and a letter for each axis.

    A single plane has no axes.
    """
    first_page = pages[0]
    if first_page.imagedepth > 1:
        raise Refusal(f"its tiles have depth. Save it as pages, or {_LOAD_IT}.")
    if len(pages) == 1 and not _may_have_more_planes(tiff, first_page):
        return np.array(0), ""

    # A series is tifffile's reading of the metadata: a set of planes that form one array.
    series = tiff.series[0]
    n_planes = series.size // first_page.size
    if n_planes > 1 and n_planes >= len(pages):
        numbers = _plane_numbers(series, pages, n_planes)
        shape, axes = _axes_across_planes(series, first_page)
        return numbers.reshape(shape), axes

    # The series does not account for all the pages.
    is_whole_image = n_planes > 1 and (series.kind == "ome" or _CHANNEL_AXIS in series.axes)
    if is_whole_image and len(tiff.series) > 1:
        raise Refusal(f"it holds {len(tiff.series)} separate images. Save each as a file.")
    if len(pages) == 1:
        return np.array(0), ""
    return np.arange(len(pages)), _UNKNOWN_AXIS


def _plane_numbers(series: TiffPageSeries, pages: list[TiffPage], n_planes: int) -> np.ndarray:
    """Return, for each plane of a series in turn, its position among those that the file stores."""
    if len(pages) == 1:
        return np.arange(n_planes)  # They follow the only page, in order.
    if n_planes > len(pages) or any(page is None for page in series):
        raise Damaged(f"the TIFF has {len(pages)} of the {n_planes} pages that it declares")
    # OME may store the pages in any order.
    positions = {page.index: position for position, page in enumerate(pages)}
    return np.array([positions[page.index] for page in series])


def _axes_across_planes(series: TiffPageSeries, page: TiffPage) -> tuple[list[int], str]:
    """Return the lengths and the letters of the axes that lead from one plane to another.

    They are the first axes of the series, and the rest lie within a page. Axes of length 1 are
    left out, because a series and its pages need not agree on those.
    """
    lengths = []
    letters = ""
    for length, letter in zip(series.shape, series.axes, strict=True):
        if length > 1:
            lengths.append(length)
            letters += letter

    n_within_page = sum(length > 1 for length in page.shape)
    n_across = len(letters) - n_within_page
    across = letters[:n_across]
    within_page = letters[n_across:]
    if set(across) & set("YX") or set(within_page) & set(_DEPTH_AXES):
        raise Refusal(
            f"its axes are {series.axes}, so its pages are not images of height and width. "
            f"To use it, {_LOAD_IT}."
        )
    return lengths[:n_across], across


def _may_have_more_planes(tiff: TiffFile, page: TiffPage) -> bool:
    """Tell whether the pixels of more planes may follow those of a file's only page.

    The description alone cannot say, as a page that was split off a stack may have kept it. So
    this looks at whether the file has room for a second plane.
    """
    is_stored_raw = page.is_final
    if not (is_stored_raw and (tiff.is_imagej or tiff.is_shaped)):
        return tiff.is_stk  # MetaMorph's stacks always have one page.

    n_stored = (tiff.filehandle.size - page.dataoffsets[0]) // page.nbytes
    if tiff.is_imagej and n_stored > 1:
        # tifffile would take a truncated stack of ImageJ's for a single image.
        n_declared = tiff.imagej_metadata.get("images", 1)
        if n_stored < n_declared:
            raise Damaged(f"the TIFF has {n_stored} of the {n_declared} pages that it declares")
    # "truncated" is tifffile's word for a stack of which it wrote only the first page.
    return n_stored > 1 or '"truncated": true' in (page.shaped_description or "")
