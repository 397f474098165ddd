"""The survey: finding out whether a folder mixes its images with masks, maps or bands.

``catalogue.py`` divides the names into sets, and ``previews.py`` decodes a few files of each.
``file_sets.py`` puts the sets to the table of rules in ``rules.py``, and ``band_files.py`` looks
for images that have a file for each band. Whatever is found is taken out, and the rest is surveyed
again until it passes. So the cure that ``messages.py`` words is known to leave a sound folder.
"""

from collections import defaultdict
from functools import cache

from imgnorm._core.messages import Message, report
from imgnorm._io.bands import images_of_bands
from imgnorm._io.exclusion import patterns_in
from imgnorm._io.image_files import ImageFiles
from imgnorm._io.survey import messages, previews
from imgnorm._io.survey.band_files import BandFiles, find_band_files
from imgnorm._io.survey.catalogue import Catalogue, evenly_spread, template_of
from imgnorm._io.survey.file_sets import N_REFERENCES, N_SETS, OddSet, SetSearch
from imgnorm._io.survey.rules import Evidence


def check_files(files: ImageFiles, on_mismatch: str) -> None:
    """Report files that are not images of one dataset, before the others are read."""
    # A worker's share of the files has been checked already, as part of the whole.
    is_workers_share = files._complaints is not None
    if on_mismatch != "ignore" and not is_workers_share:
        report(on_mismatch, mismatch_in(files))


def mismatch_in(files: ImageFiles) -> Message | None:
    """Return what is wrong with the files, or None.

    A slice or a sample is judged by the survey of its whole listing, which is made only once. It
    passes if all its own files are in one category, such as the images or the masks.
    """
    if len(files) < 2 or files._storage.encoded:
        return None
    if not files._findings:
        files._findings.append(_Survey(files).run())
    message, category_of = files._findings[0]
    if category_of and len(set(map(category_of.get, files.paths))) > 1:
        return message
    return None


class _Survey:
    """One survey of the whole listing that some files come from."""

    def __init__(self, files: ImageFiles) -> None:
        self._files = files
        self._catalogue = Catalogue(files._listing)
        self._evidence = Evidence(self._catalogue, cache(self._preview), files.mode is not None)
        self._has_previewed = False

        self._remaining = self._catalogue.by_template
        self._category_of: dict[str, str] = {}  # The band or the odd set of each file, by path.
        self._odd_sets: list[OddSet] = []
        self._about_bands = Message()
        self._incomplete: list[str] = []  # The files of the images that lack a band.

    def run(self) -> tuple[Message, dict[str, str]]:
        """Return the message, and the category of each file that is not a whole image."""
        self._take_out_bands()
        while self._take_out_odd_set():
            self._take_out_bands()  # Masks may have outnumbered them.
        return self._message(), self._category_of

    def _preview(self, name: str) -> previews.Preview:
        """Decode a little of one file. Many listings pass on their names, without any of this."""
        if not self._has_previewed:
            self._has_previewed = True
            self._fetch_from_stream()
        return previews.read_preview(self._files, self._catalogue.path_of[name])

    def _fetch_from_stream(self) -> None:
        """Read in one pass the files of a compressed tar that are likely to be previewed.

        Each step backwards in such an archive unpacks it again from its start.
        """
        storage = self._files._storage
        if not storage.has_stream or len(self._remaining) < 2:
            return
        names = []
        for group in evenly_spread(list(self._remaining.values()), N_SETS):
            names += [group[0], *self._catalogue.counterparts(group[0])[:N_REFERENCES]]
        paths = [self._catalogue.path_of[name] for name in names]
        storage.fetch(paths, min(self._files.max_bytes, previews.MAX_BYTES))

    def _remaining_names(self) -> list[str]:
        """Return the names of the files that have not been taken out."""
        if self._remaining is self._catalogue.by_template:
            return self._catalogue.names
        return [name for group in self._remaining.values() for name in group]

    def _take_out_bands(self) -> None:
        """Look for a file for each band, unless the bands are stacked or have been found."""
        if self._files._stacks or self._about_bands:
            return
        names = self._remaining_names()
        band_files = find_band_files(self._evidence, names)
        if band_files is not None:
            self._stack(band_files, names)

    def _stack(self, band_files: BandFiles, names: list[str]) -> None:
        """Go on as if the caller had passed these ``bands``, to see what that cure leaves.

        Each whole image then goes by the file of its first band, and all other files drop out.
        """
        bands = band_files.bands
        path_of = self._catalogue.path_of
        first_bands = defaultdict(list)
        for image in images_of_bands(names, bands).values():
            for band, name in image.items():
                self._category_of[path_of[name]] = band
            if len(image) == len(bands):
                first_bands[template_of(image[bands[0]])].append(image[bands[0]])
            else:
                self._incomplete += image.values()
        self._remaining = first_bands
        unused = [name for name in names if path_of[name] not in self._category_of]
        self._about_bands = messages.about_bands(
            self._evidence, band_files, unused, self._incomplete
        )

    def _take_out_odd_set(self) -> bool:
        """Take out one set of files that are no images, and tell whether there was one."""
        search = SetSearch(self._evidence, self._remaining, is_thorough=bool(self._category_of))
        odd_set = search.first_odd_set()
        if odd_set is None:
            return False
        self._odd_sets.append(odd_set)
        for name in odd_set.names:
            self._category_of[self._catalogue.path_of[name]] = odd_set.pattern
        excluded = set(odd_set.names)
        self._remaining = {
            template: group
            for template, group in self._remaining.items()
            if group[0] not in excluded
        }
        return True

    def _message(self) -> Message:
        """Put together what has been found and its cures. It is empty if the files pass."""
        earlier_patterns = patterns_in(self._files.exclude)
        exclude = messages.exclude_cure(earlier_patterns, self._odd_sets, self._incomplete)
        if not self._odd_sets:
            return Message(self._about_bands, exclude)
        images = self._remaining_names()
        found = messages.about_odd_sets(self._evidence, self._odd_sets, images)
        mask = messages.mask_cure(self._evidence, self._odd_sets, images)
        if self._about_bands:
            return Message(self._about_bands, " ", found, exclude, mask)
        return Message(found, exclude, mask, messages.pooling_cure(self._odd_sets))
