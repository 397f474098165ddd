"""A process whose Numba is switched off, or whose cache of kernels is damaged."""

import pytest

from tests import processes

SCRIPT = """
    import numpy as np, imgnorm
    try:
        print(imgnorm.FixedNormalizer(1, 2).transform(np.full((1, 1, 2, 2), 5, "uint8")).max())
    except RuntimeError as error:
        print(error)
"""


def test_a_disabled_jit_is_named():
    assert "NUMBA_DISABLE_JIT is set" in processes.run(SCRIPT, NUMBA_DISABLE_JIT=1)


@pytest.mark.slow
def test_a_zeroed_sector_in_the_kernel_cache_compiles_again(tmp_path):
    processes.run(SCRIPT, NUMBA_CACHE_DIR=tmp_path)
    (path,) = tmp_path.rglob("*.nbc")
    damaged = bytearray(path.read_bytes())
    damaged[512:1024] = bytes(512)
    path.write_bytes(damaged)
    assert processes.run(SCRIPT, NUMBA_CACHE_DIR=tmp_path) == "2.0"
    assert path.read_bytes()[512:1024] != bytes(512)
