"""ONNX graphs hold finished constants, so they survive ONNX Runtime's quantisation to int8."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization

from imgnorm import ImageNetNormalizer, PerImageNormalizer, VGG16MeanSubtractor, ZNormalizer
from tests.oracle import VGG16_MEAN, assert_close, standardised

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

# The channels' spreads are far apart, so one step of 8 bits for all of them would show.
X = np.random.default_rng(0).integers(0, [[[256]], [[60]], [[8]]], (32, 3, 8, 8), dtype="uint8")
x = torch.from_numpy(X)


def exported(model, dynamo, example=x, records_first=False):
    """With ``records_first``, the exporter gets a graph that torch has made beforehand."""
    model.eval()
    if records_first:
        model = (
            torch.export.export(model, (example,)) if dynamo else torch.jit.trace(model, example)
        )
    if dynamo:
        return torch.onnx.export(model, (example,), dynamo=True, verbose=False).model_proto
    torch.onnx.export(model, (example,), file := io.BytesIO(), dynamo=False)
    return onnx.load_from_string(file.getvalue())


def operations(model):
    return [node.op_type for node in model.graph.node if node.op_type != "Constant"]


def run(model, given=X):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {model.graph.input[0].name: given})[0]


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("make", [ZNormalizer, ImageNetNormalizer])
def test_a_traced_graph_only_casts_subtracts_and_divides(make, plain):
    graph = exported(make().fit(X).to_torch(plain=plain), dynamo=False)
    assert operations(graph) == ["Cast", "Sub", "Div"]


def test_a_traced_graph_has_the_buffers_present_values():
    module = ZNormalizer().fit(X).to_torch()
    module.mean = module.mean - module.std
    assert_close(run(exported(module, dynamo=False)), standardised(X) + 1)


def test_a_traced_graph_swaps_channels_and_changes_the_layout():
    norm = VGG16MeanSubtractor(input_order="RGB", layout="NHWC", output_layout="NCHW")
    given = x.permute(0, 2, 3, 1).contiguous()
    graph = exported(norm.to_torch(), dynamo=False, example=given)
    assert_close(run(graph, given.numpy()), X[:, ::-1] - VGG16_MEAN, 2e-5)


def test_a_traced_module_still_checks_the_type_of_its_example():
    with pytest.raises(ValueError, match="uint8"):
        exported(ZNormalizer().fit(X / 255).to_torch(), dynamo=False)


class ByHand(torch.nn.Module):
    def forward(self, x):
        mean, std = (f(X, (0, 2, 3), keepdims=True) for f in (np.mean, np.std))
        return (x.float() - torch.tensor(mean).float()) / torch.tensor(std).float()


class EachImageByHand(torch.nn.Module):
    def forward(self, x):
        x = x.double()
        centred = x - x.mean((2, 3), keepdim=True)
        return (centred / (centred * centred).mean((2, 3), keepdim=True).sqrt()).float()


class OneBatch(quantization.CalibrationDataReader):
    def __init__(self, name):
        self.batches = iter([{name: X}])

    def get_next(self):
        return next(self.batches, None)


def error_of_int8(normalize, dynamo, path, records_first=False):
    """Return how far a small network's int8 results are from its float ones, in their own std."""
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Conv2d(8, 4, 3)]
    graph = exported(torch.nn.Sequential(normalize, *layers), dynamo, records_first=records_first)
    floats = run(graph)
    # With weights of a full 8 bits, the sums saturate on processors that lack VNNI.
    quantization.quantize_static(
        graph, path, OneBatch(graph.graph.input[0].name), reduce_range=True
    )
    quantized = onnx.load(path)
    assert "QuantizeLinear" in operations(quantized)
    return (run(quantized) - floats).std() / floats.std()


@pytest.mark.parametrize("records_first", [False, True])
@pytest.mark.parametrize("dynamo", [False, True])
def test_int8_is_as_good_as_behind_a_normalisation_by_hand(dynamo, records_first, tmp_path):
    path = tmp_path / "int8.onnx"
    by_hand = error_of_int8(ByHand(), dynamo, path)
    assert by_hand < 0.05
    for plain in (False, True):
        module = ZNormalizer().fit(X).to_torch(plain=plain)
        assert error_of_int8(module, dynamo, path, records_first) < 1.05 * by_hand


def test_int8_is_as_good_behind_each_images_own_statistics(tmp_path):
    path = tmp_path / "int8.onnx"
    by_hand = error_of_int8(EachImageByHand(), False, path)
    assert error_of_int8(PerImageNormalizer().to_torch(), False, path) < 1.05 * by_hand
