"""Both sorts of module under torch's tools: the float64 numbers, or an error with a cure."""

import copy
import io
import pickle

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision
from safetensors.torch import load, save
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint
from torchvision.models.feature_extraction import create_feature_extractor

from imgnorm import (
    FixedNormalizer,
    GroupedNormalizer,
    ImageNetNormalizer,
    JitterNormalizer,
    PerImageNormalizer,
    ZNormalizer,
)
from imgnorm.nn import Normalize
from tests import processes
from tests.oracle import IMAGENET_MEAN, IMAGENET_STD, assert_close, standardised

pytestmark = pytest.mark.filterwarnings(
    "ignore:`torch.jit", "ignore::torch.jit.TracerWarning", "ignore::FutureWarning"
)

# bfloat16 would round this mean to 1008, and float16 to 1010.
X = np.random.default_rng(0).normal(1009.8, 3, (4, 3, 6, 8)).astype("int16")
x = torch.from_numpy(X)


def model_of(plain, fitted=X):
    """A layer with parameters follows the normaliser, and changes nothing."""
    layer = torch.nn.Conv2d(3, 3, 1, bias=False)
    torch.nn.init.dirac_(layer.weight)
    return torch.nn.Sequential(ZNormalizer().fit(fitted).to_torch(plain=plain), layer)


def loaded(plain, state, **options):
    model = model_of(plain, X + 500)
    model.load_state_dict(state, **options)
    return model


def by_torch_save(plain):
    torch.save(model_of(plain).state_dict(), file := io.BytesIO())
    return loaded(plain, torch.load(io.BytesIO(file.getvalue()), weights_only=True))(x)


def by_autocast(plain):
    with torch.autocast("cpu"):
        return model_of(plain)(x)


def on_the_meta_device(plain, fitted):
    with torch.device("meta"):
        model = model_of(plain, fitted)
    assert all(buffer.is_meta for buffer in model.buffers())
    assert model(x.to("meta")).shape == x.shape
    return model


def by_to_empty(plain):
    module = on_the_meta_device(plain, X)[0].to_empty(device="cpu")
    module.reset_parameters()
    return module(x)


def by_assigning(plain):
    model = on_the_meta_device(plain, X + 500)
    model.load_state_dict(model_of(plain).state_dict(), assign=True)
    return model(x)


def by_share_memory(plain):
    model = model_of(plain).share_memory()
    assert all(buffer.is_shared() for buffer in model.buffers())
    return model(x)


def by_script(plain):
    torch.jit.save(torch.jit.script(model_of(plain)), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))(x)


def by_compile(plain):
    torch.compiler.reset()
    return torch.compile(model_of(plain), fullgraph=True, backend="aot_eager")(x)


def exported(model, *inputs):
    batch = [{0: torch.export.Dim("batch")}] * len(inputs)
    examples = tuple(each[:2] for each in inputs)
    return torch.export.export(model.eval(), examples, dynamic_shapes=batch)


def in_onnx_runtime(model, *inputs):
    graph = torch.onnx.export(exported(model, *inputs), dynamo=True, verbose=False).model_proto
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    names = [each.name for each in session.get_inputs()]
    feed = {name: each.numpy() for name, each in zip(names, inputs, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


def by_checkpointing(plain):
    floats = x.float().requires_grad_()
    y = checkpoint(model_of(plain), floats, use_reentrant=False)
    y.sum().backward()
    assert_close(floats.grad[0, :, 0, 0].numpy(), 1 / X.std((0, 2, 3)))
    return y


def by_averaging(plain):
    model = model_of(plain)
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99), use_buffers=True)
    for _ in range(20):
        averaged.update_parameters(model)
    return loaded(plain, averaged.module.state_dict())(x)


TOOLS = {
    "deepcopy": lambda plain: copy.deepcopy(model_of(plain))(x),
    "pickle": lambda plain: pickle.loads(pickle.dumps(model_of(plain)))(x),
    "torch.save": by_torch_save,
    "safetensors": lambda plain: loaded(plain, load(save(model_of(plain).state_dict())))(x),
    "to": lambda plain: model_of(plain).to("cpu", torch.float64)(x),
    "half": lambda plain: model_of(plain).half()(x),
    "bfloat16": lambda plain: model_of(plain).bfloat16()(x),
    "half and back": lambda plain: model_of(plain).bfloat16().float()(x),
    "autocast": by_autocast,
    "meta, to_empty": by_to_empty,
    "meta, assign": by_assigning,
    "share_memory": by_share_memory,
    "fx": lambda plain: copy.deepcopy(torch.fx.symbolic_trace(model_of(plain)))(x),
    "fx, alone": lambda plain: torch.fx.symbolic_trace(model_of(plain)[0])(x),
    "feature extractor": lambda plain: create_feature_extractor(model_of(plain), ["0"])(x)["0"],
    "jit.trace": lambda plain: torch.jit.trace(model_of(plain), x + 1)(x),
    "jit.script": by_script,
    "activation checkpointing": by_checkpointing,
    "weight averaging": by_averaging,
    "compile": by_compile,
    "export": lambda plain: exported(model_of(plain), x).module()(x),
    "ONNX": lambda plain: in_onnx_runtime(model_of(plain), x),
}
SLOW = ("compile", "export", "ONNX")
REFUSED = {("jit.script", False): "plain=True"}


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    "tool", [pytest.param(tool, marks=[pytest.mark.slow] * (tool in SLOW)) for tool in TOOLS]
)
def test_the_table(tool, plain):
    if (tool, plain) in REFUSED:
        with pytest.raises(TypeError, match=REFUSED[tool, plain]):
            TOOLS[tool](plain)
        return
    y = TOOLS[tool](plain).detach()
    assert_close(y.double().numpy(), standardised(X), max(2e-6, torch.finfo(y.dtype).eps))


