"""What all the maps that are not affine must do alike. tests/test_combinations.py has the rest."""

import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from imgnorm import GroupedNormalizer, QuantileNormalizer, WhiteningNormalizer
from tests.oracle import assert_close
from tests.recipes import RECIPES
from tests.sources.cases import unlike_images

LEARNERS = ["z_log1p", "robust_stretches", "quantiles", "matched", "matched_nyul", "whitened"]
MAPS = [*LEARNERS, "per_image_asinh"]
INVERTIBLE = ["z_log1p", "robust_stretches", "quantiles", "whitened"]
X = unlike_images(np.random.default_rng(0)) + np.uint8(1)
TOLERANCE = 2e-5


def expected(name, x=X, seen=X):
    return RECIPES[name].formula(x.astype(np.float64), seen.astype(np.float64), 255)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float32"])
@pytest.mark.parametrize("name", MAPS)
def test_bgr_frames_with_their_channels_last(backend, name, dtype):
    frames = backend.put(np.ascontiguousarray(X[:, ::-1].transpose(0, 2, 3, 1), dtype))
    norm = RECIPES[name].make(layout="NHWC", input_order="BGR", **backend.params)
    Y = norm.fit_transform(frames)
    assert_close(backend.get(Y).transpose(0, 3, 1, 2), expected(name), TOLERANCE)
    if name in INVERTIBLE and dtype != "float32":
        back = norm.inverse_transform(Y, dtype=dtype)
        np.testing.assert_array_equal(backend.get(back), backend.get(frames))


@pytest.mark.parametrize("name", MAPS)
def test_floats_are_reordered_in_place(backend, name):
    given = backend.put(X[:, ::-1].astype(np.float32))
    norm = RECIPES[name].make(copy=False, input_order="BGR", **backend.params)
    assert norm.fit_transform(given) is given
    assert_close(backend.get(given), expected(name), TOLERANCE)


@pytest.mark.parametrize(("name", "factor"), [("quantiles", 255), ("matched", 1)])
def test_bytes_are_reordered_in_place(name, factor):
    given = X[:, ::-1].copy()
    norm = RECIPES[name].make(copy=False, input_order="BGR", dtype="uint8")
    assert norm.fit_transform(given) is given
    np.testing.assert_allclose(given, factor * expected(name), rtol=0, atol=0.501)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("name", MAPS)
def test_a_strided_out_is_filled(name, dtype):
    canvas = np.zeros((7, 3, 10, 24))
    out = canvas[..., ::-2]
    assert RECIPES[name].make().fit(X).transform(X.astype(dtype), out=out) is out
    assert_close(out, expected(name), TOLERANCE)
    assert not canvas[..., ::2].any()


@pytest.mark.parametrize("name", INVERTIBLE)
def test_groups_fill_an_out_of_doubles_at_full_precision(name):
    groups = list("abbaabb")
    norm = GroupedNormalizer(RECIPES[name].make()).fit(X, groups=groups)
    out = np.empty(X.shape)
    norm.transform(X, groups=groups, out=out)
    own = X[np.array(groups) == "b"]
    assert_close(out[np.array(groups) == "b"], expected(name, own, own), 1e-10)


@pytest.mark.parametrize("name", MAPS)
def test_a_grey_file_beside_colour_ones_counts_as_rgb(name, tmp_path):
    images = X.copy()
    images[[0, 4]] = images[[0, 4], :1]
    for number, image in enumerate(images):
        pixels = image[0] if number in (0, 4) else image.transpose(1, 2, 0)
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    results = RECIPES[name].make().fit(tmp_path).transform(tmp_path)
    for result, right in zip(results, expected(name, images, images), strict=True):
        assert_close(np.broadcast_to(result, right.shape), right, TOLERANCE)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("name", MAPS)
def test_empty_batches_change_nothing(backend, name, dtype):
    images = X.astype(dtype)
    norm = RECIPES[name].make(**backend.params)
    if RECIPES[name].learns:
        norm.partial_fit(backend.put(images[:0]))
    for batch in (images, images[:0], images[:, :, :0]):
        norm.partial_fit(backend.put(batch))
    for empty in (images[:0], images[:, :, :0]):
        assert norm.transform(backend.put(empty)).shape == empty.shape
    assert_close(backend.get(norm.transform(backend.put(images))), expected(name), TOLERANCE)


