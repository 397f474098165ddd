"""The rules for files that belong apart, yet are about to be read as one dataset.

Names come first. *Twins* are files that share a serial number, as an image and its mask do. Names
alone prove little, since ``with_mask`` may be a class, so a few of the twins are then decoded.
"""

import functools
import glob
import itertools
import os
import re
import string
from bisect import bisect_left
from collections import Counter
from collections.abc import Container
from contextlib import suppress
from typing import NamedTuple

from imgnorm._core.messages import Cure, ForPython, Message, report
from imgnorm._io.bands import images_of_bands
from imgnorm._io.discovery import excluder, is_named_as_image, patterns_in
from imgnorm._io.image_files import ImageFiles
from imgnorm._io.looks import MAX_BYTES, MAX_LABELS, Look, LookAt, look_at, some_of
from imgnorm._io.names import common_folder, extension_of, folder_of, is_url, without_extension
from imgnorm._io.pairing import UUID, Listing, pair_masks

_LABEL = re.compile(
    r"mask|label|lbl|annot|trimap|matte|segm|manual|contour|semantic|instance|panoptic|predict"
    r"|gtfine|parsing|(?:seg|pred|msk|(?<![a-z])anno?)(?=s?(?![a-z]))"
)
# The others say only which of two unlike twins is the odd one: "gt" may be a clean photograph.
_TELLING = re.compile(
    rf"{_LABEL.pattern}|depth|dispar|truth|thumb"
    r"|(?<![a-z])(?:gt|disp|flow|alpha|edge|map|target|output|result|preview)(?=s?(?![a-z]))"
)
_NOT_DIGITS = string.ascii_letters + string.punctuation + " "
_DROP_DIGITS = str.maketrans("", "", string.digits)

