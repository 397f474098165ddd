"""Stretches, quantile maps, histogram matching and whitening, in both sorts of module."""

import copy
import io
import pickle
from functools import partial
from itertools import product

import numpy as np
import onnxruntime
import pytest
import torch
from sklearn.preprocessing import QuantileTransformer

from imgnorm import (
    FixedNormalizer,
    GroupedNormalizer,
    HistogramMatcher,
    QuantileNormalizer,
    Stretch,
    WhiteningNormalizer,
    ZNormalizer,
)
from imgnorm.nn import Normalize
from tests.oracle import assert_close, from_nchw, standardised

pytestmark = pytest.mark.filterwarnings(
    "ignore:`torch.jit", "ignore::torch.jit.TracerWarning", "ignore:n_quantiles"
)


def images(seed, shape=(4, 3, 6, 8)):
    """Bytes whose channels are correlated, as a photograph's are."""
    rng = np.random.default_rng(seed)
    shared = rng.integers(1, 180, (shape[0], 1, *shape[2:]))
    return (shared + rng.integers(0, 70, shape)).astype("uint8")


FITTED, OTHER, QUERY = images(0), images(1, (2, 3, 6, 8)) // 2 + 1, images(2)
x = torch.from_numpy(QUERY)
EACH_CHANNEL = [None, Stretch("db", floor=40), Stretch("asinh", scale=20)]


def on_table(function, X, seen):
    """Call a function of two tables that have a row for each pixel."""
    tables = [np.moveaxis(each, 1, -1).reshape(-1, X.shape[1]).astype(float) for each in (X, seen)]
    return np.moveaxis(function(*tables).reshape(len(X), *X.shape[2:], -1), -1, 1)


def z_score(curve, table, seen):
    return (curve(table) - curve(seen).mean(0)) / curve(seen).std(0)


def each_channel(table):
    first, second, third = table.T
    return np.stack([first, 10 * np.log10(np.maximum(second, 40)), np.arcsinh(third / 20)], 1)


def quantiles(distribution, table, seen):
    oracle = QuantileTransformer(output_distribution=distribution, n_quantiles=100, subsample=None)
    return oracle.fit(seen).transform(table)


def whitened(table, seen):
    variances, axes = np.linalg.eigh(np.cov(seen.T, ddof=0))
    return (table - seen.mean(0)) @ (axes / np.sqrt(variances)) @ axes.T


CASES = {
    "log": (partial(ZNormalizer, stretch="log"), partial(z_score, np.log)),
    "log1p under auto": (
        partial(ZNormalizer, stretch="log1p", max_value="auto"),
        partial(z_score, lambda table: np.log1p(table / 255)),
    ),
    "a stretch for each channel": (
        partial(ZNormalizer, stretch=EACH_CHANNEL),
        partial(z_score, each_channel),
    ),
    "uniform": (partial(QuantileNormalizer, n_quantiles=100), partial(quantiles, "uniform")),
    "normal": (
        partial(QuantileNormalizer, "normal", n_quantiles=100),
        partial(quantiles, "normal"),
    ),
    "whitening": (WhiteningNormalizer, whitened),
    "stretched whitening": (
        partial(WhiteningNormalizer, stretch="sqrt"),
        lambda table, seen: whitened(np.sqrt(table), np.sqrt(seen)),
    ),
}
each_case = pytest.mark.parametrize("case", CASES)
each_sort = pytest.mark.parametrize("plain", [False, True])


def fitted(case, X=FITTED, **options):
    return CASES[case][0](**options).fit(X)


def check(y, case, seen=FITTED, X=QUERY):
    assert_close(np.asarray(y), on_table(CASES[case][1], X, seen), 2e-5)


def three_ways(module):
    return module, torch.jit.script(module), torch.fx.symbolic_trace(module)


@each_case
def test_a_module_and_its_copies_also_under_vmap_and_with_leading_axes(case):
    module = fitted(case).to_torch()
    blank = Normalize()
    blank.load_state_dict(module.state_dict())
    for each in (module, blank, pickle.loads(pickle.dumps(module))):
        check(each(x), case)
    check(torch.vmap(module)(x), case)
    check(module(x.unflatten(0, (2, 2))).flatten(0, 1), case)


@pytest.mark.parametrize("case", [case for case in CASES if "each channel" not in case])
def test_the_inverse_gives_the_bytes_back(case):
    module, given = fitted(case).to_torch(), torch.from_numpy(FITTED)
    assert torch.equal(module.inverse(module(given), dtype="uint8"), given)


def test_a_stretch_from_constants_and_its_repr():
    module = Normalize(2, 4, stretch=Stretch("db", floor=10))
    assert_close(module(x).numpy(), (10 * np.log10(QUERY.clip(10).astype(float)) - 2) / 4)
    assert "mean=2.0, std=4.0, max_value=None, stretch={'name': 'db'" in repr(module)
    with pytest.raises(ValueError, match="applies a curve"):
        module.mean_std(None)
    with pytest.raises(ValueError, match="floor"):
        Normalize(0, 1, stretch="log")(x * 0)
    with pytest.raises(TypeError, match="blank"):
        Normalize(stretch="log")


