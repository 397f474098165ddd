"""The kernels' threads: forks, Ctrl-C, errors, shutdown and their number."""

import multiprocessing
import os
import signal
import threading
import time

import numba
import numpy as np
import pytest
from numba.core.compiler_lock import global_compiler_lock

from imgnorm import FixedNormalizer, ImageNetNormalizer
from imgnorm._backends.cpu import blocks, threads
from tests import processes

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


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
