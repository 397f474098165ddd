"""Counts and offsets beyond 32 bits. Broadcast views and sparse files keep the memory small."""

import math
from fractions import Fraction

import dask.array as da
import numpy as np
import pytest

from imgnorm import FixedNormalizer, MinMaxNormalizer, ZNormalizer

WIDTH = 2**16


def assert_has_counts(norm, counts):
    """``counts`` maps each value of the one channel to how often it occurs."""
    total = sum(counts.values())
    mean = Fraction(sum(value * n for value, n in counts.items()), total)
    std = math.sqrt(sum((value - mean) ** 2 * n for value, n in counts.items()) / total)
    assert norm.n_pixels_seen_.tolist() == [total]
    assert (norm.data_min_, norm.data_max_) == (min(counts), max(counts))
    assert abs(norm.mean_[0] - mean) <= 1e-12 * max(mean, std)
    assert abs(norm.std_[0] - std) <= 1e-12 * std


@pytest.mark.parametrize("lazy", [False, True])
def test_one_image_of_more_than_2_to_the_32_pixels_is_counted_exactly(lazy):
    row, height = np.full(WIDTH + 1, 255, np.uint8), WIDTH + 3
    row[-1] = 0
    X = np.broadcast_to(row, (1, 1, height, len(row)))
    if lazy:
        X = da.broadcast_to(row, X.shape, (1, 1, 2**13, len(row)))
    assert_has_counts(ZNormalizer().fit(X), {255: WIDTH * height, 0: height})


def test_a_percentile_falls_between_counts_beyond_2_to_the_32():
    X = np.array([0, 10], np.uint8).reshape(2, 1, 1, 1)
    norm = MinMaxNormalizer(percentiles=(50, 100)).fit(X)
    for _ in range(33):
        norm = norm.merge(norm)
    assert (norm.n_samples_seen_, norm.n_pixels_seen_, norm.low_) == (2**34, 2**34, 5)
    assert norm.partial_fit(X[1:]).low_ == 10


@pytest.fixture(scope="module")
def beyond_2_to_the_31():
    """Zeros that are never written, and so take no memory, but for either side of 2**31."""
    X = np.zeros((1, 1, 2**15 + 1, WIDTH), np.uint8)
    X.reshape(-1)[[0, 2**31 - 1, 2**31, -1]] = 10, 20, 30, 40
    return X


def test_fit_reaches_elements_beyond_2_to_the_31(beyond_2_to_the_31):
    X = beyond_2_to_the_31
    assert_has_counts(ZNormalizer().fit(X), {0: X.size - 4, 10: 1, 20: 1, 30: 1, 40: 1})


@pytest.mark.slow
def test_transform_reaches_elements_beyond_2_to_the_31(beyond_2_to_the_31):
    Y = FixedNormalizer(-1, 255, dtype="uint8").transform(beyond_2_to_the_31).reshape(-1)
    assert Y[[0, 2**31 - 1, 2**31, -1]].tolist() == [11, 21, 31, 41]
    assert Y.min() == Y[1 : 2**31 - 1].max() == 1
    assert (Y[2**31 + 1 : -1] == 1).all()


def test_tiles_reach_offsets_beyond_2_to_the_31(tmp_path):
    shape = (3, 1, 2**14, 3 * 2**14)
    X = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=shape)
    X[-1, 0, -1, -1] = 200
    try:
        assert_has_counts(ZNormalizer().fit(X), {0: math.prod(shape) - 1, 200: 1})
    finally:
        del X
        (tmp_path / "sparse").unlink()
