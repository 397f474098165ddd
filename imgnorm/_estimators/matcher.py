"""``HistogramMatcher``, which gives every image the distribution of a reference."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, overload

import numpy as np
from sklearn.utils.metaestimators import available_if

from imgnorm._core import fit_rules, parameters
from imgnorm._core.arrays import IMAGE_TYPES, INTEGER_RANGES
from imgnorm._core.distributions import (
    MATCHING_METHODS,
    NYUL_MAPPED,
    NYUL_PERCENTILES,
    QuantileTable,
    on_standard_scale,
)
from imgnorm._core.formula import Formula
from imgnorm._core.messages import report
from imgnorm._core.options import Options
from imgnorm._core.ranges import OVERSHOOT, is_whole
from imgnorm._core.statistics import Statistics
from imgnorm._core.typing import Batched, Images
from imgnorm._core.units import Units
from imgnorm._engine.each_image import ImageMasks
from imgnorm._engine.measurements import FitSpec
from imgnorm._engine.per_image import MaskCollector
from imgnorm._engine.rows import RowCursor
from imgnorm._estimators.learner import Learner, pixel_attributes
from imgnorm._estimators.per_image import check_no_mask_is_due
from imgnorm._estimators.step import State
from imgnorm._sources import refuse_stream
from imgnorm._sources.xarray import labelled_mask

# An array without N that has up to this many channels is one image, and not a batch of grey ones.
_MAX_COLOUR_CHANNELS = 4


@dataclass(eq=False, repr=False)
class HistogramMatcher(Learner, saved_as="HistogramMatcher"):
    """Give each image, channel by channel, the distribution of a reference.

    ``fit`` learns the reference from one image, or from a whole dataset. Put a single image of
    over four channels in a list, since it could be taken for a batch. There is no
    ``inverse_transform``, because matching discards each image's own distribution. An integer
    ``dtype`` holds the reference's own levels, and is not scaled from 0..1.

    Parameters
    ----------
    method : {"exact", "nyul"}, default="exact"
        ``"exact"`` matches the whole histogram, as scikit-image's ``match_histograms`` does. A
        constant image becomes the reference's highest level. ``"nyul"`` matches a few percentiles
        to a standard scale of about 0..100, with straight lines between them. That is Nyúl and
        Udupa's method for MRI, as TorchIO's ``HistogramStandardization`` has it. A constant image
        becomes the last landmark but one.
    {shared parameters}

    Attributes
    ----------
    landmarks_ : ndarray of shape (n_channels, 13)
        For ``"nyul"``: the percentiles 1, 10, 20, 25, 30, 40, 50, 60, 70, 75, 80, 90 and 99 of each
        image, scaled so that the outer two are 0 and 100, and averaged. Constant images are left
        out, and if there are no others, the landmarks are those of a uniform distribution.
    data_min_, data_max_, n_pixels_seen_, n_samples_seen_, n_features_in_
        As for ``ZNormalizer``.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import HistogramMatcher
    >>> reference = np.array([[0, 100], [200, 250]], dtype=np.uint8)
    >>> dim = np.array([[4, 3], [2, 1]], dtype=np.uint8)
    >>> HistogramMatcher(layout="HW", dtype="uint8").fit(reference).transform(dim)
    array([[250, 200],
           [100,   0]], dtype=uint8)
    """

    method: str = "exact"

    if TYPE_CHECKING:
        landmarks_: np.ndarray = field(init=False)

    # Unrequested, so that a Pipeline can still give a mask to another step.
    __metadata_request__transform: ClassVar = {"mask": False}
    _notes: ClassVar = {**Learner._notes, "_fitted_with_mask": bool}
    _private_state = (*Learner._private_state, "_fitted_with_mask")
    _for_transform_too = ("mask",)
    _decide_what_is_learned = ("method",)
    _read_by_transform = ("landmarks_",)

    # Absent, not failing, so that a Pipeline knows that it cannot invert either.
    inverse_transform = available_if(lambda self: False)(Learner.inverse_transform)
    to_display = available_if(lambda self: False)(Learner.to_display)

    if not TYPE_CHECKING:  # or type checkers would accept any name

        def __getattr__(self, name: str) -> object:
            if name in ("inverse_transform", "to_display"):
                raise AttributeError(
                    f"A HistogramMatcher has no {name}: matching discards each image's own "
                    "distribution, so it has no inverse. QuantileNormalizer has one."
                )
            return super().__getattr__(name)

    @overload
    def transform(self, X: Batched, *, out: None = None, mask: Images | None = None) -> Batched: ...
    @overload
    def transform(self, X: Images, *, out: Any = None, mask: Images | None = None) -> Any: ...
    def transform(self, X: Images, *, out: Any = None, mask: Images | None = None) -> Any:
        """Match each image to the reference.

        Parameters
        ----------
        X, out
            As for the other normalisers.
        mask : array-like of bool, default=None
            As for ``fit``. The pixels that it selects give the image's own distribution, and every
            pixel is mapped. If ``fit`` had a mask, this is required.

        Returns
        -------
        images
        """
        if mask is None:
            check_no_mask_is_due(self, "transform")
            return super().transform(X, out=out)
        refuse_stream(X)
        plan = self._plan()
        source = self._open(X, plan)
        collector = MaskCollector(plan, out)
        source.measure(collector, labelled_mask(mask, X, self.layout, self._names(None)))
        masks = RowCursor(collector.masks, "mask", "Give one mask for each image.")
        return source.apply(plan, out, lambda n_images: ImageMasks(masks.take(n_images)))

    def _fit_spec(self) -> FitSpec:
        """Check the method, and ask for a histogram or for each image's landmarks."""
        method = parameters.check_choice("method", self.method, MATCHING_METHODS)
        units = Units.for_rgb(self.input_order)
        return FitSpec(units, histogram=method == "exact", landmarks=method == "nyul")

    def _learn(self, X: Images, sample_weight: object, mask: object, resume: bool) -> State:
        """Fit on a dataset or on one reference image, and note whether there was a mask."""
        state = {}
        if mask is not None or (resume and vars(self).get("_fitted_with_mask")):
            state["_fitted_with_mask"] = True
        if self._is_one_image(X):
            X = [X]
            mask = None if mask is None else [mask]
        return super()._learn(X, sample_weight, mask, resume) | state

    def _is_one_image(self, X: Any) -> bool:
        """Tell whether X is a single reference image without N, which other fits refuse."""
        axes = self.layout.replace("N", "")
        shape = getattr(X, "shape", ())
        if axes == self.layout or len(shape) != len(axes) or len(axes.replace("C", "")) < 2:
            return False
        return "C" not in axes or shape[axes.index("C")] <= _MAX_COLOUR_CHANNELS

    def _merged_state(self, fitted: Any) -> State:
        """Merge the fits. If any had a mask, the result needs one too."""
        state = super()._merged_state(fitted)
        for each in fitted:
            state |= each._picked(["_fitted_with_mask"])
        return state

    def _attributes(self, statistics: Statistics) -> State:
        """Compute the attributes. If all images were constant, landmarks are those of a ramp."""
        if self.method == "exact":
            return pixel_attributes(statistics)
        if statistics.landmarks is None:
            raise ValueError("the statistics lack landmarks. Fit again.")
        averages = statistics.landmarks.average().T
        uniform = on_standard_scale(NYUL_PERCENTILES[None])
        landmarks = np.where(np.isnan(averages), uniform, averages)
        return {"landmarks_": landmarks} | pixel_attributes(statistics)

    def _check_accuracy(self, statistics: Statistics, attributes: State) -> None:
        """Report a histogram whose bins are too wide to tell the quantiles apart."""
        report(self.on_mismatch, fit_rules.coarse_quartiles(statistics))

    def _has_learned_enough(self) -> bool:
        """Tell whether every channel has had a valid pixel."""
        return hasattr(self, "data_min_") and not np.isnan(self.data_min_).any()

    def _formula(self, options: Options) -> Formula:
        """Make the formula that gives each image the reference's distribution."""
        units = self._fit_spec().units
        statistics = self._current_statistics()
        n_channels = len(self._learned("data_min_"))
        if self.method == "nyul":
            table = self._table_of_landmarks(n_channels)
        else:
            table = _table_of_histogram(statistics)
        if options.on_mismatch != "ignore":
            self._check_accuracy(statistics, {})
            report(options.on_mismatch, _levels_beyond_type(table.levels, options.dtype))
        return Formula(np.zeros(()), np.ones(()), options, units, n_channels, quantiles=table)

    def _table_of_landmarks(self, n_channels: int) -> QuantileTable:
        """Check ``landmarks_``, which may have been edited, and make the table to match to."""
        landmarks = self._learned("landmarks_")
        shape = (n_channels, len(NYUL_PERCENTILES))
        if landmarks.shape != shape or not np.isfinite(landmarks).all():
            raise ValueError(f"landmarks_ must be finite numbers, of shape {shape}.")
        shares = NYUL_PERCENTILES[NYUL_MAPPED] / 100
        return QuantileTable.of_rows("nyul", list(landmarks[:, NYUL_MAPPED]), [shares] * n_channels)

    def _module(self, plain: bool) -> Any:
        """Make the torch module. It takes no mask, so a fit that had one is reported."""
        check_no_mask_is_due(self, "a module")
        return super()._module(plain)


