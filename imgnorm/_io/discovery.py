"""Finding the images that paths, folders, archives, globs and URLs stand for."""

# ruff: noqa: PTH100, PTH112, PTH118 (Path would respell the caller's names, and is slow by the million)

import errno
import fnmatch
import os
import re
from collections.abc import Sequence

from imgnorm._core.messages import Cure, DataWarning, ForPython, Message, warn
from imgnorm._io import names, remote
from imgnorm._io.decoders import FORMAT_NAMES
from imgnorm._io.listing import (
    OnError,
    Role,
    glob,
    image_extension,
    is_named_as_image,
    list_folder,
    role_of,
)
from imgnorm._io.names import WILDCARD, is_archive, is_url
from imgnorm._io.storage import Storage


class Search:
    """One listing. ``root`` is the folder that its sources share."""

    def __init__(
        self,
        storage: Storage,
        exclude: str | Sequence[str] | None,
        has_reader: bool,
        on_error: OnError,
    ) -> None:
        self._storage, self._has_reader, self._on_error = storage, has_reader, on_error
        self._exclude, self._patterns = exclude, _patterns_in(exclude)
        self._excluded = _compile(self._patterns) if self._patterns else None
        self._unread_pixels: list[str] = []
        self._not_asked_for: list[str] = []  # Images in later formats, among earlier ones.
        self._extras: dict[str, str] = {}  # The advice for each file that needs one.
        self.root = ""
        self.left_out: list[str] = []

    def find(self, sources: list[str], is_list: bool) -> list[str]:
        """List the images, and warn of the other files that may hold pixels."""
        if not sources:
            raise ValueError("No images found: the list of paths is empty. Pass a folder or files.")
        self.root = names.common_folder([self._root_of(source) for source in sources])
        paths = []
        for source in sources:
            try:
                paths += self._images_in(source)
            except OSError as error:
                if not is_list:
                    raise
                self._on_error(source, error)
                paths.append(source)  # It keeps its place, so that the rest line up with labels.
        if not paths:
            cause = f"exclude={self._exclude!r} leaves none" if self._exclude else "none is intact"
            raise ValueError(f"No images found in {sources[0]}: {cause}.")
        self._warn_of_left_out(paths)
        self._warn_of_whole_paths(paths)
        return paths

    def among(self, paths: list[str], root: str) -> list[str]:
        """Those of an earlier listing that are not excluded."""
        self.root = root
        kept = self._kept(paths)
        self._warn_of_whole_paths(kept)
        return kept

    def _warn_of_whole_paths(self, kept: list[str]) -> None:
        """A pattern that starts with the source's own folder misses the files that it names."""
        root = os.path.join(os.path.abspath(self.root), "")
        for pattern in self._patterns:
            if not (whole := os.path.abspath(pattern)).startswith(root):
                continue
            inner = names.within(root, whole)
            meant = _compile([inner])
            if missed := next((p for p in kept if meant.match(names.within(self.root, p))), None):
                cause = f"{missed} is not excluded by {pattern!r}, since a pattern is matched "
                cause += f"against the path within {self.root}. To leave it out, "
                warn(Message(cause, Cure("exclude", inner), "."), DataWarning)

    def _warn_of_left_out(self, paths: list[str]) -> None:
        if self._not_asked_for:
            listed = set(paths)  # Another of the sources may have asked for them.
            self.left_out = [path for path in self.left_out if path not in listed]
            if others := [path for path in self._not_asked_for if path not in listed]:
                warn(_not_asked_for_message(others), DataWarning)
        if unread := sorted(self._unread_pixels, key=lambda path: path not in self._extras):
            warn(_left_out_message(unread, self._extras.get(unread[0])), DataWarning)

    def _kept(self, paths: list[str]) -> list[str]:
        if (excluded := self._excluded) is None:
            return paths
        return [path for path in paths if not excluded.match(names.within(self.root, path))]

    def _report(self, path: str, error: OSError) -> None:
        if self._kept([path]):
            self._on_error(path, error)

    def _root_of(self, source: str) -> str:
        """A folder or an archive itself, the folder of a file, or that before a wildcard."""
        plain = names.without_query(source)
        if is_named_as_image(source) and not WILDCARD.search(plain):  # Quick, for a long list.
            return names.folder_of(source)
        if os.path.isdir(source):
            return os.path.join(source, "")
        if not os.path.lexists(source) and (glob := WILDCARD.search(plain)):
            return names.folder_of(source[: glob.start()])
        if is_archive(source) or is_url(source) or self._storage.split(source):
            return source.rstrip("/") + "/"
        return names.folder_of(source)

    def _images_in(self, source: str) -> list[str]:
        files = self._files_in(source)
        if files is None:  # A file that is named is an image, whatever it is called.
            return self._kept([source])
        if files and all(map(is_archive, files)) and not os.path.isdir(source):
            archives = self._kept(sorted(files))
            intact = [found for each in archives if (found := self._members(each)) is not None]
            if not intact:
                return []
            files = [file for found in intact for file in found]
        kept = self._kept(files)
        if files and not kept:
            return []

        by_role: dict[Role, list[str]] = {role: [] for role in Role}
        for file in kept:  # In their stored order, for the sake of a compressed tar.
            role, advice = role_of(file, self._storage, self._has_reader)
            by_role[role].append(file)
            if advice:
                self._extras[file] = advice
        images, not_asked_for = by_role[Role.IMAGE], list[str]()
        is_mixed, last_part = bool(images), source.removeprefix(names.folder_of(source)).lower()
        for file in sorted(by_role[Role.LATER_IMAGE]):
            extension = image_extension(file).lower().removesuffix(".gz")
            is_named = extension and extension in last_part and WILDCARD.search(last_part)
            (not_asked_for if is_mixed and not is_named else images).append(file)
        unread = sorted(by_role[Role.UNREAD_PIXELS])
        if not images:
            example = min(self._extras.keys() & unread or unread or kept, default=None)
            raise _no_images(source, len(kept), example, self._extras.get(example or ""))
        self._unread_pixels += unread
        self._not_asked_for += not_asked_for
        self.left_out += sorted(unread + not_asked_for + by_role[Role.OTHER])
        return sorted(images)

    def _files_in(self, source: str) -> list[str] | None:
        """All that are not hidden, or None if the source is one file and no archive."""
        if source in self._storage.encoded:
            return None
        if os.path.isdir(source):
            return list_folder(source, self._report)
        if member := self._storage.split(source):
            return self._part_of_archive(source, *member)
        if (members := self._part_of_each_archive(source)) is not None:
            return members
        if is_url(source):
            is_glob = WILDCARD.search(names.without_query(source))
            is_file = not is_glob and (is_archive(source) or is_named_as_image(source))
            files = [source] if is_file else self._list_url(source)
        elif os.path.lexists(source):
            files = [source]
        else:
            files = glob(source, self._report) if WILDCARD.search(source) else []
            if not files and "*" not in source and "?" not in source:
                raise FileNotFoundError(errno.ENOENT, "No such file or folder", source)
        return None if files == [source] and not is_archive(source) else files

    def _list_url(self, url: str) -> list[str]:
        return remote.list_url(url, self._storage.max_bytes, self._report)

    def _members(self, archive: str) -> list[str] | None:
        """None if the archive cannot be read, and is skipped."""
        try:
            members = self._storage.archive(archive).names()
        except FileNotFoundError:
            raise
        except OSError as error:
            self._on_error(archive, error)
            return None
        return [f"{archive}/{name}" for name in members if not names.is_hidden(name)]

    def _part_of_archive(self, source: str, archive: str, part: str) -> list[str] | None:
        if self._storage.archive(archive).place(part):
            return None
        members, part = self._members(archive) or [], part.strip("/")
        folder = f"{archive}/{part}".rstrip("/") + "/"
        if found := [path for path in members if path.startswith(folder)]:
            return found
        if not WILDCARD.search(part):
            raise FileNotFoundError(errno.ENOENT, "No such file or folder in the archive", source)
        return _matching(members, archive, part)

    def _part_of_each_archive(self, source: str) -> list[str] | None:
        """None unless a glob of archives goes on inside them, as ``shards/*.tar/*.png`` does."""
        end = names.MEMBER.search(source)
        if not end or not WILDCARD.search(pattern := names.without_query(source[: end.end()])):
            return None
        found = self._list_url(pattern) if is_url(pattern) else glob(pattern, self._report)
        if not found or not all(map(is_archive, found)) or os.path.lexists(source):
            return None
        part = source[end.end() :].replace(os.sep, "/").strip("/")
        return [
            path
            for archive in self._kept(sorted(found))
            for path in _matching(self._members(archive) or [], archive, part)
        ]


