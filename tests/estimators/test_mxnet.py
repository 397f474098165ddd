"""The numbers of older pipelines: MXNet's recorded outputs, real mean files, gotch's bytes."""

from types import SimpleNamespace

import numpy as np
import pytest

from imgnorm import FixedNormalizer, JitterNormalizer, MeanImageSubtractor
from imgnorm._estimators import jitter as jitter_module
from tests.oracle import assert_close

MEAN = np.array([123.68, 116.779, 103.939])
STD = np.array([58.395, 57.12, 57.375])

iterators = pytest.mark.parametrize("iterator", ["v1", "v2"])


@pytest.fixture(scope="module")
def recorded(reference_data):
    with np.load(reference_data / "mxnet-1.9.1-outputs.npz") as arrays:
        return dict(arrays)


def assert_reproduces(actual, expected):
    assert actual.dtype == expected.dtype == np.float32
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@iterators
def test_mean_std_scale_and_mirror_match_mxnet(backend, recorded, iterator):
    norm = JitterNormalizer(FixedNormalizer(MEAN, STD, **backend.params), scale=0.5, mirror=True)
    Y = backend.get(norm.transform(backend.put(recorded["X"])))
    assert_reproduces(Y, recorded[f"{iterator}_mean_std_scale_mirror"])


@iterators
@pytest.mark.parametrize("file", [None, "mean_img_v2.nd", "mean_img_v3.nd", "unnamed_f64_v2.nd"])
def test_mean_image_and_mirror_match_mxnet(backend, recorded, reference_data, iterator, file):
    mean = None if file is None else reference_data / "means" / file
    norm = JitterNormalizer(MeanImageSubtractor(mean, **backend.params), mirror=True)
    Y = backend.get(norm.fit_transform(backend.put(recorded["X"])))
    assert_reproduces(Y, recorded[f"{iterator}_meanimg_mirror"])


@iterators
def test_jitter_matches_mxnet_given_its_draws(backend, recorded, iterator, monkeypatch):
    contrast, illumination = recorded[f"{iterator}_jitter_contrast_illumination"].T
    uniform = np.stack([1 - (contrast - 1) / 0.3, 1 - illumination / 20, 0 * contrast], 1) / 2
    replay = SimpleNamespace(random=uniform.reshape)
    monkeypatch.setattr(jitter_module, "generator_for_call", lambda seed, call: replay)
    norm = JitterNormalizer(
        FixedNormalizer(MEAN, STD, **backend.params),
        max_contrast=0.3,
        max_illumination=20,
        scale=0.5,
    )
    Y, drawn = norm.augment(backend.put(recorded["X"]), return_params=True)
    assert_close(drawn["contrast"], contrast, 1e-12)
    assert_close(drawn["illumination"], illumination, 1e-12)
    assert_reproduces(backend.get(Y), recorded[f"{iterator}_jitter"])


@pytest.mark.parametrize(
    ("file", "shape", "means"),
    [
        ("imagenet_mean.binaryproto", (3, 256, 256), (104.0070, 116.6688, 122.6789)),
        ("bgr_224.binaryproto", (3, 224, 224), (103.0626, 115.9029, 123.1516)),
        ("cifar10_mean.binaryproto", (3, 32, 32), (125.3069, 122.9504, 113.8654)),
        ("mean_224.nd", (3, 224, 224), (123.1603, 115.7428, 102.7017)),
        ("f16_v2.nd", (3, 4, 6), (120.8125, 120.3490, 122.7552)),
    ],
)
def test_black_becomes_minus_the_mean_of_a_real_file(reference_data, file, shape, means):
    norm = MeanImageSubtractor(reference_data / "means" / file)
    Y = norm.transform(np.zeros(shape, np.uint8))
    np.testing.assert_allclose(-Y.mean((1, 2), dtype=np.float64), means, rtol=0, atol=1e-4)


def test_file_of_several_arrays_is_not_taken_for_a_mean(reference_data):
    norm = MeanImageSubtractor(reference_data / "means" / "legacy_ndarray.v0")
    with pytest.raises(ValueError, match="legacy_ndarray.v0"):
        norm.transform(np.zeros((1, 3, 4, 6), np.uint8))


def test_mean_image_is_subtracted_before_the_mirror(backend, rng):
    X, mean = rng.integers(0, 256, (2, 3, 4, 6), np.uint8), rng.uniform(0, 255, (3, 4, 6))
    inner = MeanImageSubtractor(mean, std=STD, **backend.params)
    Y = JitterNormalizer(inner, scale=0.5, mirror=True).transform(backend.put(X))
    assert_close(backend.get(Y), ((X - mean) * 0.5 / STD[:, None, None])[..., ::-1])


def test_learned_mean_image_is_of_raw_input_not_scaled_output(rng):
    X = rng.integers(0, 256, (4, 3, 4, 6), np.uint8)
    norm = JitterNormalizer(MeanImageSubtractor(), scale=0.5, mirror=True).fit(X)
    assert_close(norm.normalizer_.mean_image_, X.mean(0), 1e-12)


@pytest.mark.parametrize(("dtype", "full"), [("uint8", 255), ("uint16", 65535)])
def test_images_out_are_rounded_and_clipped_where_gotch_wraps(backend, dtype, full):
    X = np.arange(256, dtype=np.uint8).reshape(1, 1, 16, 16).repeat(3, 1)
    mean, std = np.array([0.1, 0.3, -0.2]), np.array([0.7, 0.229, 1.3])
    norm = FixedNormalizer(mean, std, max_value=255, dtype=dtype, **backend.params)
    Y = backend.get(norm.transform(backend.put(X)))
    exact = np.clip((X / 255 - mean[:, None, None]) / std[:, None, None], 0, 1) * full
    assert Y.dtype == dtype
    assert np.abs(Y - exact).max() <= 0.5 + full * 2e-7


def test_bytes_just_beyond_the_range_do_not_wrap(backend):
    X = np.array([0.9999, 1.01, -0.01], np.float32).reshape(1, 1, 1, 3)
    Y = FixedNormalizer(dtype="uint8", **backend.params).transform(backend.put(X))
    assert backend.get(Y).ravel().tolist() == [255, 255, 0]
