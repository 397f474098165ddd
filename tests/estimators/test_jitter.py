import pickle
import sys

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from torch.utils.data import DataLoader

from imgnorm import (
    FixedNormalizer,
    ImageNetNormalizer,
    JitterNormalizer,
    MeanImageSubtractor,
    MinMaxNormalizer,
    VGG16MeanSubtractor,
    ZNormalizer,
)
from tests import processes
from tests.oracle import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    VGG16_MEAN,
    assert_close,
    from_nchw,
    imagenet,
    standardised,
    to_nchw,
)

EVERYTHING = {"max_contrast": 0.3, "max_illumination": 20, "scale": 0.5, "mirror": "random"}
PROBE = np.array([0, 1], np.float32).reshape(1, 1, 1, 2)  # its result shows all three draws

forks = pytest.mark.skipif(sys.platform != "linux", reason="starts many workers, by forking")


@pytest.fixture
def X(rng):
    return rng.integers(0, 256, (8, 3, 4, 5), np.uint8)


def jitter(normalizer=None, **params):
    normalizer = FixedNormalizer() if normalizer is None else normalizer
    return JitterNormalizer(normalizer, **EVERYTHING | {"random_state": 0} | params)


def jittered(centred, std, drawn, scale=0.5):
    """MXNet's formula, for NCHW."""
    contrast, illumination, mirror = (
        drawn[key][:, None, None, None] for key in ("contrast", "illumination", "mirror")
    )
    Y = (centred * contrast + illumination) * scale / std
    return np.where(mirror, Y[..., ::-1], Y)


def draws_behind(Y):
    """What turned each copy of PROBE into Y."""
    first, second = np.asarray(Y, np.float64).reshape(-1, 2).T / EVERYTHING["scale"]
    return {
        "contrast": abs(second - first),
        "illumination": np.minimum(first, second),
        "mirror": first > second,
    }


def assert_uniform_and_independent(drawn):
    contrast, illumination, mirror = drawn["contrast"], drawn["illumination"], drawn["mirror"]
    assert abs(contrast - 1).max() <= 0.3001
    assert abs(illumination).max() <= 20
    assert stats.kstest(contrast, stats.uniform(0.7, 0.6).cdf).pvalue > 1e-3
    assert stats.kstest(illumination, stats.uniform(-20, 40).cdf).pvalue > 1e-3
    assert stats.binomtest(int(mirror.sum()), len(mirror)).pvalue > 1e-3
    assert abs(np.corrcoef([contrast, illumination, mirror]) - np.eye(3)).max() < 0.06


@pytest.mark.parametrize("n_channels", [1, 2, 3, 4])
def test_one_draw_serves_all_of_an_images_channels(backend, rng, n_channels):
    X = rng.integers(0, 256, (8, n_channels, 4, 5), np.uint8)
    mean, std = 100.0 + 9 * np.arange(n_channels), 50.0 + 7 * np.arange(n_channels)
    norm = jitter(FixedNormalizer(mean, std, **backend.params))
    Y, drawn = norm.augment(backend.put(X), return_params=True)
    assert 0 < drawn["mirror"].sum() < 8
    assert_close(backend.get(Y), jittered(X - mean[:, None, None], std[:, None, None], drawn))


@pytest.mark.parametrize(
    ("layout", "output_layout"),
    [("NHWC", None), ("NHWC", "NCHW"), ("NCHW", "NHWC"), ("WCNH", None)],
)
def test_mirror_reverses_the_width_wherever_it_is(backend, X, layout, output_layout):
    inner = FixedNormalizer(120, 60, layout=layout, output_layout=output_layout, **backend.params)
    given = backend.put(np.ascontiguousarray(from_nchw(X, layout)))
    Y, drawn = jitter(inner).augment(given, return_params=True)
    assert_close(to_nchw(backend.get(Y), output_layout or layout), jittered(X - 120.0, 60, drawn))


@pytest.mark.parametrize("layout", ["NHW", "CHW", "NDHW", "NTCHW"])
def test_frames_and_slices_of_one_image_share_its_draw(backend, X, layout):
    given = {"NHW": X[:, 0], "CHW": X[0], "NDHW": X, "NTCHW": X.reshape(4, 2, 3, 4, 5)}[layout]
    inner = FixedNormalizer(120, 60, layout=layout, **backend.params)
    Y, drawn = jitter(inner).augment(backend.put(given), return_params=True)
    shape = (len(given) if "N" in layout else 1, -1, 4, 5)
    assert_close(backend.get(Y).reshape(shape), jittered(given.reshape(shape) - 120.0, 60, drawn))


