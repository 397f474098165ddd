"""to_torch(plain=True), and the module of a GroupedNormalizer."""

import numpy as np
import pytest
import torch

from imgnorm import (
    FixedNormalizer,
    GroupedNormalizer,
    ImageNetNormalizer,
    JitterNormalizer,
    MeanImageSubtractor,
    PerImageNormalizer,
    ZNormalizer,
)
from tests.fixtures.make import FITTED, LATER, QUERY
from tests.oracle import assert_close, from_nchw, imagenet, standardised
from tests.recipes import RECIPES

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")
x = torch.from_numpy(QUERY)
PLAIN = [name for name in RECIPES if not name.startswith(("per_image", "matched", "jitter"))]


def three_ways(norm):
    module = norm.to_torch(plain=True)
    assert {buffer.dtype for buffer in module.state_dict().values()} == {torch.float32}
    return module, torch.jit.script(module), torch.fx.symbolic_trace(module)


@pytest.mark.parametrize("name", PLAIN)
def test_every_normaliser_on_a_batch_and_on_one_image(name):
    expected = RECIPES[name].formula(QUERY.astype(float), FITTED.astype(float), 255)
    for module in three_ways(RECIPES[name].make().fit(FITTED)):
        assert_close(module(x).numpy(), expected, 2e-5)
        assert_close(module(x[1]).numpy(), expected[1], 2e-5)


def test_auto_goes_by_the_type():
    words = torch.from_numpy(QUERY.astype("uint16") * 257)
    for module in three_ways(ImageNetNormalizer(input_order="BGR")):
        for given in (x, x.long(), words, x / 255, x.double() / 255):
            assert_close(module(given).numpy(), imagenet(QUERY[:, ::-1]))
        assert module(x.half() / 255).dtype == torch.float16
        with pytest.raises(Exception, match="cannot tell full brightness"):
            module(x.short())


@pytest.mark.parametrize("make", [ZNormalizer, MeanImageSubtractor])
def test_a_large_mean_loses_no_digits(rng, make):
    X = rng.normal(1e4, 1, (4, 2, 3, 3)).astype("float32")
    expected = standardised(X) if make is ZNormalizer else X - X.mean(0, "float64")
    for module in three_ways(make().fit(X)):
        assert_close(module(torch.from_numpy(X)).numpy(), expected)


@pytest.mark.parametrize(
    ("layout", "output_layout"), [("NHWC", None), ("NHWC", "NCHW"), ("NCHW", "NWHC")]
)
def test_layouts_with_a_mean_image_and_a_mirror(layout, output_layout):
    inner = MeanImageSubtractor(layout=layout, output_layout=output_layout)
    norm = JitterNormalizer(inner, scale=0.5, mirror=True).fit(from_nchw(FITTED, layout))
    expected = (QUERY - FITTED.mean(0))[..., ::-1] / 2
    for module in three_ways(norm):
        y = module(torch.from_numpy(from_nchw(QUERY, layout)))
        assert_close(y.numpy(), from_nchw(expected, output_layout or layout), 2e-5)
        assert y.is_contiguous() or output_layout is None


@pytest.mark.parametrize("output_layout", [None, "NCHW"])
def test_grey_images_without_a_channel_axis(output_layout):
    for module in three_ways(FixedNormalizer(3, 2, layout="NHW", output_layout=output_layout)):
        expected = (QUERY[:, :1] - 3.0) / 2
        assert_close(module(x[:, 0]).numpy(), expected if output_layout else expected[:, 0])


def test_missing_pixels_and_an_integer_result():
    X = np.array([[[[0, 241, 7, np.nan, -9999, -np.inf]]]], "float32")
    options = {"nodata": [-9999, 7, np.inf], "fill_value": 9, "dtype": "uint8"}
    for module in three_ways(FixedNormalizer(0, 200, **options)):
        assert module(torch.from_numpy(X)).flatten().tolist() == [0, 255, 9, 9, 9, 9]
        # -9999 would wrap around to 241.
        assert module(torch.from_numpy(X[..., :3]).byte()).flatten().tolist() == [0, 255, 9]


