"""The rules for files that belong apart, yet are about to be pooled.

Each needs the evidence of both names and pixels, since a folder called ``with_mask`` may be a
class. Only a few of the images are looked at, as they pass by, so a clean folder pays little.
"""

import random
import re
from contextlib import suppress

import numpy as np

from imgnorm._core.messages import Cure, DataWarning, ForPython, Message, warn
from imgnorm._io.image_files import ImageFiles
from imgnorm._io.names import extension_of, folder_of, within, without_extension
from imgnorm._io.raster import Declared

_MIN_PROBES, _MAX_PROBES, _FILES_PER_PROBE = 16, 64, 64
_N_ROWS = 16  # Of an image, to judge it by.
_MAX_LABELS = 24
_MAX_SUSPECTS = 8  # Their partners have to be decoded again.
_MAX_PARTNERS = 4

_BAND = re.compile(
    r"(?i)(?<![a-z0-9])(?:b\d\d?|b8a|band_?\d+|ch\d\d?|w\d|red|green|blue|yellow|nir|swir\d*|vv|vh"
    r"|t1|t1ce|t2|flair)(?![a-z0-9])"
    r"|(?<=\d)_000\d$"  # nnU-Net's, after the number of the case.
)


def check_files(files: ImageFiles, on_mismatch: str) -> None:
    """Report files that belong apart, before the others are read."""
    if on_mismatch == "ignore":
        return
    inspection, options = Inspection(files), files._read_options()
    for path in sorted(inspection.probes):
        with suppress(OSError):
            image, declared, _ = files._decode(path, options, options.check_size)
            inspection.see(path, image, declared)
    inspection.finish()


