"""Giving images the look of another group: their own group's map, then that group's inverse."""

import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from imgnorm._core.affine import replace
from imgnorm._core.arrays import (
    INTEGER_RANGES,
    Array,
    as_held_by,
    is_tensor,
    namespace,
    saturation_limits,
    type_name,
)
from imgnorm._core.covariance import projection_on_variance
from imgnorm._core.formula import Formula, PerImageTerms
from imgnorm._core.messages import Cure, Message, RangeWarning, report
from imgnorm._core.moments import NOISE
from imgnorm._core.options import Options
from imgnorm._core.ranges import OVERSHOOT, UNDERSHOOT, is_whole
from imgnorm._core.statistics import Statistics
from imgnorm._core.units import Units
from imgnorm._engine.batch import Batch
from imgnorm._engine.transform import Plan, Result


class Target(NamedTuple):
    """The group whose look the images are given."""

    formula: Formula
    # The lowest and the highest of its fitted pixels, in the model's units.
    low: float
    high: float
    # For whitening: what removes the variation that it lacks, such as colour if it is grey.
    projection: np.ndarray | None
    # If a channel was constant: the lowest and the highest result for each, in the model's units.
    bounds: np.ndarray | None

    @classmethod
    def of(cls, formula: Formula, statistics: Statistics) -> "Target":
        low = float(statistics.input_moments.minimum.min())
        high = float(statistics.input_moments.maximum.max())
        projection = None
        sums = statistics.covariance
        if formula.matrix is not None and sums is not None:
            projection = projection_on_variance(sums.products / sums.weight, formula.matrix)
        return cls(formula, low, high, projection, _bounds_of_constant_channels(statistics))


def _bounds_of_constant_channels(statistics: Statistics) -> np.ndarray | None:
    """Return (2, C) bounds that hold each constant channel at its value, or None if all vary."""
    pixels = statistics.pixels
    is_constant = pixels.maximum - pixels.minimum <= NOISE * abs(pixels.maximum)
    if not is_constant.any():
        return None
    low = np.where(is_constant, statistics.input_moments.minimum, -np.inf)
    high = np.where(is_constant, statistics.input_moments.maximum, np.inf)
    return np.stack([low, high])