@pytest.mark.parametrize("kind", ["z", "clipped", "imagenet", "vgg16", "mean image"])
def test_illumination_is_in_the_units_of_the_wrapped_mean(backend, X, kind):
    mean, std = X.mean((0, 2, 3), keepdims=True), X.std((0, 2, 3), keepdims=True)
    inner, centred, std = {
        "z": (ZNormalizer(), X - mean, std),
        "clipped": (FixedNormalizer(120, 60, clip_range=(50, 200)), X.clip(50, 200) - 120.0, 60),
        "imagenet": (ImageNetNormalizer(), X / 255 - IMAGENET_MEAN, IMAGENET_STD),
        "vgg16": (VGG16MeanSubtractor(input_order="RGB"), X[:, ::-1] - VGG16_MEAN, 1),
        "mean image": (MeanImageSubtractor(std=60), X - X.mean(0), 60),
    }[kind]
    norm = jitter(inner.set_params(**backend.params)).fit(backend.put(X))
    Y, drawn = norm.augment(backend.put(X), return_params=True)
    assert_close(backend.get(Y), jittered(centred, std, drawn), 2e-5)


def test_jittered_bytes_are_rounded_and_clipped(backend, X):
    norm = jitter(FixedNormalizer(0, 100, dtype="uint8", **backend.params))
    Y, drawn = norm.augment(backend.put(X), return_params=True)
    assert backend.get(Y).dtype == np.uint8
    assert abs(backend.get(Y) - jittered(X, 100, drawn).clip(0, 1) * 255).max() <= 0.5001


def test_fill_value_is_mirrored_but_not_jittered(backend, X):
    X[:, :, 1, 0] = 7
    norm = jitter(FixedNormalizer(120, 60, nodata=7, fill_value=-9, **backend.params))
    Y, drawn = norm.augment(backend.put(X), return_params=True)
    expected = jittered(np.where(X == 7, np.nan, X - 120.0), 60, drawn)
    assert_close(backend.get(Y), np.nan_to_num(expected, nan=-9))


def test_mirror_in_place_does_not_read_what_it_has_written(backend, X):
    norm = jitter(FixedNormalizer(120, 60, copy=False, **backend.params), mirror=True)
    Y, drawn = norm.augment(backend.put(X.astype(np.float32)), return_params=True)
    assert drawn["mirror"].all()
    assert_close(backend.get(Y), jittered(X - 120.0, 60, drawn))


def test_draws_line_up_with_a_list_that_has_gaps(backend, X):
    images = [backend.put(X[0]), None, backend.put(X[2:])]
    norm = jitter(FixedNormalizer(120, 60, **backend.params))
    (first, gap, rest), drawn = norm.augment(images, return_params=True)
    expected = jittered(X - 120.0, 60, drawn)
    assert gap is None
    assert_close(backend.get(first), expected[0])
    assert_close(backend.get(rest), expected[2:])


@pytest.mark.parametrize("mirror", [False, True, "random"])
def test_pipeline_never_jitters_and_inverts(backend, X, mirror):
    inner = MeanImageSubtractor(std=60, model_order="BGR", input_order="RGB", **backend.params)
    norm = jitter(inner, mirror=mirror)
    Y = make_pipeline(norm).fit_transform(backend.put(X))
    expected = (X - X.mean(0))[:, ::-1] * 0.5 / 60
    assert_close(backend.get(Y), expected[..., ::-1] if mirror is True else expected)
    np.testing.assert_array_equal(backend.get(norm.inverse_transform(Y, dtype="uint8")), X)


def test_defaults_draw_nothing(X):
    Y, drawn = JitterNormalizer(ImageNetNormalizer()).augment(X, return_params=True)
    assert_close(Y, imagenet(X))
    assert {key: values.tolist() for key, values in drawn.items()} == {
        "contrast": [1] * 8,
        "illumination": [0] * 8,
        "mirror": [False] * 8,
    }


def test_draws_are_uniform_within_a_call_and_across_calls():
    norm = jitter()
    assert_uniform_and_independent(draws_behind(norm.augment(PROBE.repeat(4000, 0))))
    assert_uniform_and_independent(draws_behind([norm.augment(PROBE) for _ in range(3000)]))


@pytest.mark.parametrize("seeded", [int, np.random.RandomState, np.random.default_rng])
def test_calls_differ_but_a_run_repeats_under_its_seed(seeded):
    def run(seed):
        norm = jitter(random_state=seeded(seed))
        return [norm.augment(PROBE).tobytes() for _ in range(3)]

    assert run(0) == run(0)
    assert len({*run(0), *run(1)}) == 6


def test_without_a_seed_draws_follow_numpys_global_one(monkeypatch):
    def run(seed):
        monkeypatch.setattr(np.random.mtrand, "_rand", np.random.RandomState(seed))
        norm = jitter(random_state=None)
        return [norm.augment(PROBE).tobytes() for _ in range(3)]

    assert run(0) == run(0)
    assert len({*run(0), *run(1)}) == 6


def test_partial_fit_and_pickling_do_not_replay_draws():
    norm = jitter()
    results = [norm.augment(PROBE), norm.partial_fit(PROBE).augment(PROBE)]
    results.append(pickle.loads(pickle.dumps(norm)).augment(PROBE))
    assert len({result.tobytes() for result in results}) == 3


def epochs(kind, seed, **options):
    """The result for each of four images, in two epochs of two workers."""
    torch.manual_seed(seed)
    norm = jitter(random_state=0 if "seeded" in kind else None)
    function = norm.to_torch() if "module" in kind else norm.augment
    loader = DataLoader(
        list(torch.from_numpy(PROBE.repeat(4, 0))),
        batch_size=None,
        collate_fn=function,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=120,
        **options,
    )
    function(torch.from_numpy(PROBE))  # so that the workers inherit a compiled kernel
    return [image.numpy().tobytes() for _ in range(2) for image in loader]