@pytest.mark.parametrize(
    "norm",
    [
        PerImageNormalizer(),
        JitterNormalizer(ImageNetNormalizer(), max_contrast=0.1),
        JitterNormalizer(ImageNetNormalizer(), mirror="random"),
        MeanImageSubtractor(FITTED[0], crop=True),
        FixedNormalizer(0, 1e40),
        FixedNormalizer(0, 1, layout="HWNC"),
    ],
    ids=lambda norm: type(norm).__name__,
)
def test_what_it_cannot_express_is_an_error_when_it_is_made(norm):
    with pytest.raises(ValueError, match="without plain"):
        norm.to_torch(plain=True)
    norm.to_torch()


@pytest.mark.parametrize("name", ["z", "z_of_stds", "z_clipped", "mean_image"])
def test_each_image_takes_its_groups_statistics(name):
    recipe, both = RECIPES[name], np.concatenate([FITTED, LATER])
    norm = GroupedNormalizer(recipe.make(), unknown="pooled").fit(both, groups=list("bbbaaa"))
    fitted = FITTED, LATER, both
    expected = [recipe.formula(QUERY * 1.0, each * 1.0, 255)[n] for n, each in enumerate(fitted)]
    for module in three_ways(norm):
        assert_close(module(x, torch.tensor([1, 0, -1])).numpy(), np.stack(expected), 2e-5)
        assert_close(module(x[0], torch.tensor(1, dtype=torch.uint8)).numpy(), expected[0], 2e-5)


def test_an_index_must_be_that_of_a_group():
    module = GroupedNormalizer(ZNormalizer()).fit(FITTED, groups=[1, 1, 2]).to_torch()
    for index in (-1, 2):
        with pytest.raises(IndexError):
            module(x, torch.tensor([0, 0, index]))
    with pytest.raises(TypeError, match=r"module\(x, index\)"):
        module(x)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (ZNormalizer(input_order="BGR"), "input_order='BGR', or input_order='RGB'"),
        (FixedNormalizer([1, 2, 3], model_order="BGR"), "model_order is 'BGR'"),
        (ZNormalizer(max_value=255), "max_value is 255"),
        (ZNormalizer(clip_percentiles=(5, 95)), "shapes.*'low'"),
        (JitterNormalizer(ZNormalizer(), mirror=True), "mirror is True"),
        (FixedNormalizer([0, 0, 0], 255, dtype="uint8"), "dtype is 'uint8'"),
    ],
)
def test_a_checkpoint_that_means_something_else_changes_nothing(other, cause):
    module = ZNormalizer().fit(QUERY).to_torch(plain=True)
    with pytest.raises(ValueError, match=cause):
        module.load_state_dict(other.fit(FITTED).to_torch(plain=True).state_dict())
    assert_close(module(x).numpy(), standardised(QUERY))


def test_a_module_keeps_the_order_of_its_own_input():
    module = ZNormalizer(input_order="BGR").fit(FITTED).to_torch(plain=True)
    module.load_state_dict(ZNormalizer().fit(QUERY).to_torch(plain=True).state_dict())
    assert_close(module(x.flip(1)).numpy(), standardised(QUERY))


@pytest.mark.parametrize("has_settings", [True, False])  # Release 0.3 saved none.
def test_checkpoints_load_whether_or_not_their_statistics_need_a_bias(rng, has_settings):
    kelvin = rng.normal(290, 5, QUERY.shape).astype("float32")
    module = ZNormalizer().fit(FITTED).to_torch(plain=True)
    for X in (kelvin, QUERY):
        state = ZNormalizer().fit(X).to_torch(plain=True).state_dict()
        if not has_settings:
            del state["settings"]
        module.load_state_dict(state)
        assert_close(module(torch.from_numpy(X)).numpy(), standardised(X))


@pytest.mark.parametrize("plain", [False, True])
def test_the_two_sorts_of_module_refuse_each_others_checkpoints(plain):
    norm = ZNormalizer().fit(FITTED)
    with pytest.raises(ValueError, match=r"to_torch\(plain=True\)"):
        norm.to_torch(plain=plain).load_state_dict(norm.to_torch(plain=not plain).state_dict())
