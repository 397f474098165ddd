"""Finding images that have a file for each band, stain or sequence.

A *scene* is the files whose names differ only in one word, such as ``B04``, by that word. Wells,
frames and classes are often named just as bands are, so most spellings need proof from the pixels.
"""

import math
import re
from collections import Counter, defaultdict
from typing import NamedTuple

from imgnorm._io.bands import FILE_ID
from imgnorm._io.names import without_extension
from imgnorm._io.survey.catalogue import evenly_spread, hints_in
from imgnorm._io.survey.previews import Preview
from imgnorm._io.survey.rules import Evidence

Scene = dict[str, str]

_N_PROBES = 12  # The files whose scenes are looked at.
# Masks and previews may outnumber the bands, but seldom by more than three to one.
_MIN_SHARE_OF_FILES = 0.25
# A few scenes may lack a file. A band that more of them lack is not offered for stacking.
_MIN_SHARE_OF_SCENES = 0.8

# In the order in which they are usually stacked.
_BAND_NAMES = [
    *("red", "green", "blue", "yellow", "rededge", "nir", "swir", "swir1", "swir2"),
    *("vv", "vh", "hh", "hv"),
    *("flair", "t1ce", "t1c", "t1n", "t1w", "t2w", "t2f", "adc", "dwi"),
    *("dapi", "hoechst", "dna", "gfp", "fitc", "yfp", "rfp", "tritc", "mcherry", "cy3", "cy5"),
    *("actin", "tubulin", "mito", "nuclei"),
]


class Spelling(NamedTuple):
    """One way to write a band in a file's name."""

    regex: re.Pattern[str]
    # How many comparisons of brightness must agree. The more else it could mean, the more.
    n_comparisons: int
    needs_overlap: bool = False  # Whether the files must also be bright in the same places.


_NAMED = Spelling(re.compile(rf"(?i)(?<![a-z])(?:{'|'.join(_BAND_NAMES)})(?![a-z0-9])"), 2)
# B04 is a satellite's band, unless "well" precedes it, or a site or a field follows it.
_BAND_OR_WELL = Spelling(
    re.compile(r"(?i)(?<![a-z0-9])(?<!well.)b\d\d?a?(?![a-z0-9]|.[sf]\d)"), n_comparisons=2
)
_T1_OR_T2 = Spelling(re.compile(r"(?i)(?<![a-z0-9])t[12](?![a-z0-9])"), n_comparisons=1)
# Screening microscopes write the well and the site before the band, which leaves no doubt.
_OF_A_SCREEN = Spelling(
    re.compile(
        r"(?:(?<=[A-P]\d\d_)|(?<=\d_s\d_)|(?<=\d_s\d\d_))w\d(?!\d)"  # MetaXpress: B02_s1_w1
        r"|(?<=f\d\dp\d\d-)ch\d+"  # Harmony: r01c01f01p01-ch1
        r"|(?<=[A-P]\d\df\d\d)d\d$"  # Cellomics: D03f00d0
        r"|(?:(?<=\dZ\d\d)|(?<=\dZ\d\d\d))C\d\d$"  # Yokogawa: L01A01Z01C01
    ),
    n_comparisons=0,
)
SPELLINGS = (
    _OF_A_SCREEN,
    _NAMED,
    # ch2, band_4, or w1 for a wavelength.
    Spelling(re.compile(r"(?i)(?<![a-z])(?:ch|channel ?|band|wave|w)[_-]?\d{1,3}(?!\d)"), 1),
    _BAND_OR_WELL,
    # Some microscopes end a name in d0 or c1, and ImageJ starts it with C1-.
    Spelling(re.compile(r"(?i)(?<=\d)[cd]\d\d?$|(?<=[_-])c\d\d?$|(?<![^/])c\d(?=-[^/]*$)"), 3),
    # nnU-Net puts _0000 after the number of the case, and a video's frames look the same.
    Spelling(re.compile(r"(?<=\d)_000\d$"), 12),
    _T1_OR_T2,
    # An initial, such as R for red or D for DAPI. L is left out, as L and R are two sides.
    Spelling(re.compile(r"(?<=[_-])[A-KM-Z]$"), 2, needs_overlap=True),
)


