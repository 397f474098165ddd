import pickle
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from torch.utils.data import DataLoader
from torchvision import tv_tensors

from imgnorm import (
    FixedNormalizer,
    Flatten,
    ImageNetNormalizer,
    ImagePadder,
    JitterNormalizer,
    MeanImageSubtractor,
    Padded,
    PerImageNormalizer,
    ZNormalizer,
    pad_images,
    unpad_images,
    valid_mask,
)
from imgnorm.nn import Normalize, PadCollate, make_imagenet_normalizer
from tests.oracle import assert_close, from_nchw, imagenet, standardised, to_nchw

SIZES = [[2, 7], [0, 0], [5, 3], [4, 4]]


@pytest.fixture
def images(rng):
    return [rng.integers(0, 256, (3, h, w), np.uint8) if h else None for h, w in SIZES]


def each(function, images):
    return [None if image is None else function(image) for image in images]


def stacked(images, pad_value=0, size=(5, 7)):
    """The batch by ``np.pad``, for images whose last axes are H and W."""
    present = next(image for image in images if image is not None)
    slots = []
    for image in images:
        image = present[..., :0, :0] if image is None else image
        widths = [(0, 0)] * (image.ndim - 2) + [(0, n) for n in np.subtract(size, image.shape[-2:])]
        slots.append(np.pad(image, widths, constant_values=pad_value))
    return np.stack(slots)


@pytest.mark.parametrize("n_channels", [1, 2, 3, 4])
def test_images_sit_top_left_and_come_back_with_their_gaps(backend, rng, n_channels):
    images = [rng.integers(0, 256, (n_channels, h, w), np.uint8) if h else None for h, w in SIZES]
    padded = pad_images(each(backend.put, images), 9)
    assert isinstance(padded, Padded)
    np.testing.assert_array_equal(backend.get(padded.images), stacked(images, 9), strict=True)
    assert padded.sizes.tolist() == SIZES
    np.testing.assert_equal(each(backend.get, unpad_images(*padded)), images)


@pytest.mark.parametrize(
    ("dtype", "pad_value"),
    [("int64", -100), ("int64", 2**62 + 1), ("uint8", 255), ("uint16", 65535), ("bool", True)],
)
def test_label_maps_keep_their_type_and_gain_no_channel(backend, images, dtype, pad_value):
    labels = each(lambda image: (image[0] % 3).astype(dtype), images)
    padded = pad_images(each(backend.put, labels), pad_value)
    expected = stacked(labels, pad_value)
    np.testing.assert_array_equal(backend.get(padded.images), expected, strict=True)
    np.testing.assert_equal(each(backend.get, unpad_images(*padded)), labels)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"snap_size_to": 1}, (5, 7)),
        ({"snap_size_to": 5}, (5, 10)),
        ({"size": (6, 7)}, (6, 7)),
        ({"size": (9, 7), "snap_size_to": 4}, (9, 7)),
    ],
)
def test_snapping_rounds_up_only_what_is_not_a_multiple(images, options, size):
    np.testing.assert_array_equal(pad_images(images, **options).images, stacked(images, 0, size))


@pytest.mark.parametrize("layout", ["NHWC", "HWC", "CWNH"])
def test_height_and_width_are_found_in_any_layout(backend, images, layout):
    given = each(lambda image: np.einsum(f"CHW->{layout.replace('N', '')}", image), images)
    padded = pad_images(each(backend.put, given), layout=layout)
    expected = from_nchw(stacked(images), layout if "N" in layout else "N" + layout)
    np.testing.assert_array_equal(backend.get(padded.images), expected)
    assert padded.sizes.tolist() == SIZES
    np.testing.assert_equal(each(backend.get, unpad_images(*padded, layout=layout)), given)


def test_volumes_are_padded_in_height_and_width_alone(images):
    volumes = each(lambda image: np.stack([image, image + 1]), images)
    np.testing.assert_array_equal(pad_images(volumes, layout="NCDHW").images, stacked(volumes))
    with pytest.raises(ValueError, match=r"images\[1\]"):
        pad_images([volumes[0], volumes[2][:, :1]], layout="NCDHW")


