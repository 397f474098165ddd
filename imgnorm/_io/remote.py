"""Opening files and listing folders at URLs, through fsspec.

The exceptions of fsspec and of its clients quote whole URLs, with their passwords and signatures.
So every request runs inside ``_request``, which replaces them.
"""

import errno
import io
import math
import re
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar, cast

from imgnorm._core.messages import Message
from imgnorm._io import names
from imgnorm._io.errors import Refusal, read_error, read_whole
from imgnorm._io.web_index import entries_in_page

# How long a web server may stay silent before it is given up on.
TIMEOUT_SECONDS = 20

# A file of up to this size is fetched whole. One request is quicker than many, and also works with
# a server that cannot send parts of a file.
_WHOLE_BYTES = 32 << 20

_WEB_PROTOCOL = re.compile(r"(https?)://")
_LETTER = re.compile(r"[a-z]")
_HTML_TYPES = ("text/html", "application/xhtml+xml")
_NOT_FOUND_STATUSES = (404, 410)
_DENIED_STATUSES = (401, 403)

Result = TypeVar("Result")


class Servers:
    """Access to the files and folders at URLs.

    fsspec reuses its file systems, and their cached listings never expire. So that new files
    are seen, each file system forgets its listings when this object first uses it.
    """

    def __init__(self) -> None:
        self._refreshed_ids: set[int] = set()

    def open(self, url: str, max_bytes: float) -> BinaryIO:
        """Open a file. ``max_bytes`` bounds a response whose length is not declared."""
        try:
            return _request(url, self._open_file, url, max_bytes)
        except FileNotFoundError:
            direct_url = _without_cache(url)
            if direct_url == url:
                raise
        # fsspec's caches report every failure of a web server as not found, so ask it directly.
        return _request(url, self._open_file, direct_url, max_bytes)

    def is_file(self, url: str) -> bool:
        """Return whether there is a file at a URL, and not a folder or nothing."""
        try:
            return self._details(url)["type"] == "file"
        except (FileNotFoundError, PermissionError):
            # A server may deny access to a folder and still give out the files in it.
            return False

    def entries(self, url: str, max_bytes: float) -> list[str]:
        """Return the names in a folder, with a slash after those of folders. A file has none."""
        if names.is_web_url(url):
            return self._web_entries(_without_cache(url), max_bytes)
        if self.is_file(url):
            return []
        system, folder = _request(url, self._file_system, url)
        entries = []
        for details in _request(url, system.ls, folder, detail=True):
            path = details["name"].strip("/")
            if path == folder.strip("/"):  # Object stores may list the folder among its entries.
                continue
            name = path.rpartition("/")[2]
            if details["type"] == "directory":
                name += "/"
            entries.append(name)
        return entries

    def _web_entries(self, url: str, max_bytes: float) -> list[str]:
        """Return the names that a folder's index page links to, or none if ``url`` is a file."""
        content_type = self._details(url).get("mimetype", "text/html")
        if content_type not in _HTML_TYPES:
            if not names.without_query(url).endswith("/"):
                return []
            reason = f"the server lists this folder as {content_type}, and not as a web page."
            raise read_error(url, reason, " Pass a list of the files' URLs.")
        # fsspec's own ls would read a page of any size.
        with self.open(url, max_bytes) as page:
            text = page.read().decode(errors="ignore")
        entries = entries_in_page(text, names.without_credentials(url))
        return [self._with_slash_if_folder(url, entry) for entry in entries]

    def _with_slash_if_folder(self, folder_url: str, entry: str) -> str:
        """Add the slash that some index pages leave off their links to subfolders.

        Only the server can tell such a folder from a file, so it is asked about each name that
        has no ordinary extension, such as ``train`` or ``v1.0``.
        """
        if entry.endswith("/") or "?" in entry or _LETTER.search(names.extension_of(entry)):
            return entry
        address, query = names.split_query(folder_url)
        link = f"{address.removesuffix('/')}/{entry}"
        # An ordinary page is HTML too, but has no address with a slash.
        if self._is_web_page(link + query) and self._is_web_page(f"{link}/{query}"):
            return entry + "/"
        return entry

    def _is_web_page(self, url: str) -> bool:
        """Return whether the server answers with HTML. Reading the URL reports any failure."""
        try:
            return self._details(url).get("mimetype") in _HTML_TYPES
        except OSError:
            return False

    def _open_file(self, url: str, max_bytes: float) -> BinaryIO:
        """Fetch a small file whole, or open a large one to be fetched in parts."""
        system, path = self._file_system(url)
        file = system.open(path, "rb")
        if isinstance(file, io.BytesIO):
            # The memory file system gives every caller the same object, with one position.
            return io.BytesIO(file.getvalue())
        size = getattr(file, "size", math.inf)
        if size and size > _WHOLE_BYTES:
            return cast("BinaryIO", _LargeFile(file, url, max_bytes))
        with file:
            if not size:  # The server did not declare it.
                return read_whole(file, max_bytes)
            return io.BytesIO(file.read(size))

    def _details(self, url: str) -> dict[str, object]:
        """Return what fsspec knows of a URL, such as its ``type`` and its ``mimetype``."""
        system, path = _request(url, self._file_system, url)
        return _request(url, system.info, path)

    def _file_system(self, url: str) -> tuple[Any, str]:
        """Return a URL's file system and its path there, dropping old listings on first use."""
        system, path = file_system(url)
        if id(system) not in self._refreshed_ids:
            self._refreshed_ids.add(id(system))
            _forget_listings(system)
        return system, path


