"""Triton's real compiler and launcher, over a driver that runs nothing. For a fresh process."""

import ctypes
import os
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from imgnorm import ImageNetNormalizer
from imgnorm._backends.torch import fused


def install(folder):
    path = Path(folder, "libcuda.so.1")
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, source])
    library = ctypes.CDLL(path)
    os.environ.update(TRITON_LIBCUDA_PATH=folder, TRITON_CACHE_DIR=folder)
    driver = CudaDriver()
    driver.get_current_device, driver.get_device_capability = lambda: 0, lambda _: (9, 0)
    driver.get_current_stream = lambda _: 0
    triton.runtime.driver.set_active(driver)
    fused.DEVICE_TYPES = ("cpu",)
    return library, driver


def check_kept_launches(folder):
    library, driver = install(folder)
    last, error = (
        (ctypes.c_uint64 * 8).in_dll(library, "last"),
        ctypes.c_int.in_dll(library, "status"),
    )
    norm, flat = ImageNetNormalizer(backend="torch"), torch.zeros(2**16, dtype=torch.uint8)

    def transform(start):
        x = flat[start : start + 2 * 3 * 64 * 64].view(2, 3, 64, 64)
        y = norm.transform(x)
        function, stream, programs, threads, source, target, terms, image_stride = last
        assert (programs, threads, image_stride) == (12, 128, 3 * 64 * 64)
        assert (source, target) == (x.data_ptr(), y.data_ptr())
        assert (ctypes.c_float * 3).from_address(terms)[0] == pytest.approx(0.485 * 255)
        return function, stream

    def fails_once():
        error.value = 2
        with pytest.raises(RuntimeError, match="out of memory"):
            transform(0)
        error.value = 0

    fails_once()  # while the compilers are being tried
    (aligned, _), (unaligned, _) = transform(0), transform(1)
    assert aligned != unaligned
    with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError("looked up")):
        fails_once()
        assert [transform(32), transform(35)] == [(aligned, 0), (unaligned, 0)]
        driver.get_current_stream = lambda _: 77
        assert transform(0) == (aligned, 77)
