"""What the names in a listing say, before any file is opened.

A *template* is a name with every digit of the file's own name replaced by 0, such as
``masks/img_000.png``. Most listings have few templates, however many files they have.

A *pattern* is a value for ``exclude``. It stands for the set of files that it matches, so a set
that turns out to hold no images comes with its own cure.

A file's *counterparts* are the files that have the same serial number, as an image and its mask do.
"""

import glob
import os
import re
import string
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TypeVar

from imgnorm._io.names import is_url, without_extension
from imgnorm._io.pairing import UUID, Listing
from imgnorm._io.roles import image_extension

Item = TypeVar("Item")
ByTemplate = Mapping[str, Sequence[str]]  # The names of the files that have each template.


def _words(anywhere: str, alone: str) -> re.Pattern[str]:
    """Compile a search for stems that count inside any word, and for short words that do not."""
    return re.compile(rf"{anywhere}|(?<![a-z])(?:{alone})(?=s?(?![a-z]))")


LABEL_WORDS = _words(
    "mask|label|lbl|annot|trimap|matte|segm|manual|contour|semantic|instance|panoptic|predict"
    "|gtfine|parsing|(?:seg|pred|msk)(?=s?(?![a-z]))",
    "ann|anno",
)
INFRARED_WORDS = _words("infrared|thermal", "ir|lwir")
# These often name images too: "gt" may be a clean photograph, and "normal" a healthy patient.
_AMBIGUOUS_WORDS = _words(
    "depth(?!.?of.?field)|dispar|truth|thumb",
    "gt|disp|flow|normal|alpha|edge|map|target|output|result|preview",
)
HINT_WORDS = re.compile(
    "|".join(words.pattern for words in (LABEL_WORDS, INFRARED_WORDS, _AMBIGUOUS_WORDS))
)

_DIGITS_TO_ZERO = str.maketrans(string.digits, "0" * 10)
_ALL_BUT_DIGITS_TO_SPACE = str.maketrans(
    dict.fromkeys(string.ascii_letters + string.punctuation, " ")
)
_HASH = re.compile(r"(?=[a-f]*\d)[\da-f]{12,}")
# A run of letters, with the character before it, if there is one, and the character after it.
_WORD_IN_CONTEXT = re.compile(r"(?=(^|[\W\d_])([^\W\d_]+)(.))")
_GOLDEN_RATIO = 0.6180339887
# A folder with more files than this is a class or a split, and not one case.
_MAX_FILES_OF_A_CASE = 8
# Each of a thousand classes may have a file of one number, and a few of them are enough.
_MAX_COUNTERPARTS = 24


def evenly_spread(items: Sequence[Item], n: int) -> list[Item]:
    """Return at most ``n`` items from all over a sequence, starting with its first.

    Steps of the golden ratio fall in with no period, such as that of image, mask, image, mask.
    """
    if len(items) <= n:
        return list(items)
    indices = (int(step * _GOLDEN_RATIO % 1 * len(items)) for step in range(n))
    return [items[index] for index in dict.fromkeys(indices)]


@lru_cache(maxsize=1024)
def hints_in(name: str) -> frozenset[str]:
    """Return the words in a name that may mean that the file is no image, such as ``mask``."""
    return frozenset(HINT_WORDS.findall(name.lower()))


class Catalogue:
    """The files of a listing, by their names from its root on.

    A listing may have millions of names, so they are converted in bulk where that is possible.
    """

    def __init__(self, listing: Listing) -> None:
        self.root = listing.root
        if is_url(self.root):
            names = [listing.within(path) for path in listing.paths]
        else:
            names = [path.removeprefix(self.root).replace(os.sep, "/") for path in listing.paths]
        self.path_of = dict(zip(names, listing.paths, strict=True))
        self.names = list(self.path_of)

        self._file_names = [name[name.rfind("/") + 1 :] for name in self.names]
        self.by_template = _group_by_template(self.names, self._file_names)

    def counterparts(self, name: str) -> list[str]:
        """Return some of the other files that have the same serial number.

        One of two counterparts may have a further number, as in ``r_7`` and ``r_7_depth_0001``.
        """
        file_name = name.rpartition("/")[2]
        unique_id = _lone_hash_in(without_extension(file_name))
        if unique_id is not None:
            # One search is much quicker than making the index, for names as long as these.
            sharing = [
                other
                for other, other_file_name in zip(self.names, self._file_names, strict=True)
                if unique_id in other_file_name and other != name
            ]
            return evenly_spread(sharing, _MAX_COUNTERPARTS)

        serial = _serials([file_name])[0]
        found = self._with_serial(serial, serial + "\uffff")
        shorter = serial.rstrip().rpartition(" ")[0]
        if shorter:
            found += self._with_serial(shorter + " ", shorter + " \0")
        if not re.search(r"\d", without_extension(file_name)):
            found += self._files_of_case(name)
        return [other for other in dict.fromkeys(found) if other != name]

    def _with_serial(self, start: str, stop: str) -> list[str]:
        """Return some of the files whose serial numbers sort from ``start`` to before ``stop``."""
        serials, order = self._serial_index
        first = bisect_left(order, start, key=serials.__getitem__)
        last = bisect_left(order, stop, key=serials.__getitem__)
        places = evenly_spread(range(first, last), _MAX_COUNTERPARTS)
        return [self.names[order[place]] for place in places]

    @cached_property
    def _serial_index(self) -> tuple[list[str], list[int]]:
        """The serial number of each file, and the indices that sort them."""
        serials = _serials(self._file_names)
        return serials, sorted(range(len(serials)), key=serials.__getitem__)

    def _files_of_case(self, name: str) -> list[str]:
        """Return the files in the same folder, if that is a small one such as ``case12``."""
        folder = name.rpartition("/")[0]
        if not re.search(r"\d", folder):
            return []
        start = bisect_left(self._sorted_names, folder + "/")
        following = self._sorted_names[start : start + _MAX_FILES_OF_A_CASE + 1]
        files = [other for other in following if other.startswith(folder + "/")]
        return files if len(files) <= _MAX_FILES_OF_A_CASE else []

    @cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self.names)


