"""Percentiles and other statistics of a tensor, without its pixels leaving its device."""

import numpy as np
import pytest
import torch

from imgnorm import MeanImageSubtractor, MinMaxNormalizer, PerImageNormalizer
from imgnorm._backends.torch import devices

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
pytestmark = pytest.mark.parametrize("backend", ["plain", CUDA], indirect=True)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "float16", "float32", "int64"])
@pytest.mark.parametrize("weights", [None, np.array([3.0, 1, 0, 2])[::-1]])
def test_percentiles_of_few_levels_are_exact(backend, rng, monkeypatch, dtype, weights):
    monkeypatch.setattr(devices, "block_size", lambda _: 500)
    X = rng.integers(0 if dtype[0] == "u" else -100, 200, (4, 2, 20, 30)).astype(dtype)
    norm = MinMaxNormalizer(percentiles=(2.5, 91), nodata=7, **backend.params)
    norm.fit(backend.put(X), sample_weight=weights)
    counted = np.where(X == 7, np.nan, X.astype(float)).repeat(
        1 if weights is None else [2, 0, 1, 3], 0
    )
    expected = np.nanpercentile(counted, (2.5, 91), (0, 2, 3))
    np.testing.assert_allclose((norm.low_, norm.high_), expected, rtol=1e-12)


def test_many_levels_give_the_table_of_the_host(backend, rng, monkeypatch):
    monkeypatch.setattr(devices, "block_size", lambda _: 100_000)
    X = rng.normal(size=(3, 1, 300, 300)).astype("float32")
    ours = MinMaxNormalizer(percentiles=(1, 99), **backend.params).fit(backend.put(X))
    hosts = MinMaxNormalizer(percentiles=(1, 99)).fit(X)
    assert (ours.low_, ours.high_) == (hosts.low_, hosts.high_)
    np.testing.assert_allclose([*ours.low_, *ours.high_], np.percentile(X, (1, 99)), rtol=1e-3)


@pytest.mark.parametrize(
    "norm",
    [MinMaxNormalizer(percentiles=(1, 99)), MeanImageSubtractor(), PerImageNormalizer()],
    ids=repr,
)
def test_only_statistics_travel_to_the_host(backend, rng, monkeypatch, norm):
    X, sizes, numpy = rng.integers(0, 256, (64, 3, 16, 16), "uint8"), [0], torch.Tensor.numpy
    monkeypatch.setattr(
        torch.Tensor, "numpy", lambda t, **k: sizes.append(t.numel()) or numpy(t, **k)
    )
    norm.set_params(**backend.params).fit_transform(backend.put(X))
    assert sum(sizes) < X.size / 8