@pytest.mark.parametrize("name", LEARNERS)
def test_images_without_weight_or_without_a_valid_pixel_change_nothing(backend, name):
    images = X.astype(np.float32)
    norm = RECIPES[name].make(**backend.params)
    norm.partial_fit(backend.put(images[:2] + 9), sample_weight=[0, 0])
    norm.partial_fit(backend.put(images[:1] * np.nan))
    norm.partial_fit(backend.put(images))
    images[3] = np.nan
    Y = backend.get(norm.transform(backend.put(images)))
    assert np.isnan(Y[3]).all()
    assert_close(Y[:3], expected(name)[:3], TOLERANCE)


@pytest.mark.parametrize("name", LEARNERS)
def test_a_channel_without_a_valid_pixel_is_refused(name):
    images = X.astype(np.float32)
    images[:, 1] = np.nan
    with pytest.raises(ValueError, match="no valid pixel|too few"):
        RECIPES[name].make().fit(images).transform(images)


@pytest.mark.parametrize("name", [name for name in MAPS if name != "matched"])
def test_gradients_are_those_of_the_formula(rng, name):
    x = X[:2, :, :4, :5] + rng.uniform(0.1, 0.9, (2, 3, 4, 5))
    direction = rng.normal(size=x.shape)
    weights = rng.normal(size=x.shape)
    tensor = torch.tensor(x, requires_grad=True)
    Y = RECIPES[name].make().fit(X).transform(tensor)
    (Y * torch.from_numpy(weights)).sum().backward()
    change = expected(name, x + 1e-6 * direction) - expected(name, x - 1e-6 * direction)
    slope = (change * weights).sum() / 2e-6
    assert (tensor.grad.numpy() * direction).sum() == pytest.approx(slope, rel=1e-5)


@pytest.mark.parametrize("name", MAPS)
def test_a_missing_pixel_spoils_no_gradient(name):
    tensor = torch.tensor(X[:2], dtype=torch.float32)
    tensor[1, 1, 1, 1] = torch.nan
    tensor.requires_grad_()
    RECIPES[name].make(fill_value=0).fit(X).transform(tensor).square().sum().backward()
    assert tensor.grad.isfinite().all()
    assert tensor.grad[1, 1, 1, 1] == 0


@pytest.mark.parametrize("name", INVERTIBLE)
def test_bytes_are_shown_again_and_there_are_no_two_constants(name):
    norm = RECIPES[name].make().fit(X)
    np.testing.assert_array_equal(norm.to_display(norm.transform(X)), X.transpose(0, 2, 3, 1))
    with pytest.raises(ValueError, match="which a mean and a std cannot do"):
        norm.mean_std(None)


@pytest.mark.parametrize("name", INVERTIBLE)
def test_floats_in_another_range_than_the_fitted_bytes_are_stopped(name):
    with pytest.raises(ValueError, match=r"0\.\.1"):
        RECIPES[name].make().fit(X).transform(X / 255)


def peak_of_fit(norm, n_batches, shape):
    rng = np.random.default_rng(0)
    batches = (rng.random(shape, np.float32) + 1 for _ in range(n_batches))
    tracemalloc.start()
    try:
        norm.fit(batches)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_memory_does_not_grow_from_1000_to_10000_images(name):
    shape = (100, 3, 32, 32)
    norm = RECIPES[name].make(n_threads=1)
    peak_of_fit(norm, 2, shape)  # so that compiling is not counted
    assert peak_of_fit(norm, 100, shape) < 1.1 * peak_of_fit(norm, 10, shape) + 1e6


@pytest.mark.slow
def test_memory_does_not_grow_with_images_of_200_bands():
    shape = (1, 200, 24, 24)
    norm = WhiteningNormalizer(on_mismatch="ignore")
    peak_of_fit(norm, 2, shape)
    assert peak_of_fit(norm, 100, shape) < 1.1 * peak_of_fit(norm, 10, shape) + 1e6


def test_a_lazy_result_of_float_groups_with_different_ranges():
    import dask.array

    images = X / np.reshape([255, 1, 1, 255, 255, 1, 1], (7, 1, 1, 1))
    groups = np.array(list("abbaabb"))
    norm = GroupedNormalizer(QuantileNormalizer(n_quantiles=17)).fit(images, groups=groups)
    Y = norm.transform(dask.array.from_array(images, (4, 1, 5, 12)), groups=groups).compute()
    own = images[groups == "b"]
    assert_close(Y[groups == "b"], expected("quantiles", own, own))
