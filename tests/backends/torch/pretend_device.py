"""A CUDA device that is only pretended, for machines that have none.

Its tensors are CPU tensors, so they hold real values, but they say that they are on the device.
Whatever a real card would refuse is refused: operands on different devices, operations that CUDA
lacks for a type, and, within ``forbidding_waits``, all that makes the host wait for the device.

It is a function mode. A dispatch mode would see more, but imgnorm takes those for tracers, and
would leave the paths that a real card runs.
"""

from contextlib import contextmanager

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

# No machine has this many cards, so nothing that is cached for this one can reach a real one.
DEVICE = torch.device("cuda", 99)
HOST = torch.device("cpu")

_SAME_ON_ANY_DEVICE = {"shape", "dtype", "ndim", "requires_grad", "stride", "_parse_to"}
_ANSWERS = {"device": DEVICE, "is_cuda": True, "is_cpu": False, "get_device": DEVICE.index}

# These give values to Python, or must read values to know the shape or the success of a result.
_WAITING = {
    "item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "__contains__",
    "__repr__", "equal", "allclose", "nonzero", "argwhere", "masked_select", "unique",
    "unique_consecutive", "bincount", "repeat_interleave", "segment_reduce", "quantile",
    "nanquantile", "inverse", "linalg_inv", "linalg_solve", "linalg_eigh", "linalg_cholesky",
    "linalg_svd",
}  # fmt: skip

# These make a tensor from values on the host, by a copy that waits.
_SENDING = {"tensor", "as_tensor", "asarray", "new_tensor"}

# CUDA can do little with these types beyond the operations below, views, and conversion to floats.
_BARELY_SUPPORTED = (torch.uint16, torch.uint32, torch.uint64)
_FOR_EVERY_TYPE = {
    "clone", "contiguous", "reshape", "flatten", "cat", "concatenate", "stack", "flip", "numpy",
    "int", "long", "bool", "empty_like", "new_empty", "new_empty_strided", "zeros_like",
    "new_zeros", "eq", "ne", "__eq__", "__ne__", "requires_grad_",
}  # fmt: skip

# The storages that count as the device's, by address. Views share them, and they outlast a test, as
# caches do. The weak reference to each keeps its address from being used again.
_device_storages = {}


