"""``MeanImageSubtractor``, which subtracts a mean for each pixel, as Caffe and MXNet do.

The mean is learned, given as an array, or read from a file. A file is read on use until ``fit``
keeps a copy of it.
"""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import NotFittedError

from imgnorm._core import parameters
from imgnorm._core.formula import Formula
from imgnorm._core.layout import canonical_axes
from imgnorm._core.options import Options
from imgnorm._core.ranges import Expected
from imgnorm._core.serialization import check_keys, read_numbers
from imgnorm._core.statistics import Statistics
from imgnorm._core.typing import Images
from imgnorm._core.units import Units
from imgnorm._engine.measurements import FitSpec
from imgnorm._estimators.base import CHANNELS, Normalizer
from imgnorm._estimators.learner import Learner
from imgnorm._estimators.step import State
from imgnorm._formats.mean_image import is_caffe_file, read_mean_image


@dataclass(eq=False, repr=False)
class MeanImageSubtractor(Learner, saved_as="MeanImageSubtractor"):
    """Compute ``(x - mean_image_) / std``, with a mean for each pixel.

    Parameters
    ----------
    mean_image : array-like of shape (n_channels, height, width), or path, default=None
        The mean, in that shape whatever the layout, or a ``.npy``, MXNet or Caffe file of it.
        With one, nothing is learned and fitting is optional. The mean follows the file until
        ``fit`` keeps a copy, which is saved too. By default the mean is learned.
    std : float or array-like of shape (n_channels,), default=1.0
        Listed in ``model_order``. It must be positive.
    crop : bool, default=False
        Whether smaller images use the centre of the mean image, with the offset rounded down.
    model_order : str, default=None
        The channel order of the mean and of the result. A ``.binaryproto`` file does not record
        it, so it must be given before such a mean is used on files or PIL images.
    input_order : str, default=None
        The channel order of arrays and tensors, if it is not ``model_order``.
    {shared parameters}

    Attributes
    ----------
    mean_image_ : ndarray of shape (n_channels, height, width)
        It is NaN where no image had a valid pixel, and there ``transform`` subtracts the
        average of the channel's other means. Other pixel axes, such as depth, precede height.
    n_samples_seen_ : int
        The number of images, if the mean was learned.
    n_features_in_ : int
        The number of channels.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import MeanImageSubtractor
    >>> X = np.array([0, 10, 2, 30], dtype=np.uint8).reshape(2, 1, 1, 2)
    >>> norm = MeanImageSubtractor().fit(X)
    >>> norm.mean_image_
    array([[[ 1., 20.]]])
    >>> norm.transform(X).ravel()
    array([ -1., -10.,   1.,  10.], dtype=float32)
    """

    mean_image: ArrayLike | os.PathLike[str] | None = None
    _: KW_ONLY
    std: ArrayLike = 1.0
    crop: bool = False
    model_order: str | None = None

    if TYPE_CHECKING:
        mean_image_: np.ndarray = field(init=False)

    _can_jitter = True
    _private_state = (*Learner._private_state, "_order_unknown", "_copied_from")
    _read_by_transform = ("mean_image_",)
    _derived_last = "mean_image_"

    _copied_from = None  # The file of which `fit` kept a copy.

    def _fit_spec(self) -> FitSpec:
        """Check the parameters, and ask for the sum at each pixel in the mean's channel order."""
        parameters.check_flag("crop", self.crop)
        parameters.check_per_channel("std", self.std, positive=True)

        order = self.model_order
        if not order and self._learned_with:
            # A learned mean stays in its order, even if `input_order` has been changed since.
            order = self._learned_with.get("model_order")
            if order is None:
                order = Units.for_rgb(self.input_order).model_order
        parameters.check_orders(order, self.input_order)
        return FitSpec(Units(model_order=order, input_order=self.input_order), pixel_sums=True)

    def _meaning_now(self) -> State:
        """Return the mean's channel order. Without a ``model_order``, it is the first input's."""
        first_order = self._learned_with.get("model_order", self.input_order)
        return {"model_order": self.model_order or first_order}

    def _requires_fit(self) -> bool:
        """Tell whether ``transform`` needs a fit first, which it does unless a mean is given."""
        return self.mean_image is None

    def _attributes(self, statistics: Statistics) -> State:
        """Compute the fitted attributes from the sums at each pixel."""
        if statistics.pixel_sums is None:
            raise ValueError("the statistics lack pixel_sums. Fit again.")
        return {"mean_image_": statistics.pixel_sums.average()}

    def _learn(self, X: Images, sample_weight: object, mask: object, resume: bool) -> State:
        """Return the state after fitting: a mean that is learned from X, or a copy of the given."""
        if self.mean_image is None:
            # A new fit starts from an unfitted copy, so that it forgets the last channel order.
            learner = self if resume else self._unfitted()
            return Learner._learn(learner, X, sample_weight, mask, resume)

        keeps_its_copy = resume and self._has_copy()
        state = self._fitted_state() if keeps_its_copy else self._given_state()
        continues_a_fit = resume and hasattr(self, "n_features_in_")
        return state | self._recorded(X, continues_a_fit)

    def _merged_state(self, fitted: Sequence["MeanImageSubtractor"]) -> State:
        """Merge the sums of learned means. A given mean has nothing to add up."""
        if self.mean_image is None:
            return Learner._merged_state(self, fitted)
        return Normalizer._merged_state(self, fitted)

    def _file(self) -> str | None:
        """Return the path in ``mean_image``, or None if that is not a path."""
        if isinstance(self.mean_image, str | os.PathLike):
            return os.fspath(self.mean_image)
        return None

    def _file_to_read(self) -> str | None:
        """Return the file on which ``transform`` depends, which it does until there is a copy."""
        return None if self._has_copy() else self._file()

    def _has_copy(self) -> bool:
        """Tell whether ``mean_image_`` is a copy of the file that ``mean_image`` names now."""
        has_copied_a_file = hasattr(self, "_order_unknown")  # Only copying a file sets this.
        return has_copied_a_file and self._copied_from == self._file()

    def _given_state(self) -> State:
        """Return the fitted attributes for the array or the file in ``mean_image``."""
        path = self._file()
        if path is None:
            return {"mean_image_": self._checked(self.mean_image)}
        return {
            "mean_image_": self._checked(read_mean_image(path)),
            "_copied_from": path,
            # Caffe's means are usually BGR, so they cannot be assumed to be in the files' order.
            "_order_unknown": is_caffe_file(path),
        }

    def _checked(self, given: object) -> np.ndarray:
        """Return a given mean as an array with a channel axis, or refuse one that is not finite."""
        image = parameters.check_numbers("mean_image", given)
        if np.ma.is_masked(given) or not np.isfinite(image).all():
            raise ValueError("mean_image must be finite. Fill its NaN, infinite or masked values.")
        pixel_axes = canonical_axes(self.layout)[2:]  # Those after N and C.
        if image.ndim == len(pixel_axes):
            image = image[None]  # It is grey.
        return self._with_axes_checked(image)

    def _with_axes_checked(self, image: np.ndarray) -> np.ndarray:
        """Return ``image``, or refuse it if its axes are not those of one image in ``layout``."""
        axes = canonical_axes(self.layout)[1:]
        if image.ndim != len(axes) or image.size == 0:
            raise ValueError(
                f"The mean image must have the axes {axes} for layout={self.layout!r}; "
                f"got shape {image.shape}."
            )
        return image

    def _formula(self, options: Options) -> Formula:
        """Return the formula that subtracts the mean image, wherever that comes from."""
        units = self._fit_spec().units
        state = self._fitted_state()
        statistics = self._current_statistics()
        is_learned = self.mean_image is None and statistics.n_channels > 0
        if self.mean_image is None:
            if "n_features_in_" in state and not is_learned:
                raise NotFittedError("mean_image was given in fit, but is now None. Fit again.")
            state["mean_image_"] = self._learned("mean_image_")
        elif not self._has_copy():
            state = self._given_state()

        image = self._with_axes_checked(np.array(state["mean_image_"], dtype=np.float64))
        _fill_unseen_pixels(image)
        n_channels = len(image)
        std = parameters.check_per_channel("std", self.std, positive=True)
        if std.ndim and len(std) != n_channels:
            raise ValueError(f"std has {len(std)} values, but the mean has {n_channels} channels.")

        if is_learned:
            expected = Expected.of_fitted(statistics.pixels, statistics.depths)
        else:
            expected = Expected.of_mean_image(image)
        # Only a mean of three channels could be either RGB or BGR.
        order_unknown = (
            state.get("_order_unknown", False) and self.model_order is None and n_channels == 3
        )
        return Formula(
            np.zeros(()),
            std,
            options,
            units,
            n_channels,
            mean_image=image,
            crop=bool(self.crop),
            expected=expected,
            is_centred=True,
            order_unknown=order_unknown,
        )

    def _saved_params(self) -> State:
        """Return the parameters to save, with a given array checked and with its channel axis."""
        if self.mean_image is None or self._file() is not None:
            return super()._saved_params()
        return super()._saved_params() | {"mean_image": self._checked(self.mean_image)}

    def _saved_state(self) -> tuple[State, State]:
        """Return the state to save. It holds any copy of a file, so that loading needs no file."""
        fitted, internal = super()._saved_state()
        if self._has_copy():
            fitted["mean_image_"] = self._fitted_state()["mean_image_"]
            internal |= {"copied_from": self._file(), "order_unknown": vars(self)["_order_unknown"]}
        return fitted, internal

    def _restored_state(self, fitted: State, internal: State) -> State:
        """Return the attributes for a saved state, which holds sums, a file's copy or neither."""
        if self.mean_image is None:
            return super()._restored_state(fitted, internal)
        if self._file() is None or not (internal or "mean_image_" in fitted):
            Normalizer._restored_state(self, fitted, internal)  # This checks that it holds no more.
            return {} if self._file() else self._given_state()

        check_keys("fitted", fitted, ["n_features_in_", "mean_image_"], CHANNELS)
        check_keys("internal", internal, ["copied_from", "order_unknown"])
        if internal["copied_from"] != self._file():
            raise ValueError(
                f"mean_image is {self._file()!r}, but mean_image_ is a copy of "
                f'{internal["copied_from"]!r}. Delete "fitted" and "internal" to use that file.'
            )
        if not isinstance(internal["order_unknown"], bool):
            raise ValueError("order_unknown must be true or false.")
        return {
            "mean_image_": self._checked(read_numbers("mean_image_", fitted["mean_image_"])),
            "_copied_from": self._file(),
            "_order_unknown": internal["order_unknown"],
        }

    def _check_usable(self) -> None:
        """Check the parameters, and the mean too unless it is in a file that may not exist yet."""
        self._accumulator()  # Making one checks the parameters.
        if self._file_to_read() is None:
            super()._check_usable()


def _fill_unseen_pixels(mean_image: np.ndarray) -> None:
    """Replace, in place, each NaN in a mean image with the average of the rest of its channel.

    A pixel has no mean if every fitted image lacked it, as with the padding around CT slices. An
    image that is transformed may still have a value there, and its result must be a number.
    """
    for channel in mean_image:
        is_unseen = np.isnan(channel)
        if is_unseen.any():
            channel[is_unseen] = channel[~is_unseen].mean()
