"""A large result's memory is used again, but never while anything can still see it."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from imgnorm import FixedNormalizer
from imgnorm._engine import recycling
from tests import processes

SHAPE = (8, 4, 512, 512)  # 32 MB of float32


def result(value, shape=SHAPE):
    return FixedNormalizer(0, 1).transform(np.broadcast_to(np.uint8(value), shape))


@pytest.fixture(autouse=True)
def nothing_idle():
    recycling._idle.clear()


def test_the_memory_of_a_dead_result_is_used_again():
    address = result(1).ctypes.data
    Y = result(2)
    assert Y.ctypes.data == address
    assert (Y == 2).all()


@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (lambda Y: Y[3:, 1].T, np.asarray),
        (lambda Y: torch.from_numpy(Y)[2], np.asarray),
        (lambda Y: Y.__dlpack__(), lambda capsule: torch.from_dlpack(capsule).numpy()),
        (memoryview, np.asarray),
        (lambda Y: np.ma.MaskedArray(Y)[1], np.asarray),
        (lambda Y: np.lib.stride_tricks.sliding_window_view(Y, 2, 0), np.asarray),
        (lambda Y: Y.flat, np.asarray),
    ],
    ids=["view", "tensor", "DLPack", "memoryview", "masked", "windows", "iterator"],
)
def test_a_result_that_is_held_in_any_way_is_not_written_again(hold, read):
    held = hold(result(1))
    others = [result(2), result(3)]
    assert (read(held) == 1).all()
    assert [Y[-1, -1, -1, -1] for Y in others] == [2, 3]


def test_a_large_result_keeps_the_memory_order_and_acts_as_any_array():
    X = np.zeros((8, 512, 512, 4), np.uint8).transpose(0, 3, 1, 2)
    Y = FixedNormalizer(1, 2).transform(X)
    assert Y.strides == np.empty_like(X, np.float32).strides
    Y.flags.writeable = False
    Y.flags.writeable = True
    assert (Y == -0.5).all()


def test_idle_memory_is_bounded(monkeypatch):
    results = [result(n) for n in range(6)]
    del results
    assert len(recycling._idle) == 4
    monkeypatch.setattr(recycling, "_MAX_IDLE_BYTES", 70 << 20)
    result(0)
    assert len(recycling._idle) == 2
    held = result(0, (12, *SHAPE[1:]))
    assert len(recycling._idle) == 1
    assert held.shape[0] == 12


def test_reuse_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("IMGNORM_REUSE_MEMORY", "0")
    assert (result(1) == 1).all()
    assert not recycling._idle


def test_threads_never_share_a_result():
    def work(value):
        return all((result(value) == value).all() for _ in range(4))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_starts_with_nothing_idle_and_cannot_reach_its_parent():
    script = """
        import os
        import numpy as np
        from imgnorm import FixedNormalizer
        from imgnorm._engine import recycling

        def result(value):
            return FixedNormalizer(0, 1).transform(np.full((8, 4, 512, 512), value, "uint8"))

        held = result(1)
        result(2)
        if os.fork() == 0:
            print(len(recycling._idle), held.max(), end=" ")
            del held
            print(result(7).min(), end=" ", flush=True)
            os._exit(0)
        os.wait()
        print(held.max(), result(3).max())
    """
    assert processes.run(script) == "0 1.0 7.0 1.0 3.0"


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
@pytest.mark.slow
def test_idle_memory_gives_way_under_a_limit():
    script = """
        import resource, numpy as np, imgnorm
        norm, one = imgnorm.FixedNormalizer(1, 2, n_threads=1), np.ones((1, 1, 512, 512), "uint8")
        images = lambda n: np.broadcast_to(one, (n, 1, 512, 512))
        norm.transform(images(20))
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (800 << 20), -1))
        print([len(norm.transform(images(n))) for n in (600, 420)])
    """
    assert processes.run(script) == "[600, 420]"
