"""Tensors are indexed only in ways that CUDA and tensors with metadata support."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.overrides import TorchFunctionMode

from imgnorm import PerImageNormalizer
from tests.sources.cases import LEARNERS, assert_learned


class NoListIndices(TorchFunctionMode):
    """Fails on an index that CUDA lacks for uint16, and that would be sent from the host."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.__getitem__:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            assert not any(isinstance(part, list | np.ndarray) for part in index)
        return function(*args, **(kwargs or {}))


class WithMetadata(torch.Tensor):
    """Cannot be indexed, as a collated MONAI batch sometimes cannot."""

    def __getitem__(self, index):
        raise ValueError("The metadata does not fit this index.")


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_channels_are_reordered_without_a_list_index(X, dtype):
    norm = PerImageNormalizer(per_channel=True, input_order="BGR", backend="torch")
    valid = X > 40
    with NoListIndices():
        Y = norm.transform(torch.from_numpy(X.astype(dtype)), mask=torch.from_numpy(valid))
    selected = np.where(valid, X, np.nan)
    mean = np.nanmean(selected, (2, 3), keepdims=True)
    std = np.nanstd(selected, (2, 3), keepdims=True)
    assert_allclose(Y, ((X - mean) / std)[:, ::-1], atol=1e-5)


def test_a_subclass_is_measured_as_a_plain_tensor(X, name):
    valid = X[:, 0] > 20
    images = torch.from_numpy(X).as_subclass(WithMetadata)
    mask = torch.from_numpy(valid).as_subclass(WithMetadata)
    norm = LEARNERS[name](backend="torch").fit(images, mask=mask)
    assert_learned(norm, name, X, valid=valid[:, None], rtol=1e-5)
