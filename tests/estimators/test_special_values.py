"""Channels that are constant but for rounding, and infinity as ``nodata``."""

import numpy as np
import pytest
import torch

from imgnorm import (
    MinMaxNormalizer,
    PerImageNormalizer,
    ZNormalizer,
)
from tests.oracle import assert_close, standardised


@pytest.mark.parametrize(
    "make",
    [ZNormalizer, MinMaxNormalizer, PerImageNormalizer, lambda: PerImageNormalizer("minmax")],
)
def test_rounding_noise_is_constant_but_a_tiny_real_spread_is_not(backend, make):
    X = np.array([[0.1, 0.3 - 0.2], [0, 2e-30]]).reshape(1, 2, 1, 2)
    Y = backend.get(make().set_params(**backend.params).fit_transform(backend.put(X)))
    assert abs(Y[0, 0]).max() < 1e-15
    assert Y[0, 1, 0, 1] == pytest.approx(1)


@pytest.mark.parametrize("nodata", [np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_infinite_nodata_matches_both_infinities(backend, rng, nodata, dtype):
    X = rng.normal(0, 1, (2, 2, 5, 5)).astype(dtype)
    X[0, 0, 0, :2] = np.inf, -np.inf
    finite = np.where(np.isinf(X), np.nan, X)
    norm = ZNormalizer(nodata=nodata, dtype="float32", **backend.params)
    assert_close(backend.get(norm.fit_transform(backend.put(X))), standardised(finite))
    tracked = norm.to_torch()(torch.from_numpy(X).requires_grad_())
    assert_close(tracked.detach().numpy(), standardised(finite))
    own = PerImageNormalizer(nodata=nodata, dtype="float32", **backend.params)
    assert_close(backend.get(own.transform(backend.put(X[:1]))), standardised(finite[:1]))