class BandFiles(NamedTuple):
    """The bands that a listing has a file for."""

    bands: list[str]  # Those that can be stacked, in their usual order.
    scenes: list[Scene]  # A few scenes, with all their bands. Each has all of ``bands``.
    all_scenes: list[Scene]  # Also those that lack some, as in a folder of another resolution.


def find_band_files(evidence: Evidence, names: list[str]) -> BandFiles | None:
    """Return the bands among some files, or None if each file is a whole image."""
    probes = evenly_spread(names, _N_PROBES)
    stems = [_stem_of(name) for name in probes]
    for spelling in SPELLINGS:
        matches = [_last_match(spelling.regex, stem) for stem in stems]
        found = {name: match for name, match in zip(probes, matches, strict=True) if match}
        if not found or len(found) < _MIN_SHARE_OF_FILES * len(probes):
            continue
        first = evidence.preview(next(iter(found)))
        if first.n_channels > 1 and not first.is_grey:
            continue
        if spelling is _T1_OR_T2 and not first.is_scan:
            continue  # Outside MRI they are two times.
        scenes = _scenes(names, list(found.values()), spelling)
        band_files = _choose_bands_to_stack(evidence, scenes)
        if band_files is not None and _are_bands(evidence, band_files, spelling):
            return band_files
    return None


def _stem_of(name: str) -> str:
    """Remove a name's extension, and any ID that a microscope has given to that one file."""
    return without_extension(FILE_ID.sub("", name))


def _last_match(regex: re.Pattern[str], text: str) -> re.Match[str] | None:
    matches = list(regex.finditer(text))
    return matches[-1] if matches else None


def _scenes(names: list[str], matches: list[re.Match[str]], spelling: Spelling) -> list[Scene]:
    """Return the scene of each stem in which a band was matched, if it has several files."""
    plain_names = names
    if any(map(FILE_ID.search, evenly_spread(names, _N_PROBES))):
        plain_names = FILE_ID.sub("", "\0".join(names)).split("\0")
    name_of = dict(zip(plain_names, names, strict=True))

    scenes = {}
    for match in matches:
        stem = match.string
        # The band may be written once, or also in the folder, as in "red/red_1".
        scene = _differing_in_one_word(name_of, [stem[: match.start()], stem[match.end() :]])
        if len(scene) < 2 and stem.count(match[0]) > 1:
            scene = _differing_in_one_word(name_of, stem.split(match[0]))
        if len(scene) > 1:
            scenes[min(scene.values())] = scene

    # No list has every stain, so beside a named band any other word is one too.
    if spelling is _NAMED:
        return list(scenes.values())
    bands_only = []
    for scene in scenes.values():
        bands = {word: name for word, name in scene.items() if _spells(spelling, word, name)}
        if any(re.fullmatch(r".\d+", word) for word in scene.keys() - bands.keys()):
            return []  # B02 is beside A02, or t2 beside t3, so they are wells, times or frames.
        bands_only.append(bands)
    return bands_only


def _spells(spelling: Spelling, word: str, name: str) -> bool:
    """Tell whether a word, where it stands in a name, is a band in this spelling."""
    return word in spelling.regex.findall(_stem_of(name))


def _differing_in_one_word(name_of: dict[str, str], pieces: list[str]) -> Scene:
    """Return the files whose stems are ``word.join(pieces)`` for some word, by that word."""
    # Compiling a regex takes longer than a look at the start and the end of every name.
    start = pieces[0]
    end = pieces[-1] + "."
    candidates = [each for each in name_of if each.startswith(start) and end in each]
    if len(candidates) < 2:
        return {}

    word = r"(_?[^\W_]+|[^\W\d_]+[ _-]\d+)"  # Such as "red", "_0001" or "Channel 1".
    rest = r"\1".join(f"(?:{re.escape(piece)})" for piece in pieces[1:])
    extensions = r"(?:\.[A-Za-z]\w*)+"
    regex = re.compile(re.escape(start) + word + rest + extensions)
    scene = {}
    for plain_name in candidates:
        match = regex.fullmatch(plain_name)
        if match and not hints_in(match[1]):
            scene[match[1]] = name_of[plain_name]
    return scene


