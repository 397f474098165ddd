"""A state_dict holds the whole normaliser, and a blank module becomes it."""

import copy
import json
import zlib

import numpy as np
import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from imgnorm import PerImageNormalizer, ZNormalizer, save
from imgnorm._core.serialization import FORMAT_VERSION
from imgnorm.nn import Normalize, make_imagenet_normalizer
from tests import processes
from tests.fixtures.make import FITTED, HERE, QUERY
from tests.oracle import assert_close, imagenet, standardised
from tests.recipes import RECIPES

x = torch.from_numpy(QUERY)


def expected(name):
    return RECIPES[name].formula(QUERY.astype(float), FITTED.astype(float), 255)


def state_of(name):
    return RECIPES[name].make().fit(FITTED).to_torch().state_dict()


@pytest.mark.slow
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
    ("name", "setting"),
    [
        ("vgg16", "model_order.*model_max_value"),
        ("per_image_z", "per-image method"),
        ("z_clipped", "buffers"),
        ("mean_image", "buffers"),
        ("jitter", "scale.*mirror"),
    ],
)
def test_a_checkpoint_of_another_meaning_does_not_load(name, setting):
    module, blank = Normalize(1, 2), Normalize().eval()
    with pytest.raises(ValueError, match=rf"{setting}.*blank Normalize\(\)"):
        module.load_state_dict(state_of(name))
    assert_close(module(x).numpy(), (QUERY - 1.0) / 2)
    blank.load_state_dict(state_of(name))
    assert_close(blank(x).numpy(), expected(name), 2e-5)


@pytest.mark.parametrize("other", [{"method": "robust"}, {"percentiles": (1, 99), "clip": True}])
def test_another_per_image_method_does_not_load(other):
    with pytest.raises(ValueError, match="per-image method"):
        PerImageNormalizer(**other).to_torch().load_state_dict(state_of("per_image_z"))


@pytest.mark.parametrize(
    ("options", "given"),
    [
        ({"input_order": "BGR", "max_value": "auto"}, x.flip(1)),
        ({"layout": "NHWC", "output_layout": "NCHW", "max_value": 255}, x.permute(0, 2, 3, 1)),
        ({"max_value": 4080, "dtype": "float64", "on_mismatch": "warn"}, x.short() * 16),
        ({"nodata": [-1, -2], "fill_value": 0, "key": "a"}, x / 255),
    ],
)
def test_a_module_keeps_its_own_description_of_the_input_without_a_word(options, given):
    module = Normalize(0, 1, **options)
    module.load_state_dict(state_of("z_of_stds"))
    assert_close(module(given).numpy(), expected("z_of_stds"))


def test_a_checkpoint_brings_the_range_that_it_expects():
    module = Normalize(0, 1)
    module.load_state_dict(state_of("imagenet"))
    with pytest.raises(ValueError, match="uint8.*max_value=255"):
        module(x)
    module.load_state_dict(state_of("z"))
    assert_close(module(x).numpy(), expected("z"))
    with pytest.raises(ValueError, match=r"seems to be in 0\.\.1"):
        module(x / 255)


@pytest.mark.parametrize("fitted", [FITTED, FITTED * np.float32(1.7) - 200])
def test_a_max_value_needs_statistics_in_its_range(fitted):
    module = Normalize(0.5, 0.5, max_value="auto")
    with pytest.raises(ValueError, match="without a max_value.*module without max_value"):
        module.load_state_dict(ZNormalizer().fit(fitted).to_torch().state_dict())
    assert_close(module(x).numpy(), QUERY / 127.5 - 1)
    module.load_state_dict(ZNormalizer().fit(FITTED / 255).to_torch().state_dict())
    assert_close(module(x).numpy(), expected("z"))


def test_a_swap_of_channels_is_not_lost():
    state = ZNormalizer(input_order="BGR").fit(FITTED[:, ::-1]).to_torch().state_dict()
    with pytest.raises(ValueError, match="input_order='BGR', or input_order='RGB'"):
        Normalize(0, 1).load_state_dict(state)
    for order, given in ("BGR", x.flip(1)), ("RGB", x):
        module = Normalize(0, 1, input_order=order)
        module.load_state_dict(state)
        assert_close(module(given).numpy(), expected("z"))


def test_several_nodata_values_and_the_robust_method_are_saved():
    blank = Normalize()
    blank.load_state_dict(Normalize(0, 2, nodata=[60, 61], fill_value=-1).state_dict())
    assert_close(blank(x).numpy(), np.where(np.isin(QUERY, [60, 61]), -1, QUERY / 2))
    blank.load_state_dict(PerImageNormalizer("robust").to_torch().state_dict())
    low, middle, high = np.percentile(QUERY, (25, 50, 75), (2, 3), keepdims=True)
    assert_close(blank(x).numpy(), (QUERY - middle) / (high - low))


