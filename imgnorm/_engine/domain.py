"""Refusing values that a map has no result for, before anything is written.

Unlike the rules of ``checks.py``, these read every pixel, whatever ``on_mismatch`` says. On a
device that would mean waiting, so there such a value gives a missing pixel, which is NaN or
``fill_value``. Only a result that can hold neither is waited for.
"""

import math
from typing import NamedTuple

import numpy as np

from imgnorm._backends.backend import Backend
from imgnorm._core.arrays import INTEGER_RANGES, bfloat16_as_floats, type_name
from imgnorm._core.formula import Formula
from imgnorm._core.messages import Cure, Message
from imgnorm._core.moments import Moments
from imgnorm._core.options import Options
from imgnorm._core.pixels import Pixels
from imgnorm._core.stretch import accepts_all_from, check_domain, for_each_channel, in_input_order
from imgnorm._engine.checks import can_wait_for, is_on_device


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
        return self.source not in INTEGER_RANGES and self._lacks_missing_value

    @property
    def _lacks_missing_value(self) -> bool:
        return lacks_missing_value(self.formula.options, self.target, inverse=self.inverse)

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

    def __call__(
        self, pixels: Pixels, colour: str | None, name: str, *, may_wait: bool = False
    ) -> None:
        """Raise for a value without a result. ``may_wait`` has a device's pixels read too."""
        values = pixels.values
        if 0 in values.shape:
            return
        if is_on_device(values):
            should_wait = may_wait or self._lacks_missing_value
            if not (should_wait and can_wait_for(values)):
                return
        if self._refuses_missing and _has_missing(pixels):
            raise self._missing_pixels_error(name)
        if self._needs_extremes:
            self._check_extremes(pixels, colour, name)

    def _check_extremes(self, pixels: Pixels, colour: str | None, name: str) -> None:
        """Check that no pixel is infinite under matching, or too low for its channel's stretch."""
        formula = self.formula
        backend = Backend(n_threads=self.n_threads)
        pixels = pixels.map(backend.view)
        nodata = formula.options.nodata_in(self.source)
        rows = Moments.concatenate(list(backend.moments(pixels, nodata, each_image=False)))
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


def lacks_missing_value(options: Options, target: str, *, inverse: bool = False) -> bool:
    """Tell whether a result of this type is in integers, with none to mark a missing pixel."""
    if target not in INTEGER_RANGES:
        return False
    stand_in = options.nodata_in(target) if inverse else options.fill_value
    return stand_in is None or math.isnan(stand_in)


def _has_missing(pixels: Pixels) -> bool:
    """Tell whether any of the float pixels is NaN or masked. On a device, this waits."""
    values = pixels.values
    if pixels.missing is not None and pixels.missing.any():
        return True
    if isinstance(values, np.ndarray) and type_name(values) == "bfloat16":
        values = bfloat16_as_floats(values)
    with np.errstate(invalid="ignore"):
        lowest = values.min()  # which is NaN if any value is, and needs no memory
    return bool(lowest != lowest)
