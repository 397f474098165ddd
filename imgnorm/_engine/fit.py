"""Fitting on any X."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from imgnorm._core.padded import Padded
from imgnorm._core.summary import Summary
from imgnorm._engine import dask
from imgnorm._engine.survey import Survey
from imgnorm._inputs import kinds
from imgnorm._inputs.batches import Batch, Reader, is_collection


def fit(
    survey: Survey, earlier: Summary, X: Any, sample_weight: Any, mask: Any, verbose: bool
) -> Summary:
    """A new summary of the ``earlier`` data and X."""
    reader = Reader(
        survey.options.layout,
        sample_weight=sample_weight,
        n_channels=None if earlier.grey else earlier.n_channels or None,
        whole_images=survey.pixel_sums,
        n_threads=survey.backend.thread_count(),
        owner=survey.owner,
    )
    if kinds.is_xarray(X):
        X = X.data
    if kinds.is_dask_array(X):
        return survey.merge(earlier, dask.summarise_array(survey, reader, X, mask, verbose))
    if kinds.is_dask_bag(X):
        if sample_weight is not None or mask is not None:
            raise ValueError(
                "A Dask bag takes no sample_weight or mask. Use a Dask array for them."
            )
        return survey.merge(earlier, dask.summarise_bag(survey, X, verbose))

    X = kinds.as_files(X) or X
    with closing(reader.read(X, mask)) as batches:
        shown = (
            _with_progress(batches, _count_images(X, survey.options.layout)) if verbose else batches
        )
        return survey.summarise(shown, earlier)


def _with_progress(batches: Iterable[Batch], total: int | None) -> Iterator[Batch]:
    from tqdm.auto import tqdm

    with tqdm(total=total, unit="image", desc="Fitting") as bar:
        for batch in batches:
            yield batch
            bar.update(batch.n_images)


def _count_images(X: Any, layout: str) -> int | None:
    """A guess for the progress bar, from what can be known without reading X."""
    if hasattr(X, "shape"):
        return X.shape[layout.index("N")] if "N" in layout and len(X.shape) == len(layout) else None
    if isinstance(X, Padded):
        return len(X.sizes)
    if isinstance(X, list | tuple) and any(getattr(x, "ndim", 0) == len(layout) for x in X):
        return None
    try:
        return len(getattr(X, "sampler", X))
    except TypeError:
        return None


def count_channels(X: Any, reader: Reader, may_be_empty: bool) -> int | None:
    """The channels in X, for normalisers that learn nothing else. Streams and files stay unread."""
    if kinds.is_stream(X) or kinds.as_files(X) is not None:
        return reader.n_channels
    if isinstance(X, Padded) or is_collection(X):
        with closing(reader.read(X)) as batches:
            first = next(batches, None)
            if first is None and not may_be_empty:
                raise no_data()
            if first is None or first.picture:
                return reader.n_channels
            return next(iter(first.tiles)).values.shape[1]
    images = reader.whole_array(X)
    reader.check(images)
    if images.length("N") == 0 and not may_be_empty:
        raise no_data()
    return reader.n_channels if images.picture else images.length("C")


def no_data() -> ValueError:
    return ValueError("X has 0 sample(s), but fit needs at least one image.")
