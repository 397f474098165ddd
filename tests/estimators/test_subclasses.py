"""A user's own subclass of a normaliser."""

import numpy as np
import scipy.sparse

from imgnorm import (
    ZNormalizer,
)
from tests.oracle import assert_close, standardised


def test_a_subclass_may_compute_a_parameter_and_hold_anything():
    class WithoutBackground(ZNormalizer):
        def __init__(self, background=0):
            self.background, self.graph = background, scipy.sparse.eye(3)

        nodata = property(lambda self: self.background)

    X = np.arange(4.0).reshape(1, 1, 2, 2)
    for background in (0, 3):
        norm = WithoutBackground(background).fit(X)
        for _ in range(2):
            assert_close(norm.transform(X), standardised(np.where(background == X, np.nan, X)))
