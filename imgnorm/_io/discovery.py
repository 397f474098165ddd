"""Finding the images that paths, folders, archives, globs and URLs stand for."""

# Path would respell the caller's names, and is slow by the million.
# ruff: noqa: PTH100, PTH110, PTH111, PTH112, PTH114, PTH118, PTH119, PTH122

import errno
import fnmatch
import functools
import os
import re
import unicodedata
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import BinaryIO

from imgnorm._core.messages import Cure, DataWarning, ForPython, Message, warn
from imgnorm._io import names, remote
from imgnorm._io.decoders import FORMAT_NAMES, FORMATS, SIGNATURE_BYTES, identify
from imgnorm._io.errors import read_error
from imgnorm._io.names import WILDCARD, is_archive, is_url
from imgnorm._io.storage import Storage

# Told of each path that cannot be read. It raises, or lets the search go on.
OnError = Callable[[str, OSError], None]

_BY_EXTENSION = {each: row for row in FORMATS for each in row.extensions.split()}
_EXTENSIONS = tuple(_BY_EXTENSION)
# These are listed unopened, so that a damaged one is reported when it is read.
_ALWAYS_IMAGES = tuple(
    each for each, row in _BY_EXTENSION.items() if not (row.holds_image or row.needs)
)
_LABELS = {"cls", "csv", "geojson", "json", "jsonl", "md", "tsv", "txt", "xml", "yaml", "yml"}
# Overviews, masks, previews, backups and downloads start like an image, but would repeat one.
_SIDECARS = {"aux", "bak", "crdownload", "msk", "orig", "ovr", "part", "thm", "tmp"}
_RAW = {"3fr", "arw", "cr2", "cr3", "crw", "dng", "iiq", "nef", "nrw", "orf", "pef", "raf", "rw2"}
_RAW |= {"rwl", "sr2", "srw", "x3f"}
_UNSUPPORTED = {"czi", "dds", "exr", "fits", "fts", "jxr", "lif", "mha", "mhd", "nd2", "nrrd"}
_UNSUPPORTED |= {"pam", "pcx", "pfm", "psd", "qoi", "sgi", "tga", "xbm", "xcf", "xpm", *_RAW}
# Documents, annotations, point clouds, and what a system or a training run leaves behind.
_NO_PIXELS = {"doc", "docx", "pdf", "rtf", "xls", "xlsx", "dbf", "gpkg", "shp", "shx", "bin", "flo"}
_NO_PIXELS |= {"mat", "pcd", "ply", "cache", "ckpt", "db", "exe", "ico", "ini", "lnk", "pkl", "pt"}
_NO_PIXELS |= {"pth", "pyc", "safetensors", "joblib", "onnx", "pickle", "odt", "pptx", "sqlite"}
_NO_PIXELS |= {"las", "laz", "roi", "ttf", "mp3", "wav"}
_NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_TEXT_BYTES = 4096  # Past the header of a format that starts as text.