@dataclass(eq=False)
class HarmonizingPlan(Plan):
    """A plan whose result has its input's type, axes, channel order and units."""

    _: KW_ONLY
    forward: Plan  # of the images' own groups
    target: Target

    keeps_units: ClassVar[bool] = True

    @classmethod
    def of(cls, forward: Plan, target: Target) -> "HarmonizingPlan":
        formula = forward.formula
        # Sources read this formula to describe the result, which is reordered in no way.
        unchanged = replace(
            formula,
            options=formula.options._replace(output_layout=None, dtype=None, fill_value=None),
            units=formula.units._replace(input_order=None),
            is_centred=False,
        )
        return cls(
            unchanged, forward.backend, history=forward.history, forward=forward, target=target
        )

    def _clear_caches(self) -> None:
        super()._clear_caches()
        self._forward_plans: dict[str, Plan] = {}
        self._backward_plans: dict[Units, Plan] = {}

    def describe(self, batch: Batch, out: object = None) -> Result:
        result = self._forward_plan("float32").describe(batch)
        self._check_type_holds_target(batch)
        return result._replace(dtype=type_name(batch.values))

    def _check_type_holds_target(self, batch: Batch) -> None:
        """Report integers that would clip the target's values, or round them all to 0 and 1."""
        source = type_name(batch.values)
        if source not in INTEGER_RANGES:
            return
        divisor = self.target.formula.units.declaring(batch.max_value).divisor(source)
        low = self.target.low * divisor
        high = self.target.high * divisor
        lowest, highest = INTEGER_RANGES[source]
        # Resampled floats overshoot their range a little, and nothing is lost by clipping that.
        is_clipped = high > OVERSHOOT * highest or low < lowest + UNDERSHOOT * (high - low)
        are_fractions = max(high, -low) <= OVERSHOOT and not is_whole(np.array([low, high]))
        if is_clipped or are_fractions:
            finding = Message(
                f"The target group runs from {low:.6g} to {high:.6g}, and {source} cannot hold "
                f"its levels. Convert {batch.name} to floats, or bring the groups into one range. "
                "If this is intended, ",
                Cure("on_mismatch", "ignore"),
                ".",
            )
            report(self.formula.options.on_mismatch, finding, RangeWarning)

    def prepare(
        self, batch: Batch, out: Any = None, terms: PerImageTerms | None = None, **_: bool
    ) -> Callable[[], Array]:
        if self.formula.n_channels == 3:
            batch = batch.in_colour()
        forward = self._forward_plan(_type_between(batch.values))
        normalise = forward.prepare(batch, None, terms, copy=True)
        self._check_type_holds_target(batch)
        backward = self._backward_plan(batch)

        def write() -> Array:
            floats = self._projected(normalise(), batch.axes)
            floats = backward(Batch(floats, batch.axes, name=batch.name))
            floats = self._with_constant_channels(floats, batch.axes, backward.formula.units)
            result = _in_type_of(batch, floats, self.formula.options.nodata)
            if out is not None:
                out[...] = result
                return out
            if batch.missing is not None:
                return np.ma.MaskedArray(result, batch.missing.copy())
            return result

        return write

    def _forward_plan(self, real: str) -> Plan:
        """Return the plan that normalises to floats of this type, with NaN for missing pixels."""
        if real not in self._forward_plans:
            options = self.formula.options._replace(dtype=real)
            self._forward_plans[real] = dataclasses.replace(
                self.forward,
                formula=replace(self.forward.formula, options=options),
                backend=self.backend,
                history=self.history,
            )
        return self._forward_plans[real]

    def _projected(self, whitened: Array, axes: str) -> Array:
        """Drop the directions in which the target has no variance.

        Its inverse leaves them unscaled, which for pixels in 0..1 would be glaring colours.
        """
        projection = self.target.projection
        if projection is None:
            return whitened
        zeros = np.zeros(len(projection))
        options = Options(layout=self.source_layout, on_mismatch="ignore")
        formula = Formula(zeros, zeros + 1, options, Units(), matrix=projection)
        return Plan(formula, self.backend)(Batch(whitened, axes))

    def _with_constant_channels(self, floats: Array, axes: str, units: Units) -> Array:
        """Give the channels that are constant in the target their value. ``units`` are the floats'.

        The inverse scales such a channel by 1, which for pixels in 0..1 is all of their range.
        """
        if self.target.bounds is None:
            return floats
        bounds = self.target.bounds * units.divisor(type_name(floats))
        n_channels = bounds.shape[1]
        order = units.channel_order(n_channels)
        if order is not None:
            bounds = bounds[:, np.argsort(order)]  # from the model's order to the input's
        zeros = np.zeros(n_channels)
        options = Options(layout=self.source_layout, on_mismatch="ignore")
        formula = Formula(zeros, zeros + 1, options, Units(), clip=(bounds[0], bounds[1]))
        return Plan(formula, self.backend)(Batch(floats, axes))

    def _backward_plan(self, batch: Batch) -> Plan:
        """Return the target's inverse, to floats in the batch's range and channel order."""
        units = self.target.formula.units.declaring(batch.max_value)
        max_value = units.divisor(type_name(batch.values)) * units.model_max_value
        units = units._replace(max_value=max_value)
        if batch.colour is not None:  # a picture has its own order, whatever input_order says
            is_ordered = units.model_order and set(units.model_order) == set(batch.colour)
            units = units._replace(input_order=batch.colour if is_ordered else None)
        if units not in self._backward_plans:
            options = self.formula.options._replace(dtype=None, nodata=None)
            formula = replace(self.target.formula, units=units, options=options)
            self._backward_plans[units] = Plan(formula, self.backend, inverse=True, copy=False)
        return self._backward_plans[units]


def _type_between(x: Array) -> str:
    """Choose the floats that hold x between its own group's map and the target's inverse."""
    if type_name(x) == "float64":
        return "float64"
    # Bytes have few levels, and some devices have no float64.
    is_on_device = is_tensor(x) and not x.is_cpu
    if x.dtype.itemsize == 1 or is_on_device:
        return "float32"
    return "float64"


def _in_type_of(batch: Batch, floats: Array, nodata: float | tuple[float, ...] | None) -> Array:
    """Round floats to the batch's type. Missing pixels and padding keep their values."""
    x = batch.values
    xp = namespace(floats)
    source = type_name(x)
    if source in INTEGER_RANGES:
        low, high = saturation_limits(source)
        high = min(high, batch.max_value or high)
        floats = floats.clip(low, high).round()
        for marker, stand_in in _stand_ins(nodata, source, high).items():
            floats = xp.where(floats == marker, stand_in, floats)

    is_kept = floats != floats
    if batch.valid is not None:
        is_kept |= ~batch.valid
    if is_tensor(x):
        return xp.where(is_kept, x.to(floats.dtype), floats).to(x.dtype)
    np.copyto(floats, x, where=is_kept)
    return floats.astype(x.dtype, copy=False)


def _stand_ins(
    nodata: float | tuple[float, ...] | None, source: str, highest: float
) -> dict[float, float]:
    """Return a nearby level for each nodata value, so that no valid pixel turns into a missing one.

    It is the next free level above, or else the next one below.
    """
    values = nodata if isinstance(nodata, tuple) else (nodata,)
    markers = {as_held_by(source, value) for value in values}
    stand_ins = {}
    for marker in markers:
        if marker is None:  # the type cannot hold it
            continue
        above = below = marker
        while above in markers:
            above += 1
        while below in markers:
            below -= 1
        stand_ins[marker] = above if above <= highest else below
    return stand_ins
