"""Normalising each image by its own statistics."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.metaestimators import available_if

from imgnorm._core import parameters
from imgnorm._core.arrays import INVERSE_TYPES, parse_dtype, to_numpy
from imgnorm._core.formula import PER_IMAGE_METHODS, Formula, PerImageMethod, PerImageScaling
from imgnorm._core.messages import report
from imgnorm._core.options import Options
from imgnorm._core.stretch import StretchLike, check_stretch, count_stretches
from imgnorm._core.typing import Batched, DType, Images
from imgnorm._core.units import Units
from imgnorm._engine.per_image import PerImageCollector
from imgnorm._engine.rows import RowCursor
from imgnorm._engine.transform import Plan
from imgnorm._estimators.base import Normalizer
from imgnorm._estimators.step import State
from imgnorm._sources import refuse_stream
from imgnorm._sources.base import NextTerms, Source
from imgnorm._sources.xarray import labelled_mask


class ImageStatistics(NamedTuple):
    """What ``PerImageNormalizer.statistics`` gives: two arrays of shape (n_images, n_channels)."""

    offset: np.ndarray
    scale: np.ndarray


@dataclass(eq=False, repr=False)
class PerImageNormalizer(Normalizer, saved_as="PerImageNormalizer"):
    """Normalise each image by its own statistics. It works without fitting.

    It has no ``inverse_transform``: keep ``statistics(X)``, and give them to ``restore``.

    Parameters
    ----------
    method : {"z", "minmax", "robust"}, default="z"
        Give each image mean 0 and standard deviation 1, map its ``percentiles`` onto 0..1, or give
        it median 0 and an interquartile range of 1. A constant image becomes 0.
    percentiles : (float, float) or a pair for each channel, default=(0, 100)
        The range that ``"minmax"`` maps, and that ``clip`` clips to. They are exact. Where
        the two tie, the image's minimum and maximum stand in.
    per_channel : bool, default=True
        If False, an image's channels share their statistics.
    clip : bool, default=False
        Whether to clip each image to its ``percentiles``. Statistics are of the unclipped pixels.
    {shared parameters}

    Attributes
    ----------
    n_features_in_ : int
        The number of channels that ``fit`` saw.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import PerImageNormalizer
    >>> X = np.array([[[0, 2]], [[100, 200]]], dtype=np.uint8)
    >>> PerImageNormalizer(layout="NHW").transform(X).ravel()
    array([-1.,  1., -1.,  1.], dtype=float32)
    """

    method: str = "z"
    _: KW_ONLY
    percentiles: ArrayLike = (0, 100)
    per_channel: bool = True
    clip: bool = False
    stretch: StretchLike = None

    # Unrequested, so that a Pipeline can still give a mask to another step.
    __metadata_request__transform: ClassVar = {"mask": False}
    __metadata_request__fit: ClassVar = {"mask": UNUSED}
    _notes: ClassVar = {**Normalizer._notes, "_fitted_with_mask": bool}
    _private_state = tuple(_notes)
    _for_transform_too = ("mask",)

    # Absent, not failing, so that a Pipeline knows that it cannot invert either.
    inverse_transform = available_if(lambda self: False)(Normalizer.inverse_transform)
    to_display = available_if(lambda self: False)(Normalizer.to_display)

    def fit(
        self, X: Images, y: object = None, *, mask: Images | None = None
    ) -> "PerImageNormalizer":
        """Record the number of channels, and whether ``transform`` is to expect a mask."""
        state = self._recorded(X, resume=False)
        if mask is not None:
            state["_fitted_with_mask"] = True
        return self._replace_fitted(state)

    @overload
    def transform(self, X: Batched, *, out: None = None, mask: Images | None = None) -> Batched: ...
    @overload
    def transform(self, X: Images, *, out: Any = None, mask: Images | None = None) -> Any: ...
    def transform(self, X: Images, *, out: Any = None, mask: Images | None = None) -> Any:
        """Normalise each image.

        Parameters
        ----------
        X, out
            As for the other normalisers.
        mask : array-like of bool, default=None
            As for ``ZNormalizer.fit``. Each image's statistics come from the pixels that it
            selects, and apply to all of the image.

        Returns
        -------
        images
        """
        if mask is None:
            check_no_mask_is_due(self, "transform")
            return super().transform(X, out=out)
        refuse_stream(X)
        plan, source, measured = self._measure(X, mask, out)
        _, next_terms = _terms_by_row(measured)
        return source.apply(plan, out, next_terms)

    def statistics(self, X: Images, mask: Images | None = None) -> ImageStatistics:
        """Measure each image, as ``transform`` does.

        Parameters
        ----------
        X, mask
            As for ``transform``. X may also be a stream.

        Returns
        -------
        offset, scale : ndarray of shape (n_images, n_channels)
            A named tuple. Before any clipping, ``transform`` is ``(x - offset) / scale``.
        """
        if mask is None:
            check_no_mask_is_due(self, "statistics")
        plan, _, measured = self._measure(X, mask, may_wait=True)
        on_host = PerImageScaling(*map(to_numpy, measured))
        formula = on_host.applied_to(plan.formula)
        # A formula keeps what rounding took from the mean apart, in the result's units.
        return ImageStatistics(formula.mean - formula.offset * formula.std, formula.std)

    def restore(self, Y: Images, statistics: Iterable[ArrayLike], *, dtype: DType = None) -> Any:
        """Undo ``transform``, but for any clipping.

        Parameters
        ----------
        Y : images
            Results of ``transform``.
        statistics : (offset, scale)
            From ``statistics`` on the same images.
        dtype : str, NumPy dtype or torch dtype, default=None
            The type of the input; floats by default. Integers are rounded and clipped.

        Returns
        -------
        images
        """
        offset, scale = _checked_statistics(statistics)
        forward = self._plan()
        # Whatever the method was, its offset and scale are undone as a mean and a std are.
        z_score = PerImageMethod("z", (0, 100), per_channel=True, clip=False)
        formula = replace(forward.formula, per_image=z_score, n_channels=offset.shape[1])
        input_type = parse_dtype(dtype, INVERSE_TYPES)
        plan = Plan(formula, forward.backend, inverse=True, inverse_type=input_type)

        measured = PerImageScaling(
            mean=offset, residual=np.zeros_like(offset), std=scale, low=offset, high=offset
        )
        cursor, next_terms = _terms_by_row(measured)
        restored = self._open(Y, plan).apply(plan, None, next_terms)
        cursor.check_count()
        return restored

    def _module(self, plain: bool) -> Any:
        """Make the torch module. It takes no mask, so report a fit that had one."""
        check_no_mask_is_due(self, "a module")
        return super()._module(plain)

    def _recorded(self, X: Images, resume: bool) -> State:
        """Record the channels. With ``resume``, remember too whether ``fit`` had a mask."""
        earlier = self._fitted_state() if resume else {}
        return earlier | super()._recorded(X, resume)

    def _measure(
        self, X: Images, mask: Images | None, out: object = None, *, may_wait: bool = False
    ) -> tuple[Plan, Source, PerImageScaling]:
        """Return the plan, the opened X, and each image's statistics under the mask."""
        plan = self._plan()
        source = self._open(X, plan)
        collector = PerImageCollector(plan, out, may_wait=may_wait)
        source.measure(collector, labelled_mask(mask, X, self.layout, self._names(None)))
        return plan, source, collector.collected()

    def _formula(self, options: Options) -> Formula:
        """Check the parameters, and make a formula whose constants each image will supply."""
        method = PerImageMethod(
            parameters.check_choice("method", self.method, PER_IMAGE_METHODS),
            parameters.check_percentiles("percentiles", self.percentiles),
            parameters.check_flag("per_channel", self.per_channel),
            parameters.check_flag("clip", self.clip),
        )
        n_channels = parameters.count_pairs("percentiles", method.percentiles, None)
        if n_channels is not None and not method.per_channel:
            raise ValueError("With per_channel=False the channels share one pair of percentiles.")
        stretch = check_stretch(self.stretch)
        return Formula(
            np.zeros(()),
            np.ones(()),
            options,
            Units.for_rgb(self.input_order),
            count_stretches(stretch, n_channels),
            stretch=stretch,
            per_image=method,
            is_centred=method.method != "minmax",
        )


