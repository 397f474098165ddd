"""Finding the images that paths, folders, archives, globs and URLs stand for.

Each of those is a *source*. A search lists a source's files (``walking.py``), drops the excluded
ones (``exclusion.py``), and keeps those that are images (``roles.py``).
"""

# Path would respell the caller's names, and is slow for millions of files.
# ruff: noqa: PTH112, PTH118

import errno
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence

from imgnorm._core.messages import Cure, DataWarning, ForPython, Message, warn
from imgnorm._io import names, roles, walking
from imgnorm._io.decoders import FORMAT_NAMES
from imgnorm._io.errors import read_error
from imgnorm._io.exclusion import excluder, pattern_for_type_of, patterns_in
from imgnorm._io.names import WILDCARD, is_archive, is_url, shown
from imgnorm._io.roles import Role, is_named_as_image
from imgnorm._io.storage import Storage
from imgnorm._io.walking import OnError

# A message lists at most this many patterns to exclude. More would bury its advice.
_MAX_SUGGESTED_PATTERNS = 8
# An image may have a file or two of annotations, such as a .mat or a point cloud. Where there are
# more than that, they may be the data itself.
_MAX_ARRAY_FILES_PER_IMAGE = 2

# A file's real folder and its name there, which are the same however its path is spelt.
_Identity = tuple[str, str]


