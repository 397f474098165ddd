"""Fitting files on a Dask cluster, for ``fit --scheduler``. Importing this needs distributed.

The files are cut into chunks, and each chunk is a task of its own, not a partition of a bag. So the
end of a task can move the progress bar, and can bring back its errors and warnings, which would
otherwise stay in a worker's log.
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
# Fits a copy of a normaliser, given files, their masks and their groups.
Learn = Callable[[ZNormalizer, ImageFiles, ImageFiles | None, list[Label] | None], Result]
Complaint = OSError | str  # Why a file could not be read, or a warning about one that could.

CONNECT_SECONDS = 5
_MAX_TASKS = 4096  # Each task costs the scheduler time, and the client a merge.


def fit(
    address: str,
    learn: Learn[Result],
    unfitted: ZNormalizer,
    files: ImageFiles,
    masks: ImageFiles | None,
    groups: list[Label] | None,
    on_progress: Callable[[int], object],
) -> dict[str, Result]:
    """Run ``learn`` on each chunk of the files, and return its results by each one's first file.

    A file that cannot be read raises or is skipped here, as ``files`` says.
    """
    # The folder is checked as a whole, since a chunk may hold only images, or only masks.
    check_files(files, unfitted.on_mismatch)
    all_paths = every_file(files) + (masks.paths if masks else [])
    given_paths = {_absolute(path): path for path in all_paths}

    chunks = _split_into_chunks(files)
    task = functools.partial(
        _fit_chunk,
        learn=learn,
        unfitted=clone(unfitted).set_params(n_threads=1),  # Dask runs a task on each core already.
        run_id=uuid.uuid4().hex,
    )
    results = {}
    with _connect(address) as client:
        futures = client.map(
            task,
            [portable(files, chunk, _absolute) for chunk in chunks],
            [portable(masks, chunk, _absolute) if masks else None for chunk in chunks],
            [[groups[index] for index in chunk] if groups else None for chunk in chunks],
            pure=False,
        )
        # They are collected in order, so that every run gives the same numbers and messages.
        for future, chunk in zip(futures, chunks, strict=True):
            result, complaints, mismatch = future.result()
            for path, complaint in complaints:
                _report_complaint(files, given_paths[path], complaint)
            if mismatch:
                warn(mismatch)
            results[files.paths[chunk[0]]] = result
            on_progress(len(chunk))
    return results


def _split_into_chunks(files: ImageFiles) -> list[list[int]]:
    """Return the indices of the files in each task.

    A compressed tar is a single chunk, or every task would decompress it from its start.
    """
    # With a square root, a small folder is shared out too, and a large one gets long tasks.
    n_tasks = min(4 * math.sqrt(len(files)), _MAX_TASKS)
    chunk_size = math.ceil(len(files) / n_tasks)

    def chunk_key(index: int) -> str | int:
        place = storage_of(files).place_in_stream(files.paths[index])
        if place:
            return place[0]  # The archive's name.
        return index // chunk_size

    return [list(chunk) for _, chunk in itertools.groupby(range(len(files)), chunk_key)]


def _absolute(path: str) -> str:
    """Make a local path absolute, since the workers have current folders of their own."""
    if is_url(path):
        return path
    return os.path.join(os.getcwd(), path)  # noqa: PTH109, PTH118 (Path would respell it)


def _report_complaint(files: ImageFiles, path: str, complaint: Complaint) -> None:
    """Raise or warn of a worker's trouble with a file, under the path that the user gave."""
    if isinstance(complaint, ImageReadError):
        report_error(files, path, read_error(path, complaint.reason, complaint.advice))
    elif isinstance(complaint, OSError):
        report_error(files, path, complaint)
    else:
        report_caveat(files, path, complaint)


def _fit_chunk(
    files: ImageFiles,
    masks: ImageFiles | None,
    groups: list[Label] | None,
    *,
    learn: Learn[Result],
    unfitted: ZNormalizer,
    run_id: str,
) -> tuple[Result, list[tuple[str, Complaint]], str | None]:
    """Fit one chunk on a worker. Return the result, the complaints, and any mismatch to warn of."""
    use_storage(files, _shared_storage(run_id, files.max_bytes))
    if masks is not None:
        use_storage(masks, _shared_storage(run_id, masks.max_bytes))

    mismatch = None
    if unfitted.on_mismatch != "warn":
        result = learn(unfitted, files, masks, groups)
    else:
        # Warnings cannot be caught for one thread alone. So a mismatch is caught as an error,
        # and the chunk is then fitted again.
        try:
            result = learn(clone(unfitted).set_params(on_mismatch="raise"), files, masks, groups)
        except ValueError as error:
            mismatch = message_of(error)
            result = learn(clone(unfitted).set_params(on_mismatch="ignore"), files, masks, groups)

    complaints = complaints_of(files) + (complaints_of(masks) if masks else [])
    return result, complaints, mismatch


@functools.lru_cache(maxsize=2)  # One for the images, and one for the masks.
def _shared_storage(run_id: str, max_bytes: int) -> Storage:
    """Return one storage for all of a run's tasks on this worker, so an archive is indexed once."""
    return Storage(max_bytes=max_bytes)


def _connect(address: str) -> Client:
    """Connect to the scheduler, and warn if the fit will have to wait for a worker."""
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