def bands_by_size(evidence: Evidence, scene: Scene) -> list[tuple[Preview, list[str]]]:
    """Group a scene's grey files by size and type, the largest first, each with a preview."""
    groups = defaultdict(list)
    for band in sorted(scene, key=_usual_place):
        preview = evidence.preview(scene[band])
        if preview.is_grey or preview.is_too_large:
            # Scans are in the scanner's units, whatever type stores them.
            groups[preview.size, None if preview.is_scan else preview.dtype].append(band)
    described = [(evidence.preview(scene[bands[0]]), bands) for bands in groups.values()]
    return sorted(described, key=lambda group: (-math.prod(group[0].size), -len(group[1])))


def _usual_place(band: str) -> tuple[int, int, str]:
    """Return a key that sorts named bands as they are usually stacked, and others by number."""
    is_named = band.lower() in _BAND_NAMES
    place = _BAND_NAMES.index(band.lower()) if is_named else len(_BAND_NAMES)
    return place, int(re.sub(r"\D", "", band) or 0), band


def _choose_bands_to_stack(evidence: Evidence, scenes: list[Scene]) -> BandFiles | None:
    """Choose the bands of the finest resolution that nearly all the scenes have."""
    usual = _usual_bands(scenes)
    if scenes and len(usual) < 2:
        # Sentinel-2 has a folder for each resolution, with other bands in each. The files of one
        # folder have one size, so the first of them tells its resolution.
        first_files = [min(scene.values()) for scene in scenes]
        areas = [math.prod(evidence.preview(name).size) for name in first_files]
        finest = [scene for scene, area in zip(scenes, areas, strict=True) if area == max(areas)]
        usual = _usual_bands(finest)
    whole = [scene for scene in scenes if usual <= scene.keys()]
    if len(usual) < 2 or not whole:
        return None
    # Only bands of one size can be stacked. The largest size comes first.
    file_of_band = {band: whole[0][band] for band in usual}
    for _, bands in bands_by_size(evidence, file_of_band):
        if len(bands) > 1:
            return BandFiles(bands, whole, scenes)
    return None


def _usual_bands(scenes: list[Scene]) -> set[str]:
    """Return the bands that nearly all the scenes have."""
    counts = Counter(band for scene in scenes for band in scene)
    return {band for band, count in counts.items() if count > _MIN_SHARE_OF_SCENES * len(scenes)}


def _are_bands(evidence: Evidence, band_files: BandFiles, spelling: Spelling) -> bool:
    """Tell bands from wells, frames or classes that are named as bands are."""
    if spelling is _OF_A_SCREEN:
        return True
    bands, scenes, _ = band_files
    previews = {band: evidence.preview(scenes[0][band]) for band in bands}
    first = previews[bands[0]]
    others = [previews[band] for band in bands[1:]]
    show_one_scene = any(map(first.shares_edges_with, others))
    if spelling.needs_overlap and not any(map(first.overlaps_with, others)):
        return False

    if sum(band.lower() in _BAND_NAMES for band in bands) > 1:
        # Folders such as "actin" and "dna" may be classes.
        are_folders = any(band in scenes[0][band].rpartition("/")[0] for band in bands)
        if show_one_scene or not are_folders:
            return True
    if (first.is_scan or first.is_satellite_scene) and spelling is not _T1_OR_T2:
        return True
    if len(scenes) * (len(bands) - 1) < spelling.n_comparisons:
        return False

    # A band that is darker than another is so in every scene. With wells it varies.
    by_brightness = sorted(bands, key=lambda band: previews[band].brightness.mean())
    gaps = []
    for scene in scenes:
        dark = evidence.preview(scene[by_brightness[0]])
        bright = evidence.preview(scene[by_brightness[-1]])
        gaps.append(dark.darker_by(bright))
        if gaps.count(0) > len(scenes) // 8:  # One scene in eight may be blank or unusual.
            return False
    have_one_size = len(bands) == len(scenes[0])
    if spelling is _BAND_OR_WELL and have_one_size:
        return show_one_scene or _are_beyond_chance(gaps)
    return True


def _are_beyond_chance(gaps: list[float]) -> bool:
    """Tell whether gaps in brightness, all in one direction, are too regular to be chance.

    Up to four may well agree in direction, but seldom to within a tenth for each further one.
    """
    tolerance = (len(gaps) - 1) / 10
    return len(gaps) > 4 or max(gaps) < min(gaps) * (1 + tolerance)
