"""A module in the place of torchvision's: leading axes, subclasses, and no image left raw."""

from collections import OrderedDict, UserDict

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors

from imgnorm import DataWarning, ImageNetNormalizer, JitterNormalizer, PerImageNormalizer
from imgnorm.nn import Normalize, make_imagenet_normalizer
from tests.fixtures.make import QUERY as X
from tests.oracle import assert_close, imagenet

x = torch.from_numpy(X)


@pytest.mark.parametrize("output_layout", [None, "NHWC"])
def test_further_leading_axes(output_layout):
    clips = torch.stack([x, 255 - x])
    module = ImageNetNormalizer(output_layout=output_layout).to_torch()
    y, expected = module(clips), imagenet(clips.numpy())
    assert_close(y.numpy(), np.moveaxis(expected, 2, -1) if output_layout else expected)
    assert torch.equal(module.inverse(y, dtype="uint8"), clips)


def test_a_volume_is_not_taken_for_a_clip():
    for module in (make_imagenet_normalizer(), PerImageNormalizer().to_torch()):
        with pytest.raises(ValueError, match="Expected 4 axes"):
            module(torch.zeros(2, 3, 8, 4, 4))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("cls", [Tagged, tv_tensors.Image])
def test_a_subclass_comes_back_with_its_own_copy_of_the_metadata(cls):
    given, norm = x.as_subclass(cls), ImageNetNormalizer()
    given.history = ["loaded"]
    for y in (norm.transform(given), norm.to_torch()(given), norm.transform([given])[0]):
        back = norm.inverse_transform(y, dtype="uint8")
        assert type(y) is type(back) is cls
        assert y.history == back.history == ["loaded"] and y.history is not given.history
        assert_close(y.numpy(), imagenet(X))


def test_a_list_under_an_unknown_key_is_taken_whole():
    result = make_imagenet_normalizer()({"jpg": list(x), "label": torch.ones(3, 10)})
    assert_close(torch.stack(result["jpg"]).numpy(), imagenet(X))


@pytest.mark.parametrize("first", [x.long()[:, 0], x, torch.ones(3, 3, 3)])
def test_an_image_that_is_left_raw_is_named_and_key_chooses(first):
    sample = {"first": first.clone(), "second": x}
    with pytest.raises(ValueError, match="key='second'"):
        Normalize(0, 2)(sample)
    result = ImageNetNormalizer(key="second").to_torch()(sample)
    assert result["first"] is sample["first"]
    assert_close(result["second"].numpy(), imagenet(X))


@pytest.mark.parametrize("sample", [{"image": x, "image2": x + 1}, (x, x + 1, 3)])
def test_a_twin_of_the_image_is_named_whatever_rule_chose_it(sample):
    with pytest.raises(ValueError, match="could be one too"):
        Normalize(0, 2)(sample)
    with pytest.warns(DataWarning, match="could be one too"):
        Normalize(0, 2, on_mismatch="warn")(sample)


def test_a_mask_is_never_taken_for_the_image_or_for_its_twin():
    grey, mask = x[:, :1], x[:, :1] // 128
    with pytest.raises(ValueError, match="key='photo'"):
        Normalize(0, 2)({"mask": mask, "photo": grey})
    for module, name, target in [
        (Normalize(0, 2), "image", mask),
        (Normalize(0, 2), "photo", mask),
        (Normalize(0, 2, key=["photo", "mask"]), "photo", tv_tensors.Mask(mask)),
    ]:
        result = module({name: grey, "mask": target, "label": mask})
        assert result["mask"] is target and result["label"] is mask
        assert_close(result[name].numpy(), X[:, :1] / 2)


@pytest.mark.parametrize("key", [None, "image"])
@pytest.mark.parametrize(
    "target",
    [
        {"y": tv_tensors.Mask(x[0, 0])},
        {"y": tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(4, 5))},
        {"y": x[0, 0].long()},
        {"y": Image.new("P", (5, 4))},
        {"y": {"boxes": torch.ones(2, 4)}},
    ],
)
def test_a_mirror_would_leave_masks_and_boxes_behind(target, key):
    module = JitterNormalizer(ImageNetNormalizer(), mirror="random", key=key).to_torch()
    with pytest.raises(ValueError, match="'y'.*RandomHorizontalFlip"):
        module({"image": x[0]} | target)
    assert_close(module.eval()({"image": x[0]} | target)["image"].numpy(), imagenet(X[0]))


def test_a_mirror_passes_labels():
    module = JitterNormalizer(ImageNetNormalizer(), mirror=True).to_torch()
    y, _ = module(x, {"labels": torch.eye(3, 4), "attention_mask": torch.ones(3, 9), "id": "a"})
    assert_close(y.numpy(), imagenet(X)[..., ::-1])


@pytest.mark.parametrize("mapping", [UserDict, OrderedDict])
def test_other_mappings(mapping):
    assert_close(Normalize(0, 2)(mapping(image=x, y=1))["image"].numpy(), X / 2)
    assert_close(Normalize(0, 2, key="a")([mapping(a=x), 1])[0]["a"].numpy(), X / 2)


def test_every_record_in_a_list_with_gaps_and_a_video_keeps_its_class():
    first, gap, last = Normalize(0, 2, key="a")([{"a": x}, None, {"a": x}])
    assert gap is None
    assert_close(torch.stack([first["a"], last["a"]]).numpy(), np.stack([X, X]) / 2)
    assert_close(torch.stack(Normalize(0, 2, key="a")(list(x))).numpy(), X / 2)
    assert type(Normalize(0, 2)(tv_tensors.Video(x[None]))) is tv_tensors.Video


def test_several_keys_indices_and_input_that_is_no_record():
    a, b, c = Normalize(0, 2, key=[0, 2])(x, x, [x[0], x[1]])
    assert b is x
    assert_close(torch.cat([a, torch.stack(c)]).numpy(), np.concatenate([X, X[:2]]) / 2)
    module = Normalize(0, 2, key="ct")
    assert_close(module(x).numpy(), X / 2)
    assert_close(module([{"ct": x}, {"ct": x[0]}])[1]["ct"].numpy(), X[0] / 2)
    with pytest.raises(ValueError, match=r"no 'ct'.*\['mr'\]"):
        module({"mr": x})


@pytest.mark.filterwarnings("ignore")  # tracing is deprecated, and says so
def test_a_trace_refuses_a_type_that_it_would_get_wrong():
    traced = torch.jit.trace(make_imagenet_normalizer(), x)
    assert_close(traced(x.long()).numpy(), imagenet(X))
    with pytest.raises(Exception, match="traced on another type"):
        traced(x / 255)