def _checked_statistics(statistics: Iterable[ArrayLike]) -> np.ndarray:
    """Check the offset and the scale that ``restore`` was given, and return them as one array."""
    pair = parameters.check_numbers("statistics", [to_numpy(each) for each in statistics])
    is_pair = pair.ndim == 3 and len(pair) == 2
    if not (is_pair and np.isfinite(pair).all() and (pair[1] > 0).all()):
        raise ValueError(
            "statistics must be a finite offset and a positive scale, each of shape (N, C), "
            f"as statistics(X) gives; got shape {pair.shape}."
        )
    return pair


def check_no_mask_is_due(normalizer: Normalizer, user: str) -> None:
    """Report a call without a mask, if ``fit`` was given one. ``user`` names that call."""
    if vars(normalizer).get("_fitted_with_mask"):
        report(
            normalizer.on_mismatch,
            f"This {type(normalizer).__name__} was fitted with a mask, but {user} has none, so "
            "every pixel would count. Pass mask, or fit again without one. In a Pipeline, turn on "
            "metadata routing and call set_transform_request(mask=True).",
        )


def _terms_by_row(measured: PerImageScaling) -> tuple[RowCursor, NextTerms]:
    """Return a cursor over the images' statistics, and the function that hands them out."""
    rows = range(len(measured.std))
    cursor = RowCursor(rows, "statistics", "Pass those of the same images.")

    def next_terms(n_images: int) -> PerImageScaling:
        taken = cursor.take(n_images)
        return measured.select(slice(taken.start, taken.stop))

    return cursor, next_terms
