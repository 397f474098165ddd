"""The back ends, behind one interface, so that one test runs on all of them.

def test_something(backend):
    norm = ZNormalizer(**backend.params)
    Y = backend.get(norm.fit_transform(backend.put(X)))
"""

import os
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch

# Triton reads this on import, so a process either interprets its kernels or compiles them.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from imgnorm._backends.torch import fused

# By the version of torch that brings it, so that a missing Triton fails instead of skipping.
HAS_TRITON = sys.platform == "linux" and torch.__version__ >= "2.11"
TRITON_PARAMS = ["interpreter", pytest.param("cuda", marks=pytest.mark.cuda)]
PARAMS = ["kernels", "plain", *TRITON_PARAMS]


@dataclass
class Backend:
    name: str

    @property
    def params(self):
        return {} if self.name in ("kernels", "cuda") else {"backend": "torch"}

    def put(self, array):
        """An array as this back end's kind of input, in the same memory order."""
        if self.name == "kernels":
            return array
        if any(stride < 0 for stride in array.strides) or not array.flags.writeable:
            array = array.copy()
        return torch.from_numpy(array).to("cuda" if self.name == "cuda" else "cpu")

    def get(self, result):
        assert isinstance(result, np.ndarray if self.name == "kernels" else torch.Tensor)
        if self.name == "kernels":
            return result
        assert result.is_cuda == (self.name == "cuda")
        return result.cpu().numpy()


def skip_without_interpreter():
    if os.environ.get("TRITON_INTERPRET") != "1" or not HAS_TRITON:
        pytest.skip("needs Linux, torch 2.11 or later and TRITON_INTERPRET=1")


def activate(name, monkeypatch):
    if name == "interpreter":
        skip_without_interpreter()
        monkeypatch.setattr(fused, "DEVICE_TYPES", ("cpu",))
    # Without a compiler, plain operations would stand in for the kernels, and pass.
    monkeypatch.setattr(fused, "warn", pytest.fail)
    return Backend(name)
