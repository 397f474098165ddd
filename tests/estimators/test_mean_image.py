import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.exceptions import NotFittedError

import imgnorm
from imgnorm import MeanImageSubtractor, write_mean_image
from tests.oracle import assert_close, from_nchw, to_nchw

BYTES_TOLERANCE = 2e-5  # of float32 results as large as 255


@pytest.fixture
def X(rng):
    return rng.integers(0, 256, (6, 3, 4, 5), np.uint8)


@pytest.fixture
def mean(rng):
    return rng.uniform(60, 200, (3, 4, 5))


def as_picture(image):
    return Image.fromarray(np.ascontiguousarray(image.transpose(1, 2, 0)))


@pytest.mark.parametrize("n_channels", [1, 2, 3, 4])
def test_each_pixel_has_its_own_mean_and_each_channel_its_std(backend, rng, n_channels):
    X, std = rng.integers(0, 256, (6, n_channels, 4, 5), np.uint8), 50.0 + np.arange(n_channels)
    norm = MeanImageSubtractor(std=std, **backend.params)
    Y = backend.get(norm.fit_transform(backend.put(X)))
    assert_close(norm.mean_image_, X.mean(0), 1e-12)
    assert_close(Y, (X - X.mean(0)) / std[:, None, None])
    assert (Y.dtype, norm.n_samples_seen_, norm.n_features_in_) == (np.float32, 6, n_channels)


@pytest.mark.parametrize(
    ("layout", "output_layout"),
    [("NHWC", None), ("NHWC", "NCHW"), ("NCHW", "NHWC"), ("CWNH", None)],
)
def test_mean_image_stays_channels_first_in_any_layout(backend, X, layout, output_layout):
    norm = MeanImageSubtractor(layout=layout, output_layout=output_layout, **backend.params)
    given = np.ascontiguousarray(from_nchw(X, layout))
    Y = norm.fit_transform(backend.put(given))
    assert_close(norm.mean_image_, X.mean(0), 1e-12)
    assert_close(to_nchw(backend.get(Y), output_layout or layout), X - X.mean(0), BYTES_TOLERANCE)
    np.testing.assert_array_equal(backend.get(norm.inverse_transform(Y, dtype="uint8")), given)


@pytest.mark.parametrize(
    ("layout", "shape", "mean_shape"),
    [("NHW", (6, 4, 5), (1, 4, 5)), ("NCDHW", (6, 2, 3, 4, 5), (2, 3, 4, 5)), ("NC", (6, 3), (3,))],
)
def test_other_ranks_learn_and_take_back_their_mean(backend, rng, layout, shape, mean_shape):
    X = rng.integers(0, 256, shape, np.uint8)
    learned = MeanImageSubtractor(layout=layout, **backend.params).fit(backend.put(X))
    assert learned.mean_image_.shape == mean_shape
    for norm in (learned, MeanImageSubtractor(X.mean(0), layout=layout, **backend.params)):
        assert_close(backend.get(norm.transform(backend.put(X))), X - X.mean(0), BYTES_TOLERANCE)


def test_chunks_merges_and_pickles_give_the_mean_of_all(backend, X):
    def fitted(part):
        return MeanImageSubtractor(**backend.params).partial_fit(backend.put(part))

    first = fitted(X[:1])
    merged = first.merge(fitted(X[1:4]), MeanImageSubtractor(), fitted(X[4:]))
    resumed = pickle.loads(pickle.dumps(first)).partial_fit(X[:0]).partial_fit(list(X[1:]))
    for norm in (merged, resumed):
        assert_close(norm.mean_image_, X.mean(0), 1e-12)
        assert norm.n_samples_seen_ == 6
    np.testing.assert_array_equal(first.mean_image_, X[0])


def test_weights_mask_and_nodata_count_pixel_by_pixel(backend, X, rng):
    X = np.maximum(X, 1)
    X[1, 2, :2] = 0
    weights, mask = np.array([1, 2, 0, 0.5, 3, 1]), rng.random((6, 4, 5)) < 0.7
    mask[0] = True
    norm = MeanImageSubtractor(nodata=0, **backend.params)
    norm.fit(backend.put(X), sample_weight=weights, mask=backend.put(mask))
    counts = weights[:, None, None, None] * mask[:, None] * (X != 0)
    expected = np.average(X, 0, counts)
    assert_close(norm.mean_image_, expected, 1e-12)
    Y = backend.get(norm.transform(backend.put(X)))
    assert_close(Y, np.where(X == 0, np.nan, X - expected), BYTES_TOLERANCE)


