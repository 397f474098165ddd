"""A module whose buffers are never rounded, whatever type the rest of the model is cast to."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from imgnorm._backends.torch.devices import has_float64

Self = TypeVar("Self", bound="ExactModule")

_NARROW_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class _Original:
    """A buffer, and its exact values, which stay here if a tool assigns to ``buffer.data``."""

    def __init__(self, buffer: torch.Tensor) -> None:
        self.buffer = buffer
        self.values = buffer.detach()

    def may_be_cast_to(self, buffer: torch.Tensor) -> bool:
        """Tell whether the module's present buffer has another type, or has other memory."""
        if buffer is not self.buffer:
            return buffer.dtype != self.values.dtype
        return buffer.data_ptr() != self.values.data_ptr()

    def restored(self, buffer: torch.Tensor) -> torch.Tensor:
        """Return the exact values if the buffer is a rounding of them, and else its own."""
        exact = self.values.to(buffer.device)
        present = buffer.to(exact.dtype)
        if present.shape != exact.shape:
            return present
        for narrow in _NARROW_FLOATS:
            rounded = exact.to(narrow).to(exact.dtype)
            if present.allclose(rounded, rtol=0, atol=0, equal_nan=True):
                return exact
        return present


class ExactModule(torch.nn.Module):
    """A module whose buffers follow a move to a device, but not a cast.

    A cast changes only ``_float_type``, which is the type of the result for integer input.
    """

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
            # This makes a new dict, since DataParallel's replicas share the old one.
            self._originals = self._originals | {name: _Original(tensor)}

    def _hold_originals(self) -> None:
        """Remember the buffers' present values, so that a later cast can be undone."""
        originals = {}
        for name, buffer in self._buffers.items():
            if buffer is None:
                continue
            if not buffer.is_meta:
                originals[name] = _Original(buffer)
            elif name in self._originals:  # It stays, so that to_empty can bring the values back.
                originals[name] = self._originals[name]
        self._originals = originals

    def _undo_cast(self) -> None:
        """Restore the exact buffers after a tool such as FSDP has cast them behind our back."""
        suspects = {}
        for name, original in self._originals.items():
            buffer = self._buffers.get(name)
            if buffer is None or buffer.is_meta:
                continue
            if not original.may_be_cast_to(buffer):
                return  # A cast takes every buffer, so any other change is the user's own.
            suspects[name] = buffer
        if not suspects:
            return
        with torch.inference_mode(False):
            for name, buffer in suspects.items():
                self._buffers[name] = self._originals[name].restored(buffer)
            self._hold_originals()

    def _apply(
        self: Self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> Self:
        """Follow ``to``, ``half``, ``share_memory`` and the like, but keep the buffers' type."""
        self._undo_cast()
        # Torch passes only a function, so try it on a tensor to see what it does.
        probe = fn(next(self.buffers()).new_empty(1, dtype=self._float_type))
        if probe.is_floating_point():
            self._float_type = probe.dtype
        values_by_id = {
            id(self._buffers.get(name)): original.values
            for name, original in self._originals.items()
        }

        def move(buffer: torch.Tensor) -> torch.Tensor:
            device = probe.device
            if buffer.dtype == torch.float64 and not has_float64(device):
                device = torch.device("cpu")
            if buffer.is_meta:
                buffer = values_by_id.get(id(buffer), torch.empty_like(buffer, device=device))
            buffer = buffer.to(device)
            return buffer.share_memory_() if probe.is_shared() else buffer

        super()._apply(move, recurse)
        self._hold_originals()
        return self

    def reset_parameters(self) -> None:
        """Do nothing. FSDP calls this after ``to_empty``, which has kept the statistics."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._undo_cast()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def __getstate__(self) -> dict[str, Any]:
        self._undo_cast()
        state = super().__getstate__()
        del state["_originals"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_originals": {}})
        self._hold_originals()