def test_paths_keep_their_order_and_grey_joins_colour(tmp_path, images):
    Image.fromarray(images[0].transpose(1, 2, 0)).save(tmp_path / "b.png")
    Image.fromarray(images[2][0]).save(tmp_path / "a.png")
    expected = stacked([images[0], images[2][[0, 0, 0]]])
    padded = pad_images([tmp_path / "b.png", tmp_path / "a.png"])
    np.testing.assert_array_equal(padded.images, expected)
    np.testing.assert_array_equal(pad_images(tmp_path).images, expected[::-1])


def test_valid_mask_is_true_on_real_pixels(backend, images):
    mask = valid_mask(backend.put(np.array(SIZES)), (6, 8))
    expected = stacked(each(lambda image: np.ones(image.shape[1:], bool), images), False, (6, 8))
    np.testing.assert_array_equal(backend.get(mask), expected, strict=True)


@pytest.mark.parametrize(
    ("layout", "output_layout"),
    [("NCHW", None), ("NHWC", None), ("NHWC", "NCHW"), ("NCHW", "NHWC")],
)
def test_padding_after_normalising_is_the_pad_value(backend, images, layout, output_layout):
    given = each(lambda image: np.einsum(f"CHW->{layout[1:]}", image).copy(), images)
    norm = ImageNetNormalizer(layout=layout, output_layout=output_layout, **backend.params)
    batch = backend.get(pad_images(each(backend.put, given), -1, 4, normalizer=norm).images)
    assert batch.dtype == np.float32
    expected = stacked(each(imagenet, images), -1, (8, 8))
    assert_close(to_nchw(batch, output_layout or layout), expected)


def test_grey_images_gain_their_channel_on_the_way_in(backend, images):
    norm = FixedNormalizer(120, 60, layout="NHW", output_layout="NCHW", **backend.params)
    padded = pad_images(each(lambda image: backend.put(image[0]), images), normalizer=norm)
    expected = stacked(each(lambda image: (image[:1] - 120.0) / 60, images))
    assert_close(backend.get(padded.images), expected)


def test_mirror_and_own_statistics_leave_the_padding_out(backend, images):
    given = each(backend.put, images)
    mirror = JitterNormalizer(ImageNetNormalizer(**backend.params), mirror=True)
    for norm, formula in [
        (mirror, lambda image: imagenet(image)[..., ::-1]),
        (PerImageNormalizer(**backend.params), lambda image: standardised(image[None])[0]),
    ]:
        for padded in (pad_images(given, 9, normalizer=norm), norm.transform(pad_images(given, 9))):
            assert_close(backend.get(padded.images), stacked(each(formula, images), 9))
            assert padded.sizes.tolist() == SIZES


def test_normaliser_that_may_work_in_place_leaves_the_images_alone(images):
    floats = each(np.float32, images)
    padded = pad_images(floats, normalizer=FixedNormalizer(120, 60, copy=False))
    assert_close(padded.images, stacked(each(lambda image: (image - 120.0) / 60, images)))
    np.testing.assert_equal(floats, images)


def test_bfloat16_batch_holds_its_pad_value(images):
    norm = ImageNetNormalizer(dtype="bfloat16")
    batch = pad_images(each(torch.from_numpy, images), -1.5, normalizer=norm).images
    assert batch.dtype == torch.bfloat16
    assert_close(batch.float().numpy(), stacked(each(imagenet, images), -1.5), 1e-2)