def _group_by_template(names: list[str], file_names: list[str]) -> ByTemplate:
    """Return the names that have each template. ``file_names`` are the last parts of the names."""
    zeroed = "\0".join(file_names).translate(_DIGITS_TO_ZERO).split("\0")
    templates = [name[: -len(ending)] + ending for name, ending in zip(names, zeroed, strict=True)]

    # Hashes give each file a template of its own. So many lists would keep the garbage collector
    # busy for a third of the survey, whereas it soon stops tracking a tuple of strings.
    one_each = dict(zip(templates, zip(names), strict=True))
    if len(one_each) == len(names):
        return one_each

    groups = defaultdict(list)
    for template, name in zip(templates, names, strict=True):
        groups[template].append(name)
    return groups


def _lone_hash_in(stem: str) -> str | None:
    """Return the UUID or the hash in a name, if the name has no other number."""
    match = UUID.search(stem) or _HASH.search(stem)
    if match is None or match[0].isdigit():
        return None
    rest = stem.replace(match[0], "")
    return None if re.search(r"\d", rest) else match[0]


def _serials(file_names: list[str]) -> list[str]:
    """Return the numbers in each name, or else its first word, with a space on both sides of each.

    So ``r_7_depth_0001.png`` gives ``" 7 0001 "``, which starts with the ``" 7 "`` of ``r_7.png``.
    """
    stems = [name.rpartition(".")[0] or name for name in file_names]
    # All the names are worked on as one text, which is several times as fast.
    text = " " + " \0 ".join(stems).translate(_ALL_BUT_DIGITS_TO_SPACE) + " "
    while "  " in text:
        text = text.replace("  ", " ")
    serials = text.split("\0")
    for index, serial in enumerate(serials):
        if serial == " ":
            first_word = stems[index].replace(".", "_").partition("_")[0]
            serials[index] = f" {first_word} "
    return serials


def template_of(name: str) -> str:
    """Return the name with every digit after its last slash replaced by 0."""
    folder, slash, file_name = name.rpartition("/")
    return folder + slash + file_name.translate(_DIGITS_TO_ZERO)


def patterns_matching(template: str) -> list[str]:
    """Return values for ``exclude`` that match a template's files, the plainest first."""
    *folders, file_name = template.split("/")
    patterns: list[str] = []
    for folder in folders:
        patterns += _folder_patterns(folder)
    patterns += _file_patterns(file_name)
    extension = image_extension(file_name) if folders else ""
    if extension:
        patterns.append(f"{_folder_patterns(folders[0])[0]}/*{extension}")
    return patterns


@lru_cache(maxsize=1024)
def _folder_patterns(folder: str) -> tuple[str, ...]:
    """Return patterns for a folder: its name, and any hint in it, as ``*_GT*`` is in ``01_GT``."""
    if not hints_in(folder):
        return (glob.escape(folder),)
    return (glob.escape(folder), *filter(hints_in, _word_patterns(folder)))


@lru_cache(maxsize=1024)
def _file_patterns(file_name: str) -> tuple[str, ...]:
    """Return patterns for the last part of a template: by a word, its ending or its extension."""
    stem = without_extension(file_name)
    extension = glob.escape(file_name[len(stem) :])
    # The letters of a hash are no words.
    without_hashes = _HASH.sub("0", UUID.sub("0", stem))
    patterns = _word_patterns(without_hashes)
    ending = re.search(r"[-_][^\W_]+$", stem)
    if ending and not ending[0][1:].isdigit():
        patterns.append(f"*{ending[0].replace('0', '[0-9]')}.*")
    if extension:
        patterns.append(f"*{extension}")
    # Beside 1.jpg and its mask 1.png there may be images such as 2_colour.png.
    if extension and stem.endswith("0") and stem == without_hashes:
        patterns.append(f"*[0-9]{extension}")
    return tuple(patterns)


def _word_patterns(text: str) -> list[str]:
    """Return a pattern for each word, such as ``*_mask*`` or ``seg[0-9]*``.

    The characters around a word keep its pattern from matching inside other words.
    """
    patterns = []
    for before, word, after in _WORD_IN_CONTEXT.findall(text + "."):
        if before and hints_in(word):
            after = ""  # A hint is distinctive enough, and "*_mask*" also matches "1_mask_2".
        literal = glob.escape(before + word + after)
        start = "*" if before else ""
        patterns.append(start + re.sub(r"\d", "[0-9]", literal) + "*")
    return patterns
