"""Finding each image's mask by its name."""

import itertools
import os
import re
import string
from collections.abc import Callable

from imgnorm._core.messages import Cure, ForPython, Message
from imgnorm._io.names import common_folder, within, without_extension, without_query


class Listing:
    """All the images that a source gave. A slice or a sample keeps it, and so pairs as they do."""

    def __init__(
        self, paths: list[str], root: str | None = None, affixes: tuple[str, str] | None = None
    ) -> None:
        self.paths, self._affixes = paths, affixes
        self.root = common_folder(paths) if root is None else root

    def name(self, path: str) -> str:
        return without_extension(within(without_query(self.root), without_query(path)))

    @property
    def affixes(self) -> tuple[str, str]:
        """The prefix and the suffix that all the names share."""
        if self._affixes is None:
            names = list(set(map(self.name, self.paths)))
            self._affixes = _prefix(names), _prefix([name[::-1] for name in names])[::-1]
        return self._affixes

    def shortenings(self) -> list[Callable[[str], str]]:
        """Ways to shorten a name, from not at all to the most."""

        def without(prefix: str, suffix: str) -> Callable[[str], str]:
            return lambda name: name.removeprefix(prefix).removesuffix(suffix)

        prefix, suffix = self.affixes
        pairs = dict.fromkeys(itertools.product(("", prefix), ("", suffix)))
        return list(itertools.starmap(without, pairs))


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
    mask_names = {path: masks.name(path) for path in mask_paths}
    if both := mask_names.keys() & paths:
        cause = f"{min(both)} is among both the images and the masks. To tell them apart, "
        raise ValueError(Message(cause, Cure("exclude"), ForPython(" to ImageFiles"), "."))
    names = list(map(images.name, paths))
    best: list[list[str]] = [[] for _ in paths]
    for shorten_mask in masks.shortenings():
        by_name: dict[str, list[str]] = {}
        for path, name in mask_names.items():
            by_name.setdefault(shorten_mask(name), []).append(path)
        for shorten in images.shortenings():
            found = [by_name.get(shorten(name), []) for name in names]
            if found.count([]) < best.count([]):
                best = found
        if all(best):
            break

    for path, own in zip(paths, best, strict=True):
        if len(own) > 1:
            raise ValueError(
                f"{path} has {len(own)} masks, {own[0]} and {own[1]}. Give a glob that matches "
                "only one for each image."
            )
        if not own:
            _check_are_not_modalities(path, names, set(mask_names.values()))
            raise ValueError(
                Message(
                    f"There is no mask for {path} ({best.count([])} of {len(paths)} images have "
                    f"none). The masks have names such as {min(mask_paths, default='none')}, and "
                    "may differ from their images' only by what all of them share. Add it, or ",
                    Cure("exclude"),
                    ForPython(" to ImageFiles"),
                    " to leave the image out.",
                )
            )
    return [own[0] for own in best]


def _check_are_not_modalities(path: str, names: list[str], mask_names: set[str]) -> None:
    """nnU-Net's files of one case share a label, which lacks their endings."""
    parts = [found.groups() for name in names if (found := re.fullmatch(r"(.+)(_000\d)", name))]
    bands = sorted({ending for case, ending in parts if case in mask_names})
    if len(bands) > 1:
        cause = f"There is no mask for {path} alone, which seems to be one of the modalities of a "
        cure = Cure("bands", bands)
        raise ValueError(
            Message(cause, "case. To stack them, ", cure, ForPython(" to ImageFiles"), ".")
        )
