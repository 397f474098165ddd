"""Refusing values that a map has no result for, before anything is written.

Unlike the rules of ``checks.py``, these read every pixel, whatever ``on_mismatch`` says.
"""

import math
from typing import NamedTuple

import numpy as np

from imgnorm._backends.cpu.moments import moments
from imgnorm._backends.host import is_capturing, view_as_array
from imgnorm._core.arrays import INTEGER_RANGES, bfloat16_as_floats, is_tensor, type_name
from imgnorm._core.formula import Formula
from imgnorm._core.messages import Cure, Message
from imgnorm._core.moments import Moments
from imgnorm._core.pixels import Pixels, are_single_pixels, as_one_image
from imgnorm._core.stretch import accepts_all_from, check_domain, for_each_channel, in_input_order
from imgnorm._engine.checks import is_on_device


class DomainCheck(NamedTuple):
    """The check of one formula's input of one type, for a result of one type."""

    formula: Formula
    source: str
    target: str
    inverse: bool
    n_threads: int | None

    @property
    def is_needed(self) -> bool:
        return self._refuses_missing or self._needs_extremes

    @property
    def _refuses_missing(self) -> bool:
        """Whether NaN in the input would become an integer, with no value to stand for it."""
        if self.source in INTEGER_RANGES or self.target not in INTEGER_RANGES:
            return False
        options = self.formula.options
        stand_in = options.nodata_in(self.target) if self.inverse else options.fill_value
        return stand_in is None or math.isnan(stand_in)

    @property
    def _needs_extremes(self) -> bool:
        """Whether the type can hold a value outside a stretch's domain, or an infinity to match."""
        formula = self.formula
        if self.inverse:
            return False
        if formula.matches_each_image:
            return self.source not in INTEGER_RANGES
        lowest = -math.inf
        if self.source in INTEGER_RANGES:
            lowest = INTEGER_RANGES[self.source][0]
        stretches = formula.stretch if isinstance(formula.stretch, tuple) else (formula.stretch,)
        return not all(accepts_all_from(stretch, lowest) for stretch in stretches)

    def __call__(self, pixels: Pixels, colour: str | None, name: str) -> None:
        if 0 in pixels.values.shape:
            return
        if self._refuses_missing and _has_missing(pixels):
            raise self._missing_pixels_error(name)
        # On a device this would wait, so there such values give NaN.
        if self._needs_extremes and not is_on_device(pixels.values):
            self._check_extremes(pixels, colour, name)

    def _check_extremes(self, pixels: Pixels, colour: str | None, name: str) -> None:
        """Check that no pixel is infinite under matching, or too low for its channel's stretch."""
        formula = self.formula
        if is_tensor(pixels.values):
            pixels = pixels.map(view_as_array)
        if are_single_pixels(pixels.values):
            pixels = pixels.map(as_one_image)
        nodata = formula.options.nodata_in(self.source)
        rows = Moments.concatenate(list(moments(pixels, nodata, self.n_threads, False)))
        if formula.matches_each_image:
            rows.check_finite(name)
            return
        n_channels = pixels.values.shape[1]
        order = formula.units.channel_order(n_channels, colour)
        stretches = in_input_order(for_each_channel(formula.stretch, n_channels), order)
        check_domain(stretches, rows.minimum.min(axis=0), formula.units.divisor(self.source), name)

    def _missing_pixels_error(self, name: str) -> ValueError:
        return ValueError(
            Message(
                f"{name} has missing pixels, and {self.target} has no NaN to mark them with. ",
                "To choose a value, ",
                Cure("nodata" if self.inverse else "fill_value"),
                " to the normaliser. Or ask for a float dtype.",
            )
        )


def _has_missing(pixels: Pixels) -> bool:
    """Tell whether any of the float pixels is NaN or masked. On a device, this waits."""
    values = pixels.values
    if is_on_device(values) and is_capturing():
        return False
    if pixels.missing is not None and pixels.missing.any():
        return True
    if isinstance(values, np.ndarray) and type_name(values) == "bfloat16":
        values = bfloat16_as_floats(values)
    with np.errstate(invalid="ignore"):
        lowest = values.min()  # which is NaN if any value is, and needs no memory
    return bool(lowest != lowest)
