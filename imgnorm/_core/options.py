"""The options that every normaliser shares: how images come in and go out."""

import math
from typing import NamedTuple

from imgnorm._core import arrays, parameters
from imgnorm._core.arrays import INTEGER_RANGES, as_held_by
from imgnorm._core.layout import check_layouts
from imgnorm._core.messages import ON_MISMATCH
from imgnorm._core.parameters import Key


class Options(NamedTuple):
    """The public parameters of the same names, after their checks."""

    layout: str = "NCHW"
    output_layout: str | None = None
    dtype: str | None = None
    nodata: float | tuple[float, ...] | None = None
    fill_value: float | None = None
    key: Key = None
    on_mismatch: str = "raise"

    @classmethod
    def checked(
        cls,
        layout: str,
        output_layout: str | None,
        dtype: object,
        nodata: object,
        fill_value: object,
        key: object,
        on_mismatch: object = "raise",
    ) -> "Options":
        """Check the parameters as the user gave them, and return them as options."""
        check_layouts(layout, output_layout)
        return cls(
            layout,
            output_layout,
            arrays.parse_dtype(dtype, arrays.OUTPUT_TYPES),
            parameters.check_nodata(nodata),
            None if fill_value is None else parameters.check_number("fill_value", fill_value),
            parameters.check_key(key),
            parameters.check_choice("on_mismatch", on_mismatch, ON_MISMATCH),
        )

    def nodata_in(self, dtype: str) -> float | None:
        """Return the nodata value that kernels look for, as the type ``dtype`` holds it.

        Kernels take only one value. If there are several, ``Pixels.marking`` marks them all first.
        """
        if isinstance(self.nodata, tuple):
            return as_held_by(dtype, self.nodata[0])
        return as_held_by(dtype, self.nodata)

    def fill(self, target: str, masked: bool) -> float:
        """Return the value that missing pixels get in output of type ``target``.

        ``masked`` says whether the input is a masked array, which may have missing pixels.
        """
        if self.fill_value is not None:
            if as_held_by(target, self.fill_value) is None:
                raise ValueError(
                    f"{target} output cannot hold fill_value={self.fill_value}. "
                    "Choose another fill_value, in the output's units, or another dtype."
                )
            return float(self.fill_value)
        may_have_missing = masked or self.nodata is not None
        if target in INTEGER_RANGES and may_have_missing:
            raise ValueError(
                f"{target} output has no NaN to mark missing pixels with. "
                "Pass a fill_value, such as fill_value=0."
            )
        return math.nan
