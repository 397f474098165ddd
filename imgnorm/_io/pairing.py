"""Finding each image's mask by its name.

Names are compared without their extensions, from the root of each source on. If whole names do not
pair, the prefix or the suffix that all the names on one side share is dropped, so that ``img_7``
finds ``7_mask``. After that, UUIDs are ignored too.
"""

import itertools
import os
import re
import string
import unicodedata
from collections import defaultdict
from collections.abc import Iterator

from imgnorm._core.messages import Cure, ForPython, Message
from imgnorm._io.names import common_folder, within, without_extension, without_query

UUID = re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
# A number without its leading zeros, and the letters before it: "p" and "17" in "p_017".
_LETTERS_AND_NUMBER = re.compile(r"([^\W\d_]*)[\W_]*0*(\d+)")

Affixes = tuple[str, str]  # A prefix and a suffix.


class Listing:
    """All the images that a source gave. A slice or a sample keeps it, and so pairs as they do."""

    def __init__(
        self, paths: list[str], root: str | None = None, affixes: Affixes | None = None
    ) -> None:
        self.paths = paths
        self.root = common_folder(paths) if root is None else root
        self._affixes = affixes

    def within(self, path: str) -> str:
        """Return the path from the root on, with its accents composed however they were stored."""
        inner = within(without_query(self.root), without_query(path))
        return unicodedata.normalize("NFC", inner)

    def name(self, path: str) -> str:
        """Return the path from the root on, without its extension."""
        return without_extension(self.within(path))

    @property
    def affixes(self) -> Affixes:
        """The prefix and the suffix that all the names share."""
        if self._affixes is None:
            self._affixes = _common_affixes([self.name(path) for path in self.paths])
        return self._affixes


def _common_affixes(names: list[str]) -> Affixes:
    """Return the prefix and the suffix that all the names share."""
    distinct = list(set(names))
    backwards = [name[::-1] for name in distinct]
    return _common_prefix(distinct), _common_prefix(backwards)[::-1]


def _common_prefix(names: list[str]) -> str:
    """Return the start that all the names share, without cutting a number in two."""
    if len(names) == 1:
        # A lone name shares all of itself, but needs its numbers to find its mask.
        return re.split(r"\d", names[0])[0]
    prefix = os.path.commonprefix(names)  # noqa: RUF071 (by letters, on purpose)
    next_characters = [name[len(prefix) : len(prefix) + 1] for name in names]
    if any(character.isdigit() for character in next_characters):
        return prefix.rstrip(string.digits)
    return prefix


def pair_masks(
    paths: list[str], images: Listing, mask_paths: list[str], masks: Listing
) -> list[str]:
    """Return the mask of each of ``paths``, shortening the names no more than that needs."""
    on_both_sides = set(mask_paths).intersection(paths)
    if on_both_sides:
        cause = f"{min(on_both_sides)} is among both the images and the masks. To tell them apart, "
        raise ValueError(Message(cause, Cure("exclude"), ForPython(" to ImageFiles"), "."))
    mask_paths = list(dict.fromkeys(mask_paths))
    if _is_lone_pair(images, masks):
        return mask_paths * len(paths)

    # The masks of each image, from the attempt that has left the fewest images without any.
    best: list[list[str]] = [[] for _ in paths]
    for names, mask_names in _ever_shorter_names(paths, images, mask_paths, masks):
        masks_by_name = defaultdict(list)
        for mask_path, name in zip(mask_paths, mask_names, strict=True):
            masks_by_name[name].append(mask_path)
        attempt = [masks_by_name.get(name, []) for name in names]
        if attempt.count([]) < best.count([]):
            best = attempt
        if all(best):
            break
    _check_one_mask_each(paths, best, mask_paths)
    return [found[0] for found in best]


def _is_lone_pair(images: Listing, masks: Listing) -> bool:
    """Tell whether there is one image and one mask, and no number in their names differs."""
    if len(images.paths) != 1 or len(masks.paths) != 1:
        return False
    numbers = _numbers_in(images.name(images.paths[0]))
    mask_numbers = _numbers_in(masks.name(masks.paths[0]))
    n_shared = min(len(numbers), len(mask_numbers))
    return numbers[:n_shared] == mask_numbers[:n_shared]


