"""Compiling the kernels: the disk cache, other processors, unusual arrays and Ctrl-C."""

import os
import shutil
import signal
from pathlib import Path

import numba
import numpy as np
import pytest
from llvmlite.binding import ExecutionEngine, ffi
from numba.core import caching

import imgnorm
from imgnorm import ImageNetNormalizer, ZNormalizer
from imgnorm._backends.cpu.compiler import compile_kernel
from tests import processes
from tests.oracle import assert_close, assert_exact_statistics, imagenet

TRANSFORM = """
    import sys
    import numpy as np
    sys.path[:0] = sys.argv[2:]
    import imgnorm
    X = np.arange(200).astype(sys.argv[1]).reshape(1, 1, 2, 100)
    print(imgnorm.FixedNormalizer(1, 2).transform(X).sum(dtype=float))
"""
EXPECTED = str((np.arange(200) - 1).sum() / 2)


@pytest.mark.slow
def test_processes_that_start_cold_together_share_no_cache_file(tmp_path):
    types = ["uint8", "float32", "int16"]
    for _ in ("cold", "cached"):
        started = [processes.start(TRANSFORM, name, NUMBA_CACHE_DIR=tmp_path) for name in types]
        assert [processes.finish(process) for process in started] == [EXPECTED] * 3
        # Three kernels write, and two look at the signed types first.
        assert len(list(tmp_path.rglob("*.nbi"))) == len(list(tmp_path.rglob("*.nbc"))) == 5


@pytest.mark.slow
def test_an_edited_helper_leaves_no_stale_kernel(tmp_path):
    package = tmp_path / "imgnorm"
    shutil.copytree(Path(imgnorm.__file__).parent, package, ignore=shutil.ignore_patterns("*.nb?"))
    assert processes.run(TRANSFORM, "float32", tmp_path) == EXPECTED
    helpers = package / "_backends/cpu/intrinsics.py"
    helpers.write_text(helpers.read_text().replace("name: number\n", "name: -number\n"))
    assert processes.run(TRANSFORM, "float32", tmp_path) == "-" + EXPECTED


def compile_doubling():
    def double(x):
        return 2 * x

    return compile_kernel(double, (), (numba.int64,))


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_truncated_cache_file_is_replaced(cache_folder, pattern):
    compile_doubling()
    (file,) = cache_folder.rglob(pattern)
    file.write_bytes(file.read_bytes()[:40])
    assert compile_doubling()(4) == 8
    assert compile_doubling().stats.cache_hits


@pytest.mark.parametrize(
    ("owner", "method"),
    [(caching._CacheLocator, "ensure_cache_path"), (caching.IndexDataCacheFile, "_open_for_write")],
    ids=["nowhere to write", "full disk"],
)
def test_a_cache_that_cannot_be_written_is_done_without(cache_folder, monkeypatch, owner, method):
    def refuse(*_):
        raise OSError("cannot write")

    monkeypatch.setattr(owner, method, refuse)
    assert compile_doubling()(4) == 8
    assert not list(cache_folder.rglob("*.nb?"))


def test_arrays_that_numba_would_misread(rng):
    X = rng.random((2, 3, 4, 40), "float32")
    swapped = X.astype(">f4")
    unaligned = np.frombuffer(b"?" + X.tobytes(), "float32", offset=1).reshape(X.shape)
    swapped.flags.writeable = False
    for array in (X, swapped, unaligned):  # the native kernel exists by the second
        assert_close(ImageNetNormalizer().transform(array), imagenet(X, 1))
        assert_exact_statistics(ZNormalizer().fit(array), X)


@pytest.mark.skipif(os.uname().machine != "x86_64" if hasattr(os, "uname") else True, reason="x86")
@pytest.mark.slow
def test_float16_on_a_processor_without_f16c(tmp_path):
    script = """
        import numpy as np
        from imgnorm import FixedNormalizer
        X = np.linspace(-3, 3, 200).reshape(1, 1, 2, 100)
        for source in (X, X.astype("float16")):
            Y = FixedNormalizer(0, 0.5, dtype="float16").transform(source)
            print((Y == (source * 2).astype("float16")).all())
    """
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": tmp_path}
    assert processes.run(script, **generic).split() == ["True", "True"]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    ("owner", "method"),
    [(ffi.OutputString, "__init__"), (ExecutionEngine, "_find_module_ptr")],
    ids=["in a constructor", "in a callback, where Python drops exceptions"],
)
def test_ctrl_c_waits_for_the_compiler(cache_folder, monkeypatch, ctrl_c, cached, owner, method):
    if cached:
        compile_doubling()
    original = getattr(owner, method)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, method, lambda *a, **k: (ctrl_c(), original(*a, **k))[1])
        compile_doubling()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    kernel = compile_doubling()
    assert kernel(4) == 8
    assert kernel.stats.cache_hits


def test_array_work_imports_no_torch():
    script = """
        import pickle, sys
        import numpy as np
        import imgnorm
        X = np.arange(24, dtype="uint8").reshape(1, 2, 3, 4)
        norm = pickle.loads(pickle.dumps(imgnorm.ZNormalizer().fit(iter([X]))))
        imgnorm.pad_images([X[0]], normalizer=norm)
        print(sorted({"torch", "dask", "tifffile", "matplotlib"} & set(sys.modules)))
    """
    assert processes.run(script) == "[]"
