"""The rules for files that belong apart, yet are about to be read as one dataset.

Names come first. *Twins* are files that share a serial number, as an image and its mask do. Names
alone prove little, since ``with_mask`` may be a class, so a few of the twins are then decoded.
"""

import functools
import glob
import itertools
import math
import os
import re
import statistics
import string
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from imgnorm._core.messages import Cure, ForPython, Message, report
from imgnorm._io.bands import images_of_bands
from imgnorm._io.discovery import excluder, patterns_in
from imgnorm._io.image_files import ImageFiles
from imgnorm._io.listing import is_named_as_image
from imgnorm._io.names import common_folder, extension_of, is_url, without_extension
from imgnorm._io.pairing import UUID, Listing, pair_masks
from imgnorm._io.raster import Declared, WindowedImage
from imgnorm._io.read import decode_file, open_stored

_N_NAMES, _N_PROBES = 256, 10  # Searched for a word, and followed to their twins.
_MAX_BYTES, _WINDOW_BYTES = 128 << 20, 4 << 20
_MAX_LABELS = 24

_LABEL = re.compile(
    r"mask|label|lbl|annot|trimap|matte|segm|manual|contour|semantic|instance|panoptic|predict"
    r"|(?:seg|pred)(?=s?(?![a-z]))"
)
# These say only which of two unlike twins is the odd one: "gt" is also a clean photograph.
_DERIVED = re.compile(
    r"depth|dispar|truth|thumb|gtfine|gtcoarse"
    r"|(?<![a-z])(?:gt|disp|flow|alpha|edge|map|target|output|result|preview)(?=s?(?![a-z]))"
)
_NOT_DIGITS = string.ascii_letters + string.punctuation + " "
_SERIAL = re.compile(r".*\d(?![^\W_])|.*\d|[^\W_]*")

_NAMED_BANDS = (
    "red|green|blue|yellow|rededge|nir|swir|swir1|swir2|vv|vh|hh|hv|flair|t1ce|t1c|t1n|t1w|t2w|t2f"
    "|adc|dwi|dapi|hoechst|dna|gfp|fitc|yfp|rfp|tritc|mcherry|cy3|cy5|actin|tubulin|mito|nuclei"
)
_NAMED = re.compile(rf"(?i)(?<![a-z])(?:{_NAMED_BANDS})(?![a-z0-9])")
_T1_OR_T2 = re.compile(r"(?i)(?<![a-z0-9])t[12](?![a-z0-9])")
# Ways to spell a band, with the comparisons of levels that it takes to tell it from a class, a
# well or a frame.
_SPELLINGS = {
    _NAMED: 2,
    re.compile(r"(?i)(?<![a-z])(?:ch|channel|band|wave|w)[_-]?\d{1,3}(?!\d)"): 1,
    re.compile(r"(?i)(?<![a-z0-9])(?<!well.)b\d\d?a?(?![a-z0-9]|.[sf]\d)"): 2,
    re.compile(r"(?i)(?<=\d)[cd]\d\d?$|(?<=[_-])c\d\d?$"): 3,
    re.compile(r"(?<=\d)_000\d$"): 12,  # nnU-Net's, after the number of the case.
    _T1_OR_T2: 1,
}


def check_files(files: ImageFiles, on_mismatch: str) -> None:
    """Report files that belong apart, before any others are read."""
    if on_mismatch != "ignore" and files._complaints is None:  # A worker's part is checked whole.
        report(on_mismatch, mismatch_in(files))


def mismatch_in(files: ImageFiles) -> Message | None:
    """A slice or a sample is judged with its whole listing, which is surveyed only once."""
    if len(files) < 2 or files._storage.encoded:
        return None
    if not files._findings:
        files._findings.append(_survey(files))
    message, sorts = files._findings[0]
    return message if sorts and len(set(map(sorts.get, files.paths))) > 1 else None


