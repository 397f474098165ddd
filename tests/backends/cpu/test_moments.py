"""fit's vector loop: row ends, interleaved channels, tile borders and the limits of memory."""

import sys

import numpy as np
import pytest

from imgnorm import PerImageNormalizer, ZNormalizer
from tests import processes
from tests.oracle import assert_close, assert_exact_statistics

# Around one and two vectors of each size, and just past a tile of each size.
WIDTHS = [1, 7, 8, 9, 15, 16, 31, 32, 33, 63, 64, 65, 2049, 16385]


def cropped(X, interleaved):
    """X as a view whose rows do not join, among values that would show if they were counted."""
    margins = [(0, 0), (0, 0), (0, 0), (2, 3)]
    wide = np.pad(X, margins, constant_values=X.dtype.type(255))
    if interleaved:
        wide = np.ascontiguousarray(wide.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    return wide[..., 2:-3]


def assert_all_statistics(norm, floats):
    assert_exact_statistics(norm, floats)
    assert (norm.data_min_ == np.nanmin(floats, (0, 2, 3))).all()
    assert (norm.data_max_ == np.nanmax(floats, (0, 2, 3))).all()
    assert (norm.n_pixels_seen_ == (floats == floats).sum((0, 2, 3))).all()


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("n_channels", [1, 2, 3, 4, 5])
def test_every_row_end_of_interleaved_channels(rng, dtype, n_channels):
    for width in WIDTHS:
        X = rng.integers(10, 200, (2, n_channels, 3, width)).astype(dtype)
        X[0, :, 0, -1], X[1, :, -1, -1] = 1, 250
        assert_all_statistics(ZNormalizer().fit(cropped(X, True)), X.astype(float))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
@pytest.mark.parametrize(
    ("interleaved", "mask_interleaved"),
    [(False, False), (True, False), (True, True), (False, True)],
)
def test_a_mask_stays_with_its_pixels(rng, dtype, interleaved, mask_interleaved):
    for width in WIDTHS:
        X = rng.integers(-100, 100, (2, 3, 3, width)).astype(dtype)
        mask = rng.random(X.shape) < 0.6
        mask[0, :, 0, 0], mask[1, :, -1, -1] = False, True
        norm = ZNormalizer(nodata=7).fit(
            cropped(X, interleaved), mask=cropped(mask, mask_interleaved)
        )
        assert_all_statistics(norm, np.where(mask & (X != 7), X, np.nan))


@pytest.mark.parametrize("shape", [(1, 70_000), (2_200, 32), (2_200, 33), (70_000, 1)])
def test_the_brightest_bytes_overflow_no_sum(shape):
    X = np.full((1, 1, *shape), 255, "uint8")
    X[0, 0, -1, -1] = 254
    assert_all_statistics(ZNormalizer().fit(cropped(X, False)), X.astype(float))


@pytest.mark.parametrize("nodata", [None, np.nan, -1.0])
@pytest.mark.parametrize("missing", [np.s_[0, 0, 0, 0], np.s_[-1, -1, -1, -1], np.s_[:, :, :60]])
def test_nan_is_left_out_wherever_it_first_appears(rng, missing, nodata):
    X = (rng.integers(0, 50, (3, 2, 70, 71)) + 1e6).astype("float32")
    X[missing] = np.nan
    assert_all_statistics(ZNormalizer(nodata=nodata).fit(X), X)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("shape", [(37, 3, 256, 256), (1, 1, 3001, 3001), (23_000, 3, 4, 40)])
def test_the_number_of_threads_changes_no_bit(rng, dtype, shape):
    X = (rng.random(shape, "float32") * 256).astype(dtype)
    if dtype == "float32":
        X[-1, 0, -1, 0] = np.nan  # so that only some tasks look for it
    one, *others = [ZNormalizer(n_threads=n).fit(X) for n in (1, 2, 5)]
    np.testing.assert_allclose(one.std_, np.nanstd(X.astype(float), (0, 2, 3)), 1e-12)
    for other in others:
        assert (other.mean_.tolist(), other.var_.tolist()) == (
            one.mean_.tolist(),
            one.var_.tolist(),
        )


def test_one_outlying_pixel_alone_in_its_image_costs_no_accuracy(rng):
    X = rng.integers(0, 9, (3, 1, 500, 500)) / 7
    X[0] = np.nan
    X[0, 0, 0, 0] = 1e12
    expected = np.nansum(X[1:]) / np.isfinite(X).sum() + 1e12 / np.isfinite(X).sum()
    np.testing.assert_allclose(ZNormalizer().fit(X).mean_, expected, 1e-14)


def test_each_image_keeps_its_own_moments_across_parts(rng):
    X = rng.random((2, 2, 900, 900), "float32") + np.arange(4, dtype="float32").reshape(2, 2, 1, 1)
    exact = X.astype(float)
    expected = (exact - exact.mean((2, 3), keepdims=True)) / exact.std((2, 3), keepdims=True)
    assert_close(PerImageNormalizer(per_channel=True).transform(X), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")
def test_nothing_is_read_beyond_the_array():
    script = """
        import ctypes, mmap
        import numpy as np
        from imgnorm import ZNormalizer

        page = mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, 3 * page), "uint8")
        memory[:] = np.arange(3 * page) % 61
        for start in (memory.ctypes.data, memory.ctypes.data + 2 * page):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), page, 0) == 0
        for dtype in ("uint8", "float32"):
            between = memory[page : 2 * page].view(dtype)
            for channels in (1, 2, 3, 4):
                for size in range(channels, 70 * channels, channels):
                    for X in (between[:size], between[-size:]):
                        X = X.reshape(1, 1, -1, channels)
                        norm = ZNormalizer(layout="NHWC").fit(X)
                        assert (norm.data_max_ == X.max((0, 1, 2))).all()
        print("inside")
    """
    assert processes.run(script) == "inside"


@pytest.mark.slow
def test_a_processor_with_only_the_basic_instructions(tmp_path):
    script = """
        import numpy as np
        from imgnorm import ZNormalizer
        X = np.random.default_rng(0).integers(0, 256, (2, 9, 70, 3), "uint8")
        for source in (X, X.astype("float32")):
            std = ZNormalizer(layout="NHWC", nodata=5).fit(source).std_
            print(np.allclose(std, X.std((0, 1, 2), where=X != 5), 1e-12, 0))
    """
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": tmp_path}
    assert processes.run(script, **generic).split() == ["True", "True"]
