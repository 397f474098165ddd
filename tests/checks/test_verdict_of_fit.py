"""``fit`` judges its totals, so its verdict does not depend on how the images arrive."""

import pickle

import dask.array
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

from imgnorm import GroupedNormalizer, MinMaxNormalizer, RobustNormalizer, ZNormalizer
from tests.oracle import assert_close, standardised
from tests.photographs import night_frame, photograph, photographs, resized

IMAGES = {
    "bright": lambda rng: photograph(rng, 16).astype(np.float32),
    "bytes over 255": lambda rng: photograph(rng, 16).astype(np.float32) / 255,
    "night": lambda rng: night_frame(rng, 16),
    "dusk": lambda rng: photograph(rng, 16) * np.float32(0.02),
    "centred": lambda rng: photograph(rng, 16) / np.float32(127.5) - 1,
    "black": lambda rng: np.zeros((3, 16, 16), np.float32),
    "marked": lambda rng: np.where(np.tri(16), np.float32(-9999), photograph(rng, 16)),
}


def every_form(X, rng):
    """Return calls that fit the same images, held and ordered in different ways."""
    shuffled = rng.permutation(X)
    return [
        lambda norm: norm.fit(X),
        lambda norm: norm.fit(shuffled),
        lambda norm: norm.fit(list(shuffled)),
        lambda norm: norm.fit(iter(np.array_split(X, 3))),
        lambda norm: norm.fit(X, sample_weight=np.ones(len(X))),
        lambda norm: norm.fit(dask.array.from_array(shuffled, (len(X) // 3 + 1, 3, 8, -1))),
    ]


def passes(fit, norm):
    try:
        fit(norm)
    except ValueError as error:
        assert str(error).endswith("on_mismatch='ignore'.")
        return False
    return True


@settings(max_examples=60)
@given(
    counts=st.dictionaries(st.sampled_from(list(IMAGES)), st.integers(1, 12), min_size=1),
    max_value=st.sampled_from([None, "auto", 255]),
    seed=st.integers(0, 100),
)
def test_the_verdict_is_the_same_in_any_form_and_order(counts, max_value, seed):
    rng = np.random.default_rng(seed)
    X = np.stack([IMAGES[name](rng) for name, count in counts.items() for _ in range(count)])
    verdicts = {passes(fit, ZNormalizer(max_value=max_value)) for fit in every_form(X, rng)}
    assert len(verdicts) == 1


def test_one_night_frame_passes_in_every_form(rng):
    X = photographs(rng, 12, 16).astype(np.float32)
    X[5] = night_frame(rng, 16)
    for fit in every_form(X, rng):
        assert_close(fit(ZNormalizer()).mean_, X.mean((0, 2, 3), np.float64))
    norm = ZNormalizer()
    for image in X:
        norm.partial_fit(image[None])
    assert_close(norm.mean_, X.mean((0, 2, 3), np.float64))
    merged = ZNormalizer().fit(np.delete(X, 5, 0)).merge(ZNormalizer().fit(X[5:6]))
    assert_close(merged.mean_, X.mean((0, 2, 3), np.float64))


@pytest.mark.parametrize("n_bright", [1, 80])
@pytest.mark.parametrize("prepare", [np.float32, resized])
def test_two_ranges_in_one_array_stop_in_every_form(rng, n_bright, prepare):
    X = prepare(photographs(rng, 161, 20))
    X[n_bright:] /= 255
    for fit in every_form(X, rng):
        with pytest.raises(ValueError, match="units differ"):
            fit(ZNormalizer())


@pytest.mark.parametrize(("mean", "std"), [(127.5, 127.5), (115, 58)])
def test_centred_images_beside_0_to_255_stop_in_every_form(rng, mean, std):
    X = photographs(rng, 32, 20).astype(np.float32)
    X[16:] = (X[16:] - mean) / std
    in_two_calls = [lambda norm: norm.partial_fit(X[:16]).partial_fit(X[16:])]
    for fit in every_form(X, rng) + in_two_calls:
        with pytest.raises(ValueError, match="units differ"):
            fit(ZNormalizer())


def test_empty_frames_of_measurements_pass_without_their_background(rng):
    X = rng.normal(0, 1, (32, 1, 16, 16))
    X[16:] += rng.exponential(300, (16, 1, 16, 16))
    assert_close(ZNormalizer().fit(X).mean_, [X.mean()])


def test_auto_is_not_offered_for_bytes_beside_floats_in_minus_1_to_1(rng):
    X = photographs(rng, 8, 20)
    with pytest.raises(ValueError, match=r"Convert them to one range\. If"):
        ZNormalizer().fit([X, X / 127.5 - 1])


def test_one_image_of_bytes_over_255_stops_although_it_spans_the_range(rng):
    X = rng.integers(0, 256, (20, 3, 16, 16)).astype(np.float32)
    X[:, :, 0, :2] = 0, 255
    X[7] /= 255
    later = [
        lambda norm: norm.fit(X[:7]).partial_fit(X[7:8]),
        lambda norm: GroupedNormalizer(norm).fit(X, groups=np.arange(20) % 2),
    ]
    for fit in every_form(X, rng) + later:
        with pytest.raises(ValueError, match="units differ"):
            fit(ZNormalizer())
    weights = np.arange(20) != 7
    norm = ZNormalizer().fit(X, sample_weight=weights)
    assert_close(norm.mean_, X[weights].mean((0, 2, 3), np.float64))


def test_depth_in_millimetres_and_in_metres_stops_and_is_to_be_converted(rng):
    metres = rng.uniform(0.4, 3.5, (8, 1, 16, 16)).astype(np.float32)
    millimetres = (1000 * metres).astype(np.uint16)
    norm = ZNormalizer().fit(millimetres)
    before = pickle.dumps(norm)
    for call in (
        lambda: ZNormalizer().fit([millimetres, metres]),
        lambda: norm.partial_fit(metres),
        lambda: norm.merge(ZNormalizer().fit(metres)),
        lambda: ZNormalizer().fit(metres).merge(norm),
    ):
        with pytest.raises(ValueError, match=r"Convert them to one range\. If"):
            call()
    assert pickle.dumps(norm) == before
    expected = np.concatenate([millimetres, 1000 * metres]).mean(dtype=np.float64)
    assert_close(norm.partial_fit(1000 * metres).mean_, [expected])


def test_the_variables_of_a_dataset_are_not_pooled(rng):
    dims = ("time", "y", "x")
    temperature = rng.normal(280, 10, (4, 8, 8))
    humidity = rng.normal(0.004, 0.001, (4, 8, 8))
    weather = xr.Dataset({"t": (dims, temperature), "q": (dims, humidity)})
    with pytest.raises(ValueError, match="to_dataarray"):
        ZNormalizer(layout="NHW", key=["t", "q"]).fit(weather)
    norm = ZNormalizer(layout="CNHW").fit(weather[["t", "q"]].to_dataarray())
    assert_close(norm.std_, [temperature.std(), humidity.std()], 1e-12)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_packed_arrays_with_different_scales_stop_until_they_are_decoded(rng, is_lazy):
    kelvin = rng.normal(278, 5, (2, 3, 8, 8))
    packed = []
    for values, scale in zip(kelvin, (0.1, 0.01), strict=True):
        attrs = {"scale_factor": scale, "add_offset": 250.0}
        array = xr.DataArray(((values - 250) / scale).round().astype(np.int16), attrs=attrs)
        packed.append(array.chunk() if is_lazy else array)
    with pytest.raises(ValueError, match="different scales.*decode_cf"):
        ZNormalizer(layout="NHW").fit(packed)
    first, second = (ZNormalizer(layout="NHW").fit(array) for array in packed)
    with pytest.raises(ValueError, match="the earlier X and the later X declare different scales"):
        first.merge(second)
    with pytest.raises(ValueError, match="declares the units"):
        ZNormalizer(layout="NHW").fit(packed[0]).transform(packed[1])
    decoded = [xr.decode_cf(array.to_dataset(name="t"))["t"] for array in packed]
    assert_close(ZNormalizer(layout="NHW").fit(decoded).mean_, [kelvin.mean()], 1e-4)


@pytest.mark.parametrize(
    "norm", [RobustNormalizer(spread="mad"), MinMaxNormalizer(percentiles=(30, 90))]
)
def test_a_spread_that_the_histogram_cannot_resolve_stops(rng, norm):
    X = rng.normal(30000, 10, (10, 1, 300, 300)).astype(np.float32)
    X[:2] = rng.normal(0, 1, (2, 1, 300, 300))
    with pytest.raises(ValueError, match="wrong by over 1%.*mask"):
        norm.fit(X)
    near = X[X > 100].astype(np.float64)
    norm.fit(X, mask=X > 100)
    if isinstance(norm, RobustNormalizer):
        np.testing.assert_allclose(norm.scale_, np.median(abs(near - np.median(near))), 1e-2)
    else:
        np.testing.assert_allclose(
            norm.high_ - norm.low_, np.diff(np.percentile(near, (30, 90))), 1e-2
        )


def test_an_unusual_layout_is_taken_as_meant(rng):
    X = rng.normal(size=(8, 1, 80, 57))
    assert_close(ZNormalizer(layout="NHCW").fit(X).mean_, X.mean((0, 1, 3)))


def test_each_group_is_checked_against_its_own_range(rng):
    X = photographs(rng, 4, 32).astype(np.float32)
    seen = np.concatenate([X[:2] / 255, X[2:]])
    norm = GroupedNormalizer(ZNormalizer()).fit(seen, groups=["unit", "unit", "wide", "wide"])
    with pytest.raises(ValueError, match=r"seems to be in 0\.\.255"):
        norm.transform(X[:3], groups=["unit", "unit", "wide"])
    Y = norm.transform(seen, groups=["unit", "unit", "wide", "wide"])
    assert_close(Y, np.concatenate([standardised(X[:2]), standardised(X[2:])]))
