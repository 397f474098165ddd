"""Streaming stores give the bits of plain ones, and write nothing beside the result."""

import numpy as np
import pytest

from imgnorm import FixedNormalizer, JitterNormalizer
from imgnorm._backends.cpu import apply
from tests.oracle import assert_close, from_nchw


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize(
    ("n_channels", "layout", "dtype"),
    [(3, "NCHW", "float32"), (3, "NHWC", "float32"), (13, "NHWC", "float16"), (1, "NCHW", "f8")],
)
def test_every_alignment_and_row_length(rng, monkeypatch, n_channels, layout, dtype, mirror):
    def run(X, threshold, offset):
        monkeypatch.setattr(apply, "SMALLEST_STREAMED", threshold)
        memory = np.full(X.size + 128, 7, dtype)
        out = memory[offset : offset + X.size].reshape(from_nchw(X, layout).shape)
        norm = JitterNormalizer(FixedNormalizer(100, 64, output_layout=layout), mirror=mirror)
        norm.transform(X, out=out)
        assert (memory[:offset] == 7).all() and (memory[offset + X.size :] == 7).all()
        return out

    variants, kernel = [], apply.apply_kernel
    monkeypatch.setattr(apply, "apply_kernel", lambda v, r: variants.append(v) or kernel(v, r))
    for offset, width in enumerate([64, 65, 255, 256, 299, 1031] * 3):
        X = rng.integers(0, 256, (2, n_channels, 3, width), dtype=np.uint8)
        streamed = run(X, 0, offset)
        assert variants[-1].streams
        assert_close(streamed, from_nchw((X[..., ::-1] if mirror else X) / 64 - 100 / 64, layout))
        assert streamed.tobytes() == run(X, np.inf, offset).tobytes()


def test_an_out_with_gaps_keeps_them(rng, monkeypatch):
    monkeypatch.setattr(apply, "SMALLEST_STREAMED", 0)
    X = rng.integers(0, 256, (2, 3, 5, 300), dtype=np.uint8)
    for whole, index in [((2, 3, 5, 310), np.s_[..., 3:303]), ((2, 3, 5, 600), np.s_[..., ::2])]:
        memory, expected = np.full(whole, 7, np.float32), np.full(whole, 7.0)
        FixedNormalizer(100, 50).transform(X, out=memory[index])
        expected[index] = (X - 100.0) / 50
        assert_close(memory, expected)
