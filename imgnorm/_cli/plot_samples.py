"""Reading a thin sample of the fitted pixels again, for ``fit --plot`` to draw."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from imgnorm import FixedNormalizer, ImageFiles, ZNormalizer
from imgnorm._core.options import Options
from imgnorm._core.units import Units
from imgnorm._io import Declared, Decoded, ImagePieces, decode_files, oriented_like

Item = TypeVar("Item")

# Enough for smooth histograms, and few enough that the plot takes seconds whatever the dataset.
_MAX_IMAGES = 48
_VALUES_PER_IMAGE = 200_000


class Sample(NamedTuple):
    """Evenly spaced pixels of one file, in the normaliser's units. NaN is missing."""

    path: str
    planes: list[np.ndarray]  # Each is (C, H, W). A volume or a very large file has several.
    weight: int  # How many of the file's pixels each sampled one stands for.
    divisor: float  # What the file's values have been divided by.


def read_samples(
    normalizer: ZNormalizer, files: ImageFiles, masks: ImageFiles | None
) -> list[Sample]:
    """Sample files that are spread evenly through the list, leaving out what the fit did."""
    skipped = set(files.skipped)
    readable = [index for index, path in enumerate(files.paths) if path not in skipped]
    chosen = evenly_spaced(readable, _MAX_IMAGES)

    def decode(source: ImageFiles) -> Iterator[tuple]:
        quiet = Options(on_mismatch="ignore")  # The fit has reported every mismatch already.
        return decode_files(source, 1, piecewise=masks is None, order=chosen, options=quiet)

    samples = []
    decoded_masks = decode(masks) if masks else itertools.repeat(None, len(chosen))
    for (path, image, declared), decoded_mask in zip(decode(files), decoded_masks, strict=True):
        if image is None:
            continue
        selected = np.array(True)
        if decoded_mask is not None:
            mask_path, mask, mask_declared = decoded_mask
            if mask is None:
                continue
            selected = oriented_like(mask, mask_declared, declared, mask_path)
        samples.append(_sample_image(normalizer, path, image, declared, selected))
    return samples


def evenly_spaced(items: Sequence[Item], limit: int) -> list[Item]:
    """Pick up to ``limit`` items at even steps, from the first to the last."""
    positions = np.linspace(0, len(items) - 1, min(limit, len(items)))
    return [items[round(position)] for position in positions]


def _sample_image(
    normalizer: ZNormalizer,
    path: str,
    image: np.ndarray | ImagePieces,
    declared: Declared,
    selected: np.ndarray,
) -> Sample:
    """Take every so many pixels of an image along each axis. Those not ``selected`` become NaN."""
    n_pixel_axes = len(image.shape) - 1
    step = math.ceil((math.prod(image.shape) / _VALUES_PER_IMAGE) ** (1 / n_pixel_axes))
    divisor = Units(normalizer.max_value).declaring(declared.max_value).divisor(image.dtype.name)
    # This only divides, and turns nodata and masked pixels into NaN just as the fit saw them.
    to_floats = FixedNormalizer(
        0, divisor, layout="CHW", dtype="float64", nodata=normalizer.nodata, on_mismatch="ignore"
    )

    pieces: Iterable[Decoded]
    if isinstance(image, np.ndarray):
        pieces = [Decoded(image, declared)]
    else:
        pieces = image.decoded(lambda report: None)  # The fit has made these reports.

    planes = []
    for piece in pieces:
        valid = selected if piece.declared.valid is None else selected & piece.declared.valid
        unused = np.broadcast_to(~valid, piece.pixels.shape)
        pixels = np.ma.masked_where(unused, piece.pixels, copy=False)
        for plane in _thinned_planes(pixels, step):
            values = to_floats.transform(plane)
            # A grey file among colour ones counts as RGB.
            planes.append(np.broadcast_to(values, (normalizer.n_features_in_, *values.shape[1:])))
    return Sample(path, planes, step**n_pixel_axes, divisor)


def _thinned_planes(image: np.ndarray, step: int) -> list[np.ndarray]:
    """Take every ``step``-th slice, row and column of an image, as (C, H, W) planes.

    A volume's slices start from its middle, which makes the best thumbnail.
    """
    if image.ndim == 3:
        return [image[:, ::step, ::step]]
    depth = image.shape[1]
    slices = [(depth // 2 + offset) % depth for offset in range(0, depth, step)]
    return [image[:, index, ::step, ::step] for index in slices]
