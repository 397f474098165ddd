"""The table of rules that tell a set of files from the images beside it.

A rule compares one file of a set with one file from outside it. ``file_sets.py`` asks the rules
about several files of each set, and the set is no set of images if nearly all of them meet a rule.

To add a rule, write a function of a ``Pair``, add a row to ``RULES``, and add to
``tests/io/test_survey.py`` both a tree that it stops and a sound tree that looks like it.
"""

import re
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from imgnorm._io.names import extension_of, without_extension
from imgnorm._io.survey.catalogue import INFRARED_WORDS, LABEL_WORDS, Catalogue, hints_in
from imgnorm._io.survey.previews import MAX_LABELS, Preview

# Beside files with these words, a plainer file is the clean copy of a document or a drawing.
_DEGRADED_WORDS = re.compile(r"nois[ey]|dirty|blur|degraded")
# Beside "thumb", these name a gesture.
_GESTURE_WORDS = re.compile(r"thumbs?.?(up|down)")
# With a smaller share of the files of one number, grey files are taken for one class of several.
_MIN_GREY_SHARE = 0.4
# A handful of files is enough to estimate that share.
_N_COUNTED = 6
# Two drawings of one kind have about the same share of black and white pixels. A mask has more.
_MIN_GAP_IN_EXTREMES = 0.25
# Labels of a drawing have at most a quarter of the drawing's own levels.
_MIN_RATIO_OF_LEVELS = 4
# File managers and microscopes make their thumbnails no wider than this.
_MAX_THUMBNAIL_WIDTH = 256


class Evidence(NamedTuple):
    """All that a rule may consult."""

    catalogue: Catalogue
    preview: Callable[[str], Preview]  # Takes a name, and decodes each file only once.
    has_mode: bool  # Whether the caller has asked for grey and colour to be made alike.


class Pair:
    """A file of the set in question, and a *reference* from outside the set to compare it with."""

    def __init__(
        self, evidence: Evidence, name: str, reference_name: str, *, are_counterparts: bool
    ) -> None:
        self.evidence = evidence
        self.name = name
        self.reference_name = reference_name
        self.are_counterparts = are_counterparts
        self.file = evidence.preview(name)
        self.reference = evidence.preview(reference_name)
        self.are_decoded = bool(self.file.n_channels and self.reference.n_channels)

    @cached_property
    def hints(self) -> frozenset[str]:
        """The words such as ``mask`` that the file's name has, and the reference's lacks."""
        return hints_in(self.name) - hints_in(self.reference_name)

    @property
    def extends_name(self) -> bool:
        """Whether the file is named as the reference is, in the same folder, with a suffix."""
        stem = without_extension(self.reference_name)
        return self.name.startswith((stem + "_", stem + "-"))

    @property
    def differ_in_extension_only(self) -> bool:
        return without_extension(self.name) == without_extension(self.reference_name)

    @property
    def lacks_colour(self) -> bool:
        """Whether the file is grey, and the reference has colour that is not just noise."""
        return self.file.is_grey and self.reference.is_colour and not self.is_clean_copy

    @property
    def is_clean_copy(self) -> bool:
        """Whether the reference is named as a degraded copy, and the file is not."""
        if _DEGRADED_WORDS.search(self.name.lower()):
            return False
        return bool(_DEGRADED_WORDS.search(self.reference_name.lower()))

    @property
    def is_the_odd_one(self) -> bool:
        """Whether the file is less like an image than the reference is."""
        return _oddness(self.name, self.file) > _oddness(self.reference_name, self.reference)


def _oddness(name: str, preview: Preview) -> tuple[object, ...]:
    """Return the signs that a file is no image, the surest first, for comparing two files."""
    extension = extension_of(name)
    return (
        preview.n_levels <= MAX_LABELS,
        len(set(LABEL_WORDS.findall(name.lower()))),
        -preview.n_channels,
        len(hints_in(name)),
        preview.is_flat,
        preview.dtype.itemsize,
        extension not in ("jpg", "jpeg"),  # Cameras write JPEG, and label tools avoid it.
        extension,  # This only breaks a tie.
    )