def test_the_repr_names_a_map_that_has_no_mean_and_std():
    assert repr(fitted("normal").to_torch()) == "Normalize(QuantileNormalizer, 'normal')"
    assert repr(fitted("whitening").to_torch()).startswith("Normalize(WhiteningNormalizer, mean=[")


def test_a_matcher_takes_a_table_of_another_length_and_has_no_inverse():
    exposure = pytest.importorskip("skimage.exposure")
    module = HistogramMatcher().fit(OTHER[:1, :, :2]).to_torch()
    module.load_state_dict(HistogramMatcher().fit(FITTED[:1]).to_torch().state_dict())
    expected = [exposure.match_histograms(QUERY[1, c] * 1.0, FITTED[0, c] * 1.0) for c in range(3)]
    assert_close(module(x)[1].numpy(), np.stack(expected))
    assert_close(module(x.unflatten(0, (2, 2)))[0, 1].numpy(), np.stack(expected))
    with pytest.raises(ValueError, match="no inverse"):
        module.inverse(x)
    with pytest.raises(ValueError, match="without plain"):
        HistogramMatcher().fit(FITTED).to_torch(plain=True)


def test_gradients_reach_a_matrix_that_is_made_a_parameter():
    module = fitted("whitening").to_torch()
    module.matrix = torch.nn.Parameter(module.matrix)
    module(x).sum().backward()
    sums = (QUERY - FITTED.mean((0, 2, 3), keepdims=True)).sum((0, 2, 3))
    assert_close(module.matrix.grad.numpy(), np.tile(sums, (3, 1)))


@each_sort
@each_case
def test_a_checkpoint_replaces_another_fit(case, plain):
    module = fitted(case, OTHER[:1]).to_torch(plain=plain)  # It has fewer quantiles too.
    module(x)
    module.load_state_dict(fitted(case).to_torch(plain=plain).state_dict())
    check(module(x), case)


@each_sort
@pytest.mark.parametrize(
    ("case", "other", "cause"),
    [
        ("log", ZNormalizer(), "stretch is None in the checkpoint and 'log' in the module"),
        ("log", ZNormalizer(stretch="sqrt"), "stretch is 'sqrt'"),
        ("log", ZNormalizer(stretch=Stretch("log", floor=3)), "'floor': 3.0"),
        ("uniform", QuantileNormalizer("normal"), "distribution.* is 'normal'"),
        ("uniform", ZNormalizer(), "distribution.* is None"),
        ("whitening", ZNormalizer(), "buffers"),
    ],
)
def test_a_checkpoint_of_another_curve_changes_nothing(case, other, cause, plain):
    module = fitted(case).to_torch(plain=plain)
    with pytest.raises(ValueError, match=cause):
        module.load_state_dict(other.fit(OTHER).to_torch(plain=plain).state_dict())
    check(module(x), case)


@each_sort
def test_one_stretch_and_a_list_that_repeats_it_are_the_same(plain):
    module = ZNormalizer(stretch=["log"] * 3).fit(OTHER).to_torch(plain=plain)
    module.load_state_dict(fitted("log").to_torch(plain=plain).state_dict())
    check(module(x), "log")


def test_small_stretched_statistics_do_not_pass_for_those_of_scaled_input():
    state = Normalize(0.5, 0.3, stretch="log1p").state_dict()
    with pytest.raises(ValueError, match="without a max_value"):
        Normalize(0, 1, stretch="log1p", max_value=255).load_state_dict(state)


@each_sort
@pytest.mark.parametrize(
    ("case", "name", "damage", "cause"),
    [
        ("uniform", "levels", lambda array: array.flip(1), "levels must be finite, and in"),
        ("uniform", "levels", lambda array: array * np.nan, "levels must be finite"),
        ("uniform", "shares", lambda array: array[:, 1:], "one shape"),
        ("uniform", "shares", lambda array: array * 2, "from 0 to 1"),
        ("whitening", "matrix", lambda array: array * 0, "have an inverse"),
        ("whitening", "matrix", lambda array: array[:2], "a row and a column|shapes"),
    ],
)
def test_a_damaged_table_or_matrix_changes_nothing(case, name, damage, cause, plain):
    module, state = fitted(case).to_torch(plain=plain), fitted(case, OTHER).to_torch(plain=plain)
    state = state.state_dict()
    with pytest.raises(ValueError, match=cause):
        module.load_state_dict(state | {name: damage(state[name])})
    check(module(x), case)


def test_settings_that_are_longer_than_their_padding(rng):
    X = rng.uniform(1, 9, (2, 200, 3, 3))
    scales = np.arange(1, 201)
    norm = ZNormalizer(stretch=[Stretch("asinh", scale=scale) for scale in scales]).fit(X)
    state, blank = norm.to_torch().state_dict(), Normalize()
    blank.load_state_dict(state | {"settings": state["settings"].bfloat16()})
    expected = standardised(np.arcsinh(X / scales[:, None, None]))
    assert_close(copy.deepcopy(blank)(torch.from_numpy(X)).numpy(), expected)
    # Tools that load in place need one shape, although the input is described otherwise.
    assert norm.set_params(key="photo").to_torch().settings.shape == state["settings"].shape


