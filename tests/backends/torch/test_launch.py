"""How the kernels are launched, and what turns them off."""

import errno
import importlib
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

import imgnorm
from imgnorm import ImageNetNormalizer, ZNormalizer
from imgnorm._backends.torch import fused
from tests import every_backend, processes
from tests.oracle import assert_close, from_nchw, imagenet, standardised, to_nchw


@pytest.fixture
def X(rng):
    return rng.integers(0, 256, (4, 3, 6, 8), "uint8")


@pytest.fixture
def kernels(monkeypatch):
    """The launcher's module, under the interpreter, in a process that has yet to try it."""
    every_backend.activate("interpreter", monkeypatch)
    monkeypatch.setattr(fused, "has_kernels", cache(fused.has_kernels.__wrapped__))
    from imgnorm._backends.torch.kernels import launch

    return launch


def fail_with(error, kernel, monkeypatch):
    def run(*_, **__):
        raise error

    monkeypatch.setattr(kernel, "run", run)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float16", "bfloat16", "float32"])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_fit_is_two_launches_and_transform_one(kernels, monkeypatch, X, dtype, memory_format):
    ZNormalizer(backend="torch").fit(torch.from_numpy(X))
    names, kind = [], type(kernels.empty_kernel)
    run = kind.run
    monkeypatch.setattr(kind, "run", lambda f, *a, **k: names.append(f.__name__) or run(f, *a, **k))
    x = torch.from_numpy(X).to(getattr(torch, dtype), memory_format=memory_format)
    y = ZNormalizer(backend="torch", dtype="float32").fit_transform(x)
    measure = "byte_moments_kernel" if dtype == "uint8" else "moments_kernel"
    assert names == [measure, "pool_kernel", "apply_kernel"]
    assert y.is_contiguous(memory_format=memory_format)
    assert_close(y.numpy(), standardised(X))


@pytest.mark.parametrize("backend", every_backend.TRITON_PARAMS, indirect=True)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_warm_transform_makes_at_most_40_of_our_calls(backend, X, layout):
    x = backend.put(from_nchw(X, layout).copy())
    norm, calls = ImageNetNormalizer(layout=layout, **backend.params), []
    norm.transform(x)

    def note(frame, event, _):
        if frame.f_code.co_name == "apply_kernel":  # the interpreter runs it as Python
            sys.setprofile(None)
        elif event == "call":
            calls.append(frame.f_code)

    sys.setprofile(note)
    try:
        y = norm.transform(x)
    finally:
        sys.setprofile(None)
    package = Path(imgnorm.__file__).parent
    ours = [code.co_name for code in calls if package in Path(code.co_filename).parents]
    assert "launch" in ours
    assert len(ours) <= 40, ours
    assert_close(to_nchw(backend.get(y), layout), imagenet(X))


@pytest.mark.skipif(not every_backend.HAS_TRITON, reason="needs Linux and torch 2.11 or later")
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver would be loaded instead")
@pytest.mark.slow
def test_a_kept_launch_follows_addresses_alignment_and_stream_and_outlives_an_error(tmp_path):
    script = """
        import sys
        from tests.backends.torch.stub_cuda import check_kept_launches
        check_kept_launches(sys.argv[1])
    """
    processes.run(script, tmp_path, TRITON_INTERPRET=None)


@pytest.mark.parametrize(
    "error",
    [
        None,
        RuntimeError("Failed to find C compiler. Please specify via CC environment variable"),
        subprocess.CalledProcessError(1, "gcc"),  # as without Python's headers
    ],
    ids=["Triton", "compiler", "headers"],
)
def test_what_is_missing_warns_once_and_falls_back(kernels, monkeypatch, X, error):
    warnings = []
    monkeypatch.setattr(fused, "warn", warnings.append)
    if error is None:
        monkeypatch.setitem(sys.modules, kernels.__name__, None)
    else:
        fail_with(error, kernels.empty_kernel, monkeypatch)
    for _ in range(2):
        y = ZNormalizer(backend="torch").fit_transform(torch.from_numpy(X))
        assert_close(y.numpy(), standardised(X))
    assert ["plain torch operations" in warning for warning in warnings] == [True]


@pytest.mark.parametrize(
    "name", ["launch.empty_kernel", "apply.apply_kernel", "moments.pool_kernel"]
)
def test_any_other_error_is_raised_and_the_next_call_tries_again(kernels, monkeypatch, X, name):
    module, name = name.split(".")
    kernel = getattr(importlib.import_module(f"{kernels.__package__}.{module}"), name)
    norm, x = ZNormalizer(backend="torch"), torch.from_numpy(X)
    with monkeypatch.context() as patch:
        fail_with(RuntimeError("Triton Error [CUDA]: out of memory"), kernel, patch)
        for _ in range(2):
            with pytest.raises(RuntimeError, match="out of memory"):
                norm.fit_transform(x)
    assert_close(norm.fit_transform(x).numpy(), standardised(X))


@pytest.mark.parametrize("exists", [True, False], ids=["read-only", "cannot be made"])
def test_an_unwritable_cache_warns_once_and_falls_back(kernels, monkeypatch, tmp_path, X, exists):
    folder = tmp_path / "cache"
    if exists:
        folder.mkdir()
    make_folder = os.mkdir

    def refuse_in_cache(path, *arguments, **options):
        """Act as a read-only disk does. Permissions would not stop root."""
        if Path(path).is_relative_to(folder):
            raise OSError(errno.EROFS, "Read-only file system", path)
        make_folder(path, *arguments, **options)

    warnings = []
    monkeypatch.setattr(fused, "warn", warnings.append)
    monkeypatch.setattr(os, "mkdir", refuse_in_cache)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))
    # The interpreter uses no cache, so fail as the compiler would.
    fail_with(
        OSError(errno.EROFS, "Read-only file system"), type(kernels.empty_kernel), monkeypatch
    )
    for _ in range(2):
        y = ZNormalizer(backend="torch").fit_transform(torch.from_numpy(X))
        assert_close(y.numpy(), standardised(X))
    (warning,) = warnings
    assert str(folder) in warning
    assert "Set TRITON_CACHE_DIR" in warning
