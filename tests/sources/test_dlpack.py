"""Arrays of other libraries, as X and as the masks, weights and groups beside it."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from imgnorm import GroupedNormalizer, ZNormalizer
from tests.sources.cases import assert_learned, expected_result, whole_weights

CPU = 1
OTHER_DEVICE = 12  # DLPack's kDLExtDev, for which torch asks for no stream


class Foreign:
    """Behaves as CuPy's arrays do, but its memory is a NumPy array's."""

    def __init__(self, values, device_type):
        self._values = values
        self._device_type = device_type
        self.strides = values.strides

    def __getitem__(self, index):
        return Foreign(self._values[index], self._device_type)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __dlpack_device__(self):
        return self._device_type, 0

    def __dlpack__(self, **options):
        # torch is what reads a device's arrays, and a negative stride can abort its process.
        assert self._device_type == CPU or min(self.strides) >= 0
        return self._values.__dlpack__(**options)


def from_dlpack(array):
    """Stands for the function of ``Foreign``'s library."""
    return np.asarray(array)


@pytest.fixture(params=[CPU, OTHER_DEVICE], ids=["cpu", "device"])
def foreign(request, monkeypatch):
    monkeypatch.setattr("tests.from_dlpack", from_dlpack, raising=False)
    return lambda values: Foreign(values, request.param)


def backwards(array):
    """Return the same values, with a negative stride on every axis."""
    return np.flip(np.flip(array).copy())


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "float32", "float64"])
@pytest.mark.parametrize("index", [np.s_[:, ::-1], np.s_[::-1, :, ::2, ::-3]], ids=["bgr", "steps"])
def test_negative_strides(X, foreign, dtype, index):
    X = X.astype(dtype)[index]
    norm = ZNormalizer().fit(foreign(X))
    assert_learned(norm, "pooled", X)
    assert_allclose(norm.transform(foreign(X)), expected_result("pooled", X), atol=1e-5)


@pytest.mark.parametrize("holder", [np.asarray, torch.from_numpy, list])
def test_a_mask(X, foreign, holder):
    valid = backwards(X > 50)
    norm = ZNormalizer().fit(holder(X), mask=foreign(valid))
    assert_learned(norm, "pooled", X, valid=valid)


def test_a_mask_in_each_record(X, foreign):
    labels = (X > 50).astype(np.int32)
    records = [{"image": x, "label": foreign(y)} for x, y in zip(X, labels, strict=True)]
    assert_learned(ZNormalizer().fit(records, mask="label"), "pooled", X, valid=X > 50)


def test_weights(X, foreign):
    weights = backwards(whole_weights(len(X)))
    norm = ZNormalizer().fit(X, sample_weight=foreign(weights))
    assert_learned(norm, "pooled", X, weights)


def test_groups(X, foreign):
    groups = backwards(np.arange(len(X)) % 3)
    Y = GroupedNormalizer(ZNormalizer()).fit_transform(X, groups=foreign(groups))
    for group in range(3):
        assert_allclose(
            Y[groups == group], expected_result("pooled", X[groups == group]), atol=1e-5
        )


def test_groups_that_dlpack_cannot_hold_are_converted_by_numpy(X):
    names = np.array(["east", "west"])[np.arange(len(X)) % 2]

    class ArrowStrings:
        def __dlpack__(self, **options):
            raise TypeError("DataType is not compatible with DLPack spec: string")

        def __array__(self, dtype=None, copy=None):
            return names

    Y = GroupedNormalizer(ZNormalizer()).fit_transform(X, groups=ArrowStrings())
    assert_allclose(Y[::2], expected_result("pooled", X[::2]), atol=1e-5)