class Search:
    """The search for the images of one ``ImageFiles``.

    ``on_error`` is called for whatever cannot be read, and ``skips_errors`` says whether it returns
    in place of raising.

    Attributes
    ----------
    root : str
        The folder that all the sources share.
    left_out : list of str
        The files that were found and are not read, other than labels and sidecars.
    """

    def __init__(
        self,
        storage: Storage,
        exclude: str | Sequence[str] | None,
        has_reader: bool,
        on_error: OnError,
        skips_errors: bool = False,
    ) -> None:
        self.root = ""
        self.left_out: list[str] = []
        self._storage = storage
        self._patterns = patterns_in(exclude)
        self._has_reader = has_reader
        self._on_error = on_error
        self._skips_errors = skips_errors
        self._is_excluded: Callable[[str], object] | None = None
        self._unknown_files: set[str] = set()
        self._has_skipped_archive = False
        self._real_path = functools.cache(os.path.realpath)

    def find(self, sources: list[str], is_list: bool) -> list[str]:
        """Return the images. A file that is named keeps its repeats, and any other counts once."""
        if not sources:
            raise ValueError("No images found: the list of paths is empty. Pass a folder or files.")
        self._set_root(names.common_folder([self._root_of(source) for source in sources]))
        listings = [(source, self._list_source(source, is_list)) for source in sources]

        # A file that is named counts there, and not again in a folder that holds it.
        seen: set[_Identity] = set()
        if any(files for _, files in listings):
            seen = {self._identity(source) for source, files in listings if files is None}

        images = []
        for source, files in listings:
            if files is None:  # A file that is named is an image, whatever it is called.
                images += self._not_excluded([source])
            elif len(sources) == 1 and not WILDCARD.search(source):  # Nothing can repeat.
                images += self._images_among(files, source)
            else:
                images += self._not_yet_seen(self._images_among(files, source), seen)

        if not images:
            cause = "none of the files can be read"
            if self._patterns:
                cause = f"exclude={self._patterns} leaves none"
            raise ValueError(Message(f"No images found in {shown(sources[0])}: {cause}."))
        self.left_out = self._not_yet_seen(self.left_out, seen)
        self._check_unknown_files(images)
        return images

    def among(self, paths: list[str], root: str) -> list[str]:
        """Return the paths from an earlier search, under its ``root``, that are not excluded."""
        self._set_root(root)
        return self._not_excluded(paths)

    # Roots, exclusion and repeats

    def _root_of(self, source: str) -> str:
        """Return the folder that a source's images are in, ending in a separator.

        That is a folder or an archive itself, the folder of a file, or the last folder before a
        glob's first wildcard.
        """
        wildcard = WILDCARD.search(names.without_query(source))
        if is_named_as_image(source) and not wildcard:  # A long list of files needs no disk access.
            return names.folder_of(source)
        if os.path.isdir(source):
            return os.path.join(source, "")
        if wildcard and not os.path.lexists(source):
            return names.folder_of(source[: wildcard.start()])
        if is_archive(source) or is_url(source) or self._storage.split(source):
            return source.rstrip("/") + "/"
        return names.folder_of(source)

    def _set_root(self, root: str) -> None:
        """Set the shared folder, and compile the patterns of ``exclude``, which depend on it."""
        self.root = root
        if self._patterns:
            self._is_excluded = excluder(self._patterns, root)

    def _not_excluded(self, paths: list[str]) -> list[str]:
        """Return the paths that no pattern of ``exclude`` matches."""
        if self._is_excluded is None:
            return paths
        return [path for path in paths if not self._is_excluded(names.within(self.root, path))]

    def _identity(self, path: str) -> _Identity:
        """Return a key that is the same for a file however its folder is spelt or linked to."""
        folder = names.folder_of(path)
        return self._real_path(folder), path[len(folder) :]

    def _not_yet_seen(self, paths: list[str], seen: set[_Identity]) -> list[str]:
        """Return the paths of the files that are not in ``seen``, each once, and add them to it."""
        new_paths = []
        for path in paths:
            identity = self._identity(path)
            if identity not in seen:
                seen.add(identity)
                new_paths.append(path)
        return new_paths

    def _report_unless_excluded(self, path: str, error: OSError) -> None:
        """Report a file or a folder that cannot be listed, unless the user has excluded it."""
        # The second spelling lets the pattern "locked/*" exclude the folder "locked" itself.
        spellings = [path, path + "/"]
        if self._not_excluded(spellings) == spellings:
            self._on_error(path, error)

    # Listing the files of a source

    def _list_source(self, source: str, is_list: bool) -> list[str] | None:
        """Return the files that a source holds, or None if it is a single file."""
        try:
            files = self._files_in(source)
            # Archives are opened if they were named or matched, but not if they lie in a folder.
            if files and all(map(is_archive, files)) and not os.path.isdir(source):
                return self._members_of_all(files)
            return files
        except OSError as error:
            if not is_list:
                raise
            self._report_unless_excluded(source, error)
            return None  # It keeps its place in the list, so that the rest line up with labels.

    def _files_in(self, source: str) -> list[str] | None:
        """Return a source's files that are not hidden, or None for one file that is no archive."""
        if source in self._storage.encoded:
            return None
        if os.path.isdir(source):
            return walking.files_under([source], self._report_unless_excluded)
        member = self._storage.split(source)
        if member is not None:
            return self._files_inside_archive(source, *member)
        members = self._files_inside_glob_of_archives(source)
        if members is not None:
            return members

        files = self._expand(source)
        if files == [source] and not is_archive(source):
            return None
        return files

    def _expand(self, source: str) -> list[str]:
        """Return the files that a URL, a local glob or a local file stands for."""
        if is_url(source):
            is_glob = WILDCARD.search(names.without_query(source))
            if not is_glob and (is_archive(source) or is_named_as_image(source)):
                return [source]  # This saves a request for each of a long list of files.
            return self._glob(source)
        if os.path.lexists(source):
            return [source]

        files = self._glob(source) if WILDCARD.search(source) else []
        # Brackets alone are more likely part of a mistyped name than a glob that matches nothing.
        if not files and "*" not in source and "?" not in source:
            raise FileNotFoundError(errno.ENOENT, "No such file or folder", shown(source))
        return files

    def _glob(self, pattern: str) -> list[str]:
        """Return the files that match a glob, on disk or at a URL."""
        if is_url(pattern):
            return walking.UrlWalk(pattern, self._storage, self._report_unless_excluded).files()
        return walking.glob_on_disk(pattern, self._report_unless_excluded)

    def _members(self, archive: str) -> list[str]:
        """Return the names of an archive's files that are not hidden, in their stored order."""
        try:
            index = self._storage.archive(archive).index
        except OSError as error:
            self._on_error(archive, error)
            self._has_skipped_archive = True
            return []
        return [f"{archive}/{name}" for name in index if not names.is_hidden(name)]

    def _members_of_all(self, archives: list[str]) -> list[str]:
        """Return the members of the archives that are not excluded."""
        wanted = self._not_excluded(names.in_order(archives))
        if not wanted:
            # They are dropped in the next step, which must not take the source for an empty one.
            return archives
        return [member for archive in wanted for member in self._members(archive)]

    def _files_inside_archive(self, source: str, archive: str, inner: str) -> list[str] | None:
        """Return the members under the folder or the glob ``inner``, or None if it is a file."""
        if self._storage.archive(archive).index.get(inner):
            return None
        members = self._members(archive)
        inner = inner.strip("/")
        folder = f"{archive}/{inner}".rstrip("/") + "/"
        in_folder = [member for member in members if member.startswith(folder)]
        if in_folder:
            return in_folder
        if not WILDCARD.search(inner):
            cause = "No such file or folder in the archive"
            raise FileNotFoundError(errno.ENOENT, cause, shown(source))
        return walking.glob_in_archive(members, archive, inner)

    def _files_inside_glob_of_archives(self, source: str) -> list[str] | None:
        """Return the members that a source such as ``shards/*.tar/*.png`` matches.

        Return None for any other kind of source, which includes folders named like archives.
        """
        archive_end = names.MEMBER.search(source)
        if archive_end is None:
            return None
        archive_glob = names.without_query(source[: archive_end.end()])
        if not WILDCARD.search(archive_glob):
            return None
        archives = self._glob(archive_glob)
        if not archives or not all(map(is_archive, archives)) or os.path.lexists(source):
            return None

        inner_glob = source[archive_end.end() :].replace(os.sep, "/").strip("/")
        members = []
        for archive in self._not_excluded(names.in_order(archives)):
            members += walking.glob_in_archive(self._members(archive), archive, inner_glob)
        return members

    # Choosing the images among the files

    def _images_among(self, files: list[str], source: str) -> list[str]:
        """Return the images among a source's files, sorted, and add the rest to ``left_out``."""
        candidates = self._not_excluded(files)
        if not candidates and (files or self._has_skipped_archive):
            return []  # The user asked to exclude or skip it all, and other sources may have more.

        by_role = self._group_by_role(candidates)
        image_roles = roles.image_roles(set(by_role))
        images = []
        others = []
        for role, paths in by_role.items():
            if role in image_roles:
                images += paths
            elif role is not Role.COMPANION:
                others += paths

        unknown = by_role[Role.UNKNOWN]
        if len(by_role[Role.ARRAYS]) > _MAX_ARRAY_FILES_PER_IMAGE * len(images):
            unknown += by_role[Role.ARRAYS]
        self._report_unsupported(names.in_order(by_role[Role.UNSUPPORTED]), images)
        if not images:
            raise _no_images_error(source, candidates, unknown, by_role[Role.COMPANION])
        _check_captures(by_role[Role.DICOM_CAPTURE], by_role[Role.DICOM_SLICE])
        self._unknown_files.update(unknown)
        self.left_out += names.in_order(others)
        return names.in_order(images)

    def _group_by_role(self, files: list[str]) -> defaultdict[Role, list[str]]:
        """Group files by what they are. Keep their order, which is quick for a compressed tar."""
        by_role = defaultdict(list)
        for path in files:
            try:
                role = roles.role_of(path, self._storage, self._has_reader)
            except OSError as error:
                self._on_error(path, error)
            else:
                by_role[role].append(path)
        return by_role

    def _report_unsupported(self, paths: list[str], images: list[str]) -> None:
        """Report the images that have no decoder, other than camera raw beside its own JPEG."""
        if not paths:
            return
        image_stems = {names.without_extension(image) for image in images}
        lost = []
        for path in paths:
            is_developed = (
                roles.is_camera_raw(path) and names.without_extension(path) in image_stems
            )
            if not is_developed:
                lost.append(path)
        if not lost:
            return
        advice = Message(_how_to_use(lost[0]), self._how_to_exclude(lost, images))
        for path in lost:
            self._on_error(path, read_error(path, "its format is not supported.", advice))

    def _check_unknown_files(self, images: list[str]) -> None:
        """Warn of the files that may hold pixels but cannot be read, or stop if they are many.

        If they are at least as many as the images, they are probably the data, and the images only
        previews or figures.
        """
        unknown = [path for path in self.left_out if path in self._unknown_files]
        if not unknown:
            return
        example = shown(unknown[0])
        advice = Message(_how_to_use(example), self._how_to_exclude(unknown, images))
        if len(unknown) >= len(images) and not self._skips_errors:
            cause = (
                f"Only {_count_files(len(images))} can be read, beside {len(unknown):,} that may "
                f"hold pixels in another format, such as {example}."
            )
            raise ValueError(Message(cause, advice))
        cause = f"Left out {_count_files(len(unknown))} that may hold pixels, such as {example}."
        warn(Message(cause, advice), DataWarning)

    def _how_to_exclude(self, unwanted: list[str], images: list[str]) -> Message:
        """Return the advice to exclude some files, with patterns if a few spare all the images."""
        new_patterns = sorted({pattern_for_type_of(path) for path in unwanted})
        cure = Cure("exclude")
        if len(new_patterns) <= _MAX_SUGGESTED_PATTERNS:
            is_excluded = excluder(new_patterns, self.root)
            if not any(is_excluded(names.within(self.root, image)) for image in images):
                patterns = self._patterns + new_patterns
                cure = Cure("exclude", patterns[0] if len(patterns) == 1 else patterns)
        return Message(" If they do not belong, ", cure, ForPython(" to ImageFiles"), ".")