@pytest.mark.parametrize("name", ["z", "z_clipped", "mean_image"])
def test_a_checkpoint_without_settings_fills_a_blank_only_on_request(name):
    state = torch.load(HERE / "v1" / f"{name}.state_dict.pt", weights_only=True)
    with pytest.raises(ValueError, match="not its settings.*on_mismatch='ignore'"):
        Normalize().load_state_dict(state)
    model = torch.nn.Sequential(Normalize(on_mismatch="ignore"))
    model.load_state_dict({f"0.{key}": value for key, value in state.items()}, strict=True)
    assert_close(model(x).numpy(), expected(name), 2e-5)


def from_version_2(fitted):
    """It held the brightest pixel."""
    state = torch.load(HERE / "v2" / "z.state_dict.pt", weights_only=True)
    state["settings"][-1] = fitted.max()
    state["mean"], state["std"] = (torch.tensor(f(fitted, (0, 2, 3))) for f in (np.mean, np.std))
    module = Normalize()
    module.load_state_dict(state)
    return lambda X: module(torch.from_numpy(X)).numpy()


def test_the_brightest_pixel_of_version_2_raises_no_false_alarm(rng):
    radar = rng.lognormal(-3, 1.5, (8, 3, 16, 16)) * np.logspace(-1, 1, 8).reshape(-1, 1, 1, 1)
    hot = rng.integers(0, 256, radar.shape) / 255
    hot[0, 0, 0, 0] = 50
    for X in (radar.clip(0, 50), hot, rng.integers(0, 244, radar.shape, "uint16")):
        normalize = from_version_2(X)
        assert_close(np.stack([normalize(frame) for frame in X]), standardised(X), 2e-5)


def test_the_brightest_pixel_of_version_2_still_catches_mistakes(rng):
    X = rng.integers(0, 244, (2, 3, 16, 16), "uint8")
    for fitted, given in (X, X / 255), (X / 255, X), (X / 248, X * 1.0), (X * 200.0, X):
        with pytest.raises(ValueError, match="expects (0..1|0..255|another range)"):
            from_version_2(fitted)(given)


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


@pytest.mark.parametrize("other", [FITTED // 2, FITTED / 1.1, FITTED - 100.0, FITTED * 9.0])
def test_checkpoints_of_fits_on_different_data_can_be_averaged(other):
    parts = [FITTED, other]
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


@pytest.mark.slow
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
    text = state["settings"][4:-2].byte().numpy().tobytes()
    assert old in text and json.loads(text)
    text = text.replace(old, new)
    return state | {"settings": torch.tensor([*zlib.crc32(text).to_bytes(4, "big"), *text, 0, 0])}


DAMAGE = {
    "checksum": lambda s: s | {"settings": s["settings"].roll(1)},
    "checksum is": lambda s: s | {"settings": s["settings"][:3] * np.nan},
    "version 99": lambda s: rewritten(s, b'"version": %d' % FORMAT_VERSION, b'"version": 99'),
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
    with pytest.raises(ValueError, match="differ in their channels"):
        module.load_state_dict(state | {"std": torch.ones(2)})
    assert_close(module(x).numpy(), expected("mean_image"), 2e-5)


def test_a_mean_image_of_another_size_loads():
    module = RECIPES["mean_image"].make().fit(FITTED[:, :1, :2]).to_torch()
    module.load_state_dict(state_of("mean_image"))
    assert_close(module(x).numpy(), expected("mean_image"), 2e-5)


@pytest.mark.parametrize("name", ["fixed", "per_image_percentiles", "jitter"])
def test_the_settings_are_described_as_in_the_normalisers_json(name, tmp_path):
    norm = RECIPES[name].make().fit(FITTED)
    save(norm, tmp_path / "norm.json")
    document = json.loads((tmp_path / "norm.json").read_text())
    settings = json.loads(norm.to_torch().settings[4:-2].byte().numpy().tobytes())
    assert settings.keys() == {"version", "class", "params", "fitted", "internal"}
    shared = settings["params"].keys() & document["params"].keys()
    assert len(shared) >= 5
    for parameter in shared - {"key", "on_mismatch"}:
        assert settings["params"][parameter] == document["params"][parameter]


@pytest.mark.parametrize("name", ["jitter", "per_image_percentiles", "vgg16"])
def test_an_old_checkpoint_and_an_old_pickle_give_the_settings_of_a_new_module(name):
    blank = Normalize()
    blank.load_state_dict(torch.load(HERE / "v3" / f"{name}.state_dict.pt", weights_only=True))
    pickled = torch.load(HERE / "v3" / f"{name}.module.pt", weights_only=False)
    for module in (blank, pickled):
        assert torch.equal(module.settings, state_of(name)["settings"])
