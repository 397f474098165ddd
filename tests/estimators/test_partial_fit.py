"""``partial_fit`` and ``merge``: across threads, across units, and call after call."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from imgnorm import (
    JitterNormalizer,
    ZNormalizer,
)
from tests.oracle import assert_close, assert_exact_statistics


@pytest.mark.parametrize("make", [ZNormalizer, lambda: JitterNormalizer(ZNormalizer())])
def test_partial_fit_from_several_threads_loses_nothing(rng, make):
    X, norm = rng.integers(0, 256, (200, 8, 3, 32, 32), dtype=np.uint8), make()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(norm.partial_fit, X))
    norm = getattr(norm, "normalizer_", norm)
    assert norm.n_samples_seen_ == 1600
    assert_exact_statistics(norm, np.concatenate(X))


def test_merging_bytes_with_unit_floats_stops(rng):
    X = rng.integers(0, 256, (4, 3, 8, 8), dtype=np.uint8)
    with pytest.raises(ValueError, match="units differ"):
        ZNormalizer().fit(X).merge(ZNormalizer().fit(X / 255))
    merged = ZNormalizer(max_value="auto").fit(X).merge(ZNormalizer(max_value="auto").fit(X / 255))
    assert_close(merged.mean_, X.mean((0, 2, 3)) / 255, 1e-12)


def test_partial_fit_checks_unchanged_plain_parameters_once(monkeypatch):
    X = np.arange(48, dtype="uint8").reshape(1, 3, 4, 4)
    norm = ZNormalizer().partial_fit(X)
    monkeypatch.setattr(ZNormalizer, "_backend", lambda self: pytest.fail("checked again"))
    assert norm.partial_fit(X).n_samples_seen_ == 2


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_attributes_are_in_vars_after_a_second_partial_fit(rng, dtype):
    X = rng.integers(0, 256, (4, 3, 8, 8)).astype(dtype)
    norm = ZNormalizer().partial_fit(X[:2]).partial_fit(X[2:])
    assert_close(vars(norm)["mean_"], X.mean((0, 2, 3), np.float64))


def test_attributes_are_never_stale_in_a_long_run_of_small_images(rng):
    X = rng.integers(0, 256, (8, 3, 8, 8), dtype=np.uint8)
    norm = ZNormalizer()
    for n_seen in range(1, 9):
        norm.partial_fit(X[n_seen - 1 : n_seen])
        assert_exact_statistics(norm, X[:n_seen])
