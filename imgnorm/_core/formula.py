"""What a normaliser means, as a value: its constants, its units and its options.

A ``Formula`` says which map applies to a given type of input: an ``Affine``, or a ``Chain`` if it
has a curve or a matrix. Estimators and torch modules both reduce to a formula, which is why they
agree. torch.compile traces this file, so the methods keep to plain Python and to operators that
arrays and tensors share.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from imgnorm._core import parameters
from imgnorm._core.affine import Affine, replace
from imgnorm._core.arrays import IMAGE_TYPES, INTEGER_RANGES, Array, namespace
from imgnorm._core.chain import Chain, Mixing, dividing
from imgnorm._core.distributions import QuantileTable
from imgnorm._core.messages import Cure, Message
from imgnorm._core.moments import NOISE
from imgnorm._core.options import Options
from imgnorm._core.parameters import Interval
from imgnorm._core.ranges import Expected
from imgnorm._core.stretch import Stretches, check_stretch, count_stretches, for_each_channel
from imgnorm._core.units import Units

PER_IMAGE_METHODS = ("z", "minmax", "robust")


class PerImageMethod(NamedTuple):
    """How each image is normalised by statistics of its own, as ``PerImageNormalizer`` says."""

    method: str
    percentiles: Interval
    per_channel: bool
    clip: bool

    @property
    def needs_percentiles(self) -> bool:
        """Whether the bounds are used, and are other than the minimum and the maximum."""
        uses_bounds = self.method == "minmax" or self.clip
        return uses_bounds and self.percentiles != (0, 100)


class PerImageTerms(Protocol):
    """What differs from image to image, and is handed to a plan with each batch."""

    @property
    def mirror(self) -> Array | None:
        """Which images are mirrored, or None if the terms do not mirror."""

    def select(self, images: slice | np.ndarray) -> "PerImageTerms":
        """Return the terms of some of the images."""

    def applied_to(self, formula: "Formula") -> "Formula":
        """Return the formula with these terms among its constants."""


class PerImageScaling(NamedTuple):
    """Each image's own statistics, ``(N, C or 1)``; 0 where it has no valid pixel."""

    mean: Array  # or the median
    residual: Array  # of the mean, which matters on a device without float64
    std: Array  # or the interquartile range
    low: Array
    high: Array

    @property
    def mirror(self) -> None:
        return None

    def select(self, images: slice | np.ndarray) -> "PerImageScaling":
        return PerImageScaling(*[values[images] for values in self])

    def applied_to(self, formula: "Formula") -> "Formula":
        assert formula.per_image is not None
        xp = namespace(self.std)
        mean, residual, std, low, high = self
        if formula.per_image.method == "minmax":
            mean = low
            residual = xp.zeros_like(low)
            std = high - low
        # A flat image is only centred, since its spread is nothing but rounding.
        std = xp.where(std > NOISE * abs(mean), std, xp.ones_like(std))
        offset = -residual / std
        clip = None
        if formula.per_image.clip:
            clip = ((low - mean) / std + offset, (high - mean) / std + offset)
        return replace(formula, mean=mean, std=std, offset=offset, clip=clip, per_image=None)


class JitterDraws(NamedTuple):
    """The random changes that were drawn for N images, as ``(N,)`` each."""

    contrast: Array
    illumination: Array
    mirror: Array | None

    def select(self, images: slice | np.ndarray) -> "JitterDraws":
        mirror = None if self.mirror is None else self.mirror[images]
        return JitterDraws(self.contrast[images], self.illumination[images], mirror)

    def applied_to(self, formula: "Formula") -> "Formula":
        return replace(formula, draws=self)


