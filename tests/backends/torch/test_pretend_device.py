"""The pretend device behaves as a real card does. On a real card, these tests confirm that."""

import numpy as np
import pytest
import torch

VALUES = np.arange(6.0).reshape(2, 3)

WAITS = {
    "item": lambda x: x.sum().item(),
    "truth": lambda x: bool(x.any()),
    "cpu": lambda x: x.cpu(),
    "numpy": lambda x: x.numpy(force=True),
    "a mask as index": lambda x: x[x > 1],
    "a list as index": lambda x: x[:, [2, 0]],
    "nonzero": lambda x: x.nonzero(),
    "a new constant": lambda x: torch.tensor([1.0], device=x.device),
    "new_tensor": lambda x: x.new_tensor([1.0]),
    "a blocking upload": lambda x: torch.ones(3).to(x.device),
    "copy_ from the host": lambda x: x.copy_(torch.ones(2, 3)),
}


def test_results_and_views_stay_on_the_device_and_hold_real_values(gpu):
    x = gpu.put(VALUES)
    with gpu.forbidding_waits():
        ones = torch.ones(3).to(gpu.device, non_blocking=True)
        y = (x * torch.tensor(2.0) + ones).T[1:].sort().values
    assert y.is_cuda
    assert y.cpu().is_cpu
    np.testing.assert_array_equal(gpu.get(y), (VALUES * 2 + 1).T[1:])


def test_devices_cannot_be_mixed(gpu):
    x = gpu.put(VALUES)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(6)[x.long()]
    with pytest.raises(TypeError, match="can't convert cuda"):
        np.asarray(x)


@pytest.mark.parametrize("gpu", ["pretend-plain"], indirect=True)  # a later torch may add indexing
@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_wide_unsigned_types_can_be_moved_and_converted_but_not_indexed(gpu, dtype):
    x = gpu.put(VALUES, dtype)
    moved = torch.stack([x[:, 2], x[:, 0]], 1)
    np.testing.assert_array_equal(gpu.get(moved.float() + 1), VALUES[:, [2, 0]] + 1)
    with pytest.raises(RuntimeError, match="not implemented"):
        x[:, [2, 0]]


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_noticed(gpu, name):
    x = gpu.put(VALUES)
    WAITS[name](x)
    with gpu.forbidding_waits(), pytest.raises(RuntimeError, match="synchronizing"):
        WAITS[name](x)
