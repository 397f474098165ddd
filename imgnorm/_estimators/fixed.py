"""Normalising by constants that are given, or that a pretrained model brings."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import NotFittedError

from imgnorm._core import parameters
from imgnorm._core.arrays import type_name
from imgnorm._core.formula import Formula, fixed_formula
from imgnorm._core.options import Options
from imgnorm._core.presets import PRESETS
from imgnorm._core.serialization import read_input_type
from imgnorm._core.stretch import StretchLike
from imgnorm._core.typing import Images
from imgnorm._estimators.base import Normalizer
from imgnorm._estimators.step import State
from imgnorm._formats.model_config import read_model_config


class ConstantNormalizer(Normalizer):
    """The base of the normalisers whose mean and std are given. Fitting only describes X."""

    _can_jitter = True
    _notes: ClassVar = {**Normalizer._notes, "_input_type": str, "_takes_any_channels": bool}
    _private_state = tuple(_notes)

    _input_type: str | None = None  # the integer type that ``fit`` saw, under max_value="auto"
    # Set in the place of ``n_features_in_``, if neither the constants nor the fitted data say how
    # many channels there are. Files and streams do not, since ``fit`` leaves them unread.
    _takes_any_channels = False

    @property
    def mean_(self) -> np.ndarray:
        """The mean of each channel, in the model's units and order."""
        return self._for_each_channel(self._fitted_formula().mean)

    @property
    def std_(self) -> np.ndarray:
        """The standard deviation of each channel, in the model's units and order."""
        return self._for_each_channel(self._fitted_formula().std)

    def _has_seen_data(self) -> bool:
        """Tell whether ``fit`` has been called, also on images that it did not read."""
        return super()._has_seen_data() or self._takes_any_channels

    def _fitted_formula(self) -> Formula:
        """Return the formula, or refuse before ``fit``, as scikit-learn expects of ``mean_``."""
        if not self._has_seen_data():
            raise NotFittedError(f"This {type(self).__name__} has mean_ and std_ only after fit.")
        return self._plan().formula

    def _for_each_channel(self, values: np.ndarray) -> np.ndarray:
        # A read-only view, since an edit to it would not reach transform.
        """Repeat a single constant for each channel, or give it once if their number is unknown."""
        n_channels = self._plan().formula.n_channels or 1
        # A read-only view, since an edit to it would not reach transform.
        return np.broadcast_to(values, n_channels)

    def _fitted_type(self) -> str | None:
        """Return the integer type that ``fit`` saw, checked since it may come from a file."""
        return read_input_type(self._input_type)

    def _recorded(self, X: Images, resume: bool) -> State:
        """Record the channels, and the integer type of X if all its images have the same."""
        state = super()._recorded(X, resume)
        if "n_features_in_" not in state:
            state["_takes_any_channels"] = True

        known = self if resume else self._unfitted()
        plan = known._build_plan()
        types = {self._input_type} if resume else set()
        for batch in self._unfitted()._open(X, plan).peek():
            if batch is None:  # a file or a stream, which is not read
                return state
            types.add(plan.formula.units.inverse_type_for(type_name(batch.values), batch.colour))
        return state | _common_input_type(types)

    def _merged_state(self, fitted: Sequence["ConstantNormalizer"]) -> State:
        """Merge the records, keeping the input's type only if all have seen the same."""
        state = super()._merged_state(fitted)
        state.pop("_input_type", None)
        return state | _common_input_type({each._input_type for each in fitted})


def _common_input_type(types: set[str | None]) -> State:
    """Return the state that makes the inverse give this type, if there is only one."""
    if len(types) != 1 or None in types:
        return {}
    return {"_input_type": types.pop()}


