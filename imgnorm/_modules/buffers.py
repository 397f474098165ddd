"""Buffers that are never rounded, and plans that never outlive the values in them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch

from imgnorm._backends.host import is_tracked, view_as_array
from imgnorm._backends.torch.devices import READ_TERMS, has_float64
from imgnorm._backends.torch.fused import runs_on
from imgnorm._core.affine import Affine
from imgnorm._core.chain import Chain
from imgnorm._core.formula import Formula, PerImageTerms
from imgnorm._core.pixels import Pixels
from imgnorm._core.serialization import FORMAT_VERSION, check_format_version
from imgnorm._engine.checks import History
from imgnorm._engine.transform import Plan

Self = TypeVar("Self", bound="ExactModule")
_Stamp = tuple[str, torch.Tensor, int, torch.Size, memoryview, bytearray]


class _Original:
    """A buffer, and its memory, which assigning to ``buffer.data`` does not take from here."""

    def __init__(self, buffer: torch.Tensor) -> None:
        self.buffer, self.values = buffer, buffer.detach()

    def is_replaced_in(self, buffer: torch.Tensor) -> bool:
        if buffer is not self.buffer:
            return buffer.dtype != self.values.dtype
        return buffer.data_ptr() != self.values.data_ptr()

    def restored(self, buffer: torch.Tensor) -> torch.Tensor:
        """These values if the buffer is their rounding, and else its own."""
        exact, found = self.values.to(buffer.device), buffer.to(self.values.dtype)
        for narrow in (torch.bfloat16, torch.float16, torch.float32):
            rounded = exact.to(narrow).to(exact.dtype)
            if found.shape == exact.shape and found.allclose(rounded, 0, 0, equal_nan=True):
                return exact
        return found


class ExactModule(torch.nn.Module):
    """Its buffers follow a move. A cast changes only ``_float_type``, which integers become."""

    _version = FORMAT_VERSION  # torch records it in every state_dict
    _buffer_type = torch.float64

    def __init__(self) -> None:
        super().__init__()
        self._float_type = torch.get_default_dtype()
        self._originals: dict[str, _Original] = {}

    def register_buffer(
        self, name: str, tensor: torch.Tensor | None, persistent: bool = True
    ) -> None:
        super().register_buffer(name, tensor, persistent)
        if tensor is not None and tensor.dtype == self._buffer_type and not tensor.is_meta:
            # In a new dict, since DataParallel's replicas share the old one.
            self._originals = self._originals | {name: _Original(tensor)}

    def _register(self, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is None:  # a buffer that is None confuses torch.export
            setattr(self, name, None)
        else:
            self.register_buffer(name, tensor)

    def _hold_originals(self) -> None:
        """Those of meta buffers stay, so that ``to_empty`` can bring the values back."""
        buffers = {name: b for name, b in self._buffers.items() if b is not None}
        kept = {name: each for name, each in self._originals.items() if name in buffers}
        self._originals = kept | {k: _Original(b) for k, b in buffers.items() if not b.is_meta}

    def _undo_cast(self) -> None:
        """FSDP and others cast all of a model's buffers without a call to the module."""
        found = [
            (name, original, buffer)
            for name, original in self._originals.items()
            if (buffer := self._buffers.get(name)) is not None and not buffer.is_meta
        ]
        if found and all(original.is_replaced_in(buffer) for _, original, buffer in found):
            with torch.inference_mode(False):
                self._buffers.update({name: each.restored(b) for name, each, b in found})
                self._hold_originals()

    def _apply(
        self: Self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> Self:
        self._undo_cast()
        probe = fn(next(self.buffers()).new_empty(1, dtype=self._float_type))
        self._float_type = probe.dtype if probe.is_floating_point() else self._float_type
        values = {id(self._buffers.get(k)): each.values for k, each in self._originals.items()}

        def move(buffer: torch.Tensor) -> torch.Tensor:
            fits = buffer.dtype != torch.float64 or has_float64(probe.device)
            device = probe.device if fits else "cpu"
            if buffer.is_meta:
                buffer = values.get(id(buffer), torch.empty_like(buffer, device=device))
            return buffer.to(device).share_memory_() if probe.is_shared() else buffer.to(device)

        super()._apply(move, recurse)
        self._hold_originals()
        return self

    def reset_parameters(self) -> None:
        """Do nothing. FSDP calls this after ``to_empty``, which has kept the statistics."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._undo_cast()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._undo_cast()
        super()._load_from_state_dict(*arguments)

    def __getstate__(self) -> dict[str, object]:
        self._undo_cast()
        own = {"_originals": {}, "_format_version": FORMAT_VERSION}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"_float_type": torch.float32, "_originals": {}} | state  # new in version 3
        check_format_version(state.pop("_format_version", None), f"This {type(self).__name__}")
        super().__setstate__(state)
        self._hold_originals()


class PlanCache:
    """No counter sees every write: ``.data`` and ``dist.broadcast`` leave ``_version`` alone.

    So buffers on the host are compared with a copy, and those on a device, where that would mean
    waiting, are read again by every call.
    """

    def __init__(self) -> None:
        self._kept: tuple[list[_Stamp], dict[object, Plan]] = [], {}
        self.history = History()  # which outlasts the plans, as when the module moves to a device

    def find(self, buffers: Mapping[str, torch.Tensor | None], key: object) -> Plan | None:
        """A plan that was made with these buffers as they are now, if they need no gradients."""
        stamps, plans = self._kept
        for name, buffer, address, shape, view, content in stamps:
            if (
                buffers.get(name) is not buffer
                or buffer.data_ptr() != address
                or buffer.shape != shape
                or (buffer.requires_grad and torch.is_grad_enabled())
                or content != view
            ):
                self._kept = [], {}
                return None
        return plans.get(key)

    def keep(self, buffers: Mapping[str, torch.Tensor], key: object, plan: Plan) -> None:
        """Call it after ``find``, which has dropped any plans that are out of date."""
        stamps: list[_Stamp] = []
        for name, buffer in buffers.items():
            view = view_as_array(buffer).data if buffer.is_cpu else memoryview(b"")
            stamps.append((name, buffer, buffer.data_ptr(), buffer.shape, view, bytearray(view)))
        self._kept = stamps, self._kept[1] | {key: plan}


@dataclass(eq=False, kw_only=True)
class DevicePlan(Plan):
    """Its terms are made for each call: by one kernel where it can, and else by the formula."""

    read_formula: Callable[[], Formula]
    buffers: Sequence[torch.Tensor | None]  # mean, std, low, high and mean image

    def __post_init__(self) -> None:
        super().__post_init__()
        formula = self.formula
        device, *others = {buffer.device for buffer in self.buffers if buffer is not None}
        is_simple = formula.is_affine and not (
            others or self.inverse or formula.mirror or formula.per_image
        )
        self._kernel_device = device if is_simple else None

    def map_for(
        self,
        pixels: Pixels,
        source: str,
        target: str,
        colour: str | None,
        terms: PerImageTerms | None,
    ) -> Affine | Chain:
        x = pixels.values
        beside_buffers = isinstance(x, torch.Tensor) and x.device == self._kernel_device
        if terms is not None or not beside_buffers or is_tracked(x) or not runs_on(x.device):
            formula = self.read_formula()
            plan = Plan(formula, self.backend, inverse=self.inverse, keeps_maps=False)
            return plan.map_for(pixels, source, target, colour, terms)

        affine = super().map_for(pixels, source, target, colour, terms)
        assert isinstance(affine, Affine)
        if READ_TERMS not in affine.prepared:
            from imgnorm._backends.torch.kernels.terms import bind_terms

            ones = replace(self.formula, mean=np.ones(()), std=np.ones(()), clip=None)
            unit = ones.affine(source, target, x.shape[1])
            real = getattr(torch, affine.arithmetic_type(source, target))
            read = bind_terms(self.buffers, unit.centre.item(), unit.gain.item(), real)
            affine.prepared[READ_TERMS] = read
        return affine