def _forget_listings(system: Any) -> None:
    """Drop the cached listings of a file system, and of any that it wraps, as a cache does."""
    from fsspec import AbstractFileSystem

    while isinstance(system, AbstractFileSystem):
        system.invalidate_cache()
        system.dircache.clear()  # invalidate_cache does nothing unless a subclass overrides it.
        system = getattr(system, "fs", None)


class _LargeFile(io.BufferedIOBase):
    """A remote file that is fetched as it is read, and whose errors hold no secrets."""

    def __init__(self, file: BinaryIO, url: str, max_bytes: float) -> None:
        self._file = file
        self._url = url
        self._max_bytes = max_bytes

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._file.seek(offset, whence)
        return self._file.tell()

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return _request(self._url, read_whole, self._file, self._max_bytes).getvalue()
        return _request(self._url, self._file.read, size)

    def close(self) -> None:
        self._file.close()


def file_system(url: str) -> tuple[Any, str]:
    """Return fsspec's file system for a URL, and the path in that file system."""
    import fsspec

    # These endings are ours: "#" closes an archive's query, and "?" says that a file has no
    # sidecar. A signature would no longer match if the server saw them.
    if names.without_query(url) != url:
        url = url.removesuffix("#").removesuffix("?")

    web_protocol = _WEB_PROTOCOL.search(url)
    if web_protocol is None:
        return fsspec.core.url_to_fs(url)
    options = {web_protocol[1]: {"client_kwargs": _web_client_options()}}
    return fsspec.core.url_to_fs(url, **options)


def _web_client_options() -> dict[str, object]:
    """Return aiohttp's options: our time limits, overridden by the user's settings in fsspec."""
    import aiohttp
    import fsspec

    timeout = aiohttp.ClientTimeout(sock_connect=TIMEOUT_SECONDS, sock_read=TIMEOUT_SECONDS)
    options: dict[str, object] = {"timeout": timeout}
    for protocol in ("http", "https"):
        settings = fsspec.config.conf.get(protocol, {})
        options.update(settings.get("client_kwargs", {}))
    return options


def _without_cache(url: str) -> str:
    """Return a web address without a prefix such as ``simplecache::``. Other URLs are unchanged."""
    web_protocol = _WEB_PROTOCOL.search(url)
    if web_protocol and names.is_web_url(url):
        return url[web_protocol.start() :]
    return url


def _request(url: str, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Call a function that asks a server for ``url``, and raise its failure without secrets."""
    try:
        return function(*args, **kwargs)
    except (MemoryError, Warning):
        raise
    except Exception as error:
        failure = _error_for_user(error, names.shown(url))
    # Raised inside the except block, it would keep the original as its __context__.
    raise failure


def _error_for_user(error: BaseException, shown_url: str) -> Exception:
    """Translate the exception of a failed request into one that names the URL and the cause."""
    if isinstance(error, ImportError):
        return ImportError(
            Message(f"Cannot read {shown_url}: {error}. Install the package that it needs.")
        )
    if isinstance(error, Refusal):
        return read_error(shown_url, error.args[0], "")

    # fsspec reports any failure of a web server as not found, with the real one as the cause.
    if isinstance(error, FileNotFoundError) and _WEB_PROTOCOL.search(shown_url):
        error = error.__cause__ or error

    status = getattr(error, "status", None)
    status_note = f" ({status})" if status else ""
    if status in _NOT_FOUND_STATUSES or isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, f"No such file or folder{status_note}", shown_url)
    if status in _DENIED_STATUSES or isinstance(error, PermissionError):
        return PermissionError(errno.EACCES, f"Permission denied{status_note}", shown_url)

    if status:
        reason = f"the server answered {status} {getattr(error, 'message', '')}."
    elif "Timeout" in type(error).__name__:  # Each client library has classes of its own.
        reason = f"it timed out. A web server may be silent for {TIMEOUT_SECONDS} seconds."
    else:
        reason = f"the request failed ({type(error).__name__}: {error})."
    return read_error(shown_url, reason, " Check the address and the server, and try again.")
