"""A state_dict holds the whole normaliser, and a blank module becomes it."""

import copy
import json
import zlib

import numpy as np
import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from imgnorm import DataWarning, PerImageNormalizer, VGG16MeanSubtractor, ZNormalizer
from imgnorm.nn import Normalize, make_imagenet_normalizer
from tests import processes
from tests.fixtures.make import FITTED, HERE, QUERY
from tests.oracle import assert_close, imagenet
from tests.recipes import RECIPES

x = torch.from_numpy(QUERY)


def expected(name):
    return RECIPES[name].formula(QUERY.astype(float), FITTED.astype(float), 255)


def state_of(name):
    return RECIPES[name].make().fit(FITTED).to_torch().state_dict()


def test_every_normaliser_arrives_in_a_new_process_by_torch_and_safetensors(tmp_path):
    from safetensors.torch import save_file

    for name in RECIPES:
        torch.save(state_of(name), tmp_path / f"{name}.pt")
        save_file(state_of(name), tmp_path / f"{name}.safetensors")
    script = """
        import pathlib, sys
        import numpy as np, torch
        from safetensors.torch import load_file
        from imgnorm.nn import Normalize
        from tests.fixtures.make import QUERY

        x, module = torch.from_numpy(QUERY), Normalize().eval()
        for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
            is_torch = path.suffix == ".pt"
            state = torch.load(path, weights_only=True) if is_torch else load_file(path)
            module.load_state_dict(state)
            torch.compiler.reset()
            run = module if is_torch else torch.compile(module, fullgraph=True, backend="aot_eager")
            np.save(f"{path}.npy", run(x))
    """
    processes.run(script, tmp_path)
    for name in RECIPES:
        for ending in ("pt", "safetensors"):
            assert_close(np.load(tmp_path / f"{name}.{ending}.npy"), expected(name), 2e-5)


def test_jitter_goes_on_with_its_draws():
    norm = RECIPES["jitter"].make().fit(FITTED)
    module, blank = norm.to_torch(), Normalize()
    module(x)
    blank.load_state_dict(module.state_dict())
    _, drawn = [norm.augment(QUERY, return_params=True)[1] for _ in range(2)]
    contrast, light = (drawn[key].reshape(-1, 1, 1, 1) for key in ("contrast", "illumination"))
    mean, std = FITTED.mean((0, 2, 3), keepdims=True), FITTED.std((0, 2, 3), keepdims=True)
    assert_close(blank(x).numpy(), (((QUERY - mean) * contrast + light) * 0.5 / std)[..., ::-1])


def test_a_blank_module_is_an_error_to_call_but_can_be_saved_and_copied():
    twin = Normalize()
    twin.load_state_dict(state_of("z"))
    twin.load_state_dict(copy.deepcopy(Normalize()).state_dict())
    with pytest.raises(RuntimeError, match="blank.*load_state_dict"):
        twin(x)
    with pytest.raises(RuntimeError, match="Missing key"):
        twin.load_state_dict({})
    with pytest.raises(TypeError, match="blank"):
        Normalize(max_value="auto")
    assert repr(twin) == "Normalize()"


@pytest.mark.parametrize("assign", [False, True])
def test_a_blank_module_built_on_the_meta_device_loads(assign):
    module = Normalize().to("meta")
    module.load_state_dict(state_of("z_clipped"), assign=assign)
    assert_close(module(x).numpy(), expected("z_clipped"))


@pytest.mark.parametrize(
    ("norm", "setting"),
    [
        (VGG16MeanSubtractor(input_order="RGB"), "model_order"),
        (PerImageNormalizer(), "per-image"),
        (ZNormalizer(max_value="auto"), "max_value"),
        (ZNormalizer(nodata=3), "nodata"),
        (ZNormalizer(dtype="uint8"), "integer dtype"),
    ],
)
def test_a_module_with_other_settings_keeps_them_and_warns(norm, setting):
    module, state = Normalize(0, 1), norm.fit(FITTED).to_torch().state_dict()
    with pytest.warns(DataWarning, match=rf"{setting}.*Normalize\(\)"):
        module.load_state_dict(state)
    assert module._settings["units"]["max_value"] is None


@pytest.mark.parametrize("name", ["z", "z_clipped", "mean_image"])
def test_a_checkpoint_of_the_first_version_fills_a_blank_with_a_warning(name):
    state = torch.load(HERE / "v1" / f"{name}.state_dict.pt", weights_only=True)
    model = torch.nn.Sequential(Normalize())
    with pytest.warns(DataWarning, match="defaults"):
        model.load_state_dict({f"0.{key}": value for key, value in state.items()}, strict=True)
    assert_close(model(x).numpy(), expected(name), 2e-5)