def _could_be_labels(file: Preview, image: Preview) -> bool:
    """Tell whether a file is plain enough, beside an image, to be its mask."""
    if image.n_levels == 2 < file.n_levels:
        return False  # It is the other way round.
    if file.is_too_large or (file.is_grey and image.is_colour):
        return True
    if not file.is_flat:
        return False
    # Digits and sketches are flat too. Their labels would have far fewer levels than they do.
    are_both_soft = file.n_levels > MAX_LABELS and image.is_grey
    gap_in_extremes = abs(file.extreme_share - image.extreme_share)
    are_both_drawings = image.is_flat or (are_both_soft and gap_in_extremes < _MIN_GAP_IN_EXTREMES)
    have_similar_levels = 1 < image.n_levels < _MIN_RATIO_OF_LEVELS * file.n_levels
    return not (are_both_drawings and have_similar_levels)


def _is_named_mask(pair: Pair) -> bool:
    """Find a plain file with a word such as ``mask``. The word alone may be a class's name."""
    has_word = any(LABEL_WORDS.match(word) for word in pair.hints)
    is_ground_truth = "truth" in pair.hints and pair.file.n_levels <= MAX_LABELS
    if not (has_word or is_ground_truth) or not pair.reference.size:
        return False
    return _could_be_labels(pair.file, pair.reference)


def _is_class_numbers(pair: Pair) -> bool:
    """Find regions of a few small integers beside an ordinary image, whatever the names say."""
    return pair.are_decoded and pair.file.holds_class_numbers and not pair.reference.is_flat


def _is_two_level(pair: Pair) -> bool:
    """Find a black and white file with the number of an ordinary image, whatever the names say."""
    if not (pair.are_counterparts and pair.are_decoded and pair.file.is_two_level):
        return False
    if pair.is_clean_copy:
        return False
    return not pair.reference.is_two_level and _could_be_labels(pair.file, pair.reference)


def _is_depth(pair: Pair) -> bool:
    """Find a file that is named as depth. It may be grey, or painted with any colour map."""
    return pair.are_counterparts and bool(pair.hints & {"depth", "dispar"})


def _is_normal_map(pair: Pair) -> bool:
    """Find surface normals. "Normal" is also a common class, so the word is not enough."""
    if "normal" not in pair.hints or pair.file.is_grey:  # A direction takes three channels.
        return False
    return pair.extends_name or pair.file.holds_unit_vectors


def _is_infrared(pair: Pair) -> bool:
    """Find a grey file that is named as infrared, beside a colour one."""
    return any(INFRARED_WORDS.match(word) for word in pair.hints) and pair.lacks_colour


def _is_thumbnail(pair: Pair) -> bool:
    """Find a file that is named as a thumbnail, is small, and is far smaller than the images."""
    if "thumb" not in pair.hints or _GESTURE_WORDS.search(pair.name.lower()):
        return False
    if not pair.are_decoded:
        return False
    width = pair.file.size[-1]
    return width <= _MAX_THUMBNAIL_WIDTH and 2 * width <= pair.reference.size[-1]


def _is_derived_map(pair: Pair) -> bool:
    """Find a grey or painted file whose name derives it from a colour image, as ``1_gt`` does."""
    if not (pair.hints or pair.extends_name) or not pair.reference.is_colour:
        return False
    is_painted = pair.file.n_levels <= MAX_LABELS and not pair.reference.is_flat
    if not (is_painted or pair.lacks_colour):
        return False
    # The clean copy of a noisy drawing is plainer too, but it is just as bright.
    return bool(pair.file.darker_by(pair.reference) or pair.reference.darker_by(pair.file))


def _is_array(pair: Pair) -> bool:
    """Find a ``.npy`` file that caches a picture, or that holds labels or other numbers."""
    if extension_of(pair.name) != "npy" or extension_of(pair.reference_name) == "npy":
        return False
    if pair.reference.is_two_level and not pair.file.is_flat:
        return False  # The arrays are the images, and the pictures are their masks.
    if pair.differ_in_extension_only:
        return True
    if not pair.file.n_channels:
        return pair.are_counterparts
    return pair.file.dtype != pair.reference.dtype or _could_be_labels(pair.file, pair.reference)


