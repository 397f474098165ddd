"""What the fitting kernels share."""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from imgnorm._backends.cpu import blocks
from imgnorm._backends.cpu.compiler import array_type
from imgnorm._backends.cpu.elements import STORAGE_TYPES
from imgnorm._core.dtypes import type_name
from imgnorm._core.pixels import Pixels


class Variant(NamedTuple):
    """What a kernel is compiled for. A step is in elements along a row; 0 means any."""

    source: str
    source_step: int
    mask_step: int | None
    nodata: bool

    @property
    def value_type(self) -> str:
        return "float32" if self.source in STORAGE_TYPES else self.source

    def signature(self, *others: object) -> tuple:
        """Pixels, their mask, the mask's value on valid pixels and nodata, then ``others``."""
        return (
            array_type(STORAGE_TYPES.get(self.source, self.source), 4),
            types.none if self.mask_step is None else array_type("uint8", 4),
            types.intp,
            getattr(types, self.value_type) if self.nodata else types.none,
            *others,
        )


def kernel_call(
    block: Pixels, nodata: float | None, any_step: bool = False
) -> tuple[Variant, tuple[Any, ...]]:
    """The variant for a block of rows, and the arguments with which every kernel begins."""
    if not blocks.is_readable(block):
        block, nodata = Pixels(blocks.as_floats(block, nodata)), None
    values, missing, valid = block
    mask = missing if valid is None else valid
    name = type_name(values)
    variant = Variant(
        name,
        0 if any_step else blocks.literal_step(values),
        None if mask is None else 0 if any_step else blocks.literal_step(mask),
        nodata is not None,
    )
    return variant, (
        values.view(np.uint16) if name in STORAGE_TYPES else values,
        None if mask is None else mask.view(np.uint8),
        int(valid is not None),
        nodata,
    )