_NAMED_BANDS = (
    "red|green|blue|yellow|rededge|nir|swir|swir1|swir2|vv|vh|hh|hv|flair|t1ce|t1c|t1n|t1w|t2w|t2f"
    "|adc|dwi|dapi|hoechst|dna|gfp|fitc|yfp|rfp|tritc|mcherry|cy3|cy5|actin|tubulin|mito|nuclei"
)
_NAMED = re.compile(rf"(?i)(?<![a-z])(?:{_NAMED_BANDS})(?![a-z0-9])")
_BAND_OR_WELL = re.compile(r"(?i)(?<![a-z0-9])(?<!well.)b\d\d?a?(?![a-z0-9]|.[sf]\d)")
_T1_OR_T2 = re.compile(r"(?i)(?<![a-z0-9])t[12](?![a-z0-9])")
# Ways to spell a band, with the comparisons of levels that it takes to tell it from a class, a
# well or a frame.
_SPELLINGS = {
    _NAMED: 2,
    re.compile(r"(?i)(?<![a-z])(?:ch|channel|band|wave|w)[_-]?\d{1,3}(?!\d)"): 1,
    _BAND_OR_WELL: 2,
    re.compile(r"(?i)(?<=\d)[cd]\d\d?$|(?<=[_-])c\d\d?$|(?<![^/])c\d(?=-[^/]*$)"): 3,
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


def _survey(files: ImageFiles) -> tuple[Message, dict[str, str]]:
    """The message, and the sort of each file that is a band or is odd. No sorts mean no fault."""
    paths, look = files._listing.paths, functools.cache(functools.partial(look_at, files))
    causes, cures, sorts = list[str](), list[str | Cure](), dict[str, str]()
    if not files._stacks and (bands := _find_bands(files._listing, look)):
        images = images_of_bands(paths, bands).values()
        sorts = {path: band for image in images for band, path in image.items()}
        paths, examples = list(sorts), list(max(images, key=len).values())[:2]
        causes.append(f"{' and '.join(examples)} are bands of one image, but would be one channel.")
        cures += [" To stack the bands, ", Cure("bands", bands), ForPython(" to ImageFiles"), "."]

    odd: list[_Sort] = []
    # Once there is a fault, the search goes on more thoroughly, so that the cure is complete.
    while sort := _Twins(files, paths, look).odd_sort(effort=8 if odd else 1):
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
        if mask := _mask_cure(Listing(paths, files._listing.root), odd, look):
            cures += [" To measure only the pixels that they mark, also ", mask, "."]
    return Message(" ".join(causes), *cures), sorts


class _Sort(NamedTuple):
    """Files that belong apart from the rest, with one of them and its twin."""

    pattern: str
    paths: list[str]
    example: str
    twin: str


class _Twins:
    """Finds one sort of odd files among ``paths``."""

    def __init__(self, files: ImageFiles, paths: list[str], look: LookAt) -> None:
        self._files, self._name, self._look = files, files._listing.within, look
        # From its first digit on, or that of its folders, a name sorts beside those of its twins.
        self._keys = {
            path: path.rpartition("/")[2].rpartition(os.sep)[2].lstrip(_NOT_DIGITS)
            or self._name(path).lstrip(_NOT_DIGITS)
            or self._name(path).rpartition("/")[2]
            for path in paths
        }
        self._paths, self._sorted = paths, sorted(self._keys, key=self._keys.__getitem__)
        self._sample = list({p.translate(_DROP_DIGITS): p for p in some_of(paths, 256)}.values())
        arrays = [path for path in paths if path.endswith(".npy")]
        self._arrays = arrays if 2 * len(arrays) < len(paths) else []  # Labels, among pictures.

    def odd_sort(self, effort: int) -> _Sort | None:
        pairs, storage = self._pairs(effort), self._files._storage
        if storage.has_stream:  # A compressed tar is then read in one pass.
            storage.fetch([*itertools.chain(*pairs)], min(self._files.max_bytes, MAX_BYTES))
        for pair in pairs:
            for path, twin in (pair, pair[::-1]):
                if self._is_odd(path, twin) and (sort := self._sort_of(path, twin)):
                    return sort
        return None

    def _twins(self, path: str) -> list[str]:
        """Those that go on from its serial number, but with no digit, or that it goes on from."""
        serial = _serial(self._keys[path])
        spans = [(serial, serial + "0"), (serial + ":", serial + "\uffff")]  # ":" follows "9".
        spans += [(serial[:n] + ".", serial[:n] + "/") for n, c in enumerate(serial) if c == "_"]
        find = functools.partial(bisect_left, self._sorted, key=self._keys.__getitem__)
        return [twin for a, b in spans for twin in self._sorted[find(a) : find(b)] if twin != path]

    def _words(self, path: str, words: re.Pattern[str] = _TELLING) -> set[str]:
        found = set(words.findall(self._name(path).lower()))
        return found | {".npy"} if self._arrays and path.endswith(".npy") else found

    def _pairs(self, effort: int) -> list[tuple[str, str]]:
        """A pair of twins for each of a few sorts, starting with those that a word gives away."""
        start = len(common_folder(self._sample))
        named = [path for path in self._sample if _TELLING.search(path[start:].lower())]
        pairs = {
            path: (path, twin)
            for path in some_of(self._arrays, effort) + some_of(named, 2 * effort)
            for twin in self._partners(path)[:1]
        }
        for path in some_of(self._paths, 10 * effort):
            twins, stem = self._twins(path), without_extension(path) + "."
            for twin in [t for t in twins if t.startswith(stem)] + some_of(twins, 6 * effort):
                if len(pairs) < 8 * effort and _unnumbered(twin) != _unnumbered(path):
                    pairs.setdefault(_unnumbered(twin), (path, twin))
        return list(pairs.values())

    def _partners(self, path: str, others: Container[str] = ()) -> list[str]:
        """Its likeliest pictures, ``others`` aside. One that a word gives away needs no twin."""
        parts, n_words = set(re.split(r"[\W_]+", path)), len(self._words(path))

        def distance(twin: str) -> tuple[int, int]:
            return len(self._words(twin)), len(parts ^ set(re.split(r"[\W_]+", twin)))

        twins = sorted(
            (t for t in some_of(self._twins(path), 500) if t not in others), key=distance
        )
        if n_words and not (twins and distance(twins[0])[0] < n_words):
            plain = (p for p in self._sample if p not in others and len(self._words(p)) < n_words)
            return [*itertools.islice(plain, 1), *twins[:3]]
        return twins[:4]

    def _is_odd(self, path: str, twin: str) -> bool:
        """Whether the two belong apart, and ``path`` is the one that is no picture."""
        own, other = self._look(path), self._look(twin)
        words = self._words(path) - self._words(twin)
        is_label = any(word == ".npy" or _LABEL.match(word) for word in words)
        is_label = is_label or ("truth" in words and own.n_levels <= MAX_LABELS)
        if is_label and other.size and own.may_label(other):
            return True
        if not (own.channels and other.channels):
            return False
        extends_name = path.startswith(without_extension(twin) + "_")
        is_map = (words or extends_name) and own.may_map(other)
        if is_map or (own.is_numbered and not other.is_flat):
            return True
        # Scans are in the scanner's units, whatever type stores them, and grey may be saved as RGB.
        is_retyped = own.dtype != other.dtype and not (own.is_scan and own.n_levels > MAX_LABELS)
        are_alike = own.is_grey and other.is_grey and own.is_flat == other.is_flat and not words
        differ = is_retyped or (own.channels != other.channels and not are_alike)
        return (differ or _are_copies(path, twin)) and self._oddness(path) > self._oddness(twin)

    def _oddness(self, path: str) -> tuple[object, ...]:
        """The signs that a file is no picture, from the surest down."""
        look, extension = self._look(path), extension_of(path)
        n_labels, n_words = len(self._words(path, _LABEL) - {".npy"}), len(self._words(path))
        signs = look.n_levels <= MAX_LABELS, n_labels, -look.channels, n_words, look.is_flat
        return *signs, look.dtype.itemsize, extension not in ("jpg", "jpeg"), extension

    def _sort_of(self, path: str, twin: str) -> _Sort | None:
        """The files that one pattern tells from their twins, if nearly all of them are odd."""
        twin = next((each for each in self._partners(path) if self._is_odd(path, each)), twin)
        for pattern in _patterns(self._name(path), self._paths):
            matches = excluder([pattern])
            if matches(self._name(path)) and not matches(self._name(twin)):
                members = [each for each in self._paths if matches(self._name(each))]
                sort = _Sort(pattern, members, path, twin)
                if self._is_many(sort) and self._is_odd_throughout(sort):
                    return sort
        return None

    def _is_many(self, sort: _Sort) -> bool:
        """With a word and a twin, one is enough. With no word, a class may just be grey."""
        _, paths, path, twin = sort
        has_word, twins = bool(self._words(path) - self._words(twin)), self._twins(path)
        if has_word and (twin in twins or path in self._arrays):
            return True
        forms = {(self._look(each).dtype, extension_of(each)) for each in (path, twin)}
        is_flat = self._look(path).is_flat
        is_sibling = is_flat and _serial(path) == _serial(twin)  # A class would be named first.
        may_be_class = not (has_word or is_sibling) and len(forms) == 1 and len(twins) > 1
        fewest = 2 if is_flat else 3
        return len(paths) >= max(fewest, (0.4 if may_be_class else 0.05) * len(self._paths))

    def _is_odd_throughout(self, sort: _Sort) -> bool:
        """A flat file that no rule finds odd, as a coloured label map may be, is no objection."""
        probes, members, n_odd, n_pictures = some_of(sort.paths, 12), set(sort.paths), 0, 0
        for probe in probes:
            partners = self._partners(probe, members)
            if any(self._is_odd(probe, each) for each in partners):
                n_odd += 1
            elif not (partners and self._look(probe).is_flat):
                n_pictures += 1
            if n_pictures > len(probes) // (4 if _TELLING.search(sort.pattern.lower()) else 6):
                return False
        return 3 * n_odd >= len(probes)


def _serial(name: str) -> str:
    """Up to the last number that ends a word, or else the last number, or else the first word."""
    return re.findall(r".*\d(?![^\W_])|.*\d|[^\W_]*", without_extension(name))[0]


def _are_copies(path: str, twin: str) -> bool:
    return without_extension(path) == without_extension(twin) and is_named_as_image(path)


def _unnumbered(path: str) -> str:
    folder = folder_of(path)
    return folder + path[len(folder) :].translate(_DROP_DIGITS)


def _patterns(name: str, paths: list[str]) -> list[str]:
    """Values for ``exclude`` that match a file: by a folder, a word, an ending or the extension."""
    *folders, file = map(glob.escape, name.split("/"))
    stem, extension = UUID.sub("", without_extension(file)), file[len(without_extension(file)) :]
    patterns = list(folders)
    for before, word, after in re.findall(r"(?=(^|[\W\d_])([^\W\d_]+)(.))", stem + "."):
        after = "" if before and _TELLING.search(word.lower()) else after
        patterns.append(re.sub(r"\d", "[0-9]", f"{before and '*'}{before}{word}{after}*"))
    patterns += [f"*{ending}.*" for ending in re.findall(r"[-_][^\W_]+$", stem)]
    # Among 1.jpg and 1.png there may be pictures such as 2_colour.png.
    if any(p.endswith(extension) and not p.removesuffix(extension)[-1:].isdigit() for p in paths):
        patterns.append(f"*[0-9]{extension}")
    patterns += [f"*{extension}", *(f"{folder}/*{extension}" for folder in folders[:1])]
    return sorted(patterns, key=lambda pattern: not _TELLING.search(pattern.lower()))


def _mask_cure(pictures: Listing, odd: list[_Sort], look: LookAt) -> Cure | None:
    """It has a value only if that gives each picture one mask, of its size."""
    cure = None
    for pattern, paths, path, twin in odd:
        if not (look(path).is_flat or _are_copies(path, twin) or _LABEL.search(pattern.lower())):
            continue
        cure, source = Cure("mask"), common_folder(paths)
        if any(picture.startswith(source) for picture in pictures.paths):
            source = f"{pictures.root}**/{pattern}"
        if look(path).size == look(twin).size and look(path).n_levels > 1 and not is_url(source):
            with suppress(OSError, ValueError):
                masks = ImageFiles(source)
                pair_masks(pictures.paths, pictures, masks.paths, masks._listing)
                return Cure("mask", source)
    return cure


def _find_bands(listing: Listing, look: LookAt) -> list[str]:
    """The words in which the names of an image's grey files differ, if they are bands."""
    probes = {UUID.sub("", listing.name(path)): path for path in some_of(listing.paths, 12)}
    for spelling, n_comparisons in _SPELLINGS.items():
        matches = [found[-1] for stem in probes if (found := list(spelling.finditer(stem)))]
        first = look(probes[matches[0].string]) if 4 * len(matches) >= len(probes) else None
        if first is None or first.channels > 1:
            continue
        scenes = _scenes(listing, matches, spelling)
        if not scenes or (spelling is _T1_OR_T2 and not first.is_scan):  # They may be times.
            continue
        looks = {word: look(path) for word, path in scenes[0].items()}
        if len(bands := _stackable(looks)) < 2:
            continue
        is_named = sum(bool(_NAMED.fullmatch(band)) for band in bands) > 1
        if any(band in folder_of(matches[0].string) for band in bands):  # They may be classes.
            is_named = is_named and looks[bands[0]].shares_edges_with(looks[bands[1]])
        if is_named or ((first.is_scan or first.is_scene) and spelling is not _T1_OR_T2):
            return bands
        if len(scenes) * (len(bands) - 1) >= n_comparisons:
            dark, *_, bright = sorted(bands, key=lambda band: looks[band].values.mean())
            gaps = [look(scene[dark]).gap_to(look(scene[bright])) for scene in scenes]
            are_wells = spelling is _BAND_OR_WELL and _may_be_wells(looks, bands, gaps)
            if gaps.count(0) <= len(gaps) // 8 and not are_wells:
                return bands
    return []


def _may_be_wells(looks: dict[str, Look], bands: list[str], gaps: list[float]) -> bool:
    """In a few scenes, levels differ the same way by chance, though seldom by the same amount."""
    is_steady = len(gaps) > 4 or max(gaps) < min(gaps) * (1 + (len(gaps) - 1) / 10)
    have_one_size = len(bands) == len(looks)
    return have_one_size and not (is_steady or looks[bands[0]].shares_edges_with(looks[bands[1]]))


def _scenes(
    listing: Listing, matches: list[re.Match[str]], spelling: re.Pattern[str]
) -> list[dict[str, str]]:
    """For each match, the files whose names have another band in its place, by that band."""
    by_stem = {UUID.sub("", listing.name(path)): path for path in listing.paths}
    spelt = {word for stem in by_stem for word in spelling.findall(stem)}
    words = {"_0010", *spelt, *re.findall(r"[^\W_]+", " ".join(by_stem))}
    scenes = {}
    for match in matches:
        stem, scene = match.string, {}
        for word in words:
            twin = stem[: match.start()] + word + stem[match.end() :]
            path = by_stem.get(twin) or by_stem.get(stem.replace(match[0], word))
            if path and not _TELLING.search(word.lower()):
                scene[word] = path
        if len(scene) > 1:
            scenes[min(scene.values())] = scene
    counts = Counter(itertools.chain(*scenes.values()))
    if spelling is _NAMED:  # No list has every stain.
        spelt = set(counts)
    if any(re.fullmatch(r".\d+", word) for word in counts.keys() - spelt):
        return []  # There are other wells, later times or further frames.
    bands = sorted(word for word in spelt if counts[word] > 0.8 * len(scenes))
    whole = [scene for scene in scenes.values() if scene.keys() >= set(bands)]
    return [{band: scene[band] for band in bands} for scene in whole]


def _stackable(looks: dict[str, Look]) -> list[str]:
    """The most bands that are grey and of one size and type, in their usual order."""
    groups: dict[object, list[str]] = {}
    for band, look in looks.items():
        if look.channels == 1 or look.is_large:
            groups.setdefault((look.size, None if look.is_scan else look.dtype), []).append(band)

    def order(band: str) -> tuple[int, int]:
        place = [*_NAMED_BANDS.split("|"), band.lower()].index(band.lower())
        return place, int("0" + re.sub(r"\D", "", band))

    most: list[str] = max(groups.values(), key=len, default=[])
    return sorted(most, key=order)
