"""The two presets that have classes of their own."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from imgnorm._core.formula import Formula, Options, fixed_formula
from imgnorm._core.presets import PRESETS
from imgnorm._estimators.base import Normalizer


@dataclass(eq=False, repr=False)
class ImageNetNormalizer(Normalizer, saved_as="ImageNetNormalizer"):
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
    input_order: str = "RGB"

    _can_jitter = True

    def _formula(self, options: Options) -> Formula:
        return _preset_formula("imagenet", self, options)


@dataclass(eq=False, repr=False)
class VGG16MeanSubtractor(Normalizer, saved_as="VGG16MeanSubtractor"):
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
    input_order: str = "BGR"

    _can_jitter = True

    def _formula(self, options: Options) -> Formula:
        return _preset_formula("vgg16", self, options)


def _preset_formula(name: str, normalizer: Any, options: Options) -> Formula:
    own = {"max_value": normalizer.max_value, "input_order": normalizer.input_order}
    return fixed_formula(options, **PRESETS[name] | own)
