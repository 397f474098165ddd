"""Fitting files on a Dask cluster. Importing this needs distributed.

Each share of the files is a task of its own, not a partition of a bag, so that its end moves the
progress bar and brings back what was skipped, which would otherwise stay in a worker's log.
"""

import functools
import itertools
import math
import os
import uuid
from collections.abc import Callable
from typing import TypeVar

from distributed import Client
from sklearn.base import clone

from imgnorm import ImageFiles, ZNormalizer
from imgnorm._core.messages import message_of, warn
from imgnorm._engine.groups import Label
from imgnorm._io import check_files, every_file
from imgnorm._io.errors import ImageReadError, read_error
from imgnorm._io.image_files import (
    complaints_of,
    portable,
    report_caveat,
    report_error,
    storage_of,
    use_storage,
)
from imgnorm._io.names import is_url
from imgnorm._io.storage import Storage

Result = TypeVar("Result")
Learn = Callable[[ZNormalizer, ImageFiles, ImageFiles | None, list[Label] | None], Result]

CONNECT_SECONDS = 5
_MAX_TASKS = 4096


def fit(
    address: str,
    learn: Learn[Result],
    blank: ZNormalizer,
    files: ImageFiles,
    masks: ImageFiles | None,
    groups: list[Label] | None,
    on_progress: Callable[[int], object],
) -> dict[str, Result]:
    """What ``learn`` gives for each share, by its first file. ``files`` raises or skips errors."""
    check_files(files, blank.on_mismatch)  # A share may hold only one sort of file.
    names = {_absolute(path): path for path in every_file(files) + (masks.paths if masks else [])}
    blank = clone(blank).set_params(n_threads=1)  # Dask runs a task on each core already.
    task = functools.partial(_fit_share, learn=learn, blank=blank, run=uuid.uuid4().hex)
    parts, results = _parts(files), {}
    with _connect(address) as client:
        futures = client.map(
            task,
            [portable(files, part, _absolute) for part in parts],
            [masks and portable(masks, part, _absolute) for part in parts],
            [groups and [groups[index] for index in part] for part in parts],
            pure=False,
        )
        for future, part in zip(futures, parts, strict=True):  # In order, so that a run repeats.
            results[files.paths[part[0]]], complaints, mismatch = future.result()
            for path, complaint in complaints:
                if isinstance(complaint, ImageReadError):
                    complaint = read_error(names[path], complaint.reason, complaint.advice)
                report = report_error if isinstance(complaint, OSError) else report_caveat
                report(files, names[path], complaint)
            if mismatch:
                warn(mismatch)
            on_progress(len(part))
    return results


def _parts(files: ImageFiles) -> list[list[int]]:
    """The indices in each share. A compressed tar is one share, or each would decompress it."""
    size = math.ceil(len(files) / min(math.sqrt(len(files)) * 4, _MAX_TASKS))

    def share_of(index: int) -> str | int:
        place = storage_of(files).place_in_stream(files.paths[index])
        return place[0] if place else index // size

    return [list(part) for _, part in itertools.groupby(range(len(files)), share_of)]


def _absolute(path: str) -> str:
    """The workers have current folders of their own."""
    return path if is_url(path) else os.path.join(os.getcwd(), path)  # noqa: PTH109, PTH118


def _fit_share(
    files: ImageFiles,
    masks: ImageFiles | None,
    groups: list[Label] | None,
    *,
    learn: Learn[Result],
    blank: ZNormalizer,
    run: str,
) -> tuple[Result, list[tuple[str, OSError | str]], str | None]:
    """The result, the files' complaints, and any mismatch that the client is to warn of."""
    use_storage(files, _storage_for(run, files.max_bytes))
    if masks is not None:
        use_storage(masks, _storage_for(run, masks.max_bytes))
    # Warnings cannot be caught for one thread alone, so a mismatch is caught as an error.
    warns, mismatch = blank.on_mismatch == "warn", None
    try:
        strict = clone(blank).set_params(on_mismatch="raise") if warns else blank
        result = learn(strict, files, masks, groups)
    except ValueError as error:
        if not warns:
            raise
        mismatch = message_of(error)
        result = learn(clone(blank).set_params(on_mismatch="ignore"), files, masks, groups)
    return result, complaints_of(files) + (complaints_of(masks) if masks else []), mismatch


@functools.lru_cache(maxsize=2)
def _storage_for(run: str, max_bytes: int) -> Storage:
    """So that a worker reads an archive's index once, and not once for each share."""
    return Storage(max_bytes=max_bytes)


def _connect(address: str) -> Client:
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"Cannot reach a Dask scheduler at {address} ({str(error).rstrip('.')}). "
            "Check the address, and that 'dask scheduler' is running there."
        ) from error
    if not client.nthreads():
        warn(f"The scheduler at {address} has no workers yet. Waiting for one.")
    return client