@pytest.mark.parametrize(("normalizer", "slope"), [(None, 1), (FixedNormalizer(0, 4), 0.25)])
def test_gradients_reach_the_images_that_want_them(normalizer, slope):
    images = [torch.ones(3, 2, 5, requires_grad=True), torch.ones(3, 4, 3)]
    total = pad_images(images, normalizer=normalizer).images.sum()
    total.backward()
    assert total.item() == 66 * slope
    assert (images[0].grad == slope).all()


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_normalising_into_the_batch_allocates_only_the_batch(rng, kind):
    images = [kind(rng.integers(0, 256, (3, 400 - n, 500 + n), np.uint8)) for n in range(4)]
    norm = ImageNetNormalizer()
    pad_images(images, normalizer=norm)  # compiling allocates too
    tracemalloc.start()
    try:
        batch = pad_images(images, normalizer=norm).images
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert batch.nbytes <= peak < batch.nbytes + images[0].nbytes / 4


@pytest.mark.parametrize("wrap", [lambda p: p, lambda p: [p], lambda p: iter([(p, [1, 2, 3, 4])])])
def test_fit_leaves_the_padding_out(backend, images, wrap):
    pixels = np.hstack([image.reshape(3, -1) for image in images if image is not None])
    norm = ZNormalizer(**backend.params).fit(wrap(pad_images(each(backend.put, images), 255)))
    assert_close(norm.mean_, pixels.mean(1), 1e-12)
    assert_close(norm.std_, pixels.std(1), 1e-12)
    assert norm.n_pixels_seen_.tolist() == [pixels.shape[1]] * 3


def test_padded_batch_inverts_bit_for_bit(backend, images):
    norm = ImageNetNormalizer(**backend.params)
    padded = pad_images(each(backend.put, images), normalizer=norm)
    restored = norm.inverse_transform(padded, dtype="uint8")
    np.testing.assert_array_equal(backend.get(restored.images), stacked(images), strict=True)


def test_augment_mirrors_each_image_within_its_own_width(images):
    norm = JitterNormalizer(ImageNetNormalizer(), mirror="random", random_state=0)
    images = images * 3
    padded, drawn = norm.augment(pad_images(images), return_params=True)
    assert 0 < drawn["mirror"].sum() < 12
    expected = [
        image[..., ::-1] if mirror and image is not None else image
        for image, mirror in zip(each(imagenet, images), drawn["mirror"], strict=True)
    ]
    assert_close(padded.images, stacked(expected))


@pytest.mark.parametrize("normalizer", [None, FixedNormalizer()], ids=["plain", "normalised"])
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (torch.zeros(2, 2), "rank|axes"),
        (torch.zeros(1, 3, 2, 2), "axes"),
        (torch.zeros(1, 2, 2), "channel count"),
        (torch.zeros(3, 2, 2, dtype=torch.float64), "type"),
        (torch.zeros(3, 2, 2, device="meta"), "device"),
        (np.zeros((3, 2, 2), np.float32), "device"),
    ],
    ids=["label map", "batch", "grey", "float64", "meta", "array"],
)
def test_entry_that_differs_from_the_rest_is_named(odd, message, normalizer):
    with pytest.raises(ValueError, match=message) as error:
        pad_images([torch.zeros(3, 2, 2), None, odd], normalizer=normalizer)
    assert "images[2]" in str(error.value)


def test_entry_that_does_not_match_the_mean_image_is_named(images):
    norm = MeanImageSubtractor(np.zeros((3, 2, 7)))
    with pytest.raises(ValueError, match=r"images\[2\].*\(5, 3\)"):
        pad_images(images, normalizer=norm)


@pytest.mark.parametrize(
    ("dtype", "pad_value"),
    [
        ("uint8", -1),
        ("uint8", 256),
        ("int64", 0.5),
        ("int32", np.nan),
        ("bool", 2),
        ("float16", 1e5),
    ],
)
def test_pad_value_is_never_wrapped_or_truncated(backend, dtype, pad_value):
    with pytest.raises(ValueError, match=f"{dtype}.*pad_value={pad_value}"):
        pad_images([backend.put(np.zeros((2, 2), dtype))], pad_value)


def test_pad_value_is_checked_against_the_normalisers_type(images):
    assert np.isnan(pad_images(images, np.nan, normalizer=ImageNetNormalizer()).images[1]).all()
    with pytest.raises(ValueError, match="uint8.*pad_value=-1"):
        pad_images(images, -1, normalizer=FixedNormalizer(max_value=255, dtype="uint8"))


