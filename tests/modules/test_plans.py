"""A module follows its buffers, however they are written."""

import numpy as np
import pytest
import torch

from imgnorm import JitterNormalizer, MeanImageSubtractor
from imgnorm._backends.backend import Backend
from imgnorm._backends.torch import devices
from imgnorm._modules.plans import DevicePlan, PlanCache
from imgnorm.nn import Normalize
from tests.oracle import assert_close

MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.25, 0.3])


@pytest.fixture
def X(rng):
    return rng.integers(0, 256, (2, 3, 12, 16), "uint8")


@pytest.fixture
def place(backend, monkeypatch):
    """Puts a module on the back end. With torch on the CPU, that stands in for a device."""

    def device_plan(module, inverse, dtype):
        """One for the module's whole life, so that only reading the buffers can follow them."""
        if (inverse, dtype) not in plans:
            own = {"read_formula": module._formula, "inverse": inverse, "inverse_type": dtype}
            buffers = module._arrays()
            plan = DevicePlan(module._formula(), Backend("torch"), buffers=buffers, **own)
            plans[inverse, dtype] = plan
        return plans[inverse, dtype]

    plans = {}
    if backend.name in ("plain", "interpreter"):
        monkeypatch.setattr(Normalize, "_plan", device_plan)
        monkeypatch.setattr(PlanCache, "find", lambda _, buffers, key: plans.get(key))
    return lambda module: module.cuda() if backend.name == "cuda" else module


def run(function, backend, X):
    return function(torch.as_tensor(backend.put(X))).detach().cpu().numpy()


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
def test_writes_to_mean_std_and_bounds(backend, place, X, dtype):
    options = {"max_value": 255, "input_order": "BGR", "dtype": dtype}
    module = place(Normalize([0, 0, 0], [1, 1, 1], clip_range=(0, 1), **options))
    run(module, backend, X)
    module.mean.data.copy_(torch.tensor(MEAN))
    module.std.data.copy_(torch.tensor(STD))
    module.high.data.fill_(0.7)
    expected = ((X[:, ::-1] / 255).clip(0, 0.7) - MEAN[:, None, None]) / STD[:, None, None]
    if dtype == "uint8":
        assert np.abs(run(module, backend, X) - expected.clip(0, 1) * 255).max() <= 0.501
    else:
        assert_close(run(module, backend, X), expected, 2e-6 if dtype == "float32" else 1e-14)


def test_a_write_to_the_mean_image(backend, place, rng):
    X = (rng.normal(size=(2, 3, 12, 16)) + 1e4).astype("float32")
    module = place(MeanImageSubtractor().fit(X + 5).to_torch())
    run(module, backend, X)
    module.mean_image.data.copy_(torch.tensor(X.mean(0, "float64")))
    assert_close(run(module, backend, X), X - X.mean(0, "float64"))


def test_a_large_mean_loses_no_digits(backend, place, rng):
    X = (rng.normal(size=(2, 3, 4, 4)) + 1e4).astype("float32")
    module = place(Normalize(1e4 + 0.1234567, [1, 2, 3]))
    expected = (X.astype("float64") - (1e4 + 0.1234567)) / np.reshape([1, 2, 3], (3, 1, 1))
    assert_close(run(module, backend, X), expected)


def test_the_inverse_and_autograd_follow_too(backend, place, X):
    module, floats = place(Normalize(0, 1)), X.astype("float32")
    for mean in (0, 3):
        module.mean.data.fill_(mean)
        assert_close(run(module.inverse, backend, floats), floats + mean)
        assert_close(run(lambda x: module(x.requires_grad_()), backend, floats), floats - mean)


def test_a_known_form_takes_the_short_way_until_anything_changes(X, monkeypatch):
    module, x = Normalize(0, 1), torch.from_numpy(X)
    module(x)
    with monkeypatch.context() as patch:
        patch.setattr(Normalize, "_map_sample", None)
        assert_close(module(x).numpy(), X)
    module.std.data = torch.tensor(2.0, dtype=torch.float64)
    assert_close(module(x).numpy(), X / 2)
    module.share_memory().mean.numpy()[...] = 1
    assert_close(module(x).numpy(), (X - 1.0) / 2)
    module.mean.requires_grad_()
    assert module(x).requires_grad


def test_jitter_sends_a_mean_image_to_a_device_once(X, monkeypatch):
    sent, send = [], devices.send_constant
    monkeypatch.setattr(
        devices, "send_constant", lambda array, to: sent.append(array) or send(array, to)
    )
    norm = JitterNormalizer(MeanImageSubtractor(backend="torch"), max_contrast=0.5)
    for fitted in (X, X // 2 + 100):
        norm.fit(fitted)
        for _ in range(3):
            Y, drawn = norm.augment(torch.from_numpy(X), return_params=True)
            contrast = drawn["contrast"].reshape(-1, 1, 1, 1)
            assert_close(Y.numpy(), (X - fitted.mean(0)) * contrast, 2e-5)
    assert [np.ndim(array) for array in sent].count(4) == 2