def test_pixel_that_was_never_valid_takes_the_mean_of_its_channel(backend, X):
    holed = X.astype(np.float32)
    holed[:, 1, 2, 3] = np.nan
    norm = MeanImageSubtractor(**backend.params).fit(backend.put(holed))
    assert np.argwhere(np.isnan(norm.mean_image_)).tolist() == [[1, 2, 3]]

    mean = holed.mean(0, np.float64)
    mean[1, 2, 3] = np.nanmean(holed[:, 1], dtype=np.float64)
    Y = norm.transform(backend.put(X))
    assert_close(backend.get(Y), X - mean, BYTES_TOLERANCE)
    np.testing.assert_array_equal(backend.get(norm.inverse_transform(Y, dtype="uint8")), X)

    # A pixel that is missing from the transformed image stays missing.
    assert_close(backend.get(norm.transform(backend.put(holed))), holed - mean, BYTES_TOLERANCE)
    Y = norm.set_params(fill_value=-1).transform(backend.put(holed))
    assert_close(backend.get(Y), np.nan_to_num(holed - mean, nan=-1), BYTES_TOLERANCE)


@pytest.mark.parametrize("params", [{}, {"fill_value": 0}])
def test_padding_that_every_dicom_file_has_gives_finite_results(tmp_path, rng, params):
    from tests.io.test_dicom import scan  # .ci/gpu imports this file, and has no DICOM packages

    slices = rng.integers(0, 1000, (4, 1, 6, 7), dtype=np.int16)
    slices[..., 0] = -2000
    folder = tmp_path / "series"
    folder.mkdir()
    for number, pixels in enumerate(slices):
        dataset = scan(pixels[0], bits=16)
        dataset.add_new("PixelPaddingValue", "SS", -2000)
        dataset.save_as(folder / f"{number}.dcm", enforce_file_format=True)

    mean = slices.mean(0)
    mean[..., 0] = slices[..., 1:].mean()
    norm = MeanImageSubtractor(**params).fit(folder)
    imgnorm.save(norm, tmp_path / "norm.json")
    for each in (norm, imgnorm.load(tmp_path / "norm.json")):
        np.testing.assert_allclose(np.stack(list(each.transform(folder))), slices - mean, atol=1e-3)


def test_large_mean_does_not_cost_float32_its_precision(backend, rng):
    X = rng.normal(1e4, 1, (6, 3, 4, 5)).astype(np.float32)
    Y = MeanImageSubtractor(**backend.params).fit_transform(backend.put(X))
    assert_close(backend.get(Y), X - X.mean(0, np.float64))


def test_crop_takes_the_centre_and_rounds_the_offset_down(backend, X, rng):
    mean = rng.uniform(60, 200, (3, 7, 10))
    norm = MeanImageSubtractor(mean, crop=True, **backend.params)
    Y, smaller = norm.transform([backend.put(X), backend.put(X[0, :, :2, :3])])
    assert_close(backend.get(Y), X - mean[:, 1:5, 2:7], BYTES_TOLERANCE)
    assert_close(backend.get(smaller), X[0, :, :2, :3] - mean[:, 2:4, 3:6], BYTES_TOLERANCE)
    np.testing.assert_array_equal(backend.get(norm.inverse_transform(Y, dtype="uint8")), X)


@pytest.mark.parametrize("learned", [True, False])
def test_mean_and_std_are_in_the_models_order_and_the_inverse_in_the_inputs(backend, X, learned):
    in_order, std = X[:, [2, 0, 1]], np.array([50.0, 60, 70])  # no swap, which is its own inverse
    norm = MeanImageSubtractor(
        None if learned else in_order.mean(0),
        std=std,
        model_order="BRG",
        input_order="RGB",
        **backend.params,
    )
    Y = norm.fit_transform(backend.put(X))
    assert_close(norm.mean_image_, in_order.mean(0), 1e-12)
    assert_close(backend.get(Y), (in_order - in_order.mean(0)) / std[:, None, None])
    np.testing.assert_array_equal(backend.get(norm.inverse_transform(Y, dtype="uint8")), X)


def test_bytes_out_are_rounded_and_clipped(backend, X, mean):
    norm = MeanImageSubtractor(mean, std=100, dtype="uint8", **backend.params)
    with pytest.raises(ValueError, match="below 0"):
        norm.transform(backend.put(X))
    Y = backend.get(norm.set_params(on_mismatch="ignore").transform(backend.put(X)))
    assert Y.dtype == np.uint8
    assert np.abs(Y - np.clip((X - mean) / 100, 0, 1) * 255).max() <= 0.5001


def test_module_agrees_and_passes_gradients(X, mean):
    x = torch.tensor(X, dtype=torch.float32, requires_grad=True)
    y = MeanImageSubtractor(mean, std=4).to_torch()(x)
    y.sum().backward()
    assert_close(y.detach().numpy(), (X - mean) / 4, BYTES_TOLERANCE)
    assert (x.grad == 0.25).all()


@pytest.mark.parametrize("name", ["mean.npy", "mean.nd", "mean.binaryproto"])
def test_fitted_normaliser_no_longer_needs_its_file(tmp_path, X, mean, name):
    write_mean_image(tmp_path / name, mean)
    norm = MeanImageSubtractor(tmp_path / name)
    assert_close(norm.transform(X), X - mean, BYTES_TOLERANCE)
    saved = pickle.dumps(norm.fit(X))
    (tmp_path / name).unlink()
    norm = pickle.loads(saved).partial_fit(X).partial_fit(X[:0])
    assert_close(norm.merge(norm).transform(X), X - mean, BYTES_TOLERANCE)