# ImageType is among the first fields, and its third value says what the image is for.
_IMAGE_TYPE = re.compile(rb"(?:ORIGINAL|DERIVED) ?\\[A-Z ]*\\([A-Z]*)")
_ACCESSORIES = (b"LOCALIZER", b"OVERVIEW", b"LABEL", b"THUMBNAIL")
_DEFLATED = b"1.2.840.10008.1.2.1.99"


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
        self._patterns = patterns_in(exclude)
        self._is_excluded: Callable[[str], object] | None = None
        self._unknown: list[str] = []
        self._has_skipped = False
        self._real_path = functools.cache(os.path.realpath)
        self.root = ""
        self.left_out: list[str] = []

    def find(self, sources: list[str], is_list: bool) -> list[str]:
        """List the images. Those that are named keep their repeats, and the others count once."""
        if not sources:
            raise ValueError("No images found: the list of paths is empty. Pass a folder or files.")
        self._start_at(names.common_folder([self._root_of(source) for source in sources]))
        listings: list[list[str] | None] = []
        for source in sources:
            try:
                listings.append(self._unpacked(source, self._files_in(source)))
            except OSError as error:
                if not is_list:
                    raise
                self._report(source, error)
                listings.append(None)  # It keeps its place, so that the rest line up with labels.
        named = [source for source, files in zip(sources, listings, strict=True) if files is None]
        seen = set(map(self._identity, named if any(listings) else ()))
        paths = []
        for source, files in zip(sources, listings, strict=True):
            if files is None:  # A file that is named is an image, whatever it is called.
                paths += self._kept([source])
            elif len(sources) == 1 and not WILDCARD.search(source):
                paths += self._images_in(source, files)
            else:
                paths += self._unseen(self._images_in(source, files), seen)
        if not paths:
            cause = f"exclude={self._patterns} leaves none" if self._patterns else "none is intact"
            raise ValueError(Message(f"No images found in {sources[0]}: {cause}."))
        self.left_out = self._unseen(self.left_out, seen)
        if unknown := sorted(set(self._unknown).intersection(self.left_out)):
            warn(_left_out_message(unknown), DataWarning)
        return paths

    def among(self, paths: list[str], root: str) -> list[str]:
        """Those of an earlier listing that are not excluded."""
        self._start_at(root)
        return self._kept(paths)

    def _start_at(self, root: str) -> None:
        self.root = root
        self._is_excluded = excluder(self._patterns, root) if self._patterns else None

    def _kept(self, paths: list[str]) -> list[str]:
        if (is_excluded := self._is_excluded) is None:
            return paths
        return [path for path in paths if not is_excluded(names.within(self.root, path))]

    def _identity(self, path: str) -> tuple[str, str]:
        """The same for a file whichever way its folder is spelt, or linked to."""
        folder = names.folder_of(path)
        return self._real_path(folder), path[len(folder) :]

    def _unseen(self, paths: list[str], seen: set[tuple[str, str]]) -> list[str]:
        unseen = []
        for path in paths:
            if (identity := self._identity(path)) not in seen:
                seen.add(identity)
                unseen.append(path)
        return unseen

    def _report(self, path: str, error: OSError) -> None:
        if len(self._kept([path, path + "/"])) == 2:  # "locked/*" excludes the folder too.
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

    def _unpacked(self, source: str, files: list[str] | None) -> list[str] | None:
        """Their members, if the files are all archives and were not just found in a folder."""
        if not files or not all(map(is_archive, files)) or os.path.isdir(source):
            return files
        archives = self._kept(sorted(files))  # If all are excluded, that shows in the next step.
        return [file for each in archives for file in self._members(each)] if archives else files

    def _images_in(self, source: str, files: list[str]) -> list[str]:
        kept = self._kept(files)
        if not kept and (files or self._has_skipped):
            return []

        by_role: dict[Role, list[str]] = {role: [] for role in Role}
        for file in kept:  # In their stored order, for the sake of a compressed tar.
            try:
                by_role[_role_of(file, self._storage, self._has_reader)].append(file)
            except OSError as error:
                self._on_error(file, error)
        # A series leaves out its localizers, but those that stand alone are what was meant.
        images = by_role.pop(Role.IMAGE) + (by_role.pop(Role.DICOM) or by_role.pop(Role.ACCESSORY))
        self._report_unreadable(sorted(by_role[Role.UNREADABLE]), images)
        if not images:
            raise _no_images(source, len(kept), min(by_role[Role.UNKNOWN] or kept, default=None))
        self._unknown += by_role[Role.UNKNOWN]
        del by_role[Role.COMPANION]
        self.left_out += sorted(file for others in by_role.values() for file in others)
        return sorted(images)

    def _report_unreadable(self, paths: list[str], images: list[str]) -> None:
        """A raw file beside its own JPEG is no loss."""
        developed = {names.without_extension(image) for image in images} if paths else set()
        for path in paths:
            is_raw = names.extension_of(path) in _RAW
            if not (is_raw and names.without_extension(path) in developed):
                advice = Message(" Convert such files to PNG or TIFF", *_to_exclude(path))
                self._on_error(path, read_error(path, "its format is not supported.", advice))

    def _files_in(self, source: str) -> list[str] | None:
        """All that are not hidden, or None if the source is one file and no archive."""
        if source in self._storage.encoded:
            return None
        if os.path.isdir(source):
            return _files_under([source], self._report)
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
            files = _glob(source, self._report) if WILDCARD.search(source) else []
            if not files and "*" not in source and "?" not in source:
                raise FileNotFoundError(errno.ENOENT, "No such file or folder", source)
        return None if files == [source] and not is_archive(source) else files

    def _list_url(self, url: str) -> list[str]:
        return remote.list_url(url, self._storage.max_bytes, self._report)

    def _members(self, archive: str) -> list[str]:
        try:
            members = self._storage.archive(archive).index
        except OSError as error:
            self._on_error(archive, error)
            self._has_skipped = True
            return []
        return [f"{archive}/{name}" for name in members if not names.is_hidden(name)]

    def _part_of_archive(self, source: str, archive: str, part: str) -> list[str] | None:
        if self._storage.archive(archive).index.get(part):
            return None
        members, part = self._members(archive), part.strip("/")
        folder = f"{archive}/{part}".rstrip("/") + "/"
        if found := [path for path in members if path.startswith(folder)]:
            return found
        if not WILDCARD.search(part):
            cause = "No such file or folder in the archive"
            raise FileNotFoundError(errno.ENOENT, cause, names.shown(source))
        return _matching(members, archive, part)

    def _part_of_each_archive(self, source: str) -> list[str] | None:
        """None unless a glob of archives goes on inside them, as ``shards/*.tar/*.png`` does."""
        end = names.MEMBER.search(source)
        if not end or not WILDCARD.search(pattern := names.without_query(source[: end.end()])):
            return None
        found = self._list_url(pattern) if is_url(pattern) else _glob(pattern, self._report)
        if not found or not all(map(is_archive, found)) or os.path.lexists(source):
            return None
        part = source[end.end() :].replace(os.sep, "/").strip("/")
        return [
            path
            for archive in self._kept(sorted(found))
            for path in _matching(self._members(archive), archive, part)
        ]