def _table_of_histogram(statistics: Statistics) -> QuantileTable:
    """Return each channel's distinct levels, with the share of the pixels up to each."""
    if statistics.histogram is None:
        raise ValueError("the statistics lack a histogram. Fit again.")
    minima, maxima = statistics.pixels.extremes()
    levels = []
    shares = []
    for counts, minimum, maximum in zip(statistics.histogram.channels, minima, maxima, strict=True):
        cumulative = counts.cumulative()
        levels.append(counts.values().clip(minimum, maximum))
        shares.append(cumulative / cumulative[-1])
    return QuantileTable.of_rows("exact", levels, shares)


def _levels_beyond_type(levels: np.ndarray, dtype: str | None) -> str | None:
    """Detect a reference whose levels an integer result would clip, or round to 0 and 1."""
    if dtype not in IMAGE_TYPES:
        return None
    low = round(levels.min())
    high = round(levels.max())
    are_fractions = levels.max() <= OVERSHOOT and not is_whole(levels)
    if low >= 0 and high <= INTEGER_RANGES[dtype][1] and not are_fractions:
        return None
    return (
        f"The reference runs from {levels.min():.6g} to {levels.max():.6g}, and {dtype} cannot "
        f"hold its levels. Drop dtype, or fit on a reference in {dtype}."
    )
