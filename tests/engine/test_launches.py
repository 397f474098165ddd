"""What is kept between calls serves only input of the same form, and stays small."""

import tracemalloc

import numpy as np
import pytest

from imgnorm import FixedNormalizer, MeanImageSubtractor, RangeWarning, ZNormalizer
from tests.oracle import assert_close, assert_exact_statistics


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
    with pytest.warns(RangeWarning, match=r"X\[17\] seems to be in 0..255"):
        ZNormalizer().fit(images)
    images[17][0, 0, 0] = np.inf
    with pytest.raises(ValueError, match=r"X\[17\] contains infinity"):
        ZNormalizer().fit(images)
