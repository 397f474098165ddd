"""Modules under torch.compile, torch.export, tracing and ONNX, against float64 NumPy."""

import numpy as np
import onnxruntime
import pytest
import torch

from imgnorm import (
    ImageNetNormalizer,
    JitterNormalizer,
    MeanImageSubtractor,
    MinMaxNormalizer,
    PerImageNormalizer,
    VGG16MeanSubtractor,
    ZNormalizer,
)
from tests.oracle import VGG16_MEAN, assert_close, from_nchw, imagenet, standardised

BYTES = np.random.default_rng(0).integers(0, 256, (5, 3, 6, 8), "uint8")
FAR_FROM_ZERO = np.random.default_rng(1).normal(1e4, 1, BYTES.shape).astype("float32")


def stretched(X, axes):
    low, high = np.percentile(X, (10, 90), axis=axes, keepdims=True)
    return ((X - low) / (high - low)).clip(0, 1)


CASES = {
    "imagenet": (ImageNetNormalizer(), BYTES, imagenet(BYTES)),
    "large mean": (ZNormalizer(), FAR_FROM_ZERO, standardised(FAR_FROM_ZERO)),
    "swap, layout and nodata": (
        VGG16MeanSubtractor(
            input_order="RGB",
            layout="NHWC",
            output_layout="NCHW",
            nodata=7,
            fill_value=0,
            dtype="float64",
        ),
        from_nchw(BYTES, "NHWC").copy(),
        np.where(BYTES[:, ::-1] == 7, 0, BYTES[:, ::-1] - VGG16_MEAN),
    ),
    "clip": (MinMaxNormalizer(percentiles=(10, 90), clip=True), BYTES, stretched(BYTES, (0, 2, 3))),
    "mean image and mirror": (
        JitterNormalizer(MeanImageSubtractor(), max_contrast=0.5, scale=0.5, mirror=True),
        FAR_FROM_ZERO,
        (FAR_FROM_ZERO - FAR_FROM_ZERO.mean(0, dtype=float))[..., ::-1] / 2,
    ),
    "per image": (
        PerImageNormalizer("minmax", percentiles=(10, 90), clip=True),
        BYTES,
        stretched(BYTES, (2, 3)),
    ),
}


# One quick case under each tool.
@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.slow] * (name != "imagenet")) for name in CASES]
)
def case(request):
    norm, X, expected = CASES[request.param]
    torch.compiler.reset()
    return norm.fit(X).to_torch().eval(), torch.from_numpy(X), expected


def exported(module, x):
    return torch.export.export(module, (x[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},))


def test_compile_makes_one_graph_for_every_batch_size(case):
    module, x, expected = case
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    for size in (5, 4):
        assert_close(compiled(x[:size].clone()).numpy(), expected[:size])
    assert len(graphs) == 1


@pytest.mark.slow
def test_inductor_keeps_the_accuracy_and_follows_the_buffers():
    module, x = ZNormalizer().fit(FAR_FROM_ZERO).to_torch(), torch.from_numpy(FAR_FROM_ZERO)
    compiled = torch.compile(module, fullgraph=True)
    assert_close(compiled(x).numpy(), standardised(FAR_FROM_ZERO))
    module.mean -= module.std
    assert_close(compiled(x).numpy(), standardised(FAR_FROM_ZERO) + 1)


@pytest.mark.slow
def test_the_inverse_and_jitter_compile():
    x = torch.from_numpy(BYTES)
    module = JitterNormalizer(
        ImageNetNormalizer(input_order="GBR"), max_illumination=0.5
    ).to_torch()
    options = {"fullgraph": True, "backend": "aot_eager"}
    jittered = torch.compile(module, **options)
    shifts = [(jittered(x).numpy() - imagenet(BYTES[:, [2, 0, 1]]))[:, 0] * 0.229 for _ in range(2)]
    assert np.ptp(shifts, axis=(2, 3)).max() < 1e-6
    assert len(np.unique(np.mean(shifts, axis=(2, 3)).round(4))) == 10
    invert = torch.compile(lambda y: module.inverse(y, dtype=torch.uint8), **options)
    assert torch.equal(invert(module.eval()(x)), x)


def test_export_with_a_free_batch_size(case):
    module, x, expected = case
    module(x)  # what it keeps from this call must not get into the graph
    assert_close(exported(module, x).module()(x).numpy(), expected)
    assert_close(module(x).numpy(), expected)


@pytest.mark.filterwarnings("ignore")
def test_tracing_records_operations_and_not_their_result(case):
    module, x, expected = case
    assert_close(torch.jit.trace(module, torch.zeros_like(x))(x).numpy(), expected)


@pytest.mark.filterwarnings("ignore")
def test_onnx_in_onnxruntime(case):
    module, x, expected = case
    model = torch.onnx.export(exported(module, x), dynamo=True, verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (result,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_close(result, expected)