class PretendDevice(TorchFunctionMode):
    """While this is entered, ``tensor.to(DEVICE)`` and ``module.to(DEVICE)`` work."""

    def __init__(self):
        super().__init__()
        self._may_wait = True

    @contextmanager
    def forbidding_waits(self):
        self._may_wait = False
        try:
            yield
        finally:
            self._may_wait = True

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)  # which needs a driver
        name = _name_of(function)
        if name in _SAME_ON_ANY_DEVICE:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        if kwargs.get("device") is not None:
            return self._create(name, function, args, kwargs)

        tensors = _tensors_in([*args, *kwargs.values()])
        if not any(map(_is_on_device, tensors)):
            return function(*args, **kwargs)
        if name in _ANSWERS:
            return _ANSWERS[name]
        if name in ("copy_", "__setitem__"):
            self._check_assignment(name, args, kwargs)
            return function(*args, **kwargs)
        if name in ("numpy", "__array__"):
            return self._fetch(args[0], kwargs.get("force"))
        return self._compute(name, function, args, kwargs, tensors)

    def _wait(self, cause):
        if not self._may_wait:
            # torch.cuda.set_sync_debug_mode has the same words.
            raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        """Do as ``to``, ``cpu`` or ``cuda`` does."""
        if name != "to":
            args = (name,)
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        was_on_device = _is_on_device(tensor)
        if args and isinstance(args[0], torch.Tensor):
            ends_on_device = _is_on_device(args[0])
        elif device is None:
            ends_on_device = was_on_device
        else:
            ends_on_device = device.type == "cuda"

        crosses = ends_on_device != was_on_device
        if crosses and not non_blocking:
            self._wait("a blocking copy")
        result = tensor.to(
            dtype or tensor.dtype,
            copy=copy or crosses,
            memory_format=memory_format or torch.preserve_format,
        )
        return _placed_on_device(result) if ends_on_device else result

    def _create(self, name, function, args, kwargs):
        """Call a function that was told on which device to make its result."""
        if torch.device(kwargs["device"]).type != "cuda":
            return function(*args, **kwargs)
        result = function(*args, **kwargs | {"device": HOST})
        if name in _SENDING and not any(map(_is_on_device, _tensors_in(args[-1]))):
            self._wait(name)
            result = result.clone()  # it may share the memory of its argument
        return _placed_on_device(result)

    def _fetch(self, tensor, force):
        if not force:
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy.")
        self._wait("numpy")
        return tensor.numpy(force=True).copy()

    def _check_assignment(self, name, args, kwargs):
        """Check ``target.copy_(source)`` or ``target[index] = source``, which may cross devices."""
        target = args[0]
        if name == "copy_":
            source = args[1]
        else:
            source = args[2]
            self._check_index(target, args[1])
        if isinstance(source, np.ndarray):
            raise TypeError("can't assign a numpy.ndarray to a CUDA tensor")
        crosses = isinstance(source, torch.Tensor) and _is_on_device(source) != _is_on_device(
            target
        )
        if crosses and not kwargs.get("non_blocking"):
            self._wait("a blocking copy")

    def _check_index(self, tensor, index):
        for part in index if isinstance(index, tuple) else (index,):
            if isinstance(part, (list, np.ndarray)):
                part = torch.as_tensor(part)
            if not isinstance(part, torch.Tensor):
                continue
            if part.ndim == 0:  # torch reads it as a Python integer
                if _is_on_device(part):
                    self._wait("an index is read")
                continue
            if not _is_on_device(tensor):
                raise RuntimeError("indices should be on the same device as the indexed tensor")
            if tensor.dtype in _BARELY_SUPPORTED:
                raise NotImplementedError(f"indexing is not implemented for {tensor.dtype}")
            if not _is_on_device(part):
                self._wait("an index is sent")
            if part.dtype == torch.bool:
                self._wait("a mask is counted")

    def _compute(self, name, function, args, kwargs, tensors):
        """Call a function of which some operand is on the device."""
        if name == "__getitem__":
            self._check_index(*args)
        elif name in _SENDING:
            if not any(map(_is_on_device, _tensors_in(args[-1]))):
                self._wait(name)
        else:
            _check_same_device(name, tensors, args)
        if name in _WAITING:
            self._wait(name)
        result = function(*args, **kwargs)
        if name not in _FOR_EVERY_TYPE:
            _check_types(name, tensors, result)
        return _placed_on_device(result)


def _is_on_device(tensor):
    return tensor.untyped_storage()._cdata in _device_storages


def _placed_on_device(result):
    for tensor in _tensors_in(result):
        storage = tensor.untyped_storage()
        if storage._cdata not in _device_storages:
            _device_storages[storage._cdata] = StorageWeakRef(storage)
    return result


def _tensors_in(value):
    """List the tensors in a value, which may be a nest of tuples and lists."""
    if isinstance(value, torch.Tensor):
        return [value]
    tensors = []
    if isinstance(value, (tuple, list)):
        for item in value:
            tensors += _tensors_in(item)
    return tensors


def _name_of(function):
    """Return a function's name, or for the getter of a property, the name of that property."""
    if function.__name__ == "__get__":
        return getattr(function.__self__, "__name__", "")
    return function.__name__


def _check_same_device(name, tensors, args):
    """Refuse operands on the host. As in torch, a single number may stay there."""
    on_host = [tensor for tensor in tensors if not _is_on_device(tensor)]
    on_host += [argument for argument in args if isinstance(argument, np.ndarray)]
    if any(operand.ndim > 0 for operand in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")


def _check_types(name, tensors, result):
    """Refuse a result that was computed in a type that CUDA barely supports."""
    for operand in tensors:
        if operand.dtype not in _BARELY_SUPPORTED:
            continue
        for output in _tensors_in(result):
            is_view = output.untyped_storage() is operand.untyped_storage()
            is_in_place = name.endswith("_") and output is operand
            if is_in_place or not (is_view or output.is_floating_point()):
                raise NotImplementedError(f"{name} is not implemented for {operand.dtype}")
