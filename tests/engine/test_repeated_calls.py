"""What is cached between calls serves only input that it fits, and stays small."""

import tracemalloc

import numpy as np
import pytest
import torch

from imgnorm import FixedNormalizer, MeanImageSubtractor, ZNormalizer
from tests.oracle import assert_close, assert_exact_statistics, standardised


def test_arrays_of_one_shape_but_other_strides_types_and_masks_take_turns(rng):
    X = rng.integers(0, 256, (2, 3, 8, 8), dtype=np.uint8)
    unaligned = np.zeros(X.size * 2 + 1, np.uint8)[1:].view(np.uint16).reshape(X.shape)
    unaligned[...] = X
    views = [
        X,
        X[..., ::-1],
        np.asfortranarray(X),
        X.astype(np.uint16),
        unaligned,
        X.astype(">u2"),
        np.ma.masked_less(X, 50),
    ]
    norm = FixedNormalizer([1, 2, 3], 4)
    for view in views * 2:
        expected = (np.ma.filled(view.astype(float), np.nan) - [[[1]], [[2]], [[3]]]) / 4
        assert_close(norm.transform(view), expected)
        for out in (np.empty(X.shape, "f4"), np.empty(X.shape, "f4", order="F")):
            assert_close(norm.transform(view, out=out), expected)


def test_a_kept_launch_still_checks_each_out():
    memory, norm = np.zeros((3, 1, 2, 2), np.float32), FixedNormalizer(1, 2)
    norm.transform(memory[:1], out=memory[1:2])
    with pytest.raises(ValueError, match="overlaps"):
        norm.transform(memory[:1], out=memory[:1])
    memory.flags.writeable = False
    with pytest.raises(ValueError, match="cannot be written"):
        norm.transform(memory[:1], out=memory[1:2])


def test_memory_is_flat_over_many_crops_of_a_mean_image(rng):
    mean = rng.random((3, 200, 200)) * 255
    norm = MeanImageSubtractor(mean, crop=True)
    norm.transform(np.zeros((1, 3, 100, 100), np.uint8))
    tracemalloc.start()
    for side in range(140, 200):
        start = (200 - side) // 2
        expected = -mean[None, :, start : start + side, start : start + side]
        assert_close(norm.transform(np.zeros((1, 3, side, side), np.uint8)), expected)
    del expected
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < mean.nbytes


def test_a_generator_may_refill_one_small_array(rng):
    X = rng.normal(5, 2, (700, 3, 4, 4))

    def refilled(image):
        for image[...] in X:
            yield image

    assert_exact_statistics(ZNormalizer().fit(refilled(np.empty((3, 4, 4)))), X)


def test_a_small_item_in_a_group_is_still_named(rng):
    images = list(rng.random((40, 3, 8, 8)))
    images[17] = images[17] * 255
    with pytest.raises(ValueError, match=r"X\[17\] reaches 25"):
        ZNormalizer().fit(images)
    images[17][0, 0, 0] = np.inf
    with pytest.raises(ValueError, match=r"X\[17\] contains infinity"):
        ZNormalizer().fit(images)


@pytest.mark.parametrize("max_value", [None, "auto"])
def test_a_run_of_partial_fits_is_exact_and_notices_every_change(rng, max_value):
    X, norm = rng.integers(0, 256, (12, 3, 9, 40), np.uint8), ZNormalizer(max_value=max_value)
    top = 255 if max_value else 1
    for n in range(8):
        norm.partial_fit(X[n : n + 1])
        if n % 3 == 0:
            assert_close(norm.std_, X[: n + 1].std((0, 2, 3)) / top, 1e-12)
    norm.set_params(nodata=0).partial_fit(np.zeros_like(X[:1]))
    assert norm.n_samples_seen_ == 9
    assert_close(norm.mean_, X[:8].mean((0, 2, 3)) / top, 1e-12)
    norm.set_params(nodata=None).fit(X[8:9])
    for n in range(9, 12):
        norm.partial_fit(X[n : n + 1])
    assert_close(norm.transform(X[8:]), standardised(X[8:]))
    assert norm.data_max_.max() == 255 / top


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_a_kept_function_never_outlives_a_change(rng, wrap):
    X, mean = rng.integers(0, 256, (2, 3, 8, 8), np.uint8), [1.0, 2.0, 3.0]
    norm, fixed = ZNormalizer().fit(X), FixedNormalizer(mean, 4)
    for _ in range(3):
        norm.transform(wrap(X)), fixed.transform(wrap(X))
    norm.mean_[:], mean[0] = 0, 9.0
    assert_close(np.asarray(norm.transform(wrap(X))), X / X.std((0, 2, 3), keepdims=True))
    assert_close(np.asarray(fixed.transform(wrap(X))), (X - np.reshape(mean, (3, 1, 1))) / 4)
    assert_close(np.asarray(norm.partial_fit(X).transform(wrap(X))), standardised(X))
    assert np.asarray(norm.set_params(dtype="float64").transform(wrap(X))).dtype == np.float64


def test_memory_is_flat_over_thousands_of_shapes():
    norm, learner, row = FixedNormalizer(1, 2), ZNormalizer(), np.ones((1, 1, 1, 3000), np.uint8)
    tracemalloc.start()
    held = []
    for width in range(1, 2049):
        norm.transform(row[..., :width])
        learner.partial_fit(row[..., :width])
        held.append(tracemalloc.get_traced_memory()[0] if width % 32 == 0 else 0)
    tracemalloc.stop()
    assert max(held) < 3 << 20
