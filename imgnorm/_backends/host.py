"""Sharing memory between tensors and NumPy arrays, and when torch must not be bypassed."""

import copy
import sys
from collections.abc import Callable

import numpy as np

from imgnorm._core.arrays import BFLOAT16, Array


def view_as_array(tensor: Array) -> np.ndarray:
    """The tensor's own memory if it is on the CPU, and otherwise a copy."""
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy(force=True).view(BFLOAT16)
    is_plain = tensor.is_cpu and not (tensor.requires_grad or tensor.is_neg())
    return tensor.numpy() if is_plain else tensor.numpy(force=True)  # which is slower


def on_host_as_array(array: Array) -> Array:
    return view_as_array(array) if not isinstance(array, np.ndarray) and array.is_cpu else array


def view_as_tensor(array: np.ndarray) -> Array:
    torch = sys.modules["torch"]
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def bind_views(tensor: Array, result: np.ndarray) -> tuple[Callable[[Array], Array], ...]:
    """The two views, for untracked CPU tensors and for results of these forms."""
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16 or tensor.is_neg() or result.dtype == BFLOAT16:
        return view_as_array, view_as_tensor
    return torch.Tensor.numpy, torch.from_numpy


def is_tracked(*tensors: Array) -> bool:
    """Whether autograd, a tracer or a function transform has to see each operation on a tensor.

    A kernel would be invisible to them, so such tensors go through plain operations.
    """
    torch = sys.modules["torch"]
    if (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
    ):
        return True
    forward_ad = torch.autograd.forward_ad
    for tensor in tensors:
        if (
            (tensor.requires_grad and torch.is_grad_enabled())
            or tensor.is_meta
            or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
            or (
                forward_ad._current_level >= 0
                and forward_ad.unpack_dual(tensor).tangent is not None
            )
        ):
            return True
    return False


def is_plain_subclass(tensor: Array) -> bool:
    """Whether it is an ordinary tensor with metadata, as MONAI's and torchvision's are."""
    torch, cls = sys.modules["torch"], type(tensor)
    return (
        cls is not torch.Tensor
        and cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not isinstance(tensor, torch.nn.Parameter)
    )


def without_subclass(tensor: Array) -> Array:
    return tensor.as_subclass(sys.modules["torch"].Tensor)


def like_subclass(result: Array, original: Array) -> Array:
    """With the class of ``original``, and copies of its attributes that can change apart."""
    result = result.as_subclass(type(original))
    result.__dict__.update({name: copy.copy(value) for name, value in vars(original).items()})
    return result


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, so that no operation is really run."""
    cuda = sys.modules["torch"].cuda
    return cuda.is_initialized() and cuda.is_current_stream_capturing()


def mark_as_written(tensor: Array) -> None:
    """Let autograd know of a write that went around torch."""
    if not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)
