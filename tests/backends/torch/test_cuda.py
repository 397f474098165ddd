"""What only a real GPU can show. The tests that take ``backend`` run there too."""

import gc

import joblib
import numpy as np
import pytest
import torch

from imgnorm import (
    ImageNetNormalizer,
    JitterNormalizer,
    PerImageNormalizer,
    QuantileNormalizer,
    ZNormalizer,
)
from imgnorm._backends.torch import devices
from tests import every_backend, map_oracle, processes
from tests.oracle import assert_close, assert_exact_statistics, imagenet, standardised

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    every_backend.activate("cuda", monkeypatch)


@pytest.fixture
def X(rng):
    return rng.integers(0, 256, (4, 3, 60, 70), "uint8")


@pytest.fixture
def x(X):
    return torch.from_numpy(X).cuda()


def test_fit_on_cuda_and_load_where_there_is_none(X, x, tmp_path):
    norm = ZNormalizer().fit(x)
    norm.transform(x)
    joblib.dump((norm, X), tmp_path / "norm.joblib")
    script = """
        import sys, joblib, numpy
        norm, X = joblib.load(sys.argv[1] + "/norm.joblib")
        numpy.save(sys.argv[1] + "/Y.npy", norm.transform(X))
    """
    processes.run(script, tmp_path, CUDA_VISIBLE_DEVICES="")
    assert_close(np.load(tmp_path / "Y.npy"), standardised(X))


def test_transform_never_synchronises_and_sends_its_constants_once(X, x, monkeypatch):
    norm = ZNormalizer().fit(X)
    jitter = JitterNormalizer(norm, max_contrast=0.1, mirror="random")
    steady = [norm.transform, norm.to_torch().cuda()]
    for function in (*steady, jitter.augment, PerImageNormalizer().transform):
        function(x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert function(x).device == x.device
        finally:
            torch.cuda.set_sync_debug_mode("default")
    monkeypatch.setattr(
        devices, "send_constant", lambda *_: pytest.fail("constants were sent again")
    )
    for function in steady:
        assert_close(function(x).cpu().numpy(), standardised(X))


def test_a_side_stream(X, x):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        y = ImageNetNormalizer().transform(255 - x)
    stream.synchronize()
    assert_close(y.cpu().numpy(), imagenet(255 - X))


def test_a_cuda_graph(X, x):
    norm, graph, static = ImageNetNormalizer(), torch.cuda.CUDAGraph(), torch.zeros_like(x)
    norm.transform(static)
    with torch.cuda.graph(graph):
        y = norm.transform(static)
    static.copy_(x)
    graph.replay()
    assert_close(y.cpu().numpy(), imagenet(X))


def test_a_cuda_graph_keeps_the_tables_of_a_normaliser_that_is_gone(X, x):
    norm = QuantileNormalizer(n_quantiles=17).fit(X)
    graph = torch.cuda.CUDAGraph()
    norm.transform(x)
    with torch.cuda.graph(graph):
        y = norm.transform(x)
    del norm
    gc.collect()
    # These would take the tables' memory, if it had been freed.
    others = [torch.zeros(3, 17, dtype=torch.float64, device="cuda") for _ in range(64)]
    graph.replay()
    del others
    assert_close(y.cpu().numpy(), map_oracle.to_uniform(X, X, 17))


def test_a_captured_module_follows_its_state_dict(X, x):
    module, graph = ZNormalizer().fit(255 - X // 2).to_torch().cuda(), torch.cuda.CUDAGraph()
    module(x)
    with torch.cuda.graph(graph):
        y = module(x)
    module.load_state_dict(ZNormalizer().fit(X).to_torch().state_dict())
    graph.replay()
    assert_close(y.cpu().numpy(), standardised(X))


def test_a_host_array_in_many_blocks(rng):
    X = rng.integers(0, 256, (160, 3, 224, 224), "uint8")
    norm = ImageNetNormalizer(device="cuda")
    for _ in range(2):  # the second call reuses pinned memory
        assert_close(norm.transform(X), imagenet(X))
        X = 255 - X


def test_results_come_back_where_the_input_was(X, x):
    there = ZNormalizer(device="cuda").fit(X)
    assert_exact_statistics(there, X)
    assert_close(there.transform(X), standardised(X))
    assert_close(there.transform(torch.from_numpy(X)).numpy(), standardised(X))
    y = ZNormalizer(backend="numpy").fit_transform(x)
    assert y.is_cuda
    assert_close(y.cpu().numpy(), standardised(X))
    with pytest.raises(ValueError, match="out is on cpu"):
        there.transform(x, out=torch.empty(x.shape))


def test_the_last_device_while_the_first_is_current(X):
    x = torch.from_numpy(X).to(torch.cuda.device_count() - 1)
    y = ZNormalizer().fit_transform(x)
    assert y.device == x.device
    assert_close(y.cpu().numpy(), standardised(X))


@pytest.mark.parametrize("shape", [(15_000, 3, 224, 224), (1, 1, 47_000, 47_000)])
def test_offsets_beyond_32_bits(shape):
    if torch.cuda.mem_get_info()[0] < 8e9:
        pytest.skip("needs 8 GB on the GPU")
    x = torch.zeros(shape, dtype=torch.uint8, device="cuda")
    x[-1, :, -1, -1] = 255
    norm = ZNormalizer(with_mean=False, with_std=False, dtype="float16").fit(x)
    np.testing.assert_allclose(norm.mean_, 255 / x[:, 0].numel(), rtol=1e-12)
    assert norm.transform(x)[-1, -1, -1, -2:].tolist() == [0, 255]
