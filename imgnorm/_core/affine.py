"""The one map that every normaliser, and every inverse, comes down to."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from imgnorm._core.arrays import Array, arithmetic_type, namespace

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
        """This map, followed by ``y * gain + bias`` with a positive gain."""
        clip = self.clip
        if clip is not None:
            clip = (clip[0] * gain + bias, clip[1] * gain + bias)
        return replace(self, gain=self.gain * gain, bias=self.bias * gain + bias, clip=clip)

    def inverse(self, fill: float) -> "Affine":
        """The map back, without clipping. Any mirror must apply to every image."""
        xp = namespace(self.gain)
        centre, gain, bias, image = self.bias, 1 / self.gain, self.centre, self.centre_image
        if image is not None and self.mirror is not None:
            image = xp.flip(image, (-1,))
        order = None
        if self.order is not None:
            order = tuple([self.order.index(channel) for channel in range(len(self.order))])
            centre, gain, bias = [
                term if term.shape[1] == 1 else xp.stack([term[:, c] for c in order], 1)
                for term in (centre, gain, bias)
            ]
            image = None if image is None else xp.stack([image[c] for c in order])
        return Affine(
            centre, gain, bias, bias_image=image, order=order, mirror=self.mirror, fill=fill
        )

    def converted(self, convert: Callable[[Array], Array]) -> "Affine":
        """With every array passed through ``convert``, to move it to the host or a device."""

        def optional(array: Array | None) -> Array | None:
            return None if array is None else convert(array)

        return replace(
            self,
            centre=convert(self.centre),
            gain=convert(self.gain),
            bias=convert(self.bias),
            clip=None if self.clip is None else (convert(self.clip[0]), convert(self.clip[1])),
            centre_image=optional(self.centre_image),
            bias_image=optional(self.bias_image),
            mirror=optional(self.mirror),
        )

    def select(self, images: slice) -> "Affine":
        """The map for some of the images."""
        if not self.per_image:
            return self
        rows = replace(self, centre_image=None, bias_image=None).converted(
            lambda term: term if len(term) == 1 else term[images]
        )
        return replace(rows, centre_image=self.centre_image, bias_image=self.bias_image)

    @property
    def per_image(self) -> bool:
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
    def image(self) -> Array | None:
        return self.bias_image if self.centre_image is None else self.centre_image

    @property
    def image_role(self) -> str | None:
        if self.image is None:
            return None
        return "bias" if self.centre_image is None else "centre"

    def cropped(self, image: Array | None, size: Sequence[int]) -> Array | None:
        """The part of the image from ``rounded`` that lies under input of this size."""
        if image is None or tuple(image.shape[2:]) == tuple(size):
            return image
        starts = [(whole - part) // 2 for whole, part in zip(image.shape[2:], size, strict=True)]
        if self.bias_image is not None and self.mirror is not None:  # the image has been flipped
            starts[-1] = image.shape[-1] - size[-1] - starts[-1]
        window = [slice(start, start + part) for start, part in zip(starts, size, strict=True)]
        return image[(slice(None), slice(None), *window)]

    def arithmetic_type(self, source: str, target: str) -> str:
        """float32, unless the types or the sizes of the terms need more."""
        if isinstance(self.gain, np.ndarray) and self.gain.size:
            largest = max(np.abs(term).max() for term in (self.centre, self.gain, self.bias))
            if largest > 1e30 or self.gain.min() < 1e-30:
                return "float64"
        return arithmetic_type(source, target)

    def rounded(self, real: Any) -> tuple[Array, Array | None]:
        """The terms as kernels of type ``real`` read them.

        Returns centre, gain, bias, low and high as ``(5, N, C)``, with a length of 1 where they
        broadcast, and any image as ``(2, C, ...)``: its rounded part and the remainder.

        ``x * a + b`` in float32 is off by 1e-3 on data with mean 1e4 and std 1. Subtracting the
        rounded centre is exact there, and what rounding took from it moves into the bias.
        """
        xp = namespace(self.gain)
        centre, remainder = _round(self.centre, real)
        unbounded = xp.full_like(self.gain, math.inf)
        terms = [centre, self.gain, self.bias - remainder * self.gain]
        terms += self.clip or (-unbounded, unbounded)
        zeros = xp.zeros_like(terms[2])
        table = _cast(xp.stack([term + zeros for term in terms]), real)
        if self.image is None:
            return table, None
        return table, _cast(xp.stack(_round(self.image, real)), real)


def _cast(array: Array, real: Any) -> Array:
    if not isinstance(array, np.ndarray):
        return array.to(real)
    with np.errstate(over="ignore"):  # a bound beyond float32 becomes no bound
        return array.astype(real, order="C")


def _round(array: Array, real: Any) -> tuple[Array, Array]:
    # The clip changes nothing, but stops torch.compile from cancelling the two casts.
    rounded = _cast(_cast(array, real).clip(-math.inf, math.inf), array.dtype)
    return rounded, array - rounded


def replace(value: Value, **changes: Any) -> Value:
    """As ``dataclasses.replace``, which torch.compile cannot trace in torch 2.6."""
    cls: Any = type(value)
    return cls(**{**{name: getattr(value, name) for name in cls.__match_args__}, **changes})