@dataclass(eq=False, repr=False)
class FixedNormalizer(ConstantNormalizer, saved_as="FixedNormalizer"):
    """Compute ``(x - mean) / std`` with given constants. It works without fitting.

    Parameters
    ----------
    mean : float or array-like of shape (n_channels,) or (n_channels, 1, 1), default=0.0
        In the model's units, listed in ``model_order``.
    std : float or array-like of shape (n_channels,), default=1.0
        Likewise. It must be positive.
    max_value : float or "auto", default=None
        The input value of full brightness: ``x`` stands for ``x / max_value * model_max_value``.
        ``"auto"`` is 255 for uint8, int32 and int64, 65535 for uint16 and 1 for bool, and takes
        floats to be in the model's range already. None uses pixels as they are.
    model_max_value : float, default=1
        Full brightness in the model's units, usually 1 or 255.
    model_order : str, default="RGB"
        The channel order of the result.
    input_order : str, default=None
        The channel order of arrays and tensors, if it is not ``model_order``. Files and PIL
        images are always RGB.
    clip_range : (float, float) or a pair for each channel, default=None
        Clip ``x`` to this range, in the model's units and after any ``stretch``.
    {shared parameters}

    Attributes
    ----------
    mean_, std_ : ndarray of shape (n_channels,)
        The constants, in the model's units and order, after ``fit``. If they are single numbers
        and ``fit`` was given files or a stream, which it does not read, the shape is ``(1,)``.
    n_features_in_ : int
        The number of channels that ``fit`` saw.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import FixedNormalizer
    >>> X = np.array([0, 255], dtype=np.uint8).reshape(1, 1, 1, 2)
    >>> FixedNormalizer(0.5, 0.5, max_value=255).transform(X).ravel().round(4)
    array([-1.,  1.], dtype=float32)
    """

    mean: ArrayLike = 0.0
    std: ArrayLike = 1.0
    _: KW_ONLY
    max_value: float | str | None = None
    model_max_value: float = 1
    model_order: str = "RGB"
    clip_range: ArrayLike | None = None
    stretch: StretchLike = None

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> "FixedNormalizer":
        """Use the constants, range and channel order of a well-known model.

        Parameters
        ----------
        name : {"imagenet", "vgg16", "clip", "inception", "detectron2"}
            The preset. Input is taken to be in its channel order, which is BGR for ``"vgg16"``
            and ``"detectron2"``, unless you pass ``input_order``.
        **overrides : dict
            Parameters that replace or add to the preset's, such as ``layout``.

        Returns
        -------
        FixedNormalizer
            With ``max_value="auto"``.
        """
        parameters.check_choice("The preset", name, list(PRESETS))
        return cls(**(PRESETS[name] | overrides))

    @classmethod
    def from_config(cls, source: object, **overrides: Any) -> "FixedNormalizer":
        """Normalise as a pretrained model expects. It does not resize or crop.

        Parameters
        ----------
        source : object, dict, str or path-like
            torchvision weights or their ``transforms()``, a timm model or its ``data_config``, a
            Hugging Face processor, or open_clip's ``preprocess_cfg``; or the configuration of one
            of the last three, its file, or the model's folder.
        **overrides : dict
            Parameters that replace or add to those that were read.

        Returns
        -------
        FixedNormalizer
        """
        params = read_model_config(source, overrides.get("on_mismatch", "raise"))
        return cls(**(params | overrides))

    def _formula(self, options: Options) -> Formula:
        """Check the given constants, and make their formula."""
        return fixed_formula(
            options,
            mean=self.mean,
            std=self.std,
            max_value=self.max_value,
            model_max_value=self.model_max_value,
            model_order=self.model_order,
            input_order=self.input_order,
            clip_range=self.clip_range,
            stretch=self.stretch,
        )


@dataclass(eq=False, repr=False)
class ImageNetNormalizer(ConstantNormalizer, saved_as="ImageNetNormalizer"):
    """Normalise for torchvision's and timm's ImageNet weights. It works without fitting.

    RGB in 0..1 is normalised by mean 0.485, 0.456, 0.406 and std 0.229, 0.224, 0.225.

    Parameters
    ----------
    max_value : float, "auto" or None, default="auto"
        The input value of full brightness. ``"auto"`` is 255 for uint8, int32 and int64, 65535
        for uint16, and 1 for bool and floats.
    input_order : str, default="RGB"
        The channel order of arrays and tensors: ``"BGR"`` for OpenCV's. The result is RGB.
    {shared parameters}

    Attributes
    ----------
    mean_, std_ : ndarray of shape (n_channels,)
        The constants, in the model's units and order, after ``fit``.
    n_features_in_ : int
        3, after ``fit``.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import ImageNetNormalizer
    >>> white = np.full((1, 3, 1, 1), 255, dtype=np.uint8)
    >>> ImageNetNormalizer().transform(white).ravel().round(4)
    array([2.2489, 2.4286, 2.64  ], dtype=float32)
    """

    _: KW_ONLY
    max_value: float | str | None = "auto"
    input_order: str | None = "RGB"

    def _formula(self, options: Options) -> Formula:
        """Make the formula of ImageNet's constants."""
        return _preset_formula("imagenet", options, self.max_value, self.input_order)


@dataclass(eq=False, repr=False)
class VGG16MeanSubtractor(ConstantNormalizer, saved_as="VGG16MeanSubtractor"):
    """Normalise for Caffe's, Keras's and DL4J's VGG16 weights. It works without fitting.

    BGR in 0..255 has 103.939, 116.779 and 123.68 subtracted. torchvision's own VGG16 weights
    want ``ImageNetNormalizer`` instead.

    Parameters
    ----------
    max_value : float, "auto" or None, default="auto"
        The input value of full brightness. ``"auto"`` is 255 for uint8, int32, int64 and floats,
        65535 for uint16, and 1 for bool.
    input_order : str, default="BGR"
        The channel order of arrays and tensors. The default is ND4J's, and ``"RGB"`` is Keras's
        "caffe" mode. The result is BGR.
    {shared parameters}

    Attributes
    ----------
    mean_, std_ : ndarray of shape (n_channels,)
        The constants, in the model's units and order, after ``fit``.
    n_features_in_ : int
        3, after ``fit``.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import VGG16MeanSubtractor
    >>> red = np.array([255, 0, 0], dtype=np.uint8).reshape(1, 3, 1, 1)
    >>> VGG16MeanSubtractor(input_order="RGB", dtype="float64").transform(red).ravel()
    array([-103.939, -116.779,  131.32 ])
    """

    _: KW_ONLY
    max_value: float | str | None = "auto"
    input_order: str | None = "BGR"

    def _formula(self, options: Options) -> Formula:
        """Make the formula of VGG16's constants."""
        return _preset_formula("vgg16", options, self.max_value, self.input_order)


def _preset_formula(
    preset: str, options: Options, max_value: object, input_order: str | None
) -> Formula:
    """Make the formula of a model whose constants are known to centre its input."""
    constants = PRESETS[preset] | {"max_value": max_value, "input_order": input_order}
    return replace(fixed_formula(options, **constants), is_centred=True)
