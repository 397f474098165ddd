"""The ways in which compiled kernels, their disk cache and their threads go wrong."""

import multiprocessing
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import numba
import numpy as np
import pytest
from llvmlite.binding import ExecutionEngine, ffi
from numba.core import caching
from numba.core.compiler_lock import global_compiler_lock

import imgnorm
from imgnorm import FixedNormalizer, ImageNetNormalizer, ZNormalizer
from imgnorm._backends.cpu import blocks, threads
from imgnorm._backends.cpu.compiler import compile_kernel
from tests import processes
from tests.oracle import assert_close, assert_exact_statistics, imagenet

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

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


def transform_on_threads():
    X = np.full((4, 1, 1000, 1000), 5, "uint8")
    names = set()
    meeting = threading.Barrier(2, timeout=60)
    threads.run_tasks(lambda _: (meeting.wait(), names.add(threading.get_ident())), range(2), 2)
    assert len(names) == 2
    assert (FixedNormalizer(1, 2, n_threads=2).transform(X) == 2).all()
    assert numba.njit(lambda: 3)() == 3


@forks
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_after_threads_ran_and_while_one_compiles():
    transform_on_threads()
    holding = threading.Event()

    def compile_slowly():
        with global_compiler_lock:
            holding.set()
            time.sleep(0.5)

    threading.Thread(target=compile_slowly).start()
    holding.wait()
    child = multiprocessing.get_context("fork").Process(target=transform_on_threads, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0


@pytest.fixture
def ctrl_c(ctrl_c_is_heard):
    return lambda: signal.raise_signal(signal.SIGINT)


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


def test_ctrl_c_stops_every_thread_between_tasks(ctrl_c):
    started, finished = [], []

    def work(task):
        started.append(task)
        try:
            if threading.current_thread() is threading.main_thread():
                ctrl_c()
            time.sleep(0.05)
        finally:
            finished.append(task)

    with pytest.raises(KeyboardInterrupt):
        threads.run_tasks(work, range(1000), 3)
    assert len(started) == len(finished) < 1000


@pytest.mark.skipif(os.name != "posix", reason="needs pthread_kill")
@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_during_the_last_wait_leaves_no_task_running():
    meeting, finished = threading.Barrier(2, timeout=60), []

    def work(_):
        meeting.wait()
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.2)  # by when the caller has nothing left to do
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)
            finished.append(True)

    with pytest.raises(KeyboardInterrupt):
        threads.run_tasks(work, range(2), 2)
    assert finished


def test_work_while_the_interpreter_shuts_down():
    script = """
        import numpy as np
        from imgnorm import FixedNormalizer

        class Late:
            norm, X = FixedNormalizer(1, 2, n_threads=2), np.full((4, 1, 999, 999), 5, "uint8")
            norm.transform(X[:1])

            def __del__(self):
                print(self.norm.transform(self.X)[-1, -1, -1, -1].item(), flush=True)

        late = Late()
    """
    assert processes.run(script) == "2.0"


def test_even_one_thread_works_in_tasks_of_bounded_size(monkeypatch):
    from imgnorm._backends.cpu import apply

    sizes = []
    monkeypatch.setattr(apply, "_run", lambda block, _: sizes.append(block.out.size))
    X = np.broadcast_to(np.uint8(1), (1, 3, 4000, 4000))
    ImageNetNormalizer(n_threads=1).transform(X)
    assert sum(sizes) == X.size
    assert max(sizes) <= blocks.TASK_SIZE


def test_an_error_on_another_thread_is_raised():
    def work(_):
        if threading.current_thread() is not threading.main_thread():
            raise MemoryError
        time.sleep(0.01)

    with pytest.raises(MemoryError):
        threads.run_tasks(work, range(5000), 2)


@pytest.mark.parametrize(
    ("variable", "expected"), [("3", 3), ("2,1", 2), ("99", 8), ("", 8), ("0", 8)]
)
def test_omp_num_threads_is_a_ceiling(monkeypatch, variable, expected):
    monkeypatch.setattr(threads, "_usable_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert threads.default_thread_count() == expected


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
