"""A Padded given to transform and to the inverse."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from imgnorm import ImageNetNormalizer, MeanImageSubtractor, Padded, pad_images, valid_mask
from tests.oracle import assert_close, imagenet


@pytest.fixture
def X(rng):
    return rng.integers(0, 256, (2, 3, 4, 5), "uint8")


def test_no_image_is_lost_where_the_layout_has_no_n(backend, X):
    images = [backend.put(image.transpose(1, 2, 0).copy()) for image in X]
    norm = ImageNetNormalizer(layout="HWC", output_layout="CHW", **backend.params)
    Y = backend.get(norm.transform(pad_images(images, 7, 8, layout="HWC")).images)
    assert_close(Y, np.pad(imagenet(X), [(0, 0), (0, 0), (0, 4), (0, 3)], constant_values=7))


def test_padding_saturates_in_an_integer_inverse(backend, X):
    norm = ImageNetNormalizer(**backend.params)
    padded = pad_images(list(backend.put(X)), -1, 8, normalizer=norm)
    restored = backend.get(norm.inverse_transform(padded, dtype="uint8").images)
    assert_array_equal(restored, np.pad(X, [(0, 0), (0, 0), (0, 4), (0, 3)]))


def test_a_mean_image_meets_the_images_and_not_their_padding(X):
    Y = MeanImageSubtractor().fit_transform(pad_images(X, snap_size_to=8)).images
    assert_close(Y[..., :4, :5], X - X.mean(0))


def test_channels_last_is_kept(X):
    batch = torch.from_numpy(X).contiguous(memory_format=torch.channels_last)
    Y = ImageNetNormalizer().transform(Padded(batch, [(4, 5), (4, 5)])).images
    assert_close(Y.numpy(), imagenet(X))
    assert Y.is_contiguous(memory_format=torch.channels_last)


def test_the_mask_of_no_images():
    assert valid_mask([], (2, 3)).shape == (0, 2, 3)
