"""A bounded sample of the files' pixels, to draw."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from imgnorm import ImageFiles, ZNormalizer
from imgnorm._core.dtypes import as_held_by
from imgnorm._core.units import Units
from imgnorm._formats.images import ImagePieces, decode_files

_MAX_IMAGES = 48
_VALUES_PER_IMAGE = 200_000


class Sample(NamedTuple):
    """Evenly spaced pixels of one file, in the normaliser's units. NaN is missing."""

    path: str
    pieces: list[np.ndarray]  # Several, for a volume or a file that is too large to decode whole.
    weight: int  # How many of the file's pixels each stands for.


def take_samples(
    normalizer: ZNormalizer, files: ImageFiles, masks: ImageFiles | None
) -> Iterator[Sample]:
    """From files that are spread evenly through the list."""
    skipped = set(files.skipped)
    readable = [index for index, path in enumerate(files.paths) if path not in skipped]
    chosen = spread_out(readable, _MAX_IMAGES)
    with closing(decode_files(files, 1, piecewise=masks is None, order=chosen)) as decoded:
        for index, (path, image, _) in zip(chosen, decoded, strict=True):
            valid = True if masks is None else masks[index]
            if image is None or valid is None:
                continue
            if isinstance(image, np.ndarray) and isinstance(valid, np.ndarray):
                image = np.ma.masked_where(np.broadcast_to(~valid, image.shape), image)
            n_axes = len(image.shape) - 1
            step = math.ceil((math.prod(image.shape) / _VALUES_PER_IMAGE) ** (1 / n_axes))
            pieces: Iterable[np.ndarray] = image if isinstance(image, ImagePieces) else [image]
            planes = (plane[:, ::step, ::step] for p in pieces for plane in _planes(p, step))
            yield Sample(path, [_as_floats(normalizer, plane) for plane in planes], step**n_axes)


def _planes(image: np.ndarray, step: int) -> list[np.ndarray]:
    """A volume's slices start from the middle, which makes the best thumbnail."""
    if image.ndim == 3:
        return [image]
    depth = image.shape[1]
    return [image[:, (depth // 2 + offset) % depth] for offset in range(0, depth, step)]


def spread_out(items: list, limit: int) -> list:
    positions = np.linspace(0, len(items) - 1, min(limit, len(items)))
    return [items[round(position)] for position in positions]


def _as_floats(normalizer: ZNormalizer, piece: np.ndarray) -> np.ndarray:
    source = piece.dtype.name
    values = np.ma.filled(piece.astype(np.float64), np.nan)
    if (nodata := as_held_by(source, normalizer.nodata)) is not None:
        values[np.ma.getdata(piece) == nodata] = np.nan
    values /= Units(normalizer.max_value).divisor(source)
    # A grey file among colour ones counts as RGB.
    return np.broadcast_to(values, (normalizer.n_features_in_, *values.shape[1:]))
