"""The kernels that speed up curves and whitening give what float64 NumPy does."""

import numpy as np
import pytest

from imgnorm import FixedNormalizer, RobustNormalizer, WhiteningNormalizer, ZNormalizer
from imgnorm._backends.cpu.logarithm import log_in_place
from tests.oracle import assert_close


def test_the_logarithm_is_right_to_two_roundings_over_all_of_float32():
    x = np.arange(1, 0x7F800000, 4099, dtype=np.int32).view(np.float32)
    expected = np.log(x.astype(np.float64))
    log_in_place(x)
    np.testing.assert_allclose(x, expected, rtol=3e-7, atol=0)


def test_the_logarithm_keeps_nan_and_infinity():
    x = np.array([[np.nan], [np.inf], [1]], np.float32)
    np.testing.assert_array_equal(
        FixedNormalizer(stretch="log").transform(x), [[np.nan], [np.inf], [0]]
    )


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16"])
def test_a_fit_by_counting_equals_one_of_the_stretched_pixels(rng, dtype):
    X = rng.lognormal(3, 1, (2, 2, 200, 200)).clip(0, 255).astype(dtype)
    X[:, 0] += X[:, 0] == 0  # so that only the other channel has zeros, whose log would be -inf
    stretched = np.where(X == 7, np.nan, np.stack([np.log(X[:, 0] / 1), np.sqrt(X[:, 1] / 1)], 1))
    norm = ZNormalizer(stretch=["log", "sqrt"], nodata=7).fit(X)
    assert_close(norm.mean_, np.nanmean(stretched, (0, 2, 3)), 1e-12)
    assert_close(norm.std_, np.nanstd(stretched, (0, 2, 3)), 1e-12)
    robust = RobustNormalizer(stretch=["log", "sqrt"], nodata=7).fit(X)
    assert_close(robust.center_, np.nanmedian(stretched, (0, 2, 3)), 1e-11)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_bright_bytes_in_long_rows_are_whitened_alike_on_any_threads(rng, layout):
    table = rng.integers(250, 256, (2 * 900 * 900, 3), np.uint8)
    X = np.ascontiguousarray(np.einsum(f"NHWC->{layout}", table.reshape(2, 900, 900, 3)))
    norm = WhiteningNormalizer(layout=layout, input_order="GBR").fit(X)
    rgb = table[:, [2, 0, 1]]
    covariance = np.cov(rgb.T, ddof=0)
    assert_close(norm.covariance_, covariance, 1e-11)

    variances, axes = np.linalg.eigh(covariance)
    expected = (rgb - rgb.mean(0)) @ (axes / np.sqrt(variances)) @ axes.T
    Y = norm.set_params(n_threads=2).transform(X)
    assert_close(np.einsum(f"{layout}->NHWC", Y).reshape(-1, 3), expected)
    np.testing.assert_array_equal(norm.set_params(n_threads=1).transform(X), Y)
