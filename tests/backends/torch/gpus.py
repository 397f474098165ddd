"""A real GPU and the pretend one, behind one interface. The fixture ``gpu`` gives each in turn.

def test_something(gpu):
    Y = gpu.warm_result(ZNormalizer().fit(X).transform, gpu.put(X))
"""

from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from imgnorm._backends.torch import devices, fused
from tests import every_backend
from tests.backends.torch import pretend_device

# The pretend device runs plain operations. Triton's interpreter takes a second for each test, so
# only a few run the kernels there too, with ``parametrize("gpu", ..., indirect=True)``.
PARAMS = ["pretend-plain", pytest.param("cuda", marks=pytest.mark.cuda)]
INTERPRETER = pytest.param("pretend-interpreter", marks=pytest.mark.slow)


@dataclass
class Gpu:
    device: torch.device
    forbidding_waits: Callable  # gives a context in which waiting for the device is an error

    def put(self, array, dtype=None):
        """Return an array as a tensor on the device, in the type of this name if there is one."""
        tensor = torch.from_numpy(np.array(array))
        if dtype is not None:
            tensor = tensor.to(getattr(torch, dtype))
        return tensor.to(self.device)

    def get(self, tensor):
        """Return a tensor, which must be on the device, as an array in float64."""
        assert tensor.device == self.device
        return tensor.detach().cpu().double().numpy()

    def warm_result(self, function, *args, **kwargs):
        """Call the function twice, and return its second result. That call must not wait."""
        function(*args, **kwargs)
        with self.forbidding_waits():
            result = function(*args, **kwargs)
        return self.get(result)


@contextmanager
def activated(name, monkeypatch):
    """Give the GPU that has this name among the parameters above."""
    if name == "cuda":
        every_backend.activate("cuda", monkeypatch)
        yield Gpu(torch.device("cuda", 0), _forbidding_real_waits)
        return

    has_kernels = name == "pretend-interpreter"
    if has_kernels:
        _interpret_kernels(monkeypatch)
    monkeypatch.setattr(fused, "has_kernels", lambda device: has_kernels)
    monkeypatch.setattr(devices, "_runtime", lambda device: torch.cpu)
    monkeypatch.setattr(devices, "_current_stream", lambda device: 0)
    with pretend_device.PretendDevice() as mode:
        yield Gpu(pretend_device.DEVICE, mode.forbidding_waits)


@contextmanager
def _forbidding_real_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _interpret_kernels(monkeypatch):
    """Let Triton's interpreter run the kernels on the pretend device's tensors, and no others."""
    every_backend.skip_without_interpreter()
    from triton.runtime.interpreter import GridExecutor

    interpret = GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        for argument in args:
            if isinstance(argument, torch.Tensor) and not argument.is_cuda:
                raise ValueError("A kernel was given a tensor that is on the host.")
        # The interpreter computes in NumPy, which needs CPU tensors and would warn of NaN.
        with torch._C.DisableTorchFunction(), np.errstate(all="ignore"):
            return interpret(executor, *args, **kwargs)

    monkeypatch.setattr(GridExecutor, "__call__", launch)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
