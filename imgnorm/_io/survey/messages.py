"""Saying what the survey has found, with cures that have been tried on the listing."""

import glob
import re
from collections import defaultdict

from imgnorm._core.messages import Cure, ForPython, Message
from imgnorm._io.image_files import ImageFiles
from imgnorm._io.names import common_folder, is_url
from imgnorm._io.pairing import Listing, pair_masks
from imgnorm._io.survey.band_files import BandFiles, bands_by_size
from imgnorm._io.survey.catalogue import hints_in
from imgnorm._io.survey.file_sets import OddSet
from imgnorm._io.survey.previews import Preview
from imgnorm._io.survey.rules import Evidence

_TO_IMAGE_FILES = ForPython(" to ImageFiles")
_MASK_WORDS = re.compile(r"mask|msk|matte")
_MAX_LISTED = 6  # A longer list of patterns would bury the message.


def about_bands(
    evidence: Evidence, band_files: BandFiles, unused: list[str], incomplete: list[str]
) -> Message:
    """Describe a file for each band, and say how to stack them.

    ``unused`` are the files of no stacked band, and ``incomplete`` those of images that lack one.
    """
    bands, scenes, _ = band_files
    first, second = (evidence.catalogue.path_of[scenes[0][band]] for band in bands[:2])
    parts: list[str | Cure] = [
        f"{first} and {second} look like bands of one image, but would be pooled as one channel.",
        _sizes_of_bands(evidence, band_files),
    ]
    if unused:
        example = evidence.catalogue.path_of[unused[0]]
        parts.append(f" Stacking leaves out {_count(unused, 'other file')}, such as {example}.")
    if len(incomplete) > _MAX_LISTED:
        example = evidence.catalogue.path_of[incomplete[0]]
        parts.append(f" Not every image has all of {', '.join(bands)}, such as that of {example}.")
        return Message(*parts, " Add the missing files, and then ", Cure("bands"), ".")
    parts += [" To stack the bands, ", Cure("bands", bands)]
    if any(evidence.preview(scenes[0][band]).n_channels == 3 for band in bands):
        parts += [" and, as they are grey saved as RGB, ", Cure("mode", "L")]
    return Message(*parts, _TO_IMAGE_FILES, ".")


def _sizes_of_bands(evidence: Evidence, band_files: BandFiles) -> str:
    """List the bands of each size and type, if there is more than one such group."""
    # Each size may have a folder of its own, and so scenes of its own.
    distinct_scenes = {frozenset(scene): scene for scene in band_files.all_scenes}
    bands_of_size: dict[str, list[str]] = defaultdict(list)
    for scene in list(distinct_scenes.values())[:_MAX_LISTED]:
        for preview, bands in bands_by_size(evidence, scene):
            bands_of_size[_size_of(preview)] += bands
    if len(bands_of_size) < 2:
        return ""
    groups = [
        f"{', '.join(dict.fromkeys(bands))} ({size})" for size, bands in bands_of_size.items()
    ]
    listed = "; ".join(groups)
    return f" Only bands of one size and type can be stacked, and there are: {listed}."


def _size_of(preview: Preview) -> str:
    """Describe a file's size and type, as in "60 x 60, uint16"."""
    if preview.is_too_large:
        return "very large"
    return f"{' x '.join(map(str, preview.size))}, {preview.dtype}"


def about_odd_sets(evidence: Evidence, odd_sets: list[OddSet], images: list[str]) -> Message:
    """Say what each set looks like, beside an example of the images that remain."""

    def example(name: str) -> str:
        return f"{evidence.catalogue.path_of[name]} ({evidence.preview(name)})"

    by_rule: dict[str, list[OddSet]] = {}
    for odd_set in odd_sets:
        by_rule.setdefault(odd_set.rule.several, []).append(odd_set)
    sentences = []
    for looks_like, sets in by_rule.items():
        names = [name for odd_set in sets for name in odd_set.names]
        first = example(sets[0].pairs[0].name)
        if len(names) == 1:
            sentences.append(f"The file {first} looks like {sets[0].rule.one}.")
        else:
            sentences.append(f"{len(names):,} files look like {looks_like}, such as {first}.")
    image = odd_sets[0].pairs[0].reference_name
    if image not in images:
        image = images[0]
    n_images = _count(images, "image")
    sentences.append(f"The rest of the folder is {n_images}, such as {example(image)}.")
    return Message(" ".join(sentences))


def exclude_cure(earlier: list[str], odd_sets: list[OddSet], incomplete: list[str]) -> Message:
    """Give one value for ``exclude`` that keeps the caller's ``earlier`` patterns."""
    patterns = [odd_set.pattern for odd_set in odd_sets]
    purpose = " To use only the images, "
    if 0 < len(incomplete) <= _MAX_LISTED:
        patterns += map(glob.escape, incomplete)
        purpose = " To use only the images that have every band, "
    if not patterns:
        return Message()
    patterns = earlier + patterns
    cure = Cure("exclude", patterns if len(patterns) > 1 else patterns[0])
    return Message(purpose, cure, _TO_IMAGE_FILES, ".")


def pooling_cure(odd_sets: list[OddSet]) -> Message:
    """Say how to pool the files, if they may all be grey images of another class."""
    if not all(odd_set.rule.may_be_class for odd_set in odd_sets):
        return Message()
    purpose = " If they are images of another class, and you want to pool them, instead "
    return Message(purpose, Cure("mode", "RGB"), _TO_IMAGE_FILES, ".")


def mask_cure(evidence: Evidence, odd_sets: list[OddSet], images: list[str]) -> Message:
    """Offer ``mask``, if just one set holds masks, and it has one for each image."""
    masks = [odd_set for odd_set in odd_sets if _holds_masks(odd_set, len(odd_sets))]
    if len(masks) != 1 or is_url(evidence.catalogue.root):
        return Message()
    catalogue = evidence.catalogue
    image_paths = [catalogue.path_of[name] for name in images]
    mask_paths = [catalogue.path_of[name] for name in masks[0].names]
    source = common_folder(mask_paths)
    if any(path.startswith(source) for path in image_paths):
        source = f"{catalogue.root}**/{masks[0].pattern}"
    try:
        found = ImageFiles(source)
        listing = Listing(image_paths, catalogue.root)
        paired = pair_masks(image_paths, listing, found.paths, found._listing)
    except (OSError, ValueError):
        return Message()
    if not set(paired) <= set(mask_paths):
        return Message()  # The folder or the glob holds other files too.
    return Message(
        " To measure only the pixels that the masks mark, also ", Cure("mask", source), "."
    )


def _holds_masks(odd_set: OddSet, n_odd_sets: int) -> bool:
    """Tell whether a set can serve as ``mask``, unlike labels of vessels or maps of depth.

    Its files need their images' size. They must be named as masks, or else be black and white,
    have no other telling word, and be the only set that is not images.
    """
    pairs = odd_set.pairs
    if any(pair.file.size != pair.reference.size for pair in pairs):
        return False
    if all(pair.file.n_levels == 1 for pair in pairs):
        return False  # They would select nothing.
    if _MASK_WORDS.search(odd_set.pattern.lower()):
        return all(pair.file.is_flat for pair in pairs)
    is_unnamed = not any(hints_in(pair.name) for pair in pairs)
    return n_odd_sets == 1 and is_unnamed and all(pair.file.is_two_level for pair in pairs)


def _count(items: list[str], noun: str) -> str:
    """Return a phrase such as "1 image" or "1,200 images"."""
    return f"{len(items):,} {noun}" + ("" if len(items) == 1 else "s")