@dataclass(frozen=True, eq=False)
class Formula:
    """``(x - mean - mean_image) / std``, clipped, times ``scale``, mirrored; in the model's units.

    A ``stretch`` or ``quantiles`` apply to x first, and a ``matrix`` multiplies ``x - mean``.
    ``mean``, ``std`` and the bounds in ``clip`` are float64, of shape ``()``, ``(C,)``, or
    ``(N, C)`` once ``PerImageTerms`` have been applied.
    """

    mean: Array
    std: Array
    options: Options
    units: Units
    n_channels: int | None = None  # None takes any number
    clip: tuple[Array, Array] | None = None  # of the result
    offset: Array | None = None  # added to the result: what rounding took from an image's mean
    mean_image: Array | None = None
    crop: bool = False  # whether smaller input may use the centre of the mean image
    stretch: Stretches = None
    quantiles: QuantileTable | None = None
    matrix: Array | None = None  # (C, C)
    per_image: PerImageMethod | None = None
    scale: float = 1.0
    mirror: bool = False
    draws: JitterDraws | None = None
    expected: Expected = Expected()  # noqa: RUF009 (a tuple)
    is_centred: bool = False  # whether much of the result is below 0 by design
    scales: tuple[str, ...] = ()  # that the fitted files declared
    order_unknown: bool = False  # the mean image may be RGB or BGR
    owner: str = "the normaliser"  # its name in messages

    @property
    def is_affine(self) -> bool:
        return self.stretch is None and self.quantiles is None and self.matrix is None

    @property
    def matches_each_image(self) -> bool:
        return self.quantiles is not None and self.quantiles.matches_each_image

    @property
    def measures_each_image(self) -> bool:
        """Whether an image's map depends on its own pixels, so that any range will do."""
        return self.per_image is not None or self.matches_each_image

    @property
    def needs_whole_images(self) -> bool:
        return self.mirror or self.mean_image is not None or self.measures_each_image

    def forward_map(
        self,
        source: str,
        target: str,
        n_channels: int,
        *,
        colour: str | None = None,
        masked: bool = False,
    ) -> Affine | Chain:
        """Return the map from images of type ``source`` to type ``target``.

        ``colour`` is ``Batch.colour``, and ``masked`` says whether the input is a masked array.
        """
        if self.is_affine:
            return self.affine(source, target, n_channels, colour=colour, masked=masked)
        chain = self._chain(source, n_channels, colour)
        last = replace(chain.last, fill=self.options.fill(target, masked))
        # A matched image is in the reference's own levels, and not in 0..1.
        if target in IMAGE_TYPES and not self.matches_each_image:
            last = last.then(INTEGER_RANGES[target][1])
        return replace(chain, last=last)

    def inverse_map(self, source: str, target: str, n_channels: int) -> Affine | Chain:
        """Return the map from results of type ``source`` back to input of type ``target``."""
        nodata = self.options.nodata_in(target)
        fill = math.nan if nodata is None else nodata
        # Results in an image type were scaled from 0..1 to its whole range.
        full_scale = 1
        if source in IMAGE_TYPES and self.options.dtype in IMAGE_TYPES:
            full_scale = INTEGER_RANGES[source][1]
        if self.is_affine:
            affine = self._bare_affine(target, n_channels, None)
            if full_scale != 1:
                affine = affine.then(full_scale)
            return affine.inverse(fill)
        chain = self._chain(target, n_channels, None)
        return replace(chain, last=chain.last.then(full_scale)).inverse(fill)

    def _chain(self, source: str, n_channels: int, colour: str | None) -> Chain:
        """Put the steps that are not affine between the change of units and the rest."""
        first = dividing(
            self.units.divisor(source),
            _as_term(self.std)[:1, :1],  # only to give the terms its type and device
            self.units.channel_order(n_channels, colour),
            self.options.nodata_in(source),
        )
        rest = replace(self, units=Units())
        mixing = None
        if self.matrix is not None:
            mixing = Mixing(self.mean, self.matrix)
            rest = replace(rest, mean=self.mean * 0)
        stretches = None
        if self.stretch is not None:
            stretches = for_each_channel(self.stretch, n_channels)
        last = rest._bare_affine("float64", n_channels, None)
        return Chain(first, last, stretches, self.quantiles, mixing)

    def affine(
        self,
        source: str,
        target: str,
        n_channels: int,
        *,
        colour: str | None = None,
        masked: bool = False,
    ) -> Affine:
        """Return the map of a formula that is affine. The arguments are ``forward_map``'s."""
        if colour is not None and self.order_unknown:
            raise ValueError(
                Message(
                    "Files and PIL images are RGB, but a .binaryproto mean does not say whether "
                    "it is RGB or BGR. For Caffe's ImageNet means, ",
                    Cure("model_order", "BGR"),
                    ".",
                )
            )
        affine = replace(
            self._bare_affine(source, n_channels, colour),
            nodata=self.options.nodata_in(source),
            fill=self.options.fill(target, masked),
        )
        if target in IMAGE_TYPES:
            return affine.then(INTEGER_RANGES[target][1])
        return affine

    def _bare_affine(self, source: str, n_channels: int, colour: str | None) -> Affine:
        """Fold the units, constants and jitter into one map, without nodata or an output type."""
        xp = namespace(self.std)
        mean = _as_term(self.mean)
        std = _as_term(self.std)
        divisor = self.units.divisor(source)
        draws = self.draws

        mirror = None
        if draws is not None:
            mirror = draws.mirror
        elif self.mirror:
            mirror = xp.ones_like(std[0, :1], dtype=bool)
        clip = None
        if self.clip is not None:
            clip = (_as_term(self.clip[0]), _as_term(self.clip[1]))
        affine = Affine(
            centre=mean * divisor,
            gain=1 / (std * divisor),
            bias=xp.zeros_like(mean) if self.offset is None else self.offset,
            clip=clip,
            centre_image=self.mean_image,
            order=self.units.channel_order(n_channels, colour),
            mirror=mirror,
        )
        if draws is not None:
            affine = affine.then(draws.contrast[:, None], draws.illumination[:, None] / std)
        if self.scale != 1:
            affine = affine.then(self.scale)
        return affine

    def check_size(self, size: tuple[int, ...], name: str) -> None:
        """Check that images with these pixel axes suit the mean image, if there is one."""
        if self.mean_image is None:
            return
        mean_size = tuple(self.mean_image.shape[1:])
        if mean_size == size:
            return
        is_covered = True
        for length, mean_length in zip(size, mean_size, strict=True):
            if length > mean_length:
                is_covered = False
        if is_covered and self.crop:
            return
        cause = f"{name} has the size {size}, but the mean image has {mean_size}. "
        if is_covered:
            raise ValueError(Message(cause, "To use its centre, ", Cure("crop", True), "."))
        raise ValueError(cause + "Resize or crop the images.")


