"""``Flatten`` and ``Unflatten`` on rows with gaps, and the names that they give features."""

import numpy as np
from sklearn.pipeline import make_pipeline

import imgnorm
from imgnorm import (
    ZNormalizer,
)
from tests.oracle import assert_close


def test_flatten_takes_plain_rows_with_gaps():
    rows = imgnorm.Flatten().fit_transform([[None, 1.0], range(2, 4)])
    assert_close(rows, [[np.nan, 1], [2, 3]])


def test_a_pipeline_names_its_features():
    steps = imgnorm.Unflatten((2, 1, 2)), ZNormalizer(), imgnorm.Flatten()
    names = make_pipeline(*steps).fit(np.eye(4)).get_feature_names_out()
    assert names.tolist() == ["pixel_0_0_0", "pixel_0_0_1", "pixel_1_0_0", "pixel_1_0_1"]
