"""The affine map, which is all of most normalisers and the first and last step of the others.

torch.compile traces this file, so it keeps to plain Python and to operators that arrays and
tensors share.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from imgnorm._core.arrays import Array, arithmetic_type, namespace

# float32 spans 1e-38 to 3e38. Terms beyond these leave too little room for their products.
_LARGEST_FLOAT32_TERM = 1e30
_SMALLEST_FLOAT32_GAIN = 1e-30

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Affine:
    """``(x - centre) * gain + bias``.

    A back end tests for ``nodata``, reorders the channels, does the arithmetic, clips, fills the
    missing pixels, mirrors and casts, in that order.

    Terms are float64 and broadcast to ``(N, C)``; the two images are ``(C, ...)``, and smaller
    input uses their centre. All are listed in the output's channel order. They are arrays, or
    tensors if they were computed on a device.
    """

    centre: Array
    gain: Array
    bias: Array
    clip: tuple[Array, Array] | None = None
    centre_image: Array | None = None  # added to the centre
    bias_image: Array | None = None  # added to the bias
    order: tuple[int, ...] | None = None  # the input channel of each output channel
    mirror: Array | None = None  # bool, (N,) or (1,): reverse the last axis
    nodata: float | None = None  # as the input's type holds it
    fill: float = math.nan
    # Back ends keep the terms here in the form that their kernels read, to prepare them once.
    prepared: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def then(self, gain: Array | float, bias: Array | float = 0.0) -> "Affine":
        """Return this map, followed by ``y * gain + bias`` with a positive gain."""
        clip = self.clip
        if clip is not None:
            clip = (clip[0] * gain + bias, clip[1] * gain + bias)
        return replace(self, gain=self.gain * gain, bias=self.bias * gain + bias, clip=clip)

    def inverse(self, fill: float) -> "Affine":
        """Return the map back, without clipping. Any mirror must apply to every image."""
        xp = namespace(self.gain)
        centre = self.bias
        gain = 1 / self.gain
        bias = self.centre
        image = self.centre_image
        if image is not None and self.mirror is not None:
            image = xp.flip(image, (-1,))
        order = None
        if self.order is not None:
            order = tuple([self.order.index(channel) for channel in range(len(self.order))])
            centre = _with_columns_in_order(centre, order)
            gain = _with_columns_in_order(gain, order)
            bias = _with_columns_in_order(bias, order)
            if image is not None:
                image = xp.stack([image[channel] for channel in order])
        return Affine(
            centre, gain, bias, bias_image=image, order=order, mirror=self.mirror, fill=fill
        )

    def converted(self, convert: Callable[[Array], Array]) -> "Affine":
        """Pass every array through ``convert``, as to move the map to the host or a device."""

        def convert_optional(array: Array | None) -> Array | None:
            return None if array is None else convert(array)

        clip = self.clip
        if clip is not None:
            clip = (convert(clip[0]), convert(clip[1]))
        return replace(
            self,
            centre=convert(self.centre),
            gain=convert(self.gain),
            bias=convert(self.bias),
            clip=clip,
            centre_image=convert_optional(self.centre_image),
            bias_image=convert_optional(self.bias_image),
            mirror=convert_optional(self.mirror),
        )

    def select(self, images: slice) -> "Affine":
        """Return the map for some of the images."""
        if not self.per_image:
            return self

        def select_rows(term: Array) -> Array:
            return term if len(term) == 1 else term[images]

        # The two images have no axis of images, so they are set aside meanwhile.
        selected = replace(self, centre_image=None, bias_image=None).converted(select_rows)
        return replace(selected, centre_image=self.centre_image, bias_image=self.bias_image)

    @property
    def per_image(self) -> bool:
        """Whether any term differs from image to image."""
        terms = (self.centre, self.gain, self.bias, *(self.clip or ()), self.mirror)
        return any(term is not None and len(term) != 1 for term in terms)

    @property
    def per_channel(self) -> bool:
        """Whether a pixel's result depends on its value and its channel alone."""
        return self.image is None and self.mirror is None and not self.per_image

    @property
    def fills(self) -> bool:
        """Whether missing pixels need more than NaN going through the arithmetic."""
        return self.nodata is not None or not math.isnan(self.fill)

    @property
    def integer_for_nan(self) -> float:
        """What an integer result holds in place of NaN, which NaN in the terms gives too."""
        return 0.0 if math.isnan(self.fill) else float(self.fill)

    @property
    def image(self) -> Array | None:
        """Whichever of the two images the map has. It never has both."""
        if self.centre_image is not None:
            return self.centre_image
        return self.bias_image

    @property
    def image_role(self) -> str | None:
        """The term that ``image`` is added to: "centre", "bias", or None if there is no image."""
        if self.centre_image is not None:
            return "centre"
        if self.bias_image is not None:
            return "bias"
        return None

    def cropped(self, image: Array | None, size: Sequence[int]) -> Array | None:
        """Return the centre of the image from ``rounded``, for input of this size."""
        if image is None or tuple(image.shape[2:]) == tuple(size):
            return image
        starts = [(whole - part) // 2 for whole, part in zip(image.shape[2:], size, strict=True)]
        # An inverse has flipped its image, so an odd margin's extra column is on the other side.
        if self.bias_image is not None and self.mirror is not None:
            starts[-1] = image.shape[-1] - size[-1] - starts[-1]
        window = [slice(start, start + part) for start, part in zip(starts, size, strict=True)]
        return image[(slice(None), slice(None), *window)]

    def arithmetic_type(self, source: str, target: str) -> str:
        """Return "float32", unless the types or the sizes of the terms need "float64"."""
        # Terms that are tensors are not looked at, since that would wait for their device.
        if isinstance(self.gain, np.ndarray) and self.gain.size:
            largest = max(np.abs(term).max() for term in (self.centre, self.gain, self.bias))
            if largest > _LARGEST_FLOAT32_TERM or self.gain.min() < _SMALLEST_FLOAT32_GAIN:
                return "float64"
        return arithmetic_type(source, target)

    def rounded(self, real: Any) -> tuple[Array, Array | None]:
        """Round the terms for kernels that compute in the type ``real``.

        Returns centre, gain, bias, low and high as ``(5, N, C)``, with a length of 1 where they
        broadcast, and any image as ``(2, C, ...)``: its rounded part and the remainder.

        ``x * a + b`` in float32 is off by 1e-3 on data with mean 1e4 and std 1. Subtracting the
        rounded centre is exact there, and what rounding took from it moves into the bias.
        """
        xp = namespace(self.gain)
        centre, remainder = _round(self.centre, real)
        bias = self.bias - remainder * self.gain
        if self.clip is None:
            high = xp.full_like(self.gain, math.inf)
            low = -high
        else:
            low, high = self.clip
        zeros = xp.zeros_like(bias)  # adding these broadcasts every term to one shape
        terms = [term + zeros for term in (centre, self.gain, bias, low, high)]
        table = _cast(xp.stack(terms), real)
        if self.image is None:
            return table, None
        return table, _cast(xp.stack(_round(self.image, real)), real)


def _with_columns_in_order(term: Array, order: tuple[int, ...]) -> Array:
    """Reorder the channels of an ``(N, C)`` term, unless one column serves them all."""
    if term.shape[1] == 1:
        return term
    # A list as an index would have to be sent to the term's device.
    return namespace(term).stack([term[:, channel] for channel in order], 1)


def _cast(array: Array, real: Any) -> Array:
    """Convert an array or a tensor to the float type ``real`` of its own library."""
    if not isinstance(array, np.ndarray):
        return array.to(real)
    with np.errstate(over="ignore"):  # a bound beyond float32 becomes no bound
        return array.astype(real, order="C")


def _round(array: Array, real: Any) -> tuple[Array, Array]:
    """Split an array into the nearest values of type ``real`` and the rest, in its own type."""
    narrow = _cast(array, real)
    if not isinstance(narrow, np.ndarray):
        # This changes nothing, but stops torch.compile from cancelling the two casts.
        narrow = narrow.clamp(-math.inf, math.inf)
    rounded = _cast(narrow, array.dtype)
    return rounded, array - rounded


def replace(value: Value, **changes: Any) -> Value:
    """Copy a dataclass with changes. torch 2.6 cannot compile ``dataclasses.replace``."""
    cls: Any = type(value)
    fields = {name: getattr(value, name) for name in cls.__match_args__}
    return cls(**{**fields, **changes})