class _Look:
    """What a few rows show of a file. One that is too large to decode has no channels."""

    def __init__(self, pixels: np.ndarray, size: tuple[int, ...], declared: Declared) -> None:
        self.channels, self.dtype, self.size = len(pixels), pixels.dtype, size
        self.is_scan = declared.is_physical and len(size) > 2
        self.is_placed = self.is_scan or bool(declared.geotags) or not self.channels
        rows = np.ma.getdata(pixels[:3]).reshape(len(pixels[:3]), *_rows_and_width(pixels))
        self._rows = rows[:, _spread(rows.shape[1], 48)]

    def __str__(self) -> str:
        return f"{self.channels}-channel {self.dtype}" if self.channels else "very large"

    @functools.cached_property
    def values(self) -> np.ndarray:
        return np.nan_to_num(self._rows.sum(0, dtype=np.float64), posinf=0, neginf=0)

    @functools.cached_property
    def n_levels(self) -> float:
        return len(np.unique(self.values)) if self.channels else math.inf

    @property
    def is_grey(self) -> bool:
        return self.channels == 1 or (self.channels == 3 and (self._rows == self._rows[0]).all())

    @property
    def is_flat(self) -> bool:
        """It has few values, or regions of one value, or is black and white with soft edges."""
        if self.n_levels <= _MAX_LABELS or not self.channels:
            return bool(self.channels)
        position = (self.values - self.values.min()) / np.ptp(self.values)
        is_two_tone = self.is_grey and np.mean(abs(position - 0.5) > 0.4) > 0.5
        return is_two_tone or np.mean(position[:, 1:] == position[:, :-1]) > 0.8


def _rows_and_width(pixels: np.ndarray) -> tuple[int, int]:
    return math.prod(pixels.shape[1:-1]), pixels.shape[-1]


