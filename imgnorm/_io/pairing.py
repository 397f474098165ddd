"""Finding each image's mask by its name."""

import itertools
import os
import re
import string
import unicodedata
from collections.abc import Iterator

from imgnorm._core.messages import Cure, ForPython, Message
from imgnorm._io.names import common_folder, within, without_extension, without_query

UUID = re.compile(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_NUMBER = re.compile(r"([^\W\d_]*)[\W_]*0*(\d+)")  # With the letters that it follows.


class Listing:
    """All the images that a source gave. A slice or a sample keeps it, and so pairs as they do."""

    def __init__(
        self, paths: list[str], root: str | None = None, affixes: tuple[str, str] | None = None
    ) -> None:
        self.paths, self._affixes = paths, affixes
        self.root = common_folder(paths) if root is None else root

    def within(self, path: str) -> str:
        """The path from the root on, with its accents composed however they were stored."""
        inner = within(without_query(self.root), without_query(path))
        return unicodedata.normalize("NFC", inner)

    def name(self, path: str) -> str:
        return without_extension(self.within(path))

    @property
    def affixes(self) -> tuple[str, str]:
        """The prefix and the suffix that all the names share."""
        if self._affixes is None:
            self._affixes = _affixes(list(map(self.name, self.paths)))
        return self._affixes


def _affixes(names: list[str]) -> tuple[str, str]:
    names = list(set(names))
    return _prefix(names), _prefix([name[::-1] for name in names])[::-1]


def _prefix(names: list[str]) -> str:
    """It ends at no place inside a number. A lone name keeps its numbers, to be known by."""
    prefix = os.path.commonprefix(names)  # noqa: RUF071 (by letters, on purpose)
    if len(names) == 1:
        return "".join(itertools.takewhile(lambda letter: not letter.isdigit(), prefix))
    goes_on = any(name[len(prefix) : len(prefix) + 1].isdigit() for name in names)
    return prefix.rstrip(string.digits) if goes_on else prefix


def pair_masks(
    paths: list[str], images: Listing, mask_paths: list[str], masks: Listing
) -> list[str]:
    """The mask of each of ``paths``, under the least shortening of names that gives all one."""
    if both := set(mask_paths).intersection(paths):
        cause = f"{min(both)} is among both the images and the masks. To tell them apart, "
        raise ValueError(Message(cause, Cure("exclude"), ForPython(" to ImageFiles"), "."))
    mask_paths = list(dict.fromkeys(mask_paths))
    if len(images.paths) == len(masks.paths) == 1:  # Only a number that differs parts a lone pair.
        numbers = (_NUMBER.findall(each.name(each.paths[0])) for each in (images, masks))
        if all(a == b for (_, a), (_, b) in zip(*numbers, strict=False)):
            return mask_paths * len(paths)
    best: list[list[str]] = [[] for _ in paths]
    for names, mask_names in _shortened(paths, images, mask_paths, masks):
        by_name: dict[str, list[str]] = {}
        for path, name in zip(mask_paths, mask_names, strict=True):
            by_name.setdefault(name, []).append(path)
        found = [by_name.get(name, []) for name in names]
        best = min(best, found, key=lambda each: each.count([]))
        if all(best):
            break

    for path, own in zip(paths, best, strict=True):
        if len(own) > 1:
            cause = f"{path} has {len(own)} masks, {own[0]} and {own[1]}. "
            raise ValueError(Message(cause, "Give a glob that matches only one for each image."))
        if not own:
            cause = (
                f"There is no mask for {path} ({best.count([])} of {len(paths)} images have none). "
                f"The masks have names such as {min(mask_paths, default='none')}, and may differ "
                "from their images' only by what all of them share, if that is no other number. "
                "Add it, or to leave the image out, "
            )
            raise ValueError(Message(cause, Cure("exclude"), ForPython(" to ImageFiles"), "."))
    return [own[0] for own in best]


def _shortened(
    paths: list[str], images: Listing, mask_paths: list[str], masks: Listing
) -> Iterator[tuple[list[str], list[str]]]:
    """The names of the images and of the masks, from whole to as short as they may be."""
    names, mask_names = list(map(images.name, paths)), list(map(masks.name, mask_paths))
    yield from _without_affixes(names, images.affixes, mask_names, masks.affixes)
    if any(map(UUID.search, names + mask_names)):
        # A UUID stays where there is no other number to know a file by.
        names, mask_names, all_names = (
            [rest if re.search(r"\d", rest := UUID.sub("", name)) else name for name in each]
            for each in (names, mask_names, map(images.name, images.paths))
        )
        yield from _without_affixes(names, _affixes(all_names), mask_names, _affixes(mask_names))


def _without_affixes(
    names: list[str], affixes: tuple[str, str], mask_names: list[str], mask_affixes: tuple[str, str]
) -> Iterator[tuple[list[str], list[str]]]:
    choices = [dict.fromkeys(("", affix)) for affix in (*mask_affixes, *affixes)]
    for mask_prefix, mask_suffix, prefix, suffix in itertools.product(*choices):
        if not _conflict(prefix, suffix, mask_prefix, mask_suffix):
            yield (
                [name.removeprefix(prefix).removesuffix(suffix) for name in names],
                [name.removeprefix(mask_prefix).removesuffix(mask_suffix) for name in mask_names],
            )


def _conflict(prefix: str, suffix: str, mask_prefix: str, mask_suffix: str) -> bool:
    """Whether the two sides are numbered differently, as ``p017`` and ``p018`` are."""
    own, other = ({n for _, n in _NUMBER.findall(each)} for each in (prefix, mask_prefix))
    ending, mask_ending = (dict(_NUMBER.findall(each)) for each in (suffix, mask_suffix))
    is_other = any(mask_ending.get(letters, n) != n for letters, n in ending.items())
    return is_other or bool(own - other and other - own)
