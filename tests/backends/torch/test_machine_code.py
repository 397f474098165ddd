"""What the kernels compile to for sm_80 and sm_90, as far as it decides their speed."""

import json

import pytest

from tests import every_backend, processes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not every_backend.HAS_TRITON, reason="needs Linux and torch 2.11 or later"),
]


@pytest.fixture(scope="module")
def binaries():
    script = "from tests.backends.torch.compile_kernels import main; main()"
    return list(map(json.loads, processes.run(script, TRITON_INTERPRET=None).splitlines()))


def both_targets(binaries, form, kernel):
    found = [b for b in binaries if (b["form"], b["kernel"]) == (form, kernel)]
    assert [binary["sm"] for binary in found] == [80, 90]
    return found


def test_no_kernel_spills_registers(binaries):
    assert len(binaries) > 40
    assert [binary for binary in binaries if binary["spills"]] == []


@pytest.mark.parametrize("form", ["NCHW", "NCHW to bfloat16", "channels_last", "BGR", "mirror"])
def test_aligned_transforms_store_128_bits_and_have_no_barrier(binaries, form):
    for binary in both_targets(binaries, form, "apply_kernel"):
        assert binary["stores"] and all(".128" in store for store in binary["stores"])
        assert binary["barriers"] == 0
        assert sum(n for load, n in binary["loads"].items() if ".U8" in load) <= 1  # a mirror flag


@pytest.mark.parametrize("form", ["fit bytes", "fit bytes, channels_last", "fit bytes, 299"])
def test_the_byte_fit_loads_128_bits_and_loops_without_float64(binaries, form):
    for binary in both_targets(binaries, form, "byte_moments_kernel"):
        assert any(".128" in load for load in binary["loads"])
        assert binary["in loops"] > 0 == binary["float64 in loops"]