def _as_term(values: Array) -> Array:
    """Give constants the two axes, ``(N, C)``, that the terms of an ``Affine`` have."""
    return values if values.ndim == 2 else values.reshape(1, -1)


def fixed_formula(
    options: Options,
    *,
    mean: object,
    std: object,
    max_value: object,
    model_max_value: object,
    model_order: Any,
    input_order: Any = None,
    clip_range: object = None,
    stretch: object = None,
) -> Formula:
    """Check constants that the user gave, and return their formula."""
    mean = parameters.check_per_channel("mean", mean)
    std = parameters.check_per_channel("std", std, positive=True)
    n_channels = parameters.check_same_channels(mean, std)
    parameters.check_orders(model_order, input_order)
    units = Units(
        parameters.check_max_value(max_value),
        parameters.check_positive("model_max_value", model_max_value),
        model_order,
        input_order,
    )
    stretches = check_stretch(stretch)
    n_channels = count_stretches(stretches, n_channels)
    expected = Expected.of_constants(mean, std, units)
    if stretches is not None:
        expected = Expected.of_units(units)  # stretched constants say nothing about the input
    clip = None
    if clip_range is not None:
        interval = parameters.check_intervals("clip_range", clip_range, finite=False)
        n_channels = parameters.count_pairs("clip_range", interval, n_channels)
        low, high = np.array(interval)
        mean = mean + np.zeros_like(low)  # an Affine's terms take their shape from the mean
        clip = (np.asarray((low - mean) / std), np.asarray((high - mean) / std))
    return Formula(
        mean, std, options, units, n_channels, clip, stretch=stretches, expected=expected
    )
