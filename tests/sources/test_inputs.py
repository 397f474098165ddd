"""What X can be, and the warnings about its layout and range."""

from collections import UserDict

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from imgnorm import (
    FixedNormalizer,
    ImageNetNormalizer,
    LayoutWarning,
    MeanImageSubtractor,
    MinMaxNormalizer,
    PerImageNormalizer,
    VGG16MeanSubtractor,
    ZNormalizer,
    pad_images,
)
from tests.oracle import (
    VGG16_MEAN,
    assert_close,
    assert_exact_statistics,
    from_nchw,
    imagenet,
    standardised,
)


@pytest.fixture
def X(rng):
    return rng.integers(0, 256, (7, 3, 6, 5), "uint8")


def as_pil(image):
    return Image.fromarray(image.transpose(1, 2, 0))


def loader(items, **options):
    return DataLoader(list(items), batch_size=3, **options)


class Wrapping:
    """A map-style dataset that never raises IndexError."""

    def __init__(self, X):
        self.X = X

    def __len__(self):
        return len(self.X)

    def __getitem__(self, index):
        return self.X[index % len(self.X)], 0


SOURCES = {
    "nested numbers": lambda X: X.tolist(),
    "images and batches": lambda X: (X[0], None, X[1:]),
    "generator": lambda X: (image for image in X),
    "pairs": lambda X: loader((x, 1) for x in X),
    "triples": lambda X: loader((x, 1, 0.5) for x in X),
    "label maps": lambda X: loader((x, x[0].astype(int)) for x in X),
    "dicts": lambda X: loader({"label": 1, "pixel_values": x} for x in X),
    "mednet": lambda X: loader(({"image": x}, {"name": "a"}) for x in X),
    "detection": lambda X: loader(
        ((x, {"boxes": []}) for x in X), collate_fn=lambda b: tuple(zip(*b, strict=True))
    ),
    "lists of dicts": lambda X: loader(({"image": x, "id": 1} for x in X), collate_fn=list),
    "dict of lists": lambda X: iter([{"images": list(X)}]),
    "dataset": lambda X: TensorDataset(torch.from_numpy(X), torch.arange(7)),
    "endless dataset": Wrapping,
    "named Padded": lambda X: [("name", pad_images(X[:3], 9, 8)), {"x": pad_images(X[3:], 9, 8)}],
    "missing image": lambda X: [(None, 0), (X, 1)],
    "PIL": lambda X: [as_pil(x) for x in X],
    "PIL pairs": lambda X: [(as_pil(x), "cat") for x in X],
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_every_image_is_read_once(X, make):
    norm = ZNormalizer().fit(make(X))
    assert_exact_statistics(norm, X)
    assert norm.n_samples_seen_ == 7


UNCLEAR = {
    "several images": (lambda X: loader(X, collate_fn=list), r"uint8\[3, 6, 5\].*several images"),
    "list of pairs": (lambda X: loader(((x, x[:1]) for x in X), collate_fn=list), "several images"),
    "PIL modes": (lambda X: [[as_pil(X[0]), as_pil(X[1]).convert("CMYK")]], "several images"),
    "nested labels": (lambda X: [[(X[0], X[0].astype(int))]], "labels"),
    "weights too": (lambda X: [X, X.astype(int), X], "labels"),
    "other mapping": (lambda X: UserDict(pixel_values=X), "mapping"),
    "label first": (lambda X: [(1, x) for x in X], "found int"),
    "unknown key": (lambda X: [{"data": X}], r"keys \['data'\]"),
    "two keys": (lambda X: [{"image": X, "pixel_values": X / 255}], "exactly one"),
    "labels": (lambda X: [X, np.arange(7)], "labels"),
    "label maps": (lambda X: [X[:3], X[:3, 0].astype(int)], "labels"),
    "one pair": (lambda X: (X[0], 4), "Labels go in y"),
    "mapping": (lambda X: {"image": X}, "mapping"),
    "none": (lambda X: None, "must be an image"),
    "sparse": (lambda X: torch.from_numpy(X).to_sparse(), "sparse"),
    "three axes": (lambda X: X[0], "layout='NHW'.*layout='CHW'"),
}


@pytest.mark.filterwarnings("ignore:.*(beta|prototype)")
def test_a_tensor_without_strides_is_refused_by_name(X):
    x, norm = torch.from_numpy(X), ZNormalizer().fit(X)
    for given in (x[:, :, 0, 0].to_sparse_csr(), torch.nested.nested_tensor(list(x))):
        with pytest.raises(TypeError, match="sparse or nested"):
            norm.transform(given)


@pytest.mark.parametrize(("make", "message"), UNCLEAR.values(), ids=UNCLEAR)
def test_nothing_is_guessed(X, make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ZNormalizer().fit(make(X))


def test_a_list_gives_a_list(X):
    image, nothing, batch = ImageNetNormalizer().transform(
        (X[0], None, torch.from_numpy(X[1:, :, :2]))
    )
    assert_close(image, imagenet(X[0]))
    assert nothing is None
    assert_close(batch.numpy(), imagenet(X[1:, :, :2]))


@pytest.mark.parametrize("method", ["transform", "fit_transform", "inverse_transform"])
def test_a_stream_is_refused_before_it_is_read(X, method):
    stream = iter(X)
    with pytest.raises(TypeError, match=r"map\(.*to_torch\(\)"):
        getattr(ZNormalizer().fit(X), method)(stream)
    assert len(list(stream)) == 7


def test_pictures_are_rgb_whatever_input_order_says(X):
    picture = as_pil(X[0])
    assert_close(VGG16MeanSubtractor().transform(picture), X[0, ::-1] - VGG16_MEAN, 2e-5)
    Y = ImageNetNormalizer(input_order="BGR", layout="NHWC").transform(picture.convert("RGBA"))
    assert_close(Y, imagenet(X[0]).transpose(1, 2, 0))


@pytest.mark.parametrize("step", [1, -1])
def test_a_grey_picture_among_colour_is_rgb(X, step):
    X[0] = X[0, :1]
    pictures = [Image.fromarray(X[0, 0]), *map(as_pil, X[1:])][::step]
    chunked = ZNormalizer()
    for picture in pictures:
        chunked.partial_fit([picture])
    assert_exact_statistics(ZNormalizer().fit(pictures), X)
    assert_exact_statistics(chunked, X)
    assert_close(np.stack(FixedNormalizer(1, 2).transform(pictures)), (X[::step] - 1.0) / 2)
    assert_close(ImageNetNormalizer().transform(Image.fromarray(X[0, 0])), imagenet(X[0]))


def test_a_wrong_channel_count_names_the_layout_that_fits(X):
    with pytest.raises(ValueError, match="has 6 channel.*expects 3.*layout='NHWC'"):
        ImageNetNormalizer().transform(from_nchw(X, "NHWC"))
    with pytest.raises(ValueError, match="has 5 channel.*expects 3.*layout='NCHW'"):
        ImageNetNormalizer(layout="NHWC").transform(X[0])


def test_reordered_columns_are_refused(rng):
    frame = pd.DataFrame(rng.random((5, 2)), columns=["red", "nir"])
    norm = ZNormalizer().partial_fit(frame).partial_fit(frame)
    assert_allclose(norm.mean_, frame.mean())
    for method in (norm.transform, norm.partial_fit):
        with pytest.raises(ValueError, match="feature names"):
            method(frame[["nir", "red"]])


@pytest.mark.parametrize(
    ("shape", "layout", "message"),
    [
        ((2, 224, 224, 3), "NCHW", "layout='NHWC'"),
        ((2, 3, 32, 32), "NHWC", "layout='NCHW'"),
        ((5, 64), "NCHW", r"Unflatten.*layout='NC'"),
    ],
)
def test_a_suspect_layout_stops(shape, layout, message):
    with pytest.raises(ValueError, match=message):
        ZNormalizer(layout=layout).fit(np.zeros(shape, "uint8"))
    with pytest.warns(LayoutWarning, match=message) as caught:
        ZNormalizer(layout=layout, on_mismatch="warn").fit(np.zeros(shape, "uint8"))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("make", "scale", "message"),
    [
        (lambda X: ImageNetNormalizer(), 1, "max_value=255"),
        (lambda X: ImageNetNormalizer(), 257, "max_value=65535"),
        (lambda X: ImageNetNormalizer(max_value=255), 1 / 255, "max_value=1"),
        (lambda X: VGG16MeanSubtractor(), 1 / 255, "max_value=1"),
        (lambda X: FixedNormalizer(0.5, 0.5), 1, "max_value=255"),
        (lambda X: ZNormalizer().fit(X / 255), 1, "max_value=255"),
        (lambda X: ZNormalizer(max_value="auto").fit(X), 1, "max_value=255"),
        (lambda X: ZNormalizer().fit(X), 1 / 255, "floats in 0..255"),
        (lambda X: MinMaxNormalizer().fit(X / 255), 1, "floats in 0..1"),
    ],
)
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_other_units_stop(X, make, scale, message, wrap):
    with pytest.raises(ValueError, match=message):
        make(X).transform(wrap(X * float(scale)))


def test_bytes_where_16_bits_were_fitted_stop(X):
    with pytest.raises(ValueError, match=r"X\[0\] is uint8.*units that its statistics are in"):
        ZNormalizer().fit(X * np.uint16(257)).transform([X])


def test_other_units_stop_while_fitting(X):
    with pytest.raises(ValueError, match="max_value=255"):
        ZNormalizer(max_value="auto").fit(X.astype("float32"))
    with pytest.raises(ValueError, match="units differ"):
        ZNormalizer().partial_fit(X / 255).partial_fit(X)


def test_dark_flat_and_missing_pixels_are_no_evidence(X, recwarn):
    for image in (X % 2, (X % 2).astype("float32"), np.full(X.shape, 0.5), X * np.nan):
        VGG16MeanSubtractor().transform(image)
        ZNormalizer().fit(X).transform(image)
    ZNormalizer().fit(X % 2).transform(X)
    ImageNetNormalizer(nodata=9999).transform(np.where(X > 99, 9999, X / 255))
    ImageNetNormalizer().transform(np.ma.masked_greater(np.where(X > 99, X, 0.5), 99))
    assert not recwarn


@pytest.mark.parametrize("method", ["transform", "partial_fit"])
def test_max_value_set_after_fitting_in_other_units_stops(X, method):
    norm = ZNormalizer().fit(X).set_params(max_value=255)
    with pytest.raises(ValueError, match="max_value is 255.*learned with None"):
        getattr(norm, method)(X)
    late = ZNormalizer().fit(X / 255).set_params(max_value=255)
    assert_close(late.transform(X), standardised(X))


def test_units_that_change_within_one_fit_stop(X):
    for chunks in ([X, X / 255], [X / 255, X / 255, X / 1], [X / 127.5 - 1, X]):
        with pytest.raises(ValueError, match=rf"X\[{len(chunks) - 1}\] reaches"):
            ZNormalizer().fit(chunks)


def test_a_tensor_with_gradients_is_checked_too(X):
    with pytest.raises(ValueError, match="0..255"):
        ImageNetNormalizer().transform(torch.tensor(X / 1, requires_grad=True))


def test_ct_constants_and_sparse_floats_are_not_taken_for_photographs(rng, recwarn):
    FixedNormalizer(99.4, 39.4).transform(rng.integers(-1000, 3000, (2, 1, 8, 8), "int16"))
    MeanImageSubtractor().fit_transform(rng.gamma(0.1, 4, (500, 1, 8, 8)))
    assert not recwarn


def test_a_suspect_layout_stops_where_no_fit_would():
    with pytest.raises(ValueError, match="layout='NHWC'"):
        PerImageNormalizer().transform(np.zeros((2, 32, 32, 3), "uint8"))


def test_a_sparse_array_that_is_a_dict_is_refused_as_sparse():
    with pytest.raises(TypeError, match="Sparse data"):
        ZNormalizer().fit(scipy.sparse.dok_array(np.eye(3)))