def _files_under(folders: list[str], on_error: OnError) -> list[str]:
    return [file for _, files in _walk(folders, on_error) for file in files]


def _walk(roots: list[str], on_error: OnError) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder in or under ``roots``, with its files, once however many links it has."""
    # A link to a folder above a root is a loop too, and would bring in the root's neighbours.
    real_roots = {os.path.realpath(root) for root in roots}
    seen = {str(parent) for root in real_roots for parent in Path(root).parents} - real_roots
    pending = deque(roots)
    while pending:
        folder = pending.popleft()
        real_path = os.path.realpath(folder)
        if real_path in seen:
            continue
        seen.add(real_path)
        folders, files = _entries(folder, on_error)
        for subfolder in folders:  # Links come last, so that a folder is known by its own name.
            if os.path.islink(subfolder):
                pending.append(subfolder)
            else:
                pending.appendleft(subfolder)
        yield folder, files


def _entries(folder: str, on_error: OnError, pattern: str = "") -> tuple[list[str], list[str]]:
    """Return the folders and the files in ``folder`` that are not hidden, and match."""
    try:
        with os.scandir(folder or os.curdir) as found:
            entries = [entry for entry in found if not names.is_hidden(entry.name)]
    except OSError as error:
        on_error(folder, error)
        return [], []
    folders, files, start = [], [], os.path.join(folder, "")
    for entry in entries:
        path = start + entry.name
        if pattern and not fnmatch.fnmatch(entry.name, pattern):
            continue
        if entry.is_symlink() and not os.path.exists(path):
            files += _dead_link(path, on_error)
        elif entry.is_file():  # Opening a pipe or a device could block for ever.
            files.append(path)
        elif entry.is_dir():
            folders.append(path)
    return sorted(folders), files


def _dead_link(link: str, on_error: OnError) -> list[str]:
    """One that is named like an image keeps its place, and is an error when it is read."""
    if is_named_as_image(link):
        return [link]
    if names.extension_of(link) not in _LABELS and not os.path.islink(os.path.realpath(link)):
        cause = "Mount it, exclude it or skip errors: there is a link to something missing"
        on_error(link, FileNotFoundError(errno.ENOENT, cause, link))
    return []


def _glob(pattern: str, on_error: OnError) -> list[str]:
    """Return the files that match, and those under the folders that match.

    The standard ``glob`` follows link loops, hides unreadable folders, and takes the brackets in
    the name of an existing folder for a pattern.
    """
    anchor = Path(pattern).anchor
    start = anchor or ("./" if pattern.startswith("./") else "")
    folders, files = [start], list[str]()
    for part in Path(pattern).relative_to(anchor).parts:
        parents, folders, files = folders, [], []
        for parent in parents:
            literal = os.path.join(parent, part)
            if part == "**":
                folders += [folder for folder, _ in _walk([parent], on_error)]
            elif os.path.exists(literal):
                (folders if os.path.isdir(literal) else files).append(literal)
            elif os.path.lexists(literal):
                files += _dead_link(literal, on_error)
            elif WILDCARD.search(part):
                subfolders, contents = _entries(parent, on_error, part)
                folders += subfolders
                files += contents
    return files + _files_under(folders, on_error)


class Role(Enum):
    IMAGE = auto()
    DICOM = auto()
    ACCESSORY = auto()  # A DICOM localizer, overview, label or thumbnail.
    UNREADABLE = auto()  # An image, in a format that cannot be read.
    COMPANION = auto()  # A label or a sidecar.
    UNKNOWN = auto()  # It may hold pixels, for all that can be told.
    TEXT = auto()
    OTHER = auto()


def is_named_as_image(path: str) -> bool:
    return names.without_query(path).lower().endswith(_EXTENSIONS)


def image_extension(path: str) -> str:
    """Such as ``.HEIC`` or ``.nii.gz``, as the path spells it. Empty if it is no format's."""
    plain = names.without_query(path)
    return next((plain[-len(each) :] for each in _EXTENSIONS if plain.lower().endswith(each)), "")