@pytest.mark.parametrize("step", [0, -8, 2.5, True])
def test_snap_size_must_be_a_positive_integer(images, step):
    for call in (
        lambda: pad_images(images, snap_size_to=step),
        lambda: ImagePadder(snap_size_to=step).fit(images),
        lambda: PadCollate(snap_size_to=step),
    ):
        with pytest.raises(ValueError, match="snap_size_to must be a positive integer"):
            call()


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([], {}, "no image"),
        ([None, None], {}, "no image"),
        ([np.zeros((3, 3))], {"size": (2, 9)}, r"images\[0\].*size=\(2, 9\)"),
        ([np.zeros((3, 3))], {"size": 9}, r"size must be \(height, width\)"),
        ([np.ma.masked_equal(np.eye(2), 0)], {}, r"images\[0\] is masked"),
        ([np.zeros(3)], {"layout": "NC"}, "H and W"),
        ([np.zeros((3, 3, 3))], {"layout": "NHWC", "normalizer": FixedNormalizer()}, "layout"),
        ([np.zeros((3, 3, 3))], {"normalizer": np.sqrt}, "normalizer must be"),
        (Padded(np.zeros((1, 2, 2)), np.array([[1, 1]])), {}, "unpad_images"),
    ],
)
def test_what_cannot_be_padded_is_refused(given, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pad_images(given, **options)


@pytest.mark.parametrize("sizes", [[[2, 2]] * 2, [[5, 2]], [[-1, 2]], [[1.5, 2]], [2, 2]], ids=str)
def test_sizes_that_do_not_fit_the_batch_are_refused(sizes):
    with pytest.raises(ValueError, match="sizes must be"):
        unpad_images(np.zeros((1, 3, 4, 4)), sizes)


def test_valid_mask_does_not_cut_a_size_short():
    with pytest.raises(ValueError, match="sizes must be"):
        valid_mask([[5, 2]], (4, 4))


def test_pipeline_gives_new_images_the_features_that_it_was_fitted_with(images):
    pipeline = make_pipeline(ImageNetNormalizer(), ImagePadder(-1, 2), Flatten()).fit(images)
    expected = stacked([imagenet(images[3])], -1, (6, 8))
    assert_close(pipeline.transform(images[3:]), expected.reshape(1, -1))
    with pytest.raises(ValueError, match=r"images\[1\].*size=\(6, 8\)"):
        pipeline.transform([images[0], np.zeros((3, 7, 1), np.uint8)])


def test_padder_grows_with_partial_fit_and_forgets_with_fit(images):
    padder = ImagePadder().partial_fit(images[:1]).partial_fit(images[2:])
    assert padder.size_ == (5, 7)
    np.testing.assert_array_equal(padder.transform(pad_images(images, 9, 8)), stacked(images))
    assert padder.fit(images[3:]).size_ == (4, 4)


def test_padder_needs_fitting_only_without_a_size(images):
    batch = ImagePadder(size=(6, 8)).transform(images)
    np.testing.assert_array_equal(batch, stacked(images, 0, (6, 8)))
    with pytest.raises(NotFittedError):
        ImagePadder().transform(images)


def test_collate_makes_tensors_of_arrays_and_lists_of_targets(images):
    collate = PadCollate(9)
    padded, labels, names = collate(list(zip(images, range(4), "abcd", strict=True)))
    assert (labels, names) == ([0, 1, 2, 3], list("abcd"))
    for batch, sizes in (padded, collate(images)):
        np.testing.assert_array_equal(batch.numpy(), stacked(images, 9), strict=True)
        assert torch.equal(sizes, torch.tensor(SIZES))


def test_collate_refuses_samples_of_mixed_structure(images):
    for samples in ([images[0], (images[2], 1)], [{"image": images[0]}]):
        with pytest.raises(TypeError, match="Samples must"):
            PadCollate()(samples)


@pytest.mark.parametrize("make", [ImageNetNormalizer, make_imagenet_normalizer])
def test_collate_survives_pickling_after_use(images, make):
    collate = PadCollate(-1, 4, normalizer=make())
    collate(images)
    padded = pickle.loads(pickle.dumps(collate))(images)
    assert_close(padded.images.numpy(), stacked(each(imagenet, images), -1, (8, 8)))


@pytest.mark.parametrize(
    ("start_method", "n_workers"), [("fork", 2), pytest.param("spawn", 1, marks=pytest.mark.slow)]
)
def test_collate_runs_in_workers(images, start_method, n_workers):
    if start_method == "fork" and sys.platform != "linux":
        pytest.skip("forking is safe only on Linux")
    loader = DataLoader(
        list(zip(images, range(4), strict=True)) * 2,
        batch_size=4,
        collate_fn=PadCollate(normalizer=ImageNetNormalizer()),
        num_workers=n_workers,
        multiprocessing_context=start_method,
        timeout=120,
    )
    batches = list(loader)
    assert len(batches) == 2
    for padded, labels in batches:
        assert isinstance(padded, Padded)
        assert_close(padded.images.numpy(), stacked(each(imagenet, images)))
        assert (padded.sizes.tolist(), labels) == (SIZES, [0, 1, 2, 3])


@pytest.mark.parametrize("make", [torch.from_numpy, tv_tensors.Mask, Image.fromarray, np.asarray])
def test_collate_pads_label_maps_beside_their_images(images, make):
    images = [image for image in images if image is not None]
    labels = [image[0] % 3 for image in images]
    samples = [{"mask": make(y), "image": x, "n": 1} for x, y in zip(images, labels, strict=True)]
    options = {"snap_size_to": 4, "normalizer": make_imagenet_normalizer()}
    batch = PadCollate(mask_key="mask", **options)(samples)
    pairs = [(sample["image"], sample["mask"]) for sample in samples]
    for padded, masks in (batch["image"], batch["mask"]), PadCollate(mask_key=-1, **options)(pairs):
        assert_close(padded.images.numpy(), stacked(each(imagenet, images), 0, (8, 8)))
        expected = stacked([y[None] for y in labels], 255, (8, 8))[:, 0]
        np.testing.assert_array_equal(masks.images.numpy(), expected, strict=True)
        assert torch.equal(masks.sizes, padded.sizes)
    assert batch["n"] == [1, 1, 1]


@pytest.mark.parametrize(
    ("key", "make"), [("y", tv_tensors.Mask), ("y", torch.Tensor.long), ("mask", torch.clone)]
)
def test_collate_never_normalises_a_label_map(key, make):
    image = torch.arange(6, dtype=torch.uint8).reshape(1, 2, 3)
    collate = PadCollate(key=["image", key], normalizer=Normalize(1, 2))
    batch = collate([{"image": image, key: make(image)}])
    assert_close(batch["image"].images[0].numpy(), (image.numpy() - 1.0) / 2)
    assert batch[key].images.dtype == make(image).dtype
    assert batch[key].images[0].tolist() == image.tolist()


def test_collate_refuses_label_maps_that_it_cannot_pad():
    image, mask = torch.ones(3, 2, 3), torch.ones(2, 3, dtype=torch.bool)
    with pytest.raises(ValueError, match=r"shape \(3, 2\).*\(2, 3\)"):
        PadCollate(mask_key=1)([(image, mask.T.long())])
    with pytest.raises(ValueError, match="cannot hold mask_pad_value=255"):
        PadCollate(mask_key=1)([(image, mask)])
    _, masks = PadCollate(0, 4, mask_key=1, mask_pad_value=False)([(image, mask), (image, None)])
    assert masks.images.shape == (2, 4, 4) and masks.images.sum() == 6


def test_collate_normalises_images_that_only_have_the_type_of_labels():
    image = torch.arange(6).reshape(1, 2, 3)
    for padded in PadCollate(key=[0, 1], normalizer=Normalize(1, 2))([(image, image)]):
        assert_close(padded.images[0].numpy(), (image.numpy() - 1.0) / 2)
