"""A run that has started well is stopped by proof alone, and never by a dark frame."""

import os
import pickle

import numpy as np
import pytest
import torch
from scipy import ndimage

from imgnorm import (
    FixedNormalizer,
    ImageNetNormalizer,
    VGG16MeanSubtractor,
    ZNormalizer,
    pad_images,
)
from tests.oracle import VGG16_MEAN, assert_close, imagenet
from tests.photographs import night_frame, photograph, photographs, resized

# Set IMGNORM_TEST_CROPS=100000 for the long version.
N_CROPS = int(os.environ.get("IMGNORM_TEST_CROPS", "1500"))


def augmented_crop(rng):
    """Floats in 0..255, as an augmenting loader could leave any part of a photograph."""
    crop = photograph(rng, int(rng.choice([8, 16, 32, 48]))).astype(np.float32)
    exposure = rng.choice(["ordinary", "dark", "flat", "saturated"], p=[0.3, 0.5, 0.1, 0.1])
    if exposure == "dark":
        crop = crop * np.float32(10 ** rng.uniform(-3, -1))
    elif exposure == "flat":
        crop = np.full_like(crop, rng.choice([0, 1, 255, rng.uniform(0, 255)]))
    elif exposure == "saturated":
        crop = (crop * np.float32(rng.uniform(2, 20))).clip(0, 255)
    if rng.random() < 0.5:
        crop = crop.round()
    if rng.random() < 0.5:
        zoom = rng.uniform(0.6, 1.6)
        crop = ndimage.zoom(crop, (1, zoom, zoom), order=rng.choice([1, 3]))
    if rng.random() < 0.2:
        crop = crop + rng.normal(0, 0.02 * crop.max() + 0.01, crop.shape).astype(np.float32)
    if rng.random() < 0.5:
        crop = crop[..., ::-1]
    return crop


def as_bytes(crop):
    return crop.round().clip(0, 255).astype(np.uint8)


def as_16_bits(crop):
    return (crop * 257).round().clip(0, 65535).astype(np.uint16)


def pipelines(seen):
    """Each way to hold a crop, with the normalisers that are meant for it."""
    return [
        (as_bytes, [ImageNetNormalizer(), VGG16MeanSubtractor(), ZNormalizer().fit(seen)]),
        (as_16_bits, [ImageNetNormalizer(), ZNormalizer().fit(as_16_bits(seen / 1))]),
        (lambda crop: crop / 255, [ImageNetNormalizer(), ZNormalizer().fit(seen / 255)]),
        (
            lambda crop: crop,
            [VGG16MeanSubtractor(), ImageNetNormalizer(max_value=255), ZNormalizer().fit(seen)],
        ),
    ]


def test_no_crop_is_stopped_after_one_ordinary_frame(rng):
    seen = photographs(rng, 8, 64)
    streams = pipelines(seen)
    stopped = []
    for number in range(N_CROPS + 1):
        crop = augmented_crop(rng) if number else seen[0].astype(np.float32)
        for convert, normalizers in streams:
            frame = convert(crop)
            for norm in normalizers:
                try:
                    norm.transform(frame)
                except ValueError as error:
                    stopped.append((number, str(error)))
    assert stopped == []


@pytest.mark.parametrize("make", [VGG16MeanSubtractor, lambda: ImageNetNormalizer(max_value=255)])
def test_a_night_frame_with_a_lamp_passes_as_a_first_call_wherever_the_lamp_is(rng, make):
    for _ in range(40):
        frame = night_frame(rng, 224)
        top, left = rng.integers(219, size=2)
        frame[:, top : top + 5, left : left + 5] = 255
        assert np.isfinite(make().transform(frame)).all()
        assert np.isfinite(make().transform(frame[..., ::-1])).all()


@pytest.mark.parametrize("as_module", [False, True])
def test_a_night_frame_is_suspect_only_at_the_start(rng, as_module):
    norm = VGG16MeanSubtractor()
    call = norm.transform
    if as_module:
        module = norm.to_torch()
        call = lambda x: module(torch.from_numpy(x)).numpy()  # noqa: E731
    night = night_frame(rng, 32)
    with pytest.raises(ValueError, match=r"seems to be in 0\.\.1"):
        call(night)
    call(photograph(rng, 32).astype(np.float32))
    assert_close(call(night), night - VGG16_MEAN, 2e-5)


