"""A module's plans, which never outlive the values in its buffers.

No counter sees every write: ``.data`` and ``dist.broadcast`` leave ``_version`` alone. So buffers
on the host are compared with a copy, and those on a device, where that would mean waiting, are
read again by every call.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from imgnorm._backends.backend import Backend
from imgnorm._backends.host import is_tracked, view_as_array
from imgnorm._backends.torch.devices import READ_TERMS
from imgnorm._backends.torch.fused import runs_on
from imgnorm._core.affine import Affine
from imgnorm._core.formula import Formula, PerImageTerms
from imgnorm._core.pixels import Pixels
from imgnorm._engine.transform import Plan

Buffers = tuple[Any, ...]  # mean, std, low, high and mean image; the last three may be None


class KeptPlans:
    def __init__(self) -> None:
        # The buffers are held too, so that no id in the stamps is used again.
        self._kept: tuple[list[Any], Buffers, dict[Any, Plan]] = [], (), {}

    def current(self, buffers: Buffers) -> dict[Any, Plan]:
        """The plans made with these buffers as they are now. The caller adds to them."""
        stamps, _, plans = self._kept
        if stamps != [_stamp(buffer, memoryview) for buffer in buffers if buffer is not None]:
            stamps = [_stamp(buffer, bytearray) for buffer in buffers if buffer is not None]
            plans = {}
            self._kept = stamps, buffers, plans
        return plans


def _stamp(buffer: torch.Tensor, content: Callable[[Any], Any]) -> Any:
    """What a plan depends on. ``content`` copies a mean image, or views it to compare it."""
    if not buffer.is_cpu:
        return id(buffer), buffer.shape, buffer.stride(), buffer.device
    if buffer.ndim <= 1:
        return id(buffer), buffer.tolist()
    return id(buffer), buffer.shape, content(view_as_array(buffer.contiguous()))


def make_plan(
    read_formula: Callable[[], Formula],
    buffers: Buffers,
    backend: Backend,
    inverse: bool,
    dtype: str | None,
) -> Plan:
    formula = read_formula()
    if all(buffer is None or buffer.is_cpu for buffer in buffers):
        return Plan(formula, backend, inverse=inverse, inverse_type=dtype)
    return DevicePlan(
        formula,
        backend,
        inverse=inverse,
        inverse_type=dtype,
        read_formula=read_formula,
        buffers=buffers,
    )


@dataclass(eq=False, kw_only=True)
class DevicePlan(Plan):
    """Its terms are made for each call: by one kernel where it can, and else by the formula."""

    read_formula: Callable[[], Formula]
    buffers: Buffers

    def __post_init__(self) -> None:
        super().__post_init__()
        formula = self.formula
        device, *others = {buffer.device for buffer in self.buffers if buffer is not None}
        is_simple = not (others or self.inverse or formula.mirror or formula.per_image)
        self._kernel_device = device if is_simple else None

    def affine(
        self,
        pixels: Pixels,
        source: str,
        target: str,
        colour: str | None,
        terms: PerImageTerms | None,
        fused: bool = False,
    ) -> Affine:
        x = pixels.values
        beside_buffers = isinstance(x, torch.Tensor) and x.device == self._kernel_device
        if terms is not None or not beside_buffers or is_tracked(x) or not runs_on(x.device):
            formula = self.read_formula()
            plan = Plan(formula, self.backend, inverse=self.inverse, keeps_affines=False)
            return plan.affine(pixels, source, target, colour, terms, fused)

        affine = super().affine(pixels, source, target, colour, terms)
        if READ_TERMS not in affine.prepared:
            from imgnorm._backends.torch.kernels.apply import bind_terms

            ones = replace(self.formula, mean=np.ones(()), std=np.ones(()), clip=None)
            unit = ones.affine(source, target, x.shape[1])
            real = getattr(torch, affine.arithmetic_type(source, target))
            read = bind_terms(self.buffers, unit.centre.item(), unit.gain.item(), real)
            affine.prepared[READ_TERMS] = read
        return affine