def _matching(members: list[str], archive: str, glob: str) -> list[str]:
    patterns, start = glob.split("/") if glob else [], len(archive) + 1
    return [path for path in members if _matches(path[start:].split("/"), patterns)]


def _matches(parts: list[str], patterns: list[str]) -> bool:
    """Whether a glob matches a path, or one of the folders that lead to it."""
    if not patterns or not parts:
        return not patterns
    if patterns[0] == "**":
        return _matches(parts, patterns[1:]) or _matches(parts[1:], patterns)
    return fnmatch.fnmatchcase(parts[0], patterns[0]) and _matches(parts[1:], patterns[1:])


def _patterns_in(exclude: object) -> list[str]:
    if exclude is None:
        return []
    patterns = [exclude] if isinstance(exclude, str | os.PathLike) else exclude
    if not isinstance(patterns, list | tuple | set) or not all(
        isinstance(pattern, str | os.PathLike) for pattern in patterns
    ):
        raise TypeError(f"exclude must be a glob pattern or a list of them; got {exclude!r}.")
    return [os.fspath(each) for each in patterns]


def _compile(patterns: list[str]) -> re.Pattern[str]:
    """A pattern may match a file or a folder, and may start in any folder."""
    plain = [names.within("./", each).removeprefix("**/").strip("/") for each in patterns]
    forms = [form.format(each) for each in plain for form in ("{}", "{}/*", "*/{}", "*/{}/*")]
    return re.compile("|".join(map(fnmatch.translate, forms)))