def test_it_survives_averaging_and_casting():
    model = torch.nn.Sequential(make_imagenet_normalizer(), torch.nn.Conv2d(3, 1, 1))
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999), use_buffers=True)
    shadow = {key: value.clone() for key, value in model.state_dict().items()}
    for _ in range(200):
        averaged.update_parameters(model)
        shadow = {key: 0.999 * shadow[key] + 0.001 * v for key, v in model.state_dict().items()}
    cast = shadow | {"0.settings": shadow["0.settings"].bfloat16()}
    for state in (averaged.module.state_dict(), shadow, cast):
        restored = torch.nn.Sequential(Normalize(), torch.nn.Conv2d(3, 1, 1))
        restored.load_state_dict(state)
        assert_close(restored[0](x).numpy(), imagenet(QUERY))


def test_checkpoints_of_fits_on_different_data_can_be_averaged():
    parts = [FITTED, FITTED // 2]
    a, b = (ZNormalizer().fit(part).to_torch().state_dict() for part in parts)
    mean, std = (np.mean([f(part, (0, 2, 3)) for part in parts], 0) for f in (np.mean, np.std))
    for module in (Normalize(), ZNormalizer().fit(FITTED).to_torch()):
        module.load_state_dict({key: (a[key] + b[key]) / 2 for key in a})
        assert_close(module(x).numpy(), (QUERY - mean[:, None, None]) / std[:, None, None], 2e-5)


@pytest.mark.parametrize("name", RECIPES)
def test_every_key_is_a_buffer(name):
    module, blank = RECIPES[name].make().fit(FITTED).to_torch(), Normalize()
    blank.load_state_dict(module.state_dict())
    for each in (module, blank):
        assert each.state_dict().keys() == dict(each.named_buffers()).keys()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit.trace")
def test_a_checkpoint_goes_into_what_torch_makes_of_a_module():
    module, state = Normalize([0.0] * 3, [1.0] * 3), state_of("z")
    for made in (torch.export.export(module, (x,)).module(), torch.jit.trace(module, x)):
        made = copy.deepcopy(made)
        made.load_state_dict(state, strict=True)
        assert_close(made(x).numpy(), expected("z"), 2e-5)
    called = torch.func.functional_call(module, state, (x,), strict=True)
    assert_close(called.numpy(), expected("z"), 2e-5)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_the_first_version_loads_as_a_partial_one(tmp_path):
    import torch.distributed.checkpoint as dcp

    dcp.save(torch.load(HERE / "v1" / "z.state_dict.pt"), checkpoint_id=tmp_path)
    module = Normalize([0.0] * 3, [1.0] * 3)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state := module.state_dict(), checkpoint_id=tmp_path, planner=planner)
    module.load_state_dict(state)
    assert_close(module(x).numpy(), expected("z"), 2e-5)


def test_loading_in_inference_mode_leaves_the_buffers_writable():
    module = Normalize([0.0] * 3, [1.0] * 3)
    with torch.inference_mode():
        module.load_state_dict(state_of("z"))
    assert not any(buffer.is_inference() for buffer in module.buffers())


def rewritten(state, old, new):
    text = state["settings"][4:-1].byte().numpy().tobytes()
    assert old in text and json.loads(text)
    text = text.replace(old, new)
    return state | {"settings": torch.tensor([*zlib.crc32(text).to_bytes(4, "big"), *text, 0])}


DAMAGE = {
    "checksum": lambda s: s | {"settings": s["settings"].roll(1)},
    "checksum is": lambda s: s | {"settings": s["settings"][:3] * np.nan},
    "version 99": lambda s: rewritten(s, b'"version": 2', b'"version": 99'),
    "layout": lambda s: rewritten(s, b"NCHW", b"NNNN"),
    "scale": lambda s: rewritten(s, b'"scale"', b'"other"'),
    "std must be positive": lambda s: s | {"std": -s["std"]},
    "low must not": lambda s: s | {"low": s["high"] + 1},
}


@pytest.mark.parametrize("make", [Normalize, lambda: RECIPES["fixed"].make().to_torch()])
@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_or_newer_checkpoint_changes_nothing(cause, make):
    module = make()
    module.load_state_dict(state_of("fixed"))
    with pytest.raises(ValueError, match=cause):
        module.load_state_dict(DAMAGE[cause](state_of("z_clipped")))
    assert_close(module(x).numpy(), expected("fixed"))


def test_a_missing_or_misshapen_buffer_changes_nothing():
    blank, state = Normalize(), state_of("mean_image")
    with pytest.raises(ValueError, match="lacks.*mean_image"):
        blank.load_state_dict({key: state[key] for key in state.keys() - {"mean_image"}})
    module = RECIPES["mean_image"].make().fit(FITTED).to_torch()
    with pytest.raises(RuntimeError, match="size mismatch for mean_image"):
        module.load_state_dict(
            state | {"std": torch.tensor(9.0), "mean_image": torch.ones(3, 2, 2)}
        )
    assert_close(module(x).numpy(), expected("mean_image"), 2e-5)
