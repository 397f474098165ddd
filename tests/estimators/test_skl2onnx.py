"""skl2onnx converts Pipelines, with nothing registered, and ONNX Runtime runs them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import imgnorm
from imgnorm import (
    FixedNormalizer,
    Flatten,
    ImageNetNormalizer,
    MeanImageSubtractor,
    MinMaxNormalizer,
    Unflatten,
    ZNormalizer,
)
from tests import processes
from tests.oracle import assert_close, imagenet, standardised
from tests.recipes import RECIPES

skl2onnx = pytest.importorskip("skl2onnx")
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

AFFINE = [
    "z",
    "z_of_stds",
    "z_clipped",
    "fixed",
    "imagenet",
    "vgg16",
    "mean_image",
    "min_max",
    "min_max_percentiles",
    "robust",
    "jitter",
]
X = np.random.default_rng(0).integers(0, 256, (6, 3, 5, 7), dtype=np.uint8)


def run(model, x):
    """Check the model, with its declared shapes, and return its results."""
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"X": x})


def through_onnx(step, x, **options):
    return run(skl2onnx.to_onnx(step, x[:1], **options), x)[0]


def declaring(*shape):
    return [("X", skl2onnx.common.data_types.UInt8TensorType(list(shape)))]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NWCH"])
@pytest.mark.parametrize("name", AFFINE)
def test_each_affine_normaliser_follows_its_formula(name, layout):
    order = ["NCHW".index(letter) for letter in layout]
    norm = RECIPES[name].make(layout=layout).fit(X[:4].transpose(order))
    Y = through_onnx(norm, X.transpose(order))
    assert Y.dtype == np.float32
    assert_close(Y, RECIPES[name].formula(X / 1, X[:4] / 1, 255).transpose(order), 2e-5)


@pytest.mark.parametrize(
    ("dtype", "white", "result_type", "tolerance"),
    [
        ("bool", 1, "float32", 1e-6),
        ("uint16", 65535, "float32", 1e-6),
        ("int64", 255, "float32", 1e-6),
        ("float16", 1, "float16", 2e-3),
        ("float32", 1, "float32", 1e-6),
        ("float64", 1, "float64", 1e-14),
    ],
)
def test_full_brightness_and_the_result_follow_the_inputs_type(
    dtype, white, result_type, tolerance
):
    x = (X / 255 * white).astype(dtype)
    Y = through_onnx(ImageNetNormalizer(), x)
    assert Y.dtype == result_type
    assert_close(Y, imagenet(x.astype(np.float64) / white * 255), tolerance)


@pytest.mark.parametrize("opset", [13, None])
def test_opencvs_frames_and_grey_images_change_layout(opset):
    norm = ImageNetNormalizer(layout="NHWC", output_layout="NCHW", input_order="BGR")
    frames = X[:, ::-1].transpose(0, 2, 3, 1)
    assert_close(through_onnx(norm, frames, target_opset=opset), imagenet(X))
    norm = ZNormalizer(layout="NHW", output_layout="NCHW").fit(X[:, 0])
    assert_close(through_onnx(norm, X[:, 0], target_opset=opset), standardised(X[:, :1]))


@pytest.mark.parametrize("fill_value", [None, -7])
@pytest.mark.parametrize(
    ("dtype", "nodata", "marked"),
    [
        ("int16", -9999, [-9999]),
        ("uint16", [300, -1, 65535], [300, 65535]),
        ("float32", -3.4e38, [-3.4e38, np.nan]),
        ("float32", np.inf, [np.inf, -np.inf]),
        ("float64", None, [np.nan]),
    ],
)
def test_missing_pixels_are_filled_and_never_clipped(dtype, nodata, marked, fill_value):
    x = X.astype(dtype)
    x[0, 0, 0, : len(marked)] = marked
    expected = (X[:, ::-1].clip(50, 200) - 100.0) / 50
    expected[0, 2, 0, : len(marked)] = np.nan if fill_value is None else fill_value
    norm = FixedNormalizer(
        100, 50, clip_range=(50, 200), input_order="BGR", nodata=nodata, fill_value=fill_value
    )
    assert_close(through_onnx(norm, x), expected)


@pytest.mark.parametrize(("dtype", "top"), [("uint8", 255), ("uint16", 65535)])
def test_an_integer_result_is_rounded_and_clipped(dtype, top):
    Y = through_onnx(FixedNormalizer(50, 151, dtype=dtype), X)
    assert Y.dtype == dtype
    assert abs(Y - ((X - 50.0) / 151).clip(0, 1) * top).max() < 0.51


@pytest.mark.parametrize("make", [ZNormalizer, MeanImageSubtractor])
def test_data_far_from_zero_keeps_its_precision(make, rng):
    x = rng.normal(1e4, 1, X.shape).astype(np.float32)
    exact = x.astype(np.float64)
    expected = standardised(exact) if make is ZNormalizer else exact - exact.mean(0)
    assert_close(through_onnx(make().fit(x), x), expected)


def test_a_mean_image_is_cropped_to_the_input():
    norm = MeanImageSubtractor(X.mean(0), std=(1, 2, 4), crop=True)
    expected = (X - X.mean(0))[..., 1:4, 1:5] / np.reshape([1, 2, 4], (3, 1, 1))
    assert_close(through_onnx(norm, X[..., 1:4, 1:5]), expected, 2e-5)


def test_height_and_width_may_be_left_open():
    model = skl2onnx.to_onnx(ImageNetNormalizer(), initial_types=declaring(None, 3, None, None))
    for x in (X, X[:0], X[:1, :, :2, :3]):
        assert_allclose(run(model, x)[0], imagenet(x), atol=1e-6)


def test_a_pipeline_of_rows_predicts_as_scikit_learn_does():
    rows, digits = load_digits(return_X_y=True)
    rows = rows.astype(np.float32)
    steps = Unflatten((1, 8, -1)), ZNormalizer(), Flatten(), PCA(20), LogisticRegression()
    pipe = make_pipeline(*steps).fit(rows[:300], digits[:300])
    labels, chances = run(skl2onnx.to_onnx(pipe, rows[:1], options={"zipmap": False}), rows)
    assert_array_equal(labels, pipe.predict(rows))
    assert_allclose(chances, pipe.predict_proba(rows), atol=1e-5)


@pytest.mark.parametrize("norm", [ZNormalizer(), FrozenEstimator(MinMaxNormalizer().fit(X))])
def test_a_pipeline_of_bytes_predicts_as_scikit_learn_does(norm):
    pipe = make_pipeline(clone(norm), Flatten(), Ridge()).fit(X, np.arange(6.0))
    assert_allclose(through_onnx(pipe, X).ravel(), pipe.predict(X), atol=1e-4)


def test_the_steps_may_follow_scikit_learns_own_and_may_take_a_table():
    rows = X.reshape(6, -1).astype(np.float32)
    pipe = make_pipeline(
        StandardScaler(), Unflatten((3, 5, 7)), Flatten(), MinMaxNormalizer(layout="NC")
    )
    expected = (rows - rows.min(0)) / np.ptp(rows, axis=0)
    assert_close(through_onnx(pipe.fit(rows), rows), expected, 1e-5)


@pytest.mark.parametrize(
    "step",
    [
        imgnorm.PerImageNormalizer(),
        imgnorm.HistogramMatcher(),
        imgnorm.QuantileNormalizer(),
        imgnorm.WhiteningNormalizer(),
        ZNormalizer(stretch="sqrt"),
        imgnorm.JitterNormalizer(ZNormalizer(stretch="sqrt")),
        imgnorm.ImagePadder(),
    ],
    ids=repr,
)
def test_what_is_not_one_affine_map_is_refused(step):
    with pytest.raises(ValueError, match=f"{type(step).__name__}.*to_torch"):
        skl2onnx.to_onnx(make_pipeline(clone(step), Flatten()).fit(X), X[:1])


def test_groups_bfloat16_data_frames_and_old_opsets_are_refused():
    import pandas as pd

    frame = pd.DataFrame({"a": [0.0, 1.0], "b": [2.0, 4.0]})
    grouped = imgnorm.GroupedNormalizer(ZNormalizer()).fit(X, groups="a")
    for step, example, opset in [
        (grouped, X, None),
        (ImageNetNormalizer(dtype="bfloat16"), X, None),
        (ZNormalizer().fit(frame), frame, None),
        (ImageNetNormalizer(), X, 12),
    ]:
        with pytest.raises(ValueError, match="to_torch"):
            skl2onnx.to_onnx(step, example, target_opset=opset)


@pytest.mark.parametrize(
    ("step", "shape", "message"),
    [
        (ImageNetNormalizer(), (None, 5, 7, 3), "layout='NHWC'"),
        (ImageNetNormalizer(), (None, 5, 7), "Expected 4 axes"),
        (ImageNetNormalizer(), (None, None, 5, 7), "axis C.*initial_types"),
        (MeanImageSubtractor(X[0]), (None, 3, None, 7), "axis H.*initial_types"),
        (MeanImageSubtractor(X[0]), (None, 3, 4, 4), "crop=True"),
        (ZNormalizer().fit(X / 255), (None, 3, 5, 7), "is uint8"),
        (ZNormalizer(dtype="uint8").fit(X), (None, 3, 5, 7), "below 0"),
        (Flatten().fit(X), (None, 3, 7, 5), "would not line up"),
        (Flatten(), (None, 3, None, None), "initial_types"),
        (Flatten(), (), "initial_types"),
        (Unflatten((3, 4)), (), "initial_types"),
        (Unflatten((3, 4)), (None, 13), "fill the shape"),
        (Unflatten((3, -1)), (None, None), "initial_types"),
    ],
)
def test_an_input_that_does_not_suit_the_step_stops_the_conversion(step, shape, message):
    with pytest.raises(ValueError, match=message):
        skl2onnx.to_onnx(step, initial_types=declaring(*shape))


def test_an_unfitted_normaliser_is_refused():
    with pytest.raises(NotFittedError):
        skl2onnx.to_onnx(ZNormalizer(), X[:1])


@pytest.mark.slow
def test_nothing_else_needs_skl2onnx():
    script = """
        import sys
        sys.modules["skl2onnx"] = sys.modules["onnx"] = None
        import imgnorm
        print(imgnorm.Flatten().fit_transform([[[1, 2]]]))
    """
    assert processes.run(script) == "[[1 2]]"
