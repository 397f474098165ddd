"""Subtracting a mean for each pixel, as Caffe and MXNet do."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import NotFittedError

from imgnorm._core import parameters
from imgnorm._core.formula import Formula, Options
from imgnorm._core.layout import canonical_axes
from imgnorm._core.serialization import check_keys, read_numbers
from imgnorm._core.statistics import Statistics
from imgnorm._core.typing import Images
from imgnorm._core.units import Expected, Units
from imgnorm._engine.fit import FitSpec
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
        NaN where no image had a valid pixel. Other pixel axes, such as depth, precede height.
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

    _can_jitter = True
    _private_state = (*Learner._private_state, "_order_unknown", "_copied_from")
    _read_by_transform = ("mean_image_",)
    _derived_last = "mean_image_"

    _copied_from = None  # the file that fit read

    def _fit_spec(self) -> FitSpec:
        parameters.check_flag("crop", self.crop)
        parameters.check_per_channel("std", self.std, positive=True)
        order = self.model_order or self._learned_with.get("model_order")
        if order is None and self._learned_with:
            order = Units.for_rgb(self.input_order).model_order
        parameters.check_orders(order, self.input_order)
        return FitSpec(Units(model_order=order, input_order=self.input_order), pixel_sums=True)

    def _meaning_now(self) -> State:
        """Without a ``model_order``, the mean keeps the order of the input that it began with."""
        first = self._learned_with.get("model_order", self.input_order)
        return {"model_order": self.model_order or first}

    def _requires_fit(self) -> bool:
        return self.mean_image is None

    def _attributes(self, statistics: Statistics) -> State:
        if statistics.pixel_sums is None:
            raise ValueError("the statistics lack pixel_sums. Fit again.")
        return {"mean_image_": statistics.pixel_sums.average()}

    def _learn(self, X: Images, sample_weight: object, mask: object, resume: bool) -> State:
        if self.mean_image is None:
            known = self if resume else self._unfitted()  # a new fit forgets the order
            return Learner._learn(known, X, sample_weight, mask, resume)
        state = self._fitted_state() if resume and self._has_copy() else self._given_state()
        return state | self._recorded(X, resume and hasattr(self, "n_features_in_"))

    def _merged_state(self, fitted: Sequence["MeanImageSubtractor"]) -> State:
        base = Learner if self.mean_image is None else Normalizer
        return base._merged_state(self, fitted)

    def _file(self) -> str | None:
        given = self.mean_image
        return os.fspath(given) if isinstance(given, str | os.PathLike) else None

    def _file_to_read(self) -> str | None:
        """Until ``fit`` keeps a copy, the mean is whatever the file holds."""
        return None if self._has_copy() else self._file()

    def _has_copy(self) -> bool:
        """Whether ``mean_image_`` is from the file that ``mean_image`` names now."""
        return hasattr(self, "_order_unknown") and self._copied_from == self._file()

    def _given_state(self) -> State:
        path = self._file()
        if path is None:
            return {"mean_image_": self._checked(self.mean_image)}
        return {
            "mean_image_": self._checked(read_mean_image(path)),
            "_copied_from": path,
            "_order_unknown": is_caffe_file(path),
        }

    def _checked(self, given: object) -> np.ndarray:
        image = parameters.check_numbers("mean_image", given)
        if np.ma.is_masked(given) or not np.isfinite(image).all():
            raise ValueError("mean_image must be finite. Fill its NaN, infinite or masked values.")
        grey = image.ndim == len(canonical_axes(self.layout)) - 2
        return self._with_axes_checked(image[None] if grey else image)

    def _with_axes_checked(self, image: np.ndarray) -> np.ndarray:
        axes = canonical_axes(self.layout)[1:]
        if image.ndim != len(axes) or image.size == 0:
            raise ValueError(
                f"The mean image must have the axes {axes} for layout={self.layout!r}; "
                f"got shape {image.shape}."
            )
        return image

    def _formula(self, options: Options) -> Formula:
        units = self._fit_spec().units
        state, statistics = self._fitted_state(), self._current_statistics()
        if self.mean_image is None:
            if "n_features_in_" in state and not statistics.n_channels:
                raise NotFittedError("mean_image was given in fit, but is now None. Fit again.")
            state["mean_image_"] = self._learned("mean_image_")
        elif not self._has_copy():
            state = self._given_state()
        image = self._with_axes_checked(np.array(state["mean_image_"], dtype=np.float64))
        order_unknown = state.get("_order_unknown", False)
        std = parameters.check_per_channel("std", self.std, positive=True)
        if std.ndim and len(std) != len(image):
            raise ValueError(f"std has {len(std)} values, but the mean has {len(image)} channels.")
        is_learned = self.mean_image is None and statistics.n_channels
        return Formula(
            np.zeros(()),
            std,
            options,
            units,
            len(image),
            mean_image=image,
            crop=bool(self.crop),
            expected=Expected.of_fitted(statistics.pixels, statistics.depths)
            if is_learned
            else Expected.of_mean_image(image),
            order_unknown=order_unknown and self.model_order is None and len(image) == 3,
        )

    def _saved_params(self) -> State:
        if self.mean_image is None or self._file() is not None:
            return super()._saved_params()
        return super()._saved_params() | {"mean_image": self._checked(self.mean_image)}

    def _saved_state(self) -> tuple[State, State]:
        fitted, internal = super()._saved_state()
        if self._has_copy():
            fitted["mean_image_"] = self._fitted_state()["mean_image_"]
            internal |= {"copied_from": self._file(), "order_unknown": vars(self)["_order_unknown"]}
        return fitted, internal

    def _restored_state(self, fitted: State, internal: State) -> State:
        if self.mean_image is None:
            return super()._restored_state(fitted, internal)
        if self._file() is None or not (internal or "mean_image_" in fitted):
            Normalizer._restored_state(self, fitted, internal)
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
        self._accumulator()
        if self._file_to_read() is None:
            super()._check_usable()
