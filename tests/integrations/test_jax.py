"""JAX's arrays go in through DLPack, and come back as JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from imgnorm import GroupedNormalizer, ZNormalizer, pad_images
from tests.oracle import assert_close, standardised

X = np.random.default_rng(0).integers(0, 256, (4, 3, 8, 9), dtype=np.uint8)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "bfloat16"])
def test_an_array_comes_back_as_its_own_kind_and_is_never_written(dtype):
    given, norm = jnp.asarray(X, dtype), ZNormalizer(copy=False, dtype="float32")
    Y = norm.fit_transform(given)
    assert isinstance(Y, jax.Array)
    assert Y.devices() == given.devices()
    assert_close(np.asarray(Y), standardised(X))
    assert np.array_equal(given, X)
    assert np.array_equal(norm.inverse_transform(Y, dtype="uint8"), X)


def test_lists_masks_groups_and_other_layouts():
    images, mask = list(jnp.asarray(X)), jnp.asarray(X[:, 0] > 99)
    norm = ZNormalizer(output_layout="NHWC").fit(images)
    results = norm.transform(images)
    assert all(isinstance(result, jax.Array) for result in results)
    assert_close(np.stack(results), standardised(X).transpose(0, 2, 3, 1))
    assert_close(norm.fit(jnp.asarray(X), mask=mask).mean_[:1], [X[:, 0][X[:, 0] > 99].mean()])
    Y = GroupedNormalizer(ZNormalizer()).fit_transform(jnp.asarray(X), groups=jnp.arange(4) // 2)
    assert_close(np.asarray(Y[:2]), standardised(X[:2]))
    assert np.array_equal(pad_images(images).images, X)