def _no_images(source: str, n_files: int, example: str | None, advice: str | None) -> ValueError:
    found = f"No images found in {source}, among {n_files} files"
    found += f", such as {example}." if example else "."
    if advice:
        return ValueError(f"{found} {advice}")
    if example and is_archive(example):
        return ValueError(f"{found} To read archives, name them, or give a glob of them alone.")
    return ValueError(
        f"{found} Check the path: it should hold {FORMAT_NAMES} files that are not hidden. In a "
        "glob, '**' searches subfolders, and letter case matters."
    )


def _left_out_message(paths: list[str], advice: str | None) -> Message:
    if advice is None and is_archive(paths[0]):
        advice = "To use them, name the archive"
    elif advice is None:
        advice = Message("To use them, convert them to PNG or TIFF", ForPython(" or pass a reader"))
    extension = os.path.splitext(paths[0])[1]  # noqa: PTH122
    pattern = f"*{extension}" if extension else paths[0].removeprefix(names.folder_of(paths[0]))
    return Message(
        f"Left out {len(paths)} image file(s), or others that may hold pixels, such as "
        f"{paths[0]}. ",
        advice,
        ". If they do not belong, ",
        Cure("exclude", pattern),
        ForPython(" to ImageFiles"),
        ".",
    )


def _not_asked_for_message(paths: list[str]) -> Message:
    extension = image_extension(paths[0])
    glob = f"{names.common_folder(paths)}**/*{extension}"
    return _left_out_message(
        paths,
        "Among JPEG, PNG, TIFF and the like, their format is read only if it is asked for: "
        + (f"add {glob!r} to the paths" if extension else "list the files, or exclude the others"),
    )
