"""Two maps of one file have different addresses, but the same pixels."""

import numpy as np
import pytest

from imgnorm import ZNormalizer


def test_a_second_map_of_the_same_file_is_refused_as_out(X, put):
    mapped = put("map", X.astype(np.float32))
    out = np.memmap(mapped.filename, np.float32, "r+", shape=(7, 10, 12, 3))
    with pytest.raises(ValueError, match="out overlaps X"):
        ZNormalizer(output_layout="NHWC").fit(X).transform(mapped, out=out)