@forks
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", ["augment", "seeded augment", "module", "seeded module"])
def test_workers_and_epochs_differ_but_a_run_repeats(kind, persistent):
    results = epochs(kind, 0, persistent_workers=persistent)
    assert len(set(results)) == 8
    assert results == epochs(kind, 0, persistent_workers=persistent)


def run_as_rank(rank, folder):
    store = torch.distributed.FileStore(str(folder / "store"), 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    torch.manual_seed(0)
    results = [jitter().augment(PROBE).tobytes()]
    results.append(jitter(random_state=None).to_torch()(PROBE).tobytes())
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(results))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@forks
def test_ranks_that_share_a_seed_draw_differently(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", processes.LOOPBACK)
    jitter().augment(PROBE)
    torch.multiprocessing.start_processes(run_as_rank, (tmp_path,), 2, start_method="fork")
    first, second = (pickle.loads((tmp_path / f"{r}.pickle").read_bytes()) for r in range(2))
    assert len({*first, *second}) == 4


@forks
def test_workers_of_different_ranks_draw_differently(monkeypatch):
    results = set()
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        results.update(epochs("seeded augment", 0))
    assert len(results) == 16


@pytest.mark.parametrize("requires_grad", [False, True])
def test_module_jitters_in_training_mode_only(backend, requires_grad):
    x = torch.as_tensor(backend.put(PROBE.repeat(4000, 0))).requires_grad_(requires_grad)
    module = jitter().to_torch().to(x.device)
    assert_uniform_and_independent(draws_behind(module(x).detach().cpu()))
    assert not torch.equal(module(x), module(x))
    torch.testing.assert_close(module.eval()(x), x * 0.5)
    torch.testing.assert_close(module.train().inverse(x * 0.5), x)


def test_compiled_module_draws_afresh_each_time():
    torch.manual_seed(0)
    module = torch.compile(jitter(random_state=None).to_torch(), fullgraph=True, backend="eager")
    x = torch.from_numpy(PROBE.repeat(4000, 0))
    assert_uniform_and_independent(draws_behind(module(x)))
    assert not torch.equal(module(x), module(x))


def test_wrapped_normaliser_is_used_as_it_is_and_never_changed(X):
    inner = ZNormalizer().fit(X[:3])
    norm = JitterNormalizer(inner)
    assert_close(norm.transform(X[:3]), standardised(X[:3]))
    assert_close(norm.partial_fit(X[3:]).transform(X), standardised(X))
    assert_close(norm.fit(X[3:]).transform(X[3:]), standardised(X[3:]))
    assert inner.n_samples_seen_ == 3
    with pytest.raises(NotFittedError):
        clone(norm).augment(X)


def test_weights_and_merging_reach_the_wrapped_normaliser(X):
    first = JitterNormalizer(ZNormalizer(), random_state=0).fit(X[:4], sample_weight=[1, 1, 0, 0])
    merged = first.merge(JitterNormalizer(ZNormalizer(), random_state=1).fit(X[2:]))
    assert_close(merged.transform(X), standardised(X))
    with pytest.raises(ValueError, match="scale"):
        first.merge(JitterNormalizer(ZNormalizer(), scale=2).fit(X))


def test_wrapped_parameter_set_after_fitting_takes_effect(X):
    norm = JitterNormalizer(ZNormalizer()).fit(X)
    norm.transform(X)
    Y = norm.set_params(normalizer__layout="NHWC").transform(from_nchw(X, "NHWC"))
    assert_close(to_nchw(Y, "NHWC"), standardised(X))
    assert_close(norm.set_params(normalizer=ImageNetNormalizer()).transform(X), imagenet(X))


@pytest.mark.parametrize("method", ["fit", "transform", "augment"])
@pytest.mark.parametrize(
    "params",
    [
        {"max_contrast": -0.1},
        {"max_contrast": 1.5},
        {"max_illumination": np.nan},
        {"scale": 0},
        {"mirror": "yes"},
        {"mirror": 0.5},
        {"random_state": -1},
        {"random_state": "0"},
        {"normalizer": MinMaxNormalizer()},
    ],
    ids=str,
)
def test_bad_parameter_is_named(X, params, method):
    with pytest.raises((ValueError, TypeError), match=next(iter(params))):
        getattr(jitter(**params), method)(X)


def test_mirror_needs_a_width():
    with pytest.raises(ValueError, match="layout with W"):
        jitter(FixedNormalizer(layout="NC")).augment(np.zeros((2, 3)))


def test_a_call_that_fails_uses_up_no_draws():
    X = np.zeros((4, 3, 2, 2), "uint8")
    fresh, failed = (
        JitterNormalizer(ImageNetNormalizer(), max_contrast=0.5, random_state=0) for _ in "ab"
    )
    with pytest.raises(ValueError, match="channel"):
        failed.augment(X[:, :2])
    np.testing.assert_array_equal(failed.augment(X), fresh.augment(X))