def _numbers_in(text: str) -> list[str]:
    """Return the numbers in a text, without their leading zeros."""
    return [number for _, number in _LETTERS_AND_NUMBER.findall(text)]


def _check_one_mask_each(paths: list[str], found: list[list[str]], mask_paths: list[str]) -> None:
    """Raise an error for the first image for which no mask was found, or more than one."""
    for path, masks in zip(paths, found, strict=True):
        if len(masks) > 1:
            cause = f"{path} has {len(masks)} masks, {masks[0]} and {masks[1]}. "
            raise ValueError(Message(cause, "Give a glob that matches only one for each image."))
        if not masks:
            n_without = found.count([])
            cause = (
                f"There is no mask for {path} ({n_without} of {len(paths)} images have none). "
                f"The masks have names such as {min(mask_paths, default='none')}. A mask needs its "
                "image's name, apart from a prefix or a suffix that all the masks share, and the "
                "same numbers. Add the mask, or to leave the image out, "
            )
            raise ValueError(Message(cause, Cure("exclude"), ForPython(" to ImageFiles"), "."))


def _ever_shorter_names(
    paths: list[str], images: Listing, mask_paths: list[str], masks: Listing
) -> Iterator[tuple[list[str], list[str]]]:
    """Yield the names of the images and of the masks, first whole, and then with parts dropped."""
    names = [images.name(path) for path in paths]
    mask_names = [masks.name(path) for path in mask_paths]
    yield from _without_affixes(names, images.affixes, mask_names, masks.affixes)

    if any(map(UUID.search, names + mask_names)):
        names = [_without_uuid(name) for name in names]
        mask_names = [_without_uuid(name) for name in mask_names]
        affixes = _common_affixes([_without_uuid(images.name(path)) for path in images.paths])
        yield from _without_affixes(names, affixes, mask_names, _common_affixes(mask_names))


def _without_uuid(name: str) -> str:
    """Remove any UUID from a name, unless that leaves no number to know the file by."""
    rest = UUID.sub("", name)
    return rest if re.search(r"\d", rest) else name


def _without_affixes(
    names: list[str], affixes: Affixes, mask_names: list[str], mask_affixes: Affixes
) -> Iterator[tuple[list[str], list[str]]]:
    """Yield the names of both sides for each choice of which of the four affixes to drop."""
    # To drop "" is to keep the affix.
    choices = [("", affix) if affix else ("",) for affix in (*mask_affixes, *affixes)]
    for mask_prefix, mask_suffix, prefix, suffix in itertools.product(*choices):
        if _prefixes_disagree(prefix, mask_prefix) or _suffixes_disagree(suffix, mask_suffix):
            continue
        yield (
            [name.removeprefix(prefix).removesuffix(suffix) for name in names],
            [name.removeprefix(mask_prefix).removesuffix(mask_suffix) for name in mask_names],
        )


def _prefixes_disagree(prefix: str, mask_prefix: str) -> bool:
    """Tell whether each prefix has a number that the other lacks, as two patients' would."""
    numbers = set(_numbers_in(prefix))
    mask_numbers = set(_numbers_in(mask_prefix))
    return bool(numbers - mask_numbers and mask_numbers - numbers)


def _suffixes_disagree(suffix: str, mask_suffix: str) -> bool:
    """Tell whether two suffixes have the same letters before different numbers, as in ``p17``.

    Other numbers may differ: ``_leftImg8bit`` goes with ``_manual1``.
    """
    numbers = dict(_LETTERS_AND_NUMBER.findall(suffix))
    mask_numbers = dict(_LETTERS_AND_NUMBER.findall(mask_suffix))
    shared_letters = numbers.keys() & mask_numbers.keys()
    return any(numbers[letters] != mask_numbers[letters] for letters in shared_letters)
