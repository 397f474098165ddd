"""Types, channel orders, ``out``, ``copy`` and the inverse."""

import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torchvision.transforms import v2

from imgnorm import (
    FixedNormalizer,
    ImageNetNormalizer,
    VGG16MeanSubtractor,
    ZNormalizer,
)
from tests.oracle import VGG16_MEAN, assert_close, from_nchw, imagenet, standardised, to_nchw


@pytest.fixture
def X(rng):
    return rng.integers(0, 256, (2, 3, 37, 41), "uint8")


def test_equals_torchvision(backend, X):
    recipe = v2.Compose(
        [
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    Y = ImageNetNormalizer(**backend.params).transform(backend.put(X))
    assert_close(backend.get(Y), recipe(torch.from_numpy(X)).numpy())


@pytest.mark.parametrize(
    ("name", "top", "mean", "std"),
    [
        ("imagenet", 1, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ("vgg16", 255, [103.939, 116.779, 123.68], 1),
        ("clip", 1, [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]),
        ("inception", 1, 0.5, 0.5),
        ("detectron2", 255, [103.53, 116.28, 123.675], 1),
    ],
)
def test_presets(X, name, top, mean, std):
    rgb = from_nchw(X, "NHWC")
    expected = ((rgb[..., ::-1] if top == 255 else rgb) / 255 * top - mean) / std
    norm = FixedNormalizer.from_preset(name, layout="NHWC", input_order="RGB")
    assert_close(norm.transform(rgb), expected)


def test_an_unknown_preset_lists_the_known():
    with pytest.raises(ValueError, match="'imagenet', 'vgg16'.*got 'resnet'"):
        FixedNormalizer.from_preset("resnet")


def test_from_config(X):
    config = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    assert_close(FixedNormalizer.from_config(config).transform(X), imagenet(X))


@pytest.mark.parametrize("name", ["resnet-50", "resnet18.a1_in1k"])
def test_from_a_real_config(X, reference_data, name):
    norm = FixedNormalizer.from_config(
        reference_data / f"model-configs/{name}.json", dtype="float64"
    )
    assert_close(norm.transform(X), imagenet(X), 1e-13)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("output_layout", ["NCHW", "NHWC"])
def test_an_order_that_is_not_its_own_inverse(backend, X, layout, output_layout):
    mean, std = np.array([10.0, 20, 30]), np.array([2.0, 3, 4])
    norm = FixedNormalizer(
        mean, std, input_order="GBR", layout=layout, output_layout=output_layout, **backend.params
    )
    given = from_nchw(X, layout).copy()
    Y = norm.transform(backend.put(given))
    expected = (X[:, [2, 0, 1]] - mean[:, None, None]) / std[:, None, None]
    assert_close(to_nchw(backend.get(Y), output_layout), expected)
    restored = backend.get(norm.inverse_transform(Y, dtype="uint8"))
    assert_array_equal(restored, given, strict=True)
    assert restored.flags.c_contiguous


def test_a_channel_axis_is_added_and_taken_away(backend, X):
    grey = X[:, 0].copy()
    norm = ZNormalizer(layout="NHW", output_layout="NCHW", **backend.params).fit(grey)
    Y = norm.transform(backend.put(grey))
    assert_close(backend.get(Y), standardised(X[:, :1]))
    assert_array_equal(backend.get(norm.inverse_transform(Y, dtype="uint8")), grey)
    assert norm.transform(backend.put(grey[0])).shape == (1, 37, 41)


def test_video_and_tables(backend, rng):
    video = rng.normal(size=(2, 4, 3, 5, 6)).astype("float32")
    Y = ZNormalizer(layout="NTCHW", **backend.params).fit_transform(backend.put(video))
    assert_close(backend.get(Y).reshape(8, 3, 5, 6), standardised(video.reshape(8, 3, 5, 6)))
    table = video.reshape(-1, 20)
    Y = ZNormalizer(layout="NC", **backend.params).fit_transform(backend.put(table))
    assert_close(backend.get(Y), standardised(table[..., None, None])[..., 0, 0])


def test_no_images(backend, X):
    Y = ImageNetNormalizer(**backend.params).transform(backend.put(X[:0]))
    assert backend.get(Y).shape == (0, 3, 37, 41)


def test_clip_range_is_in_the_models_units(backend, X):
    norm = FixedNormalizer(
        [0.1, 0.2, 0.3], 0.5, max_value=255, clip_range=(0.2, 0.6), **backend.params
    )
    expected = (np.clip(X / 255, 0.2, 0.6) - np.reshape([0.1, 0.2, 0.3], (3, 1, 1))) / 0.5
    assert_close(backend.get(norm.transform(backend.put(X))), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_is_read_exactly(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).reshape(1, 1, 256, 256)
    assert_array_equal(FixedNormalizer(dtype="float32").transform(every), every.float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_floats_are_written_as_torch_rounds_them(rng, dtype):
    every = torch.arange(2**15 - 1).to(torch.int16).view(dtype).double()
    ties = ((every[:-1] + every[1:]) / 2).float().numpy()
    anything = rng.integers(0, 2**32, 100_000, "uint32").view("float32")
    X = torch.from_numpy(
        np.concatenate([ties, -ties, anything, np.float32([65519.9, 65520, np.inf])])
    )
    Y = FixedNormalizer(dtype=dtype, layout="W").transform(X)
    assert Y.dtype == dtype
    assert_array_equal(Y.float(), X.to(dtype).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_tensors(backend, X, dtype):
    x = torch.as_tensor(backend.put(X))
    Y = ImageNetNormalizer(dtype=dtype, **backend.params).transform(x)
    assert Y.dtype == dtype
    assert_close(Y.double().cpu().numpy(), imagenet(X), 4 * torch.finfo(dtype).eps)
    norm = ZNormalizer(**backend.params).fit(x.to(dtype))  # bytes are exact in both
    assert_close(norm.std_, X.std((0, 2, 3)), 1e-12)


def test_arrays_have_no_bfloat16(X):
    with pytest.raises(ValueError, match="NumPy has no bfloat16"):
        ImageNetNormalizer(dtype="bfloat16").transform(X)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_image_output_spans_the_type_and_inverts(backend, X, dtype):
    norm = FixedNormalizer(50, 100, dtype=dtype, **backend.params)
    Y = norm.transform(backend.put(X))
    top = np.iinfo(dtype).max
    assert np.abs(backend.get(Y) - np.clip((X - 50.0) / 100, 0, 1) * top).max() <= 0.51
    assert_array_equal(backend.get(norm.inverse_transform(Y, dtype="uint8")), X.clip(50, 150))


@pytest.mark.parametrize("dtype", ["bool", "int8", "int16", "int32", "int64"])
def test_the_inverse_saturates_every_integer_type(backend, dtype):
    Y = np.array([[[[-1e30, 0.4, 0.6, 1e30]]]])
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    X = backend.get(
        FixedNormalizer(**backend.params).inverse_transform(backend.put(Y), dtype=dtype)
    )
    assert X.dtype == dtype
    assert X.ravel().tolist() == [low, 0, 1, high - 1023 * (dtype == "int64")]


def test_memory_order_is_kept(backend, X):
    channels_last = to_nchw(from_nchw(X, "NHWC").copy(), "NHWC")
    Y = backend.get(ImageNetNormalizer(**backend.params).transform(backend.put(channels_last)))
    assert_close(Y, imagenet(X))
    assert from_nchw(Y, "NHWC").flags.c_contiguous


@pytest.mark.parametrize("index", [np.s_[:, :3, 1:38, 2:43], np.s_[:, 3:, :37, :82:2]])
def test_out_may_be_a_view_and_nothing_around_it_is_touched(backend, X, index):
    canvas = backend.put(np.full((2, 6, 40, 90), 7, "float32"))
    out = canvas[index]
    assert ImageNetNormalizer(**backend.params).transform(backend.put(X), out=out) is out
    expected = np.full(canvas.shape, 7.0)
    expected[index] = imagenet(X)
    assert_close(backend.get(canvas), expected)


@pytest.mark.parametrize(
    "make", [lambda s: np.empty(s, ">f4"), lambda s: np.empty(s)[..., ::-1], torch.empty]
)
@pytest.mark.parametrize("params", [{}, {"backend": "torch"}])
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_out_chooses_the_float_type(X, make, params, wrap):
    out = make(X.shape)
    ImageNetNormalizer(**params).transform(wrap(X), out=out)
    assert_close(np.asarray(out), imagenet(X))


def test_out_may_interleave_with_x(rng):
    both = rng.random((2, 3, 4, 8))
    ImageNetNormalizer().transform(both[..., ::2], out=both[..., 1::2])
    assert_close(both[..., 1::2], imagenet(both[..., ::2], 1))


BAD_OUTS = {
    "shape": (lambda X: np.empty((2, 3, 4, 5)), r"shape \(2, 3, 4, 5\).*\(2, 3, 4, 4\)"),
    "itself": (lambda X: X, "overlaps X.*copy=False"),
    "reversed": (lambda X: X[::-1], "overlaps"),
    "as a tensor": (torch.from_numpy, "overlaps"),
    "integers": (lambda X: np.empty(X.shape, "uint8"), "type uint8"),
    "read-only": (lambda X: np.broadcast_to(0.0, X.shape), "cannot be written"),
    "expanded": (lambda X: torch.zeros(1).expand(X.shape), "cannot be written"),
    "parameter": (lambda X: torch.zeros(X.shape, requires_grad=True), "cannot be written"),
    "device": (lambda X: torch.empty(X.shape, device="meta"), "out is on meta, but X is on cpu"),
    "list": (lambda X: [], "out must be"),
}


@pytest.mark.parametrize(("make", "message"), BAD_OUTS.values(), ids=BAD_OUTS)
def test_a_bad_out_is_refused_before_anything_is_written(rng, make, message):
    X = rng.random((2, 3, 4, 4))
    before = X.copy()
    with pytest.raises((ValueError, TypeError), match=message):
        ImageNetNormalizer().transform(X, out=make(X))
    assert_array_equal(X, before)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_channel_swap_in_place_reads_before_it_writes(backend, X, layout):
    x = backend.put(from_nchw(X, layout).astype("float32", order="C"))
    norm = VGG16MeanSubtractor(input_order="RGB", layout=layout, copy=False, **backend.params)
    assert norm.transform(x) is x
    assert_close(to_nchw(backend.get(x), layout), X[:, ::-1] - VGG16_MEAN, 2e-5)
    assert norm.inverse_transform(x) is x
    assert_close(to_nchw(backend.get(x), layout), X, 2e-5)


@pytest.mark.parametrize(
    ("params", "make"),
    [
        ({}, lambda X: X),
        ({"dtype": "float32"}, lambda X: X / 255),
        ({"output_layout": "NHWC"}, lambda X: X / 255),
        ({}, lambda X: torch.from_numpy(X[:1] / 255).expand(2, -1, -1, -1)),
    ],
)
def test_copy_false_copies_where_it_must(X, params, make):
    x = make(X)
    before = np.array(x.tolist())
    Y = ImageNetNormalizer(copy=False, **params).transform(x)
    assert_array_equal(x, before)
    expected = imagenet(before, 255 if x is X else 1)
    assert_close(to_nchw(np.asarray(Y), params.get("output_layout", "NCHW")), expected)


def test_an_image_listed_twice_is_not_normalised_twice_in_place(X):
    image = X[0] / 255
    for result in ImageNetNormalizer(copy=False).transform([image, image]):
        assert_close(result, imagenet(X[0]))


def test_a_bad_entry_leaves_the_earlier_ones_intact(X):
    images = [X[0] / 255, X[1, :2] / 255]
    with pytest.raises(ValueError, match=r"X\[1\] has 2 channel"):
        ImageNetNormalizer(copy=False).transform(images)
    assert_array_equal(images[0], X[0] / 255)


def test_autograd_learns_of_a_write_in_place():
    x, weight = torch.rand(1, 3, 2, 2), torch.ones(1, requires_grad=True)
    loss = (x * weight).sum()
    ImageNetNormalizer(copy=False).transform(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_no_stale_constants_survive_a_change(X):
    mean = [1.0, 2.0, 3.0]
    fixed, learned = FixedNormalizer(mean), ZNormalizer().fit(X)
    fixed.transform(X), learned.transform(X)
    mean[0], fixed.std = 5.0, 2
    assert_close(fixed.transform(X), (X - np.reshape(mean, (3, 1, 1))) / 2)
    learned.mean_[:], learned.scale_[:] = 4, 8
    assert_close(learned.transform(X), (X - 4.0) / 8)
    assert_close(learned.fit(X[:1]).transform(X[:1]), standardised(X[:1]))


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_a_repeated_form_gets_a_result_of_its_own(rng, wrap):
    norm = ImageNetNormalizer(layout="NHWC", output_layout="NCHW", input_order="BGR")
    images = rng.integers(0, 256, (3, 9, 40, 3), "uint8")
    results = [norm.transform(wrap(image)) for image in images]
    assert_close(np.stack(results), imagenet(to_nchw(images, "NHWC")[:, ::-1]))
    assert_close(np.asarray(norm.transform(wrap(images[0] / 255))), np.asarray(results[0]))
    with pytest.raises(ValueError, match="0..255"):
        norm.transform(wrap(images[0] / 1))


@pytest.mark.parametrize("shape", [(21, 3, 224, 224), (1, 3, 1301, 1301)])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_repeated_form_on_threads_keeps_no_array(rng, shape, layout):
    norm = ImageNetNormalizer(layout=layout, output_layout="NCHW", n_threads=3)
    for _ in range(2):
        X = rng.integers(0, 256, shape, "uint8")
        given = from_nchw(X, layout).copy()
        Y = norm.transform(given)
        assert_close(Y, imagenet(X))
    references = [weakref.ref(given), weakref.ref(Y)]
    del given, Y
    assert [reference() for reference in references] == [None, None]