def _look_at(files: ImageFiles, path: str) -> _Look | None:
    """None if it cannot be read, which is left for the real reading to report."""
    options, storage = files._read_options(), files._storage

    def admit(nbytes: int) -> None:
        options.check_size(nbytes)
        if nbytes > _MAX_BYTES:
            raise MemoryError(nbytes)

    try:
        if options.reader is not None:
            pixels = decode_file(storage, path, options, options.check_size).pixels
            return _Look(pixels, pixels.shape[1:], Declared())
        with storage.open(path, options.max_bytes) as file:
            image = open_stored(file, storage, path, options, admit)
            if not isinstance(image, WindowedImage):
                return _Look(image.colour, image.colour.shape[1:], image.declared)
            admit(image.block_bytes)
            half = int((_WINDOW_BYTES / image.pixel_bytes) ** (1 / len(image.size)) / 2) + 1
            middle = image.read(
                *(range(n)[max(n // 2 - half, 0) :][: 2 * half] for n in image.size)
            )
            return _Look(middle.colour, image.size, middle.declared)
    except MemoryError as error:  # Its size in bytes still tells bands of one resolution.
        return _Look(np.empty((0, 1, 1)), (error.__cause__ or error).args, Declared())
    except OSError:
        return None


def _spread(length: int, n: int) -> list[int]:
    """Up to ``n`` indices, in steps of the golden ratio, which fall in with no period."""
    return list(dict.fromkeys(int(step * 0.6180339887 % 1 * length) for step in range(n)))


def _some(paths: list[str], n: int) -> list[str]:
    return paths if len(paths) <= n else [paths[index] for index in _spread(len(paths), n)]


class _Sort(NamedTuple):
    """Files that belong apart from the rest, with one of them and its twin."""

    pattern: str
    paths: list[str]
    example: str
    twin: str


class _Twins:
    """Finds one sort of odd files among ``paths``."""

    def __init__(
        self, paths: list[str], name: Callable[[str], str], look: Callable[[str], _Look | None]
    ) -> None:
        self._paths, self._name, self._look = paths, name, look
        # With what comes before its first digit taken off, a name sorts beside its twins.
        tails = (
            path.rpartition("/")[2].rpartition(os.sep)[2].lstrip(_NOT_DIGITS) for path in paths
        )
        self._keys = {
            path: tail or self._key(path) for path, tail in zip(paths, tails, strict=True)
        }
        self._sorted = sorted(self._keys, key=self._keys.__getitem__)
        arrays = [path for path in paths if path.endswith(".npy")]
        self._arrays = arrays if 2 * len(arrays) < len(paths) else []  # Labels, among pictures.
        self._sample = _some(paths, _N_NAMES)

    def odd_sort(self, effort: int, fetch: Callable[[list[str]], None]) -> _Sort | None:
        pairs = self._pairs(effort)
        fetch([path for pair in pairs for path in pair])
        for pair in pairs:
            for path, twin in (pair, pair[::-1]):
                if self._is_odd(path, twin) and (sort := self._sort_of(path, twin)):
                    return sort
        return None

    def _key(self, path: str) -> str:
        return (name := self._name(path)).lstrip(_NOT_DIGITS) or name.rpartition("/")[2]

    def _twins(self, path: str) -> list[str]:
        serial = _SERIAL.findall(without_extension(self._keys[path]))[0]
        ends = ("", "0", ":", "\uffff")  # All that go on from it, but not with a digit.
        a, b, c, d = (
            bisect_left(self._sorted, serial + e, key=self._keys.__getitem__) for e in ends
        )
        return [twin for twin in self._sorted[a:b] + self._sorted[c:d] if twin != path]

    def _words(self, path: str, words: re.Pattern[str] = _LABEL) -> set[str]:
        is_array = bool(self._arrays) and path.endswith(".npy")
        return {*words.findall(self._name(path).lower()), *[".npy"] * is_array}

    def _n_words(self, path: str) -> int:
        return len(self._words(path) | self._words(path, _DERIVED))

    def _pairs(self, effort: int) -> list[tuple[str, str]]:
        """A pair of twins for each of a few sorts, starting with those that a word gives away."""
        start = len(common_folder(self._sample))
        text = "\n".join(path[start:] for path in self._sample).lower()
        has_words = _LABEL.search(text) or _DERIVED.search(text)
        named = [path for path in self._sample if self._n_words(path)] if has_words else []
        pairs: dict[str, tuple[str, str]] = {}
        for path in _some(self._arrays, effort) + _some(named, 2 * effort):
            for twin in self._partners(path)[:1]:
                pairs[path] = path, twin
        for path in _some(self._paths, _N_PROBES * effort):
            twins, stem = self._twins(path), without_extension(path) + "."
            for twin in [each for each in twins if each.startswith(stem)] + _some(
                twins, 6 * effort
            ):
                if _form_of_name(twin) != _form_of_name(path):
                    pairs.setdefault(_form_of_name(twin), (path, twin))
            if len(pairs) >= 8 * effort:
                break
        return list(pairs.values())

    def _partners(self, path: str, is_out: Callable[[str], object] = "".__eq__) -> list[str]:
        """Its likeliest pictures. A file that a word gives away needs no twin."""
        own = set(re.split(r"[\W_]+", path))

        def distance(twin: str) -> tuple[int, int]:
            return self._n_words(twin), len(own.symmetric_difference(re.split(r"[\W_]+", twin)))

        twins = sorted((t for t in _some(self._twins(path), 500) if not is_out(t)), key=distance)
        if (n_words := self._n_words(path)) and not (twins and self._n_words(twins[0]) < n_words):
            plain = (p for p in self._sample if not is_out(p) and self._n_words(p) < n_words)
            return twins[:3] + list(itertools.islice(plain, 1))
        return twins[:4]

    def _is_odd(self, path: str, twin: str) -> bool:
        """Whether the two belong apart, and ``path`` is the one that is no picture."""
        own, other = self._look(path), self._look(twin)
        if own is None or other is None:
            return False
        if self._words(path) - self._words(twin) and not 1 < other.n_levels <= 2 < own.n_levels:
            are_drawings = other.is_flat and 1 < other.n_levels < 2 * own.n_levels
            lost_colour = own.is_grey and other.channels == 3 and not other.is_grey
            if not own.channels or (own.is_flat and not are_drawings) or lost_colour:
                return True
        differ = (own.channels, own.dtype) != (other.channels, other.dtype)
        if not (own.channels and other.channels) or (own.is_scan and own.n_levels > _MAX_LABELS):
            differ = False  # Scans are in the scanner's units, whatever type stores them.
        is_copy = _without_format(path) == _without_format(twin)
        return (differ or is_copy) and self._oddness(path, own) > self._oddness(twin, other)

    def _oddness(self, path: str, look: _Look) -> tuple[object, ...]:
        """The signs that a file is no picture, from the surest down."""
        n_label_words, n_words = len(self._words(path) - {".npy"}), self._n_words(path)
        signs = look.n_levels <= _MAX_LABELS, n_label_words, -look.channels, n_words, look.is_flat
        is_jpeg = extension_of(path) in ("jpg", "jpeg")
        return *signs, look.dtype.itemsize, not is_jpeg, extension_of(path)

    def _sort_of(self, path: str, twin: str) -> _Sort | None:
        """The files that one pattern tells from their twins, if nearly all of them are odd."""
        twin = next((each for each in self._partners(path) if self._is_odd(path, each)), twin)
        for pattern in _patterns(self._name(path)):
            is_out = _by_name(excluder([pattern]), self._name)
            if is_out(twin) or not is_out(path):
                continue
            sort = _Sort(pattern, list(filter(is_out, self._paths)), path, twin)
            if not self._is_many(sort):
                continue
            probes, n_odd, n_pictures = _some(sort.paths, 12), 0, 0
            for probe in probes:
                partners = self._partners(probe, is_out)
                if any(self._is_odd(probe, each) for each in partners):
                    n_odd += 1
                elif not (partners and (look := self._look(probe)) and look.is_flat):
                    n_pictures += 1
                if n_pictures > len(probes) // 6:
                    break
            else:
                if 3 * n_odd >= len(probes):
                    return sort
        return None

    def _is_many(self, sort: _Sort) -> bool:
        """Without a word, it takes more: one class of several may well be grey."""
        if self._n_words(sort.example) > self._n_words(sort.twin):
            return True
        own, other = self._look(sort.example), self._look(sort.twin)
        is_alike = own and other and own.dtype == other.dtype
        is_alike = is_alike and extension_of(sort.example) == extension_of(sort.twin)
        share = 0.4 if is_alike and len(self._twins(sort.example)) > 1 else 0.05
        return len(sort.paths) >= max(3, share * len(self._paths))


def _by_name(test: Callable[[str], object], name: Callable[[str], str]) -> Callable[[str], object]:
    return lambda path: test(name(path))


def _without_format(path: str) -> str:
    return without_extension(path) if is_named_as_image(path) else path


def _form_of_name(path: str) -> str:
    """The folder, and the file's name without its numbers."""
    return re.sub(r"\d+(?=[^/\\]*$)", "", path)


def _patterns(name: str) -> list[str]:
    """Values for ``exclude`` that match a file: by a folder, a word, an ending or the extension."""
    *folders, file = map(glob.escape, name.split("/"))
    stem = UUID.sub("", without_extension(file))
    patterns = folders
    for before, word, after in re.findall(r"(?=(^|[\W\d_])([^\W\d_]+)(.))", stem + "."):
        before, after = (re.sub(r"\d", "[0-9]", each) for each in (before, after))
        is_telling = before and _is_telling(word)
        patterns.append(f"{before and '*'}{before}{word}{'' if is_telling else after}*")
    patterns += [f"*{ending}.*" for ending in re.findall(r"[-_][^\W_]+$", stem)]
    patterns.append("*" + file[len(without_extension(file)) :])
    return sorted(patterns, key=lambda pattern: not _is_telling(pattern))


def _is_telling(text: str) -> bool:
    return bool(_LABEL.search(text.lower()) or _DERIVED.search(text.lower()))


def _find_bands(
    paths: list[str], name: Callable[[str], str], look: Callable[[str], _Look | None]
) -> list[str]:
    """The words in which the names of an image's grey files differ, if they are bands."""

    def stem(path: str) -> str:
        return UUID.sub("", without_extension(name(path)))

    probes = {stem(path): path for path in _some(paths, 12)}
    for spelling, n_comparisons in _SPELLINGS.items():
        matches = [found[-1] for each in probes if (found := list(spelling.finditer(each)))]
        first = look(probes[matches[0].string]) if 4 * len(matches) >= len(probes) else None
        if first is None or first.channels > 1:
            continue
        scenes = _scenes({stem(path): path for path in paths}, matches, spelling)
        counts = Counter(word for scene in scenes for word in scene)
        words = [word for word in counts if counts[word] > 0.8 * len(scenes)]
        if spelling is not _NAMED:
            others = {word for word in counts if not any(map(spelling.search, _forms(word)))}
            if any(re.fullmatch(r"[^\W_]\d+|_00\d\d", word) for word in others):
                continue  # Other wells, or later times.
            words = [word for word in words if word not in others]
        scenes = [scene for scene in scenes if scene.keys() >= set(words)]
        if not scenes or (spelling is _T1_OR_T2 and not first.is_scan):
            continue

        # Only bands of one size and type can be stacked.
        looks = {w: each for w in words if (each := look(scenes[0][w])) and each.channels < 2}
        forms = {word: (each.size, each.is_scan or each.dtype) for word, each in looks.items()}
        bands = [word for word in forms if forms[word] == statistics.mode(forms.values())]
        in_name = "/" not in matches[0].string[matches[0].end() :]
        is_named = in_name and sum(bool(_NAMED.fullmatch(word)) for word in bands) > 1
        is_sure = is_named or (first.is_placed and spelling is not _T1_OR_T2)
        if len(bands) > 1 and is_sure:
            return sorted(bands, key=_order_of_band)
        if len(scenes) * (len(bands) - 1) >= n_comparisons:
            by_level = sorted(bands, key=lambda word: looks[word].values.mean())
            darker = [_is_darker(look(s[by_level[0]]), look(s[by_level[-1]])) for s in scenes]
            if darker.count(False) <= len(scenes) // 8:
                return sorted(bands, key=_order_of_band)
    return []


def _forms(word: str) -> tuple[str, str]:
    return "0" + word, "_" + word


def _scenes(
    by_stem: dict[str, str], matches: list[re.Match[str]], spelling: re.Pattern[str]
) -> list[dict[str, str]]:
    """For each match, the files whose names have another word in its place, by that word."""
    text = "\n".join(by_stem)
    words = {*re.findall(r"[^\W_]+", text), "_0010", *re.findall(spelling.pattern, text, re.M)}
    words = {word for word in words if not _is_telling(word)}
    scenes = {}
    for match in matches:
        stem, scene = match.string, {}
        for word in words:
            twin = stem[: match.start()] + word + stem[match.end() :]
            if path := by_stem.get(twin) or by_stem.get(stem.replace(match[0], word)):
                scene[word] = path
        if len(scene) > 1:
            scenes[min(scene.values())] = dict(sorted(scene.items()))
    return list(scenes.values())


def _is_darker(one: _Look | None, other: _Look | None) -> bool:
    if one is None or other is None:
        return False
    return other.values.mean() - one.values.mean() > min(one.values.std(), other.values.std()) / 5


def _order_of_band(word: str) -> tuple[int, int, str]:
    number = int("0" + re.sub(r"\D", "", word))
    return [*_NAMED_BANDS.split("|"), word.lower()].index(word.lower()), number, word


def _survey(files: ImageFiles) -> tuple[Message, dict[str, str]]:
    """The message, and the sort of each file that is a band or is odd. No sorts mean no fault."""
    paths, name = list(dict.fromkeys(files._listing.paths)), files._listing.within
    look = functools.cache(functools.partial(_look_at, files))
    causes, cures, sorts = list[str](), list[str | Cure](), dict[str, str]()
    if not files._stacks and (bands := _find_bands(paths, name, look)):
        images = images_of_bands(paths, bands).values()
        sorts = {path: band for image in images for band, path in image.items()}
        paths, (one, other, *_) = list(sorts), max(images, key=len).values()
        causes.append(f"{one} and {other} are bands of one image, but would be one channel.")
        cures += [" To stack the bands, ", Cure("bands", bands), ForPython(" to ImageFiles"), "."]

    def fetch(paths: list[str]) -> None:
        if files._storage.has_stream:
            files._storage.fetch(paths, min(files.max_bytes, _MAX_BYTES))

    odd: list[_Sort] = []
    while sort := _Twins(paths, name, look).odd_sort(8 if odd else 1, fetch):
        odd.append(sort)
        sorts |= dict.fromkeys(sort.paths, sort.pattern)
        paths = [path for path in paths if sorts.get(path) != sort.pattern]
    if odd:
        _, _, example, twin = odd[0]
        causes.append(
            f"{sum(len(sort.paths) for sort in odd):,} file(s) such as {example} ({look(example)}) "
            f"belong apart from the {len(paths):,} such as {twin} ({look(twin)})."
        )
        patterns = patterns_in(files.exclude) + [sort.pattern for sort in odd]
        exclude = Cure("exclude", patterns if len(patterns) > 1 else patterns[0])
        cures += [" To leave out the former, ", exclude, ForPython(" to ImageFiles"), "."]
        cures += _mask_cure(files, paths, odd, look)
    return Message(" ".join(causes), *cures), sorts


def _mask_cure(
    files: ImageFiles, pictures: list[str], odd: list[_Sort], look: Callable[[str], _Look | None]
) -> list[str | Cure]:
    """It has a value only if that gives each picture one mask, of its size."""
    root, cure = files._listing.root, None
    for pattern, paths, example, twin in odd:
        own, other = look(example), look(twin)
        assert own is not None and other is not None
        is_copy = _without_format(example) == _without_format(twin)
        if not (own.is_flat or is_copy or _LABEL.search(pattern.lower())):
            continue
        cure = cure or Cure("mask")
        folder = common_folder(paths)
        is_shared = any(path.startswith(folder) for path in pictures)
        source = f"{root}**/{pattern}" if is_shared else folder
        with suppress(OSError, ValueError):
            if (
                own.size == other.size
                and own.n_levels > 1
                and cure.value is None
                and not is_url(root)
            ):
                masks = ImageFiles(source)
                pair_masks(pictures, Listing(pictures, root), masks.paths, masks._listing)
                cure = Cure("mask", source)
    return [" To measure only the pixels that they mark, also ", cure, "."] if cure else []
