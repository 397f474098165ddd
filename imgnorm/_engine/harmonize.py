"""Giving images the look of another group: their own group's map, then that group's inverse."""

import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from imgnorm._core.affine import replace
from imgnorm._core.arrays import (
    INTEGER_RANGES,
    Array,
    is_tensor,
    namespace,
    saturation_limits,
    type_name,
)
from imgnorm._core.formula import Formula, PerImageTerms
from imgnorm._core.units import Units
from imgnorm._engine.batch import Batch
from imgnorm._engine.transform import Plan, Result


@dataclass(eq=False)
class HarmonizingPlan(Plan):
    """A plan whose result has its input's type, axes, channel order and units."""

    _: KW_ONLY
    forward: Plan  # of the images' own groups
    target: Formula  # of the group whose look they are given

    keeps_units: ClassVar[bool] = True

    @classmethod
    def of(cls, forward: Plan, target: Formula) -> "HarmonizingPlan":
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
        return result._replace(dtype=type_name(batch.values))

    def prepare(
        self, batch: Batch, out: Any = None, terms: PerImageTerms | None = None, **_: bool
    ) -> Callable[[], Array]:
        if self.formula.n_channels == 3:
            batch = batch.in_colour()
        # Bytes have few levels, and some devices have no float64.
        x = batch.values
        is_narrow = x.dtype.itemsize == 1 or (is_tensor(x) and not x.is_cpu)
        real = "float32" if is_narrow and type_name(x) != "float64" else "float64"
        normalise = self._forward_plan(real).prepare(batch, None, terms, copy=True)
        backward = self._backward_plan(batch)

        def write() -> Array:
            floats = backward(Batch(normalise(), batch.axes, name=batch.name))
            result = _in_type_of(batch, floats, self.formula.options.nodata_in(type_name(x)))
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

    def _backward_plan(self, batch: Batch) -> Plan:
        """Return the target's inverse, to floats in the batch's range and channel order."""
        units = self.target.units.declaring(batch.max_value)
        max_value = units.divisor(type_name(batch.values)) * units.model_max_value
        units = units._replace(max_value=max_value)
        if batch.colour is not None:  # a picture has its own order, whatever input_order says
            is_ordered = units.model_order and set(units.model_order) == set(batch.colour)
            units = units._replace(input_order=batch.colour if is_ordered else None)
        if units not in self._backward_plans:
            options = self.formula.options._replace(dtype=None, nodata=None)
            formula = replace(self.target, units=units, options=options)
            self._backward_plans[units] = Plan(formula, self.backend, inverse=True, copy=False)
        return self._backward_plans[units]


def _in_type_of(batch: Batch, floats: Array, nodata: float | None) -> Array:
    """Round floats to the batch's type. Missing pixels and padding keep their values."""
    x = batch.values
    xp = namespace(floats)
    source = type_name(x)
    if source in INTEGER_RANGES:
        low, high = saturation_limits(source)
        high = min(high, batch.max_value or high)
        floats = floats.clip(low, high).round()
        if nodata is not None:  # a valid pixel must not turn into a missing one
            floats = xp.where(floats == nodata, floats + (1 if nodata < high else -1), floats)

    is_kept = floats != floats
    if batch.valid is not None:
        is_kept |= ~batch.valid
    if is_tensor(x):
        return xp.where(is_kept, x.to(floats.dtype), floats).to(x.dtype)
    np.copyto(floats, x, where=is_kept)
    return floats.astype(x.dtype, copy=False)
