"""Keeping a module's plans for as long as none of its buffers changes."""

from typing import Any

import torch

from imgnorm._engine.plan import Plan


class KeptPlans:
    def __init__(self) -> None:
        # The buffers are held too, so that no id in the stamps is used again.
        self._kept: tuple[list[Any], tuple[Any, ...], dict[Any, Plan]] = [], (), {}

    def current(self, buffers: tuple[Any, ...]) -> dict[Any, Plan]:
        """The plans made with these buffers as they are now. The caller adds to them."""
        stamps = [_stamp(buffer) for buffer in buffers if buffer is not None]
        if stamps != self._kept[0]:
            self._kept = stamps, buffers, {}
        return self._kept[2]


def _stamp(buffer: torch.Tensor) -> Any:
    """What changes when a buffer does. Reading one on a device would wait for it."""
    if buffer.is_cpu and buffer.ndim <= 1:
        return id(buffer), buffer.tolist()
    return id(buffer), buffer.data_ptr(), 0 if buffer.is_inference() else buffer._version