def test_mean_image_set_after_fitting_replaces_the_old_one(tmp_path, X, mean):
    np.save(tmp_path / "a.npy", mean + 1)
    np.save(tmp_path / "b.npy", mean + 2)
    norm = MeanImageSubtractor().fit(X)
    for offset, given in enumerate([mean, tmp_path / "a.npy", tmp_path / "b.npy", mean + 3]):
        norm.set_params(mean_image=given)
        assert_close(norm.transform(X), X - mean - offset, BYTES_TOLERANCE)
        norm.fit(X)


@pytest.mark.parametrize("fit", [False, True])
def test_caffe_mean_is_not_used_on_pictures_until_its_order_is_known(tmp_path, X, mean, fit):
    write_mean_image(tmp_path / "mean.binaryproto", mean)
    norm = MeanImageSubtractor(tmp_path / "mean.binaryproto")
    norm = norm.fit(X) if fit else norm
    with pytest.raises(ValueError, match="model_order"):
        norm.transform(as_picture(X[0]))
    Y = norm.set_params(model_order="BGR").transform(as_picture(X[0]))
    assert_close(Y, X[0, ::-1] - mean, BYTES_TOLERANCE)


def test_mean_learned_from_files_is_in_the_models_order(tmp_path, X):
    for number, image in enumerate(X):
        as_picture(image).save(tmp_path / f"{number}.png")
    norm = MeanImageSubtractor(model_order="BGR").fit(tmp_path)
    assert_close(norm.mean_image_, X.mean(0)[::-1], 1e-12)


@pytest.mark.parametrize(
    ("shape", "crop", "message"),
    [
        ((3, 3, 5), False, r"\(3, 5\).*\(4, 5\).*crop=True"),
        ((3, 5, 4), False, r"\(5, 4\).*\(4, 5\).*Resize"),
        ((3, 2, 6), True, r"\(2, 6\).*\(4, 5\).*Resize"),
        ((3, 1, 1), False, "crop=True"),
        ((1, 4, 5), True, "1 channel.*expects 3"),
    ],
)
def test_image_that_does_not_match_is_never_broadcast(mean, shape, crop, message):
    with pytest.raises(ValueError, match=message):
        MeanImageSubtractor(mean, crop=crop).transform(np.zeros(shape, np.uint8))


def test_transform_names_the_entry_that_does_not_match(X, mean):
    with pytest.raises(ValueError, match=r"X\[1\].*\(3, 5\)"):
        MeanImageSubtractor(mean).transform([X[0], X[1, :, :3], X[2]])


def test_fit_names_the_entry_of_another_size(X):
    with pytest.raises(ValueError, match=r"X\[1\].*\(3, 5\)"):
        MeanImageSubtractor().fit([X[0], X[1, :, :3], X[2]])


def test_chunk_of_another_size_changes_nothing(X):
    norm = MeanImageSubtractor().fit(X[:3])
    with pytest.raises(ValueError, match="one size"):
        norm.partial_fit([X[3], X[4, :, :1]])
    assert_close(norm.partial_fit(X[3:]).mean_image_, X.mean(0), 1e-12)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"std": 0}, "std must be positive"),
        ({"std": [1, 2]}, "2 values.*3 channels"),
        ({"crop": "yes"}, "crop"),
        ({"mean_image": [1, 2, 3]}, "axes CHW"),
        ({"mean_image": np.full((3, 4, 5), np.nan)}, "finite"),
        ({"mean_image": np.ma.masked_equal(np.ones((3, 4, 5)), 1)}, "masked"),
        ({"model_order": "BGR", "input_order": "RGBA"}, "input_order"),
    ],
)
def test_bad_parameter_is_named(X, mean, params, message):
    with pytest.raises(ValueError, match=message):
        MeanImageSubtractor(**{"mean_image": mean} | params).transform(X)


def test_transform_needs_a_mean(X):
    with pytest.raises(NotFittedError):
        MeanImageSubtractor().transform(X)


def test_unit_floats_against_a_mean_of_bytes_stop(X, mean):
    with pytest.raises(ValueError, match="seems to be in 0..1"):
        MeanImageSubtractor(mean).transform(X / 255)


@pytest.mark.parametrize(("dtype", "bright"), [(np.uint8, 200), (np.uint16, 30000)])
def test_sparse_images_are_not_out_of_their_own_range(dtype, bright):
    X = np.zeros((256, 1, 16, 16), dtype)
    X.reshape(256, 256)[np.arange(256), np.arange(256)] = bright
    Y = MeanImageSubtractor().fit(X).transform(X[:1])
    assert_close(Y, X[:1] - X.mean(0))


def test_a_given_mean_does_not_pass_for_a_learned_one():
    X = np.arange(24.0).reshape(2, 1, 3, 4)
    norm = MeanImageSubtractor(X[0]).fit(X).set_params(mean_image=None)
    with pytest.raises(ValueError, match="Fit again"):
        norm.transform(X)
    np.testing.assert_array_equal(norm.fit_transform(X), X - X.mean(0))