class Inspection:
    """Is shown the images of one fit, and warns once of each kind of mix."""

    def __init__(self, files: ImageFiles) -> None:
        self._files = files
        n_probes = min(max(len(files) // _FILES_PER_PROBE, _MIN_PROBES), _MAX_PROBES, len(files))
        self.probes = set(random.Random(0).sample(files.paths, n_probes))
        self._suspects: dict[str, tuple[int, ...]] = {}  # Their sizes.
        self._may_be_bands = files.bands is None
        self._by_scales: dict[object, str] = {}  # The first file of each, up to two.

    def see(self, path: str, image: object, declared: Declared) -> None:
        if len(self._by_scales) < 2:
            self._compare_scales(path, declared)
        if path not in self.probes:
            return
        shape = getattr(image, "shape", None)
        if self._may_be_bands and shape and shape[0] == 1 and _BAND.search(_stem(path)):
            self._may_be_bands = False
            self._warn_of_bands()
        if isinstance(image, np.ndarray) and _is_label_map(image, path):
            self._suspects[path] = image.shape[1:]

    def finish(self) -> None:
        """Label maps are flat, and each is named after a picture of its size that is not."""
        if not self._suspects or self._files._storage.encoded:
            return
        namesakes: dict[object, list[str]] = {}
        for path in self._files._listing.paths:
            namesakes.setdefault(_identity(path), []).append(path)
        suspects = sorted(self._suspects)
        suspects = suspects[:: -(-len(suspects) // _MAX_SUSPECTS)]
        pairs = [
            (path, partner)
            for path in suspects
            if (partner := self._picture_among(namesakes.get(_identity(path), []), path))
        ]
        if 2 * len(pairs) > len(suspects):
            root = self._files._listing.root
            patterns = sorted({_pattern(within(root, a), within(root, b)) for a, b in pairs})
            message = Message(
                f"Label maps are being pooled with their images: {pairs[0][0]} seems to be that "
                f"of {pairs[0][1]}. To leave them out, ",
                Cure("exclude", patterns[0] if len(patterns) == 1 else patterns),
                ForPython(" to ImageFiles"),
                ". To measure only the pixels that they mark, also ",
                Cure("mask"),
                ".",
            )
            warn(message, DataWarning)

    def _compare_scales(self, path: str, declared: Declared) -> None:
        is_scaled = any(pair != (1, 0) for pair in declared.scales or ())
        self._by_scales.setdefault(declared.scales if is_scaled else None, path)
        if len(self._by_scales) == 2:
            first, second = self._by_scales.values()
            message = Message(
                f"Stored values in different units are being pooled: {first} and {second} declare "
                "different scales or offsets. To apply those, ",
                Cure("rescale", True),
                ForPython(" to ImageFiles"),
                ".",
            )
            warn(message, DataWarning)

    def _picture_among(self, paths: list[str], suspect: str) -> str | None:
        options = self._files._read_options()
        others = [path for path in paths if path != suspect and path not in self._suspects]
        for path in others[:_MAX_PARTNERS]:
            with suppress(OSError):
                image = self._files._decode(path, options, options.check_size).pixels
                if image.shape[1:] == self._suspects[suspect] and _is_picture(image, path):
                    return path
        return None

    def _warn_of_bands(self) -> None:
        """Many of the files have names that differ only in what a band is called."""
        paths = self._files._listing.paths
        scenes: dict[tuple[str, ...], dict[str, str]] = {}
        for path in paths:
            if matches := list(_BAND.finditer(stem := _stem(path))):
                scene = (folder_of(path), stem[: matches[-1].start()], stem[matches[-1].end() :])
                scenes.setdefault(scene, {})[matches[-1][0]] = path
        stacks = [files for files in scenes.values() if len(files) > 1]
        if 3 * sum(map(len, stacks)) < len(paths):
            return
        example = stacks[0]
        bands = sorted(example, key=lambda band: (len(band), band))
        # Frames and slices are numbered as nnU-Net's bands are, but run on.
        if bands[0].startswith("_") and (bands[0] != "_0000" or len(bands) > 8 or len(stacks) < 2):
            return
        # Each of the fit's files may be the same band, which the user has picked.
        if len({tuple(_BAND.findall(_stem(path))[-1:]) for path in self._files.paths}) < 2:
            return
        message = Message(
            f"Bands are being pooled as one channel: {example[bands[0]]} and {example[bands[1]]} "
            "seem to be bands of one image. To stack them, ",
            Cure("bands", bands),
            ForPython(" to ImageFiles"),
            ".",
        )
        warn(message, DataWarning)


def _stem(path: str) -> str:
    return without_extension(path[len(folder_of(path)) :])


def _rows(image: np.ndarray) -> np.ndarray:
    """A few rows from all over the image, with the channels of a pixel added up."""
    image = np.ma.getdata(image)
    step = max(image.shape[-2] // _N_ROWS, 1)
    planes = image if image.ndim == 3 else image[:, :: max(image.shape[1] // _N_ROWS, 1)]
    rows = planes[:3, ..., step // 2 :: step, :]
    with np.errstate(all="ignore"):
        return rows.sum(0, dtype=np.float32).reshape(-1, image.shape[-1])


def _is_label_map(image: np.ndarray, path: str) -> bool:
    """It has a few values, or regions of one value each. A blank image is no evidence."""
    if image.size == 0:
        return False
    rows = _rows(image)
    values, counts = np.unique(rows, return_counts=True)
    if len(values) < 2:
        return False
    if len(values) <= min(_MAX_LABELS, rows.size // 4):
        return True
    if extension_of(path) in ("jpg", "jpeg"):  # Black and white, but for blurred edges.
        grey = values / min(len(image), 3)
        return grey[-1] > 230 and counts[(grey > 25) & (grey < 230)].sum() < rows.size / 50
    inside = rows[:, 1:] != values[counts.argmax()]
    return (inside & (rows[:, 1:] == rows[:, :-1])).sum() > 0.8 * inside.sum()


def _is_picture(image: np.ndarray, path: str) -> bool:
    return image.min() != image.max() and not _is_label_map(image, path)


def _identity(path: str) -> object:
    """What an image and its label map share: the numbers in the name, or else its first word."""
    words = re.findall(r"[^\W_]+", stem := _stem(path))
    numbers = [word for word in words if word.isdigit()] or re.findall(r"\d+", stem)
    words = [word for word in words if not re.match(r"(?i)mask|label|seg|gt$|im(g|age)", word)]
    return tuple(numbers or words[:1])


def _pattern(label_map: str, picture: str) -> str:
    """A value for ``exclude`` that tells the two apart: a folder, a word, or the extension."""
    for folder in label_map.split("/")[:-1]:
        if folder not in picture.split("/"):
            return folder
    for word in re.findall(r"[^\W\d_]+", _stem(label_map)):
        if word not in picture:
            return f"*{word}*"
    return "*" + label_map[len(without_extension(label_map)) :]