@pytest.mark.parametrize("warm_up", [torch.zeros, torch.ones, torch.randn])
def test_a_warm_up_settles_nothing(backend, rng, warm_up):
    norm = VGG16MeanSubtractor(**backend.params)
    for _ in range(3):
        norm.transform(backend.put(warm_up(2, 3, 29, 29).numpy()))
    with pytest.raises(ValueError, match=r"seems to be in 0\.\.1"):
        norm.transform(backend.put(resized(photographs(rng, 2, 32) / 255)))


def test_what_a_normaliser_has_seen_is_not_saved_and_a_new_max_value_clears_it(rng):
    night = night_frame(rng, 32)
    norm = ImageNetNormalizer(max_value=255)
    norm.transform(photograph(rng, 32).astype(np.float32))
    assert_close(norm.transform(night), imagenet(night))
    with pytest.raises(ValueError, match=r"seems to be in 0\.\.1"):
        pickle.loads(pickle.dumps(norm)).transform(night)
    with pytest.raises(ValueError, match=r"seems to be in 0\.\.1"):
        norm.set_params(max_value=4095).transform(night)


def test_a_list_may_start_with_a_night_frame(rng):
    frames = [night_frame(rng, 32), photograph(rng, 32).astype(np.float32)]
    assert_close(np.stack(VGG16MeanSubtractor().transform(frames)), frames - VGG16_MEAN, 2e-5)


def as_floats(X):
    return X.astype(np.float32)


# The normaliser, what it is given for a while, and the mistake that follows.
LATE_MISTAKES = {
    "0..255 for 0..1": (ImageNetNormalizer, lambda X: as_floats(X) / 255, as_floats),
    "0..255 resized": (ImageNetNormalizer, lambda X: resized(X / 255), resized),
    "bytes over 255": (VGG16MeanSubtractor, as_floats, lambda X: as_floats(X[:1]) / 255),
    "a resized batch in 0..1": (VGG16MeanSubtractor, resized, lambda X: resized(X / 255)),
    "a new type and range": (VGG16MeanSubtractor, np.copy, lambda X: resized(X[:1] / 255)),
    "a batch of 12 bits": (
        ImageNetNormalizer,
        lambda X: X * np.uint16(257),
        lambda X: X * np.uint16(16),
    ),
    "normalised already": (
        ImageNetNormalizer,
        lambda X: as_floats(X) / 255,
        lambda X: as_floats(imagenet(X)),
    ),
    "a marker": (
        lambda: FixedNormalizer(900, 99),
        as_floats,
        lambda X: np.where(np.tri(32), -9999, as_floats(X)),
    ),
}


@pytest.mark.parametrize(("make", "sound", "mistake"), LATE_MISTAKES.values(), ids=LATE_MISTAKES)
def test_a_proof_stops_a_mistake_after_any_number_of_sound_batches(rng, make, sound, mistake):
    norm = make()
    n_stopped = 0
    for _ in range(40):
        for _ in range(3):
            norm.transform(sound(photographs(rng, 8, 32)))
        try:
            norm.transform(mistake(photographs(rng, 8, 32)))
        except ValueError:
            n_stopped += 1
    assert n_stopped >= 38


@pytest.mark.parametrize(
    ("mean", "std", "level"), [([128] * 3, [128] * 3, 5), ([40], [400], -950), ([-12], [32], -45)]
)
def test_binary_fractions_are_not_taken_for_a_result_of_round_constants(rng, mean, std, level):
    whole = torch.tensor(rng.integers(level - 4, level + 5, (1, len(mean), 32, 32))).float()
    X = torch.nn.functional.interpolate(whole, scale_factor=2, mode="bilinear").numpy()
    assert_close(FixedNormalizer(mean, std).transform(X), (np.float64(X) - mean[0]) / std[0])


def test_a_result_of_round_constants_is_still_known_again(rng):
    norm = FixedNormalizer([128] * 3, [128] * 3)
    result = norm.transform(rng.integers(0, 256, (2, 3, 32, 32), np.uint8))
    with pytest.raises(ValueError, match="normalised already"):
        norm.transform(result)


def test_a_padded_batch_may_start_with_a_night_frame(rng):
    images = [night_frame(rng, 32), photograph(rng, 32).astype(np.float32)]
    padded = pad_images(images, normalizer=ImageNetNormalizer(max_value=255))
    assert_close(padded.images, imagenet(np.stack(images)))
