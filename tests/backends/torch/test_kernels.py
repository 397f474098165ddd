"""Each way in which the kernels walk through memory, against float64 NumPy."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from imgnorm import (
    FixedNormalizer,
    JitterNormalizer,
    MeanImageSubtractor,
    PerImageNormalizer,
    ZNormalizer,
)
from tests import every_backend
from tests.oracle import assert_close, assert_exact_statistics, from_nchw, standardised, to_nchw

pytestmark = pytest.mark.filterwarnings("ignore::imgnorm.LayoutWarning")

# Large enough for whole tiles as well as partial ones.
SHAPES = {
    "aligned": (2, 3, 48, 48),
    "odd": (2, 3, 67, 71),
    "RGBA": (2, 4, 35, 37),
    "13 bands": (1, 13, 48, 48),
    "40 bands": (1, 40, 9, 11),
}
LAYOUTS = ["NCHW", "NHWC"]


@pytest.fixture(params=every_backend.TRITON_PARAMS)
def backend(request, monkeypatch):
    if request.param == "interpreter":
        request.getfixturevalue("bounds_are_checked")
    return every_backend.activate(request.param, monkeypatch)


@pytest.fixture
def bounds_are_checked(monkeypatch):
    """The interpreter reads and writes any address. Hold it to the memory of the arguments."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    builder, run = interpreter.InterpreterBuilder, interpreter.GridExecutor.__call__
    storages = []

    def run_checked(executor, *arguments, **options):
        storages[:] = [a.untyped_storage() for a in arguments if isinstance(a, torch.Tensor)]
        run(executor, *arguments, **options)

    def checked(access, mask_at):
        def check(self, pointers, *arguments, **options):
            used = pointers.data[np.broadcast_to(arguments[mask_at].data, pointers.data.shape) > 0]
            inside = [(used >= s.data_ptr()) & (used < s.data_ptr() + len(s)) for s in storages]
            assert np.any(inside, 0).all()
            return access(self, pointers, *arguments, **options)

        return check

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", run_checked)
    monkeypatch.setattr(builder, "create_masked_load", checked(builder.create_masked_load, 0))
    monkeypatch.setattr(builder, "create_masked_store", checked(builder.create_masked_store, 1))


def put(backend, X, layout):
    return backend.put(from_nchw(X, layout).copy())


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("output_layout", LAYOUTS)
def test_transform(backend, rng, shape, layout, output_layout):
    X = rng.integers(0, 256, shape, "uint8")
    mean, std = rng.uniform(50, 150, (2, shape[1], 1, 1))
    norm = FixedNormalizer(
        mean.ravel(), std.ravel(), layout=layout, output_layout=output_layout, **backend.params
    )
    Y = backend.get(norm.transform(put(backend, X, layout)))
    assert_close(to_nchw(Y, output_layout), (X - mean) / std)


@pytest.mark.parametrize(("name", "dtype"), [("aligned", "float16"), ("odd", "float32")])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("output_layout", LAYOUTS)
def test_bgr_with_a_mirror(backend, rng, name, layout, output_layout, dtype):
    X = rng.integers(0, 256, SHAPES[name], "uint8")
    options = {"layout": layout, "output_layout": output_layout, "dtype": dtype}
    norm = FixedNormalizer([10, 20, 30], 2, input_order="BGR", **options, **backend.params)
    expected, x = (X[:, ::-1] - np.reshape([10, 20, 30], (3, 1, 1))) / 2, put(backend, X, layout)
    assert_array_equal(to_nchw(backend.get(norm.transform(x)), output_layout), expected)
    mirrored = backend.get(JitterNormalizer(norm, mirror=True).transform(x))
    assert_array_equal(to_nchw(mirrored, output_layout), expected[..., ::-1])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [32, 31])