def _role_of(path: str, storage: Storage, has_reader: bool) -> Role:
    """Judge a file by its extension or, where that says nothing, by its first bytes.

    An image that needs an extra is an image: reading it says what to install.
    """
    if path.lower().endswith(_ALWAYS_IMAGES):
        return Role.IMAGE
    extension = names.extension_of(path)
    if extension in _LABELS:
        return Role.COMPANION
    if has_reader:
        return Role.IMAGE
    if extension in _SIDECARS or extension.endswith("~"):
        return Role.COMPANION
    if extension in _UNSUPPORTED:
        return Role.UNREADABLE
    named = _BY_EXTENSION.get(image_extension(path).lower())
    if named is not None and named.holds_image is None:
        return Role.IMAGE
    try:
        with storage.open_start(path) as file:
            role = _role_by_content(file)
    except Exception as error:
        if isinstance(error, OSError) and not (named or extension in _NO_PIXELS):
            raise
        role = Role.UNKNOWN
    if role is Role.UNKNOWN and extension in _NO_PIXELS:
        return Role.OTHER
    return Role.IMAGE if named and role in (Role.UNKNOWN, Role.TEXT) else role


def _role_by_content(file: BinaryIO) -> Role:
    start = file.read(_TEXT_BYTES)
    head = start[: file.seek(min(SIGNATURE_BYTES, len(start)))]
    if start.startswith((b"#?RADIANCE", b"#?RGBE")):  # Other .hdr files are headers.
        return Role.UNREADABLE
    if (row := identify(head)) is None:
        return Role.UNKNOWN if _NOT_TEXT.search(start) else Role.TEXT
    with suppress(Exception):  # If it is damaged or needs an extra, reading it will say so.
        if row.holds_image and not row.holds_image(file, head):
            return Role.COMPANION if row.name == ".npy" else Role.OTHER
    if row.name != "DICOM":
        return Role.IMAGE
    if _DEFLATED in head:  # All that follows the meta group, whose length comes first.
        deflated = start[144 + int.from_bytes(start[140:144], "little") :]
        start = zlib.decompressobj(-zlib.MAX_WBITS).decompress(deflated, _TEXT_BYTES)
    kind = _IMAGE_TYPE.search(start)
    return Role.ACCESSORY if kind and kind[1] in _ACCESSORIES else Role.DICOM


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


def patterns_in(exclude: object) -> list[str]:
    if exclude is None:
        return []
    patterns = [exclude] if isinstance(exclude, str | os.PathLike) else exclude
    if not isinstance(patterns, list | tuple | set) or not all(
        isinstance(pattern, str | os.PathLike) for pattern in patterns
    ):
        raise TypeError(f"exclude must be a glob pattern or a list of them; got {exclude!r}.")
    return [os.fspath(each) for each in patterns]


def excluder(patterns: list[str], root: str = "") -> Callable[[str], object]:
    """A test of a path within ``root``. A pattern may match a file or a folder.

    It may start in any folder, or with the root, as ``data/masks`` does where that is ``data``.
    """
    folders = names.within("", os.path.abspath(root)).rstrip("/").split("/")
    roots = ["/".join(folders[index:]) + "/" for index in range(len(folders))] if root else []
    globs = []
    for pattern in patterns:
        plain = names.within("./", pattern).removeprefix("**/").strip("/")
        whole = names.within("", os.path.abspath(os.path.expanduser(pattern)))
        globs += [plain, f"*/{plain}"]
        globs += [p.removeprefix(r) for p in (plain, whole) for r in roots if p.startswith(r)]
    globs += [each.replace("[", "[[]") for each in globs]  # A name may have brackets.
    composed = functools.partial(unicodedata.normalize, "NFC")
    forms = (fnmatch.translate(composed(each + end)) for each in globs for end in ("", "/*"))
    match = re.compile("|".join(forms)).match
    return lambda name: match(composed(name))


def _no_images(source: str, n_files: int, example: str | None) -> ValueError:
    found = f"No images found in {source}, among {n_files} files"
    found += f", such as {example}. " if example else ". "
    advice = (
        f"Check the path: it should hold {FORMAT_NAMES} files that are not hidden. In a glob, '**' "
        "searches subfolders, and letter case matters."
    )
    if example and is_archive(example):
        advice = "To read archives, name them, or give a glob of them alone."
    return ValueError(Message(found, advice))


def _left_out_message(paths: list[str]) -> Message:
    advice = "name the archive" if is_archive(paths[0]) else "convert them to PNG or TIFF"
    cause = f"Left out {len(paths)} file(s) that may hold pixels, such as {paths[0]}. To use them, "
    return Message(cause, advice, *_to_exclude(paths[0]))


def _to_exclude(path: str) -> tuple[str | Cure, ...]:
    name = os.path.basename(names.without_query(path))
    cure = Cure("exclude", f"*{extension}" if (extension := os.path.splitext(name)[1]) else name)
    reader = ForPython("" if is_archive(path) else ", or pass a reader")
    return reader, ". If they do not belong, ", cure, ForPython(" to ImageFiles"), "."