def _is_volume(pair: Pair) -> bool:
    """Find a volume among flat images, such as a series that was also converted to NIfTI."""
    return pair.are_decoded and pair.file.is_volume and not pair.reference.is_volume


def _is_picture_among_volumes(pair: Pair) -> bool:
    """Find a flat image among volumes, such as a screenshot of a scan."""
    return pair.are_decoded and pair.reference.is_volume and not pair.file.is_volume


def _is_copy(pair: Pair) -> bool:
    """Find the less image-like of two files whose names differ only in their extensions."""
    return pair.differ_in_extension_only and pair.are_decoded and pair.is_the_odd_one


def _is_other_type(pair: Pair) -> bool:
    """Find a file whose type or number of bands differs from its counterpart's."""
    if not (pair.are_counterparts or pair.hints) or not pair.are_decoded:
        return False
    # Scans are in the scanner's units, whatever type stores them.
    is_scan = pair.file.is_scan and pair.file.n_levels > MAX_LABELS
    differ_in_type = pair.file.dtype != pair.reference.dtype and not is_scan
    # Grey beside RGB is common in sound data, and has rules of its own.
    counts = {pair.file.n_channels, pair.reference.n_channels}
    differ_in_bands = len(counts) == 2 and (counts != {1, 3} or bool(pair.hints))
    return (differ_in_type or differ_in_bands) and pair.is_the_odd_one


def _is_grey_view(pair: Pair) -> bool:
    """Find a grey file that has the edges of its colour counterpart, and so shows its scene."""
    if not (pair.are_counterparts and pair.lacks_colour):
        return False
    return pair.file.shares_edges_with(pair.reference)


def _is_grey_beside_colour(pair: Pair) -> bool:
    """Find a grey file where about half of the files with its number are grey.

    It may as well belong to a grey class, so a caller who has chosen a ``mode`` is believed.
    """
    catalogue, preview, has_mode = pair.evidence
    if has_mode or not (pair.are_counterparts and pair.lacks_colour):
        return False
    others = [preview(name) for name in catalogue.counterparts(pair.name)[:_N_COUNTED]]
    # Masks are flat, and are left out of the count.
    n_grey = 1 + sum(other.is_grey and not other.is_flat for other in others)
    n_colour = sum(other.is_colour for other in others)
    return n_grey >= _MIN_GREY_SHARE * (n_grey + n_colour)


class Rule(NamedTuple):
    """One way in which a set of files can differ from the images beside it."""

    several: str  # Completes "8 files look like ...".
    one: str  # Completes "The file looks like ...".
    applies_to: Callable[[Pair], bool]
    # The sign is a format, so one file is enough, as long as most files are in other formats.
    is_about_format: bool = False
    may_be_class: bool = False  # The message then also says how to pool the files.


# A pair is described by the first rule that applies to it, so the most specific come first.
RULES = (
    Rule("masks", "a mask", _is_named_mask),
    Rule("depth maps", "a depth map", _is_depth),
    Rule("normal maps", "a normal map", _is_normal_map),
    Rule("infrared images", "an infrared image", _is_infrared),
    Rule("thumbnails", "a thumbnail", _is_thumbnail),
    Rule("maps of class numbers", "a map of class numbers", _is_class_numbers),
    Rule("black and white masks", "a black and white mask", _is_two_level),
    Rule("saved arrays", "a saved array", _is_array, is_about_format=True),
    Rule(
        "volumes among flat images", "a volume among flat images", _is_volume, is_about_format=True
    ),
    Rule(
        "flat images among volumes",
        "a flat image among volumes",
        _is_picture_among_volumes,
        is_about_format=True,
    ),
    Rule("maps made from the images", "a map made from an image", _is_derived_map),
    Rule("copies or maps of the images, in another format", "a copy in another format", _is_copy),
    Rule("data of another type than the images", "data of another type", _is_other_type),
    Rule("grey views of the colour images", "a grey view of a colour image", _is_grey_view),
    Rule(
        "grey counterparts of the colour images",
        "a grey counterpart of a colour image",
        _is_grey_beside_colour,
        may_be_class=True,
    ),
)
