"""Sharing memory between tensors and NumPy arrays, and knowing when torch must not be bypassed.

Nothing here imports torch, which takes seconds. Whoever has a tensor has imported it already.
"""

import copy
import sys
from collections.abc import Callable

import numpy as np

from imgnorm._core.arrays import BFLOAT16, Array


def view_as_array(tensor: Array) -> np.ndarray:
    """Return an array over a CPU tensor's own memory, or a copy of a tensor on a device."""
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        # NumPy has no bfloat16, so the bits cross over as integers.
        bits = tensor.detach().resolve_neg().view(torch.int16)
        return bits.numpy(force=True).view(BFLOAT16)
    if tensor.is_cpu and not tensor.requires_grad and not tensor.is_neg():
        return tensor.numpy()  # this is faster than forcing
    return tensor.numpy(force=True)


def on_host_as_array(array: Array) -> Array:
    """Return a CPU tensor as a NumPy array. Arrays and tensors on a device stay as they are."""
    if isinstance(array, np.ndarray) or not array.is_cpu:
        return array
    return view_as_array(array)


def view_as_tensor(array: np.ndarray) -> Array:
    """Return a tensor over an array's own memory."""
    torch = sys.modules["torch"]
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def bind_views(tensor: Array, result: np.ndarray) -> tuple[Callable[[Array], Array], ...]:
    """Return the fastest equivalents of ``view_as_array`` and ``view_as_tensor``.

    The first is for untracked CPU tensors like ``tensor``, and the second for ones like ``result``.
    """
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16 or tensor.is_neg() or result.dtype == BFLOAT16:
        return view_as_array, view_as_tensor
    return torch.Tensor.numpy, torch.from_numpy


def is_tracked(*tensors: Array) -> bool:
    """Return whether autograd, a tracer or a transform must see each operation on a tensor.

    A kernel would be invisible to them, so such tensors go through plain operations.
    """
    torch = sys.modules["torch"]
    if (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0  # a dispatch mode, such as fake tensors
        or torch._C._are_functorch_transforms_active()  # vmap, grad and the like
    ):
        return True
    forward_ad = torch.autograd.forward_ad
    for tensor in tensors:
        if tensor.requires_grad and torch.is_grad_enabled():
            return True
        # A meta tensor has no memory, and a subclass with its own dispatch may have none.
        if tensor.is_meta or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return True
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            return True
    return False


def is_exporting() -> bool:
    """Tell whether torch.jit.trace or torch.export is recording a graph, which may go to ONNX."""
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling():  # which is true under torch.export too
        return not torch.compiler.is_dynamo_compiling()
    return torch._C._is_tracing()


def is_plain_subclass(tensor: Array) -> bool:
    """Return whether this is an ordinary tensor with metadata, as MONAI's and torchvision's are."""
    torch = sys.modules["torch"]
    return (
        type(tensor) is not torch.Tensor
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not isinstance(tensor, torch.nn.Parameter)
    )


def without_subclass(tensor: Array) -> Array:
    """Return a plain tensor over the same memory."""
    return tensor.as_subclass(sys.modules["torch"].Tensor)


def as_plain_tensor(tensor: Array) -> Array:
    """Return a view of the tensor without its class's metadata, if it has any."""
    return without_subclass(tensor) if is_plain_subclass(tensor) else tensor


def like_subclass(result: Array, original: Array) -> Array:
    """Give a result the class of ``original``, and its own copy of each attribute."""
    result = result.as_subclass(type(original))
    result.__dict__.update({name: copy.copy(value) for name, value in vars(original).items()})
    return result


def is_capturing() -> bool:
    """Return whether a CUDA graph is being recorded, so that no operation is really run."""
    cuda = sys.modules["torch"].cuda
    return cuda.is_initialized() and cuda.is_current_stream_capturing()


def mark_as_written(tensor: Array) -> None:
    """Tell autograd that a kernel has written to the tensor, which torch could not see."""
    if not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)
