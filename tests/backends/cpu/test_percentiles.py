"""The kernels that count values, and per-image statistics over many blocks."""

import numpy as np
import pytest

from imgnorm import MinMaxNormalizer, PerImageNormalizer
from tests.oracle import assert_close


def table_by_sorting(values):
    """The keys, counts and shift that the documented rule gives."""
    bits = (values.astype(np.float64).ravel() + 0.0).view(np.int64) >> 11
    keys = np.where(bits < 0, bits ^ (2**52 - 1), bits)
    keys.sort()
    shift = next(s for s in range(42) if np.count_nonzero(np.diff(keys >> s)) < 65536)
    return *np.unique(keys >> shift, return_counts=True), shift


VALUES = {
    "normal": lambda rng, n: rng.normal(0, 300, n).astype("float32"),
    "float64": lambda rng, n: rng.lognormal(0, 9, n),
    "whole floats": lambda rng, n: rng.integers(-1024, 3000, n).astype("float32"),
    "noise that a sample misses": lambda rng, n: np.where(np.arange(n) % 2, rng.random(n), -0.0),
    "int16": lambda rng, n: rng.integers(-32768, 32768, n).astype("int16"),
    "int32": lambda rng, n: rng.integers(0, 10**6, n).astype("int32"),
}


@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
def test_tables_hold_the_counts_of_sorting_however_the_data_comes(rng, make):
    X = make(rng, 150 * 128 * 128).reshape(150, 1, 128, 128)
    keys, counts, shift = table_by_sorting(X)
    for given, n_threads in ((X, 1), (X, 3), (list(X), 2)):
        norm = MinMaxNormalizer(percentiles=(1, 99), n_threads=n_threads).fit(given)
        (table,) = norm._statistics.histogram.channels
        assert table.shift == shift
        np.testing.assert_array_equal(table.keys, keys)
        np.testing.assert_array_equal(table.weights, counts)


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16"])
@pytest.mark.parametrize("percentiles", [(0, 99.9), (12.5, 100), (45, 55)])
def test_each_images_percentiles_are_numpys(rng, dtype, per_channel, percentiles):
    limits = np.iinfo(dtype)
    X = rng.integers(limits.min, limits.max, (5, 9, 11, 3), dtype, True).transpose(0, 3, 1, 2)
    X[1:, :, :2] = 5
    X[2] = 5
    values = np.where(X == 5, np.nan, X)
    norm = PerImageNormalizer(
        "minmax", percentiles=percentiles, per_channel=per_channel, nodata=5, dtype="float64"
    )
    Y = norm.transform(X)
    assert np.isnan(Y[2]).all()
    values, axes = np.delete(values, 2, 0), (2, 3) if per_channel else (1, 2, 3)
    low, high = np.nanpercentile(values, percentiles, axes, keepdims=True)
    assert_close(np.delete(Y, 2, 0), (values - low) / (high - low), 1e-10)


@pytest.mark.parametrize("scale", [1, 1e-36, 1e35])
def test_the_z_score_over_many_blocks_and_at_any_scale(rng, scale):
    X = (rng.normal(3, 1, (70, 3, 100, 100)) * scale).astype("float32")
    exact = X.astype(np.float64)
    expected = (exact - exact.mean((2, 3), keepdims=True)) / exact.std((2, 3), keepdims=True)
    assert_close(PerImageNormalizer(on_mismatch="ignore").transform(X), expected)


def test_an_infinite_pixel_leaves_out_and_the_input_as_they_were():
    X = np.ones((70, 3, 100, 100), np.float32)
    X[-1, 0, 0, 0], out = np.inf, np.full_like(X, 7)
    for copy, given in ((True, None), (True, out), (False, None)):
        with pytest.raises(ValueError, match="infinity"):
            PerImageNormalizer(copy=copy).transform(X, out=given)
    assert (X[:-1] == 1).all() and (out == 7).all()