@each_case
def test_a_plain_module_on_a_batch_and_on_one_image(case):
    module = fitted(case).to_torch(plain=True)
    assert {buffer.dtype for buffer in module.state_dict().values()} == {torch.float32}
    for each in three_ways(module):
        check(each(x), case)
        check(each(x[1])[None], case, X=QUERY[1:2])


@each_case
def test_a_grouped_module_in_another_layout_and_order(case):
    inner = CASES[case][0](layout="NHWC", output_layout="NCHW", input_order="BGR")
    both = np.concatenate([FITTED, OTHER[:1]])
    norm = GroupedNormalizer(inner).fit(from_nchw(both[:, ::-1], "NHWC"), groups=list("aaaab"))
    given = x.flip(1).permute(0, 2, 3, 1)
    for module in three_ways(norm.to_torch()):
        y = module(given, torch.tensor([0, 0, 1, 1]))
        check(y[:2], case, FITTED, QUERY[:2])
        check(y[2:], case, OTHER[:1], QUERY[2:])
        check(module(given[0], torch.tensor(1))[None], case, OTHER[:1], QUERY[:1])


@pytest.mark.parametrize("case", ["log", "uniform"])
@pytest.mark.parametrize("output_layout", [None, "NCHW", "NWH"])
def test_a_plain_module_for_grey_images_without_a_channel_axis(case, output_layout):
    norm = fitted(case, FITTED[:, 0], layout="NHW", output_layout=output_layout)
    y = norm.to_torch(plain=True)(x[:, 0])
    assert y.ndim == len(output_layout or "NHW")
    y = y.transpose(1, 2) if output_layout == "NWH" else y
    check(y.reshape(4, 1, 6, 8), case, FITTED[:, :1], QUERY[:, :1])


def test_a_plain_module_gives_nan_outside_the_domain_and_fills_what_is_missing():
    norm = FixedNormalizer(stretch="log", nodata=-5, fill_value=7)
    for module in three_ways(norm.to_torch(plain=True)):
        y = module(torch.tensor([[[[np.e, 0, -1, -5, np.nan]]]]))
        assert_close(y.flatten().numpy(), np.array([1, np.nan, np.nan, 7, 7]))


def test_plain_whitening_takes_a_pixel_that_one_channel_lacks_for_missing_in_all():
    holed = x.clone()
    holed[0, 1, 2, 3] = 0
    expected = on_table(whitened, QUERY, FITTED)
    expected[0, :, 2, 3] = 9
    for module in three_ways(fitted("whitening", nodata=0, fill_value=9).to_torch(plain=True)):
        assert_close(module(holed).numpy(), expected, 2e-5)


@pytest.mark.parametrize("n_channels", [3, 12])
def test_plain_whitening_keeps_its_digits_under_autocast_and_far_from_zero(n_channels):
    X = (images(3, (4, n_channels, 6, 8)) + np.float32(1e5)) / np.float32(7)
    module, given = WhiteningNormalizer().fit(X).to_torch(plain=True), torch.from_numpy(X)
    for each in (*three_ways(module), torch.jit.trace(module, given)):
        with torch.autocast("cpu"):
            check(each(given), "whitening", X, X)


def test_a_plain_module_refuses_a_stretch_that_float32_would_blur(rng):
    with pytest.raises(ValueError, match="float32.*without plain"):
        ZNormalizer(stretch="log").fit(rng.normal(1e4, 1, FITTED.shape)).to_torch(plain=True)


EXPORTED = ["a stretch for each channel", "uniform", "normal", "whitening"]
# Compiling takes seconds. Both sorts of module share their curves, so one plain module will do.
COMPILED = [*[(case, False) for case in EXPORTED], ("normal", True)]


@pytest.mark.slow
@pytest.mark.parametrize(("case", "plain"), COMPILED)
def test_under_torch_compile(case, plain):
    torch.compiler.reset()
    module = fitted(case).to_torch(plain=plain)
    check(torch.compile(module, fullgraph=True, backend="aot_eager")(x), case)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("case", "plain", "dynamo"),
    [(*each, True) for each in COMPILED] + list(product(EXPORTED, [False, True], [False])),
)
def test_in_onnx_runtime_with_a_free_batch_size(case, plain, dynamo):
    module, file = fitted(case).to_torch(plain=plain).eval(), io.BytesIO()
    if dynamo:
        shapes = ({0: torch.export.Dim("batch")},)
        program = torch.onnx.export(module, (x[:2],), dynamic_shapes=shapes, dynamo=True)
        file.write(program.model_proto.SerializeToString())
    else:
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(module, (x[:2],), file, dynamo=False, **options)
    (y,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": QUERY})
    check(y, case)
