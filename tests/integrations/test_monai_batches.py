"""A batch that MONAI has collated, whose metadata follows every index that is applied to it."""

import monai
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from imgnorm import GroupedNormalizer, MinMaxNormalizer, Padded, PerImageNormalizer
from tests.sources.cases import LEARNERS, assert_learned, expected_result, unlike_images

pytestmark = pytest.mark.parametrize("backend", ["auto", "torch"])


def collated(array):
    return monai.data.list_data_collate([monai.data.MetaTensor(image) for image in array])


@pytest.fixture
def X(rng):
    return unlike_images(rng).astype(np.float32)


@pytest.mark.parametrize("name", LEARNERS)
def test_fit_with_a_collated_mask(X, name, backend):
    norm = LEARNERS[name](backend=backend).fit(collated(X), mask=collated(X > 40))
    assert_learned(norm, name, X, valid=X > 40, rtol=1e-5)


def test_a_padded_batch(X, backend):
    padded = Padded(collated(X), torch.tensor([[6, 7]] * len(X)))
    norm = LEARNERS["percentiles"](backend=backend).fit(padded)
    assert_learned(norm, "percentiles", X[:, :, :6, :7])


def test_groups(X, backend):
    groups = np.arange(len(X)) % 2
    norm = GroupedNormalizer(MinMaxNormalizer(percentiles=(5, 95), backend=backend))
    Y = norm.fit_transform(collated(X), groups=groups)
    assert isinstance(Y, monai.data.MetaTensor)
    assert_allclose(Y.numpy()[::2], expected_result("percentiles", X[::2]), atol=1e-5)


def test_each_images_own_percentiles(X, backend):
    norm = PerImageNormalizer(
        method="minmax", percentiles=(5, 95), per_channel=True, backend=backend
    )
    valid = X > 40
    low, high = np.nanpercentile(np.where(valid, X, np.nan), (5, 95), (2, 3), keepdims=True)
    Y = norm.transform(collated(X), mask=collated(valid))
    assert isinstance(Y, monai.data.MetaTensor)
    assert_allclose(Y.numpy(), (X - low) / (high - low), atol=1e-5)
