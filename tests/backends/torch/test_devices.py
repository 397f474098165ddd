"""Dispatch, and what travels to and from a device, all without a GPU."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from imgnorm import (
    ImageNetNormalizer,
    JitterNormalizer,
    MeanImageSubtractor,
    PerImageNormalizer,
    ZNormalizer,
)
from imgnorm._backends.torch import devices, fused, operations
from imgnorm._engine import transform as plan
from tests import every_backend
from tests.oracle import assert_close, assert_exact_statistics, imagenet, standardised


@pytest.fixture
def X(rng):
    return rng.integers(0, 256, (4, 3, 6, 8), "uint8")


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
@pytest.mark.parametrize(
    "norm",
    [
        ZNormalizer(clip_percentiles=(1, 99), nodata=0, dtype="bfloat16"),
        ImageNetNormalizer(input_order="BGR"),
        JitterNormalizer(MeanImageSubtractor(), mirror=True),
    ],
    ids=repr,
)
def test_every_constant_goes_to_a_fake_cuda_tensors_device(X, norm):
    module = norm.fit(X).to_torch().eval()
    with FakeTensorMode(allow_non_fake_inputs=True):
        x = torch.empty(X.shape, dtype=torch.uint8, device="cuda:0")
        for y in (norm.transform(x), norm.inverse_transform(norm.transform(x)), module(x)):
            assert (y.device, y.shape) == (x.device, x.shape)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


def test_a_warm_transform_only_allocates_and_launches(X, monkeypatch):
    every_backend.activate("interpreter", monkeypatch)
    monkeypatch.setattr(plan, "is_tracked", lambda *_: False)
    monkeypatch.setattr(fused, "bind", lambda *_: lambda *_: None)
    norm, x = ImageNetNormalizer(backend="torch", input_order="BGR"), torch.from_numpy(X)
    norm.transform(x)
    with Recorder() as recorder:
        norm.transform(x)
    views = {"view", "expand", "select", "permute", "alias", "_unsafe_view"}
    assert [name for name in recorder.names if name not in views] == ["new_empty_strided"]


def test_host_arrays_travel_in_bounded_blocks_of_bytes_and_are_read_back_once(X, monkeypatch):
    sent, read, send, view = [], [], devices._send_pinned, operations.view_as_array
    monkeypatch.setattr(devices, "block_size", lambda _: 100)
    monkeypatch.setattr(devices, "_send_pinned", lambda a, d: sent.append(a.nbytes) or send(a, d))
    monkeypatch.setattr(operations, "view_as_array", lambda t: read.append(t) or view(t))
    norm = ZNormalizer(device="cpu").fit(X)
    assert_exact_statistics(norm, X)
    assert (sum(sent), len(read)) == (X.nbytes, 1)
    assert_close(norm.transform(X), standardised(X))
    assert max(sent) <= 100


def test_blocks_of_a_host_array_overlap_and_are_read_only_when_they_have_arrived(X, monkeypatch):
    log, current = [], []

    class Stream:
        def __init__(self):
            self.results = []

    class Event:
        def record(self, stream):
            self.results, stream.results = stream.results, []

        def synchronize(self):
            log.append("wait")
            for result, values in self.results:
                result.copy_(values)

    @contextmanager
    def on_stream(stream):
        current.append(stream)
        yield
        current.pop()

    def write_late(pixels, affine, out):
        log.append(current[-1])
        write(pixels, affine, out)
        current[-1].results.append((out, out.clone()))
        out.fill_(np.nan)

    write, streams = operations._write_once, [Stream() for _ in range(3)]
    runtime = SimpleNamespace(Event=Event, stream=on_stream)
    monkeypatch.setattr(devices, "_runtime", lambda _: runtime)
    monkeypatch.setattr(devices, "_streams", lambda _: streams)
    monkeypatch.setattr(operations, "_write_once", write_late)
    monkeypatch.setattr(devices, "block_size", lambda _: X[0].size)
    assert_close(ImageNetNormalizer(device="cpu").transform(X), imagenet(X))
    assert log == [*streams, "wait", streams[0], "wait", "wait", "wait"]


def test_a_device_without_float64(rng, monkeypatch):
    class NoDoubles(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert getattr(result, "dtype", None) != torch.float64, function
            return result

    monkeypatch.setattr(devices, "has_float64", lambda *_: False)
    X = rng.normal(1e4, 1, (3, 2, 40, 40)).astype("float32")
    with NoDoubles():
        Y = ZNormalizer(device="cpu").fit_transform(X)
        integers = ImageNetNormalizer(device="cpu").transform(np.full((1, 3, 1, 1), 9))
        each = PerImageNormalizer().transform(torch.from_numpy(X[:1]))
    assert_close(Y, standardised(X))
    assert_close(integers, imagenet(np.full((1, 3, 1, 1), 9)))
    assert_close(each.numpy(), standardised(X[:1]))


@pytest.mark.parametrize("device", ["cuda:99", "nonsense", "meta"])
def test_an_absent_device_is_an_error_and_changes_nothing(X, device):
    norm = ZNormalizer().fit(X).set_params(device=device)
    for method in (
        norm.fit,
        norm.partial_fit,
        norm.transform,
        ImageNetNormalizer(device=device).fit,
    ):
        with pytest.raises(ValueError, match=f"device='{device}'"):
            method(X[:1])
    assert_exact_statistics(norm, X)