def test_a_cropped_mean_image_with_a_random_mirror(backend, rng, layout, width):
    X = rng.integers(0, 256, (8, 3, 12, width + 16), "uint8")
    norm = MeanImageSubtractor(layout=layout, crop=True).fit(from_nchw(X, layout))
    jitter = JitterNormalizer(norm.set_params(**backend.params), mirror="random", random_state=0)
    crop = np.s_[:, :, 2:-2, 8:-8]
    view = put(backend, X, layout)[tuple(crop["NCHW".index(axis)] for axis in layout)]
    Y, expected = to_nchw(backend.get(jitter.augment(view)), layout), (X - X.mean(0))[crop]
    flipped = np.abs(Y - expected).max((1, 2, 3), keepdims=True) > 1
    assert 0 < flipped.sum() < len(X)
    assert_close(Y, np.where(flipped, expected[..., ::-1], expected), 2e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_form_at_any_alignment_touches_nothing_around_it(backend, rng, layout):
    norm = FixedNormalizer([1, 2, 3], 2, layout=layout, **backend.params)
    shape = from_nchw(np.empty((2, 3, 64, 80)), layout).shape
    for start in (0, 1, 16, 3, 0):
        flat = rng.integers(0, 256, np.prod(shape) + start, "uint8")
        canvas = backend.put(np.full(np.prod(shape) + 32, 7, "float32"))
        window = slice(start, start + np.prod(shape))
        norm.transform(backend.put(flat)[window].view(shape), out=canvas[window].view(shape))
        X, expected = to_nchw(flat[window].reshape(shape), layout), np.full(len(canvas), 7.0)
        expected[window] = from_nchw((X - np.reshape([1, 2, 3], (3, 1, 1))) / 2, layout).ravel()
        assert_array_equal(backend.get(canvas), expected)


@pytest.mark.parametrize(
    ("name", "layout"), [("aligned", "NCHW"), ("odd", "NCHW"), *[(name, "NHWC") for name in SHAPES]]
)
@pytest.mark.parametrize(("dtype", "nodata"), [("uint8", None), ("uint8", 0), ("float32", 0)])
def test_fit(backend, rng, monkeypatch, name, layout, dtype, nodata):
    shape = SHAPES[name]
    # A few programs, so that each takes several steps.
    monkeypatch.setattr("imgnorm._backends.torch.kernels.moments.ENOUGH_PROGRAMS", 4)
    X = (rng.integers(0, 200, shape) + np.arange(shape[1])[:, None, None]).astype(dtype)
    norm = ZNormalizer(layout=layout, nodata=nodata, **backend.params).fit(put(backend, X, layout))
    counted = np.where(nodata == X, np.nan, X)
    assert_exact_statistics(norm, counted)
    assert_array_equal(norm.data_min_, np.nanmin(counted, (0, 2, 3)))
    assert_array_equal(norm.data_max_, np.nanmax(counted, (0, 2, 3)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_offsets_in_64_bits(backend, rng, monkeypatch, layout):
    for module in ("apply", "moments"):
        monkeypatch.setattr(f"imgnorm._backends.torch.kernels.{module}.is_huge", lambda *_: True)
    X = rng.normal(size=SHAPES["odd"]).astype("float32")
    norm = ZNormalizer(layout=layout, output_layout="NCHW", **backend.params)
    assert_close(backend.get(norm.fit_transform(put(backend, X, layout))), standardised(X))


def test_the_longest_part_of_the_brightest_bytes(backend, monkeypatch):
    monkeypatch.setattr("imgnorm._backends.torch.kernels.moments.ENOUGH_PROGRAMS", 1)
    X = np.full((1, 1, 512, 512), 255, "uint8")
    X[0, 0, 7, 7] = 254
    assert_exact_statistics(ZNormalizer(**backend.params).fit(backend.put(X)), X)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_each_images_own_statistics(backend, rng, layout, dtype, per_channel):
    X = rng.integers(0, 256, SHAPES["odd"]).astype(dtype)
    norm = PerImageNormalizer(per_channel=per_channel, layout=layout, **backend.params)
    Y = to_nchw(backend.get(norm.transform(put(backend, X, layout))), layout)
    groups = X.reshape(1, len(X) * (3 if per_channel else 1), 1, -1)
    assert_close(Y, standardised(groups).reshape(X.shape))
