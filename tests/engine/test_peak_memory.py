"""What fit and transform allocate, whatever the input's type and strides."""

import tracemalloc

import numpy as np
import pytest

from imgnorm import MinMaxNormalizer, ZNormalizer

LIMIT = 32_000_000
BATCH = (96, 3, 224, 224)

INPUTS = {
    "bytes": lambda make: make(BATCH, "uint8"),
    "halves": lambda make: make(BATCH, "float16"),
    "int64": lambda make: make(BATCH, "int64"),
    "big-endian": lambda make: make(BATCH, ">f4"),
    "cropped": lambda make: make(BATCH, "float32")[..., 5:-5, 5:-5],
    "fortran": lambda make: make(BATCH[::-1], "float32").T,
    "masked": lambda make: np.ma.masked_equal(make(BATCH, "int32"), 3),
    "one huge image": lambda make: make((1, 3, 2500, 2500), "int8"),
    "tiny images": lambda make: make((1_000_000, 3, 2, 2), "uint8"),
    "table": lambda make: make((4_000_000, 3), "float32"),
}


def peak_of(function, *arguments):
    function(*arguments)  # so that compiling is not counted
    tracemalloc.start()
    try:
        result = function(*arguments)
        return tracemalloc.get_traced_memory()[1], result
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("build", INPUTS.values(), ids=INPUTS)
def test_no_copy_of_the_input_is_made(rng, build, monkeypatch):
    monkeypatch.setenv("IMGNORM_REUSE_MEMORY", "0")  # so that tracemalloc sees the result
    X = build(lambda shape, dtype: rng.integers(0, 100, shape, "uint8").astype(dtype))
    norm = ZNormalizer(n_threads=16)
    assert peak_of(norm.fit, X)[0] < LIMIT
    peak, Y = peak_of(norm.transform, X)
    assert Y.nbytes <= peak < Y.nbytes + LIMIT


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_percentiles_need_bounded_memory(rng, dtype):
    X = (rng.random((48, 3, 224, 224), "float32") * 65535).astype(dtype)
    assert peak_of(MinMaxNormalizer(percentiles=(2, 98)).fit, X)[0] < LIMIT