def run_as_rank(rank, folder):
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard

    store = torch.distributed.FileStore(f"{folder}/store", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    mixed = {"mixed_precision": MixedPrecision(buffer_dtype=torch.bfloat16)}
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for plain in (False, True):
        # DDP sends rank 0's buffers to the others.
        ddp = torch.nn.parallel.DistributedDataParallel(model_of(plain, X + 500 * rank))
        called, saved = (
            FullyShardedDataParallel(model_of(plain), device_id=torch.device("cpu"), **mixed)
            for _ in range(2)
        )
        for model in (ddp, called, fully_shard(model_of(plain), mesh=mesh)):
            for _ in range(2):
                y = model(x)
                assert_close(y.detach().numpy(), standardised(X))
                y.sum().backward()
        for model in (called, saved):
            assert_close(loaded(plain, model.state_dict())(x).detach().numpy(), standardised(X))
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_ddp_and_fsdp_on_two_processes(tmp_path):
    script = f"import sys, {__name__} as tools; tools.run_as_rank(int(sys.argv[1]), sys.argv[2])"
    ranks = [
        processes.start(script, rank, tmp_path, GLOO_SOCKET_IFNAME=processes.LOOPBACK)
        for rank in (0, 1)
    ]
    try:
        for rank in ranks:
            processes.finish(rank)
    finally:
        ranks[1].kill()


def test_fx_records_samples_and_the_inverse():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.normalize = model_of(False)[0]

        def forward(self, x):
            y = self.normalize({"image": x})["image"]
            return y, self.normalize.inverse(y, dtype=torch.int16)

    y, back = torch.fx.symbolic_trace(Model())(x)
    assert_close(y.numpy(), standardised(X))
    assert torch.equal(back, x)


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_facts_are_checked_in_a_compiled_module(fullgraph):
    images = (X - 900).astype("uint8")
    for module, given, cure in [
        (Normalize(IMAGENET_MEAN, IMAGENET_STD), images, "max_value=255"),
        (Normalize(IMAGENET_MEAN, IMAGENET_STD), np.zeros((2, 8, 8, 3)), "layout='NHWC'"),
        (PerImageNormalizer().to_torch(), np.zeros((2, 8, 8, 3)), "layout='NHWC'"),
    ]:
        torch.compiler.reset()
        compiled = torch.compile(module, fullgraph=fullgraph, backend="eager")
        with pytest.raises(Exception if fullgraph else ValueError, match=cure):
            compiled(torch.from_numpy(given))
        assert compiled(torch.from_numpy(images) / 255).shape == images.shape
        with pytest.raises(ValueError, match=cure):
            torch.export.export(module, (torch.from_numpy(given),))


@pytest.mark.slow
def test_a_compiled_module_takes_a_sample_and_survives_a_cast():
    model, expected = model_of(False)[0], standardised(X)
    torch.compiler.reset()
    y = torch.compile(model, fullgraph=True, backend="eager")({"image": x, "y": torch.ones(4)})
    assert_close(y["image"].numpy(), expected)
    for model in (model_of(False), model_of(True)):
        for buffer in model.buffers():
            buffer.data = buffer.bfloat16()
        assert_close(torch.compile(model, backend="eager")(x).detach().numpy(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_jitter_does_not_ignore_its_seed(fullgraph):
    module = JitterNormalizer(ImageNetNormalizer(), max_contrast=0.5, random_state=3).to_torch()
    torch.compiler.reset()
    with pytest.raises(Exception, match="random_state=None"):
        torch.compile(module, fullgraph=fullgraph, backend="eager")(x.byte())


@pytest.mark.slow
def test_every_step_of_a_plain_module_in_onnx():
    options = {"input_order": "BGR", "clip_range": (0.4, 0.45), "nodata": 110, "fill_value": 0}
    inner = FixedNormalizer(0.5, 0.25, max_value="auto", output_layout="NHWC", **options)
    module, images = JitterNormalizer(inner, mirror=True).to_torch(plain=True), X - 900
    expected = np.where(images == 110, 0, ((images / 255).clip(0.4, 0.45) - 0.5) / 0.25)
    y = in_onnx_runtime(module, torch.from_numpy(images).byte())
    assert_close(y.numpy(), expected[:, ::-1, :, ::-1].transpose(0, 2, 3, 1))


@pytest.mark.slow
def test_the_module_of_groups_in_onnx():
    module = GroupedNormalizer(ZNormalizer()).fit(X, groups=[0, 0, 1, 1]).to_torch()
    y = in_onnx_runtime(module, x, torch.tensor([0, 0, 1, 1]))
    assert_close(y.numpy(), np.concatenate([standardised(X[:2]), standardised(X[2:])]))


@pytest.mark.slow
def test_a_resnet_in_onnx_takes_the_bytes_of_opencv(rng):
    torch.manual_seed(0)
    rgb = rng.integers(0, [100, 180, 256], (3, 64, 64, 3), "uint8")
    frames = torch.from_numpy(rgb[..., ::-1].copy())
    norm = ZNormalizer(layout="NHWC", output_layout="NCHW").fit(rgb).set_params(input_order="BGR")
    resnet = torchvision.models.resnet18().eval()
    model = torch.nn.Sequential(norm.to_torch(), resnet)
    with torch.no_grad():
        eager = model(frames)
        by_hand = resnet(torch.from_numpy(standardised(rgb.transpose(0, 3, 1, 2))).float())
    assert (eager - by_hand).abs().max() < 1e-4
    assert (in_onnx_runtime(model, frames) - eager).abs().max() < 1e-4