def _check_captures(captures: list[str], slices: list[str]) -> None:
    """Stop if DICOM secondary captures outnumber the slices that they would be left out for.

    So many may be converted scans, and not screenshots.
    """
    if slices and len(captures) > len(slices):
        cause = (
            f"DICOM secondary captures, such as {shown(min(captures))}, outnumber the scanner's "
            f"own slices, such as {shown(min(slices))}. They may be screenshots or converted "
            "scans. To use both kinds, list the files one by one. To leave out either kind, "
        )
        raise ValueError(Message(cause, Cure("exclude"), ForPython(" to ImageFiles"), "."))


def _no_images_error(
    source: str, files: list[str], unknown: list[str], companions: list[str]
) -> ValueError:
    """Return the error for a source with no image among its files.

    The ``unknown`` files may hold pixels. The ``companions`` were taken for labels or sidecars.
    """
    vectors = [path for path in companions if names.extension_of(path) == "npy"]
    cause = f"No images found in {shown(source)}, among {_count_files(len(files))}"
    example = min(unknown or vectors or files, default="")
    if example:
        cause += f", such as {shown(example)}"

    if is_archive(example):
        advice = _how_to_use(example)
    elif unknown:
        advice = Message(
            _how_to_use(example), ForPython(" Use exclude for the files that a reader should skip.")
        )
    elif vectors:
        advice = Message(
            " A .npy file with fewer than two axes is taken for labels.",
            " If these are signals, save each with the shape (1, T)",
            ForPython(", and pass layout='NCT'"),
            ".",
        )
    else:
        advice = Message(
            f" Check the path: it should hold {FORMAT_NAMES} files that are not hidden. In a glob, "
            "'**' searches subfolders, and letter case matters.",
            ForPython(" For another format, pass a reader to ImageFiles."),
        )
    return ValueError(Message(cause, ".", advice))


def _how_to_use(example: str) -> Message:
    """Return the advice for using files like ``example``, which cannot be read as images."""
    if is_archive(example):
        return Message(" To use such files, name the archive, or give a glob of archives alone.")
    reader = ForPython(", or pass a reader to ImageFiles")
    return Message(" To use such files, convert them to PNG or TIFF", reader, ".")


def _count_files(count: int) -> str:
    """Return "1 file" or, for example, "1,200 files"."""
    return "1 file" if count == 1 else f"{count:,} files"
