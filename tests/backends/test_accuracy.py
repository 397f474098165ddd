"""Statistics and results against exact arithmetic, on every back end."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from imgnorm import ZNormalizer
from tests.oracle import assert_close, assert_exact_statistics, from_nchw, standardised, to_nchw

TORCH_TYPES = [
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "int32",
    "int64",
    "float16",
    "float32",
    "float64",
]
LAYOUTS = ["NCHW", "NHWC", "CHWN", "NWCH"]


def random_images(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return (rng.normal(size=shape) * 7 + 40).astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return rng.integers(max(low, -(2**60)), min(high, 2**60), shape, endpoint=True).astype(dtype)


def with_strides(X, kind):
    """The same values, laid out in memory in another way."""
    if kind == "fortran":
        return np.asfortranarray(X)
    if kind == "reversed":
        return X[::-1, ::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1, ::-1]
    if kind == "cropped":
        return np.pad(X, 1)[1:-1, 1:-1, 1:-1, 1:-1]
    return X.repeat(5, axis=3)[..., ::5] if kind == "stepped" else X.copy()


@pytest.mark.filterwarnings("ignore::imgnorm.LayoutWarning", "ignore::imgnorm.RangeWarning")
@settings(max_examples=60)
@given(
    shape=st.tuples(st.integers(1, 5), st.sampled_from([1, 3, 5]), *[st.integers(1, 12)] * 2),
    dtype=st.sampled_from(TORCH_TYPES),
    layout=st.sampled_from(LAYOUTS),
    output_layout=st.sampled_from([None, "NCHW", "NHWC"]),
    strides=st.sampled_from(["c", "fortran", "reversed", "cropped", "stepped"]),
    cuts=st.lists(st.integers(0, 5), max_size=3).map(sorted),
    seed=st.integers(0, 99),
)
def test_any_shape_type_strides_layout_and_chunking(
    backend, shape, dtype, layout, output_layout, strides, cuts, seed
):
    X = random_images(np.random.default_rng(seed), shape, dtype)
    given_X = with_strides(from_nchw(X, layout), strides)
    norm = ZNormalizer(
        layout=layout, output_layout=output_layout, dtype="float32", **backend.params
    )
    for chunk in np.split(given_X, cuts, axis=layout.index("N")):
        norm.partial_fit(backend.put(chunk))

    assert_exact_statistics(norm, X)
    np.testing.assert_array_equal(norm.data_min_, X.min((0, 2, 3)).astype(float))
    np.testing.assert_array_equal(norm.data_max_, X.max((0, 2, 3)).astype(float))
    assert norm.n_samples_seen_ == len(X)
    Y = backend.get(norm.transform(backend.put(given_X)))
    assert_close(to_nchw(Y, output_layout or layout), standardised(X))
    assert output_layout is None or Y.flags.c_contiguous


@pytest.mark.parametrize("dtype", ["uint32", "uint64", ">u2", ">f4", ">f8", ">i4", ">f2"])
@pytest.mark.parametrize("params", [{}, {"device": "cpu"}])
def test_types_that_only_numpy_has(rng, dtype, params):
    X = random_images(rng, (3, 2, 5, 7), dtype)
    norm = ZNormalizer(dtype="float32", **params).fit(X)
    assert_exact_statistics(norm, X)
    assert_close(norm.transform(X), standardised(X))


def test_long_double_keeps_its_type(rng):
    X = rng.normal(size=(3, 2, 5, 7))
    Y = ZNormalizer().fit_transform(X.astype(np.longdouble))
    assert Y.dtype == np.longdouble
    assert_close(Y, standardised(X), 1e-13)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_mean_1e4_and_std_1(backend, rng, dtype, layout):
    X = (rng.normal(size=(4, 3, 50, 61)) + 1e4).astype(dtype)
    given_X = backend.put(from_nchw(X, layout).copy())
    norm = ZNormalizer(layout=layout, dtype="float32", **backend.params).fit(given_X)
    assert_exact_statistics(norm, X)
    assert_close(to_nchw(backend.get(norm.transform(given_X)), layout), standardised(X))


@pytest.mark.parametrize("max_value", [None, 65535])
def test_rounded_chunk_means_do_not_spoil_the_std(rng, max_value):
    # Nearly all the variance is between the chunks, whose means are no floats.
    X = 8200 + np.arange(40).reshape(40, 1, 1, 1) % 2 * 1.7 + rng.normal(size=(40, 1, 1, 3)) * 1e-3
    norm = ZNormalizer(max_value=max_value)
    for image in X:
        norm.partial_fit(image[None])
    norm.mean_, norm.std_ = norm.mean_ * (max_value or 1), norm.std_ * (max_value or 1)
    assert_exact_statistics(norm, X)


def test_an_outlier_as_the_first_pixel_cancels_no_digits(backend):
    X = np.full((1, 1, 2, 2048), 0.1, np.float32)
    X[..., 0] = 777.7
    assert_exact_statistics(ZNormalizer(**backend.params).fit(backend.put(X)), X)


def test_bytes_at_their_extremes_overflow_no_sum(backend):
    X = np.full((1, 1, 300, 300), 255, np.uint8)
    X.reshape(-1)[::8192] = 0
    assert_exact_statistics(ZNormalizer(**backend.params).fit(backend.put(X)), X)


@pytest.mark.parametrize("shape", [(40_000, 3, 2, 2), (1, 2, 1500, 1500), (9, 3, 400, 400)])
@pytest.mark.parametrize("dtype", ["uint8", "int32"])
@pytest.mark.parametrize("params", [{"n_threads": 3}, {"device": "cpu"}])
def test_work_that_is_cut_into_tasks(rng, shape, dtype, params):
    X = rng.integers(0, 256, shape).astype(dtype)
    norm = ZNormalizer(**params).fit(X)
    assert_exact_statistics(norm, X)
    assert_close(norm.transform(X), standardised(X))


@pytest.mark.parametrize("scale", [1e-42, 1e36])
def test_float32_at_the_ends_of_its_range(backend, rng, scale):
    X = (rng.normal(size=(2, 2, 4, 4)) * scale * 30).astype(np.float32)
    Y = ZNormalizer(on_mismatch="ignore", **backend.params).fit_transform(backend.put(X))
    assert_close(backend.get(Y), standardised(X))


def test_cropped_volumes(backend, rng):
    X = rng.normal(size=(2, 2, 5, 6, 7)).astype(np.float32)[..., 1:4, 1:5, 2:6]
    norm = ZNormalizer(layout="NCDHW", **backend.params).fit(backend.put(X))
    assert_exact_statistics(norm, X)
    flat = X.reshape(2, 2, 3, -1)
    assert_close(
        backend.get(norm.transform(backend.put(X))).reshape(flat.shape), standardised(flat)
    )
