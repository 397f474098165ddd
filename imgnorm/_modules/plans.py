"""The plans of a ``Normalize``, which must never outlive the values in its buffers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from imgnorm._backends.host import is_tracked, view_as_array
from imgnorm._backends.torch.devices import READ_TERMS
from imgnorm._backends.torch.fused import runs_on
from imgnorm._core.affine import Affine
from imgnorm._core.chain import Chain
from imgnorm._core.formula import Formula, PerImageTerms
from imgnorm._core.pixels import Pixels
from imgnorm._engine.checks import History
from imgnorm._engine.transform import Plan

# The buffers of an affine map, in the order in which a kernel takes them.
AFFINE_BUFFERS = ("mean", "std", "low", "high", "mean_image")


class _Snapshot(NamedTuple):
    """A buffer as it was when a plan was made from it."""

    name: str
    buffer: torch.Tensor
    address: int
    shape: torch.Size
    live_bytes: memoryview  # of the buffer's memory, or empty if that is on a device
    copied_bytes: bytearray

    @classmethod
    def of_buffer(cls, name: str, buffer: torch.Tensor) -> "_Snapshot":
        live_bytes = view_as_array(buffer).data if buffer.is_cpu else memoryview(b"")
        return cls(name, buffer, buffer.data_ptr(), buffer.shape, live_bytes, bytearray(live_bytes))


class PlanCache:
    """A module's plans, for as long as its buffers stay as they were.

    Torch's counter of writes misses those through ``.data`` and ``dist.broadcast``. So buffers on
    the host are compared with a copy. On a device that would mean waiting, so a ``DevicePlan``
    reads them again in every call.
    """

    def __init__(self) -> None:
        # One attribute, so that another thread never sees plans beside the wrong snapshots.
        self._contents: tuple[list[_Snapshot], dict[object, Plan]] = ([], {})
        self.history = History()  # It outlasts the plans, as when the module moves to a device.

    def find(self, buffers: Mapping[str, torch.Tensor | None], key: object) -> Plan | None:
        """Return a plan made from the buffers as they are now, unless they need gradients."""
        snapshots, plans = self._contents
        for name, buffer, address, shape, live_bytes, copied_bytes in snapshots:
            if (
                buffers.get(name) is not buffer
                or buffer.data_ptr() != address
                or buffer.shape != shape
                or (buffer.requires_grad and torch.is_grad_enabled())
                or copied_bytes != live_bytes
            ):
                self._contents = ([], {})
                return None
        return plans.get(key)

    def put(self, buffers: Mapping[str, torch.Tensor], key: object, plan: Plan) -> None:
        """Add a plan. Call this after ``find``, which has dropped any that are out of date."""
        _, plans = self._contents
        snapshots = [_Snapshot.of_buffer(name, buffer) for name, buffer in buffers.items()]
        self._contents = (snapshots, plans | {key: plan})


@dataclass(eq=False, kw_only=True)
class DevicePlan(Plan):
    """A plan that reads its constants from buffers on a device in every call.

    For a simple affine map, one kernel does that. Otherwise the map is built anew from the formula.
    """

    read_formula: Callable[[], Formula]
    buffers: Mapping[str, torch.Tensor]

    def __post_init__(self) -> None:
        super().__post_init__()
        formula = self.formula
        devices = {buffer.device for buffer in self.buffers.values()}
        is_simple = formula.is_affine and not (self.inverse or formula.mirror or formula.per_image)
        self._kernel_device = None
        if is_simple and len(devices) == 1:
            self._kernel_device = devices.pop()

    def map_for(
        self,
        pixels: Pixels,
        source: str,
        target: str,
        colour: str | None,
        terms: PerImageTerms | None,
    ) -> Affine | Chain:
        if terms is not None or not self._has_kernel_for(pixels.values):
            plan = Plan(self.read_formula(), self.backend, inverse=self.inverse, keeps_maps=False)
            return plan.map_for(pixels, source, target, colour, terms)

        affine = super().map_for(pixels, source, target, colour, terms)
        assert isinstance(affine, Affine)
        if READ_TERMS not in affine.prepared:
            from imgnorm._backends.torch.kernels.terms import bind_terms

            # The map of a mean and a std of 1 has the factors that any other two are scaled by.
            ones = replace(self.formula, mean=np.ones(()), std=np.ones(()), clip=None)
            factors = ones.affine(source, target, pixels.values.shape[1])
            affine.prepared[READ_TERMS] = bind_terms(
                [self.buffers.get(name) for name in AFFINE_BUFFERS],
                factors.centre.item(),
                factors.gain.item(),
                getattr(torch, affine.arithmetic_type(source, target)),
            )
        return affine

    def _has_kernel_for(self, x: object) -> bool:
        """Tell whether a kernel can read the buffers for this input."""
        if not isinstance(x, torch.Tensor) or x.device != self._kernel_device:
            return False
        return not is_tracked(x) and runs_on(x.device)
