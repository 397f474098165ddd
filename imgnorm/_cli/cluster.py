"""Fitting files on a Dask cluster.

Each share of the files is a task of its own, not a partition of a bag, so that its end moves the
progress bar and brings back what was skipped, which would otherwise stay in a worker's log.
"""

import functools
import itertools
import math
import os
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from sklearn.base import clone

from imgnorm import ImageFiles, ZNormalizer
from imgnorm._cli.summary import Account
from imgnorm._core.messages import warn
from imgnorm._core.statistics import NOTHING, Statistics
from imgnorm._io import Inspection, decode_files, stored_order
from imgnorm._io.errors import ImageReadError, read_error
from imgnorm._io.masks import MaskFiles
from imgnorm._io.names import is_url
from imgnorm._io.storage import Storage

CONNECT_SECONDS = 5
_MAX_TASKS = 4096


class _Share(ImageFiles):
    """Files that keep their complaints, for the client to make."""

    def __init__(self, files: ImageFiles, paths: list[str]) -> None:
        # Each share is pickled, so it holds nothing of the other files.
        vars(self).update(vars(files), source=None, paths=paths, left_out=[], skipped=[])
        self.errors: list[tuple[str, OSError]] = []
        self.caveats: list[tuple[str, str]] = []

    def _report_error(self, path: str, error: OSError) -> None:
        self.errors.append((path, error))

    def _report_caveat(self, path: str, caveat: str | None) -> None:
        if caveat:
            self.caveats.append((path, caveat))


class _MaskShare(_Share, MaskFiles):
    pass


class _Result(NamedTuple):
    """Statistics travel with the names of their files, for messages. A normaliser does not."""

    statistics: Statistics
    account: Account
    errors: list[tuple[str, OSError]]
    caveats: list[tuple[str, str]]


def measure(
    normalizer: ZNormalizer,
    files: ImageFiles,
    masks: ImageFiles | None,
    account: Account,
    on_progress: Callable[[int], object],
    address: str,
) -> Statistics:
    """As in a local fit, ``files`` raises or skips its errors."""
    names = {_absolute(path): path for path in files._every_file() + (masks.paths if masks else [])}
    parts = _parts(files)
    shares = [_share(_Share, files, part) for part in parts]
    mask_shares = [masks and _share(_MaskShare, masks, part) for part in parts]
    blank = clone(normalizer).set_params(n_threads=1)  # Dask runs a task on each core already.
    shared = {"blank": blank, "each_image": account.each_image, "run": uuid.uuid4().hex}
    spec, total = normalizer._fit_spec(), NOTHING

    with _connect(address) as client:
        tasks = client.map(_measure_share, shares, mask_shares, pure=False, **shared)
        for task, share in zip(tasks, shares, strict=True):  # In order, so that a run repeats.
            result = task.result()
            for path, error in result.errors:
                if isinstance(error, ImageReadError):
                    error = read_error(names[path], error.reason, error.advice)
                files._report_error(names[path], error)
            for path, caveat in result.caveats:
                files._report_caveat(names[path], caveat)
            total = spec.merged([total, result.statistics])
            account.add(result.account)
            on_progress(len(share))
    return total


def show_probes(inspection: Inspection, files: ImageFiles) -> None:
    """The images were decoded elsewhere, so the few that are looked at are read again."""
    probes = _Share(files, sorted(inspection.probes))
    for decoded in decode_files(probes, 1, piecewise=True, order=stored_order(probes)):
        if decoded[1] is not None:
            inspection.see(*decoded)


def _parts(files: ImageFiles) -> list[list[int]]:
    """The indices in each share. A compressed tar is one share, or each would decompress it."""
    size = math.ceil(len(files) / min(math.sqrt(len(files)) * 4, _MAX_TASKS))

    def share_of(index: int) -> str | int:
        place = files._storage.place_in_stream(files.paths[index])
        return place[0] if place else index // size

    return [list(part) for _, part in itertools.groupby(range(len(files)), share_of)]


def _share(kind: type[_Share], files: ImageFiles, indices: list[int]) -> _Share:
    paths = [files.paths[index] for index in indices]
    share = kind(files, list(map(_absolute, paths)))
    stacks = (files._stacks[path] for path in paths if path in files._stacks)
    share._stacks = {_absolute(stack[0]): list(map(_absolute, stack)) for stack in stacks}
    return share


def _absolute(path: str) -> str:
    """The workers have current folders of their own."""
    return path if is_url(path) else os.path.join(os.getcwd(), path)  # noqa: PTH109, PTH118


def _measure_share(
    files: _Share, masks: _Share | None, blank: ZNormalizer, each_image: bool, run: str
) -> _Result:
    files._storage = _storage_of(run, "images")
    if masks is not None:
        masks._storage = _storage_of(run, "masks")
    account = Account(each_image)
    statistics = account.measure(blank, files, masks)
    errors, caveats = files.errors, files.caveats
    if masks is not None:
        errors, caveats = errors + masks.errors, caveats + masks.caveats
    return _Result(statistics, account, errors, caveats)


@functools.lru_cache(maxsize=2)
def _storage_of(run: str, role: str) -> Storage:
    """So that a worker reads an archive's index once, and not once for each share."""
    return Storage()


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
