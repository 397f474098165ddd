"""Fitting files on a Dask cluster.

Each share of the files is a task of its own, not a partition of a bag, so that its end moves the
progress bar and brings back what was skipped, which would otherwise stay in a worker's log.
"""

import math
from pathlib import Path
from typing import Any

from sklearn.base import clone

from imgnorm import ImageFiles, ZNormalizer
from imgnorm._cli.messages import progress_bar
from imgnorm._core.statistics import NOTHING, Statistics
from imgnorm._core.warnings import warn
from imgnorm._formats.images.errors import ImageReadError, read_error

CONNECT_SECONDS = 5
_MAX_TASKS = 4096


class _Share(ImageFiles):
    """Files that keep their complaints, for the client to make."""

    def __init__(self, paths: list[str], max_bytes: int) -> None:
        self.errors: list[tuple[str, OSError]] = []
        self.caveats: list[tuple[str, str]] = []
        super().__init__(paths, max_bytes=max_bytes)

    def _report_error(self, path: str, error: OSError) -> None:
        self.errors.append((path, error))

    def _report_caveat(self, path: str, caveat: str | None) -> None:
        if caveat:
            self.caveats.append((path, caveat))


def fit(normalizer: ZNormalizer, files: ImageFiles, address: str) -> None:
    """As in a local fit, ``files`` raises or skips its errors."""
    # The workers have current folders of their own.
    paths = [str(Path(path).absolute()) for path in files.paths]
    names = dict(zip(paths, files.paths, strict=True))
    size = math.ceil(len(paths) / min(math.sqrt(len(paths)) * 4, _MAX_TASKS))
    shares = [paths[start : start + size] for start in range(0, len(paths), size)]
    blank = clone(normalizer).set_params(n_threads=1)  # Dask runs a task on each core already.
    wanted, total = normalizer._wanted(), NOTHING

    with _connect(address) as client, progress_bar("Fitting", len(paths)) as bar:
        tasks = client.map(_fit_share, shares, blank=blank, max_bytes=files.max_bytes, pure=False)
        for task, share in zip(tasks, shares, strict=True):  # In order, so that a run repeats.
            statistics, errors, caveats = task.result()
            for path, error in errors:
                if isinstance(error, ImageReadError):
                    error = read_error(names[path], error.reason, error.advice)
                files._report_error(names[path], error)
            for path, caveat in caveats:
                files._report_caveat(names[path], caveat)
            total = wanted.merged([total, statistics])
            bar.update(len(share))
    if total.n_images:
        normalizer._replace_fitted(normalizer._state_for(total))


def _fit_share(
    paths: list[str], blank: ZNormalizer, max_bytes: int
) -> tuple[Statistics, list[tuple[str, OSError]], list[tuple[str, str]]]:
    """Statistics travel with the names of their files, for messages. A normaliser does not."""
    share = _Share(paths, max_bytes)
    fitted = clone(blank).partial_fit(share)
    return fitted._statistics, share.errors, share.caveats


def _connect(address: str) -> Any:
    from distributed import Client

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
