"""imgnorm.nn.Normalize and to_torch()."""

import copy
import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

from imgnorm import (
    ImageNetNormalizer,
    JitterNormalizer,
    MinMaxNormalizer,
    PerImageNormalizer,
    RangeWarning,
    ZNormalizer,
)
from imgnorm._backends.cpu.threads import default_thread_count
from imgnorm.nn import Normalize, make_imagenet_normalizer, make_z_normalizer
from tests.oracle import IMAGENET_MEAN, IMAGENET_STD, assert_close, imagenet, standardised


@pytest.fixture
def X(rng):
    return rng.integers(0, 256, (4, 3, 6, 7), "uint8")


@pytest.fixture
def x(X):
    return torch.from_numpy(X)


def test_bytes_floats_and_the_inverse(X, x):
    module = make_imagenet_normalizer()
    assert_close(module(x).numpy(), imagenet(X))
    assert_close(module(x[0] / 255).numpy(), imagenet(X[0]))
    assert torch.equal(module.inverse(module(x), dtype=torch.uint8), x)
    assert module.mean.tolist() == [0.485, 0.456, 0.406]


def test_make_z_normalizer_is_mednets_recipe_in_one_pass(x):
    images = x / 255
    loader = DataLoader([({"image": image}, {"name": "a"}) for image in images], batch_size=3)
    module = make_z_normalizer(iter(loader))
    each = images.double().flatten(2)
    torch.testing.assert_close(module.mean, each.mean(2).mean(0), rtol=1e-12, atol=0)
    torch.testing.assert_close(module.std, each.var(2).mean(0).sqrt(), rtol=1e-12, atol=0)


@pytest.mark.parametrize("convert", ["half", "bfloat16", "float", "share_memory"])
def test_converting_a_model_does_not_round_the_statistics(rng, convert):
    X = rng.normal(1e4, 1, (2, 2, 5, 5)).astype("float32")
    model = getattr(torch.nn.Sequential(ZNormalizer().fit(X).to_torch()), convert)()
    with torch.autocast("cpu"):
        assert_close(model(torch.from_numpy(X)).numpy(), standardised(X))
    assert model.to("meta", torch.float16)[0].mean.is_meta
    assert model[0].mean.dtype == torch.float64


def test_state_dict_with_weights_only(X, x):
    file = io.BytesIO()
    torch.save(torch.nn.Sequential(ZNormalizer().fit(X).to_torch()).state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for blank in (Normalize(0, 1), Normalize([0.5] * 3, [0.5] * 3)):
        blank(x / 255)
        torch.nn.Sequential(blank).load_state_dict(state)
        assert_close(blank(x).numpy(), standardised(X))


def test_a_nonsensical_or_newer_state_dict_changes_nothing():
    module = Normalize([1, 2], [3, 4])
    with pytest.raises(ValueError, match="std must be positive"):
        module.load_state_dict({"mean": torch.zeros(2), "std": torch.zeros(2)})
    state = Normalize(0, 1).state_dict()
    state._metadata[""]["version"] = 99
    with pytest.raises(ValueError, match="version 99"):
        module.load_state_dict(state)
    assert module.mean.tolist() == [1, 2]


def test_a_write_to_a_buffer_is_noticed(X, x):
    module = Normalize(0, 1)
    module(x)
    twin = copy.deepcopy(module)
    module.mean += 5
    assert_close(module(x).numpy(), X - 5.0)
    module.std = torch.tensor(2.0)
    assert_close(module(x).numpy(), (X - 5.0) / 2)
    assert_close(twin(x).numpy(), X)


def test_inference_mode_leaves_nothing_that_autograd_cannot_use(X, x):
    with torch.inference_mode():
        module = make_imagenet_normalizer()
        assert_close(module(x).numpy(), imagenet(X))
    floats = (x / 255).requires_grad_()
    module(floats).sum().backward()
    assert_close(floats.grad[0, :, 0, 0].numpy(), 1 / np.array([0.229, 0.224, 0.225]))


@pytest.mark.parametrize(
    "norm",
    [
        ZNormalizer(output_layout="NHWC"),
        ImageNetNormalizer(input_order="GBR"),
        MinMaxNormalizer(percentiles=(10.5, 90.5), clip=True),
        PerImageNormalizer(),
        PerImageNormalizer("minmax", percentiles=(10, 90), per_channel=False),
    ],
    ids=repr,
)
def test_gradcheck(rng, norm):
    x = torch.from_numpy(rng.random((2, 3, 2, 3))).requires_grad_()
    norm.fit(x)
    for function in (norm.transform, norm.to_torch()):
        assert torch.autograd.gradcheck(function, x, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, x, fast_mode=True)
    if hasattr(norm, "inverse_transform"):
        assert torch.autograd.gradcheck(norm.inverse_transform, norm.transform(x))


def test_missing_and_flat_pixels_have_finite_gradients():
    x = torch.tensor([[[[1.0, np.nan, 4.0]]], [[[2.0, 2.0, 2.0]]]], requires_grad=True)
    (PerImageNormalizer(fill_value=0).transform(x) * torch.arange(3)).sum().backward()
    assert x.grad.isfinite().all()


def test_vmap_and_learnable_statistics(X, x):
    module = make_imagenet_normalizer()
    assert_close(torch.vmap(module)(x).numpy(), imagenet(X))
    module.mean = torch.nn.Parameter(module.mean)
    module(x).sum().backward()
    assert_close(module.mean.grad.numpy(), -X[:, 0].size / np.array([0.229, 0.224, 0.225]))


def test_masks_boxes_and_labels_pass_through_compose(X, x):
    compose = v2.Compose([v2.Identity(), make_imagenet_normalizer()])
    target = {
        "mask": tv_tensors.Mask(x[0]),
        "boxes": tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(6, 7)),
        "labels": torch.tensor([3]),
    }
    for image in (tv_tensors.Image(x[0]), x[0], Image.fromarray(X[0].transpose(1, 2, 0))):
        result, passed = compose(image, target)
        assert type(result) is (type(image) if torch.is_tensor(image) else torch.Tensor)
        assert_close(result.numpy(), imagenet(X[0]))
        assert all(passed[key] is target[key] for key in target)
    assert_close(compose({"label": torch.ones(2), "image": x})["image"].numpy(), imagenet(X))
    assert_close(torch.stack(compose(list(x))).numpy(), imagenet(X))


class Normalised(Dataset):
    def __init__(self, images):
        self.images = images
        self.transform = v2.Compose([v2.ToImage(), make_imagenet_normalizer()])

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.transform(self.images[index].transpose(1, 2, 0))
        return image, default_thread_count(), torch.cuda.is_initialized()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_after_a_large_transform_in_the_parent(rng, start):
    if start not in torch.multiprocessing.get_all_start_methods():
        pytest.skip(f"this system cannot {start}")
    X = rng.integers(0, 256, (2, 3, 700, 700), "uint8")
    ImageNetNormalizer(n_threads=2).transform(X)
    loader = DataLoader(Normalised(X), num_workers=2, multiprocessing_context=start, timeout=300)
    images, n_threads, cuda_started = map(torch.cat, zip(*loader, strict=True))
    assert_close(images.numpy(), imagenet(X))
    assert n_threads.tolist() == [1, 1]
    assert not cuda_started.any()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a, b, y: ((a, b), ({"labels": y}, {"labels": y})),
        lambda a, b, y: [{"image": a, "y": y}, {"y": y, "image": b}],
        lambda a, b, y: {"y": y, "images": (a, b), "mask": a.clone()},
        lambda a, b, y: [a, b],
    ],
)
def test_every_image_of_a_sample_and_nothing_else(X, x, wrap):
    sample = wrap(x[0], x[1, :, :4], torch.ones(3, 2, 2))
    before, after = tree_leaves(sample), tree_leaves(make_imagenet_normalizer()(sample))
    first, second = (new for old, new in zip(before, after, strict=True) if new is not old)
    assert_close(first.numpy(), imagenet(X[0]))
    assert_close(second.numpy(), imagenet(X[1, :, :4]))


@pytest.mark.parametrize(
    "wrap", [lambda x: (x, x), lambda x: [x, x], lambda x: [(x[0], 0), (x[1], 1)]]
)
def test_what_could_be_images_or_targets_is_refused(x, wrap):
    with pytest.raises(TypeError, match="Cannot tell which.*tv_tensors.Image"):
        make_imagenet_normalizer()(wrap(x))


def test_a_pil_label_map_passes_through(X, x):
    labels = Image.new("P", (7, 6))
    assert make_imagenet_normalizer()({"mask": labels, "image": x})["mask"] is labels
    assert make_imagenet_normalizer()(Image.new("RGB", (7, 6)), labels)[1] is labels


def test_the_clip_stays_on_the_input_when_the_mean_changes(X, x):
    module = Normalize(5, 2, clip_range=(10, 100))
    module(x)
    module.mean.data.fill_(0)
    assert_close(module(x).numpy(), X.clip(10, 100) / 2)


def test_on_mismatch(X, x):
    constants = IMAGENET_MEAN, IMAGENET_STD
    with pytest.raises(ValueError, match="uint8.*max_value=255.*on_mismatch"):
        Normalize(*constants)(x)
    with pytest.warns(RangeWarning):
        Normalize(*constants, on_mismatch="warn")(x)
    assert_close(Normalize(*constants, on_mismatch="ignore")(x).numpy(), imagenet(X, 1), 2e-4)
    module = Normalize(*constants, max_value="auto")
    for _ in range(2):  # so that the form is known
        assert_close(module(x / 255).numpy(), imagenet(X))
    with pytest.raises(ValueError, match=r"0\.\.255"):
        module(x.float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_integers_give_the_type_of_the_model(X, x, dtype):
    module = make_imagenet_normalizer()
    module(x)
    module = copy.deepcopy(module.to(dtype).cpu())
    picture = Image.fromarray(X[0].transpose(1, 2, 0))
    for y in (module(x)[0], module(x)[0], module({"image": x[0]})["image"], module(picture)):
        torch.testing.assert_close(
            y, torch.from_numpy(imagenet(X[0])).to(dtype), atol=1e-6, rtol=torch.finfo(dtype).eps
        )
    assert module(x / 255).dtype == module.float()(x).dtype == torch.float32
    assert ImageNetNormalizer(dtype="float32").to_torch().to(dtype)(x).dtype == torch.float32


@pytest.mark.parametrize("casts", [[torch.bfloat16], [torch.float16, torch.float64]])
@pytest.mark.parametrize("use", ["call", "state_dict", "deepcopy", "load", "mean_std"])
def test_a_cast_from_outside_is_undone(casts, use):
    module, x = Normalize(0, 1), torch.full((1, 1, 2, 2), 1010.0)
    module.mean = torch.tensor(1009.8, dtype=torch.float64)
    module(x)
    for dtype in casts:
        for buffer in module.buffers():
            buffer.data = buffer.to(dtype)
    if use == "state_dict":
        assert module.state_dict()["mean"].item() == 1009.8
    if use == "mean_std":
        assert module.mean_std(None) == ((1009.8,), (1.0,))
    if use == "load":
        module.load_state_dict(Normalize(1009.8, 1).state_dict())
    module = copy.deepcopy(module) if use == "deepcopy" else module
    assert_close(module(x).numpy(), np.full(x.shape, 0.2))


def test_a_write_that_looks_like_a_cast_is_kept():
    module = Normalize(127.6, 1)
    module.mean.data = torch.tensor(127.5, dtype=torch.float64)
    assert module(torch.full((1, 1, 1, 1), 128.0)).item() == 0.5


def test_mean_std(X):
    mean, std = X.mean((0, 2, 3)), X.std((0, 2, 3))
    for norm in (ZNormalizer(), ZNormalizer(max_value="auto")):
        module = norm.fit(X).to_torch()
        np.testing.assert_allclose(module.mean_std(), [mean / 255, std / 255])
        np.testing.assert_allclose(module.mean_std(255), [mean, std])
    with pytest.raises(ValueError, match=r"mean_std\(None\)"):
        ZNormalizer().fit(X.astype("uint16") * 16).to_torch().mean_std()


def jittering(seed):
    return JitterNormalizer(ImageNetNormalizer(), max_contrast=0.9, random_state=seed).to_torch()


@pytest.mark.parametrize("reentrant", [False, True])
def test_jitter_under_activation_checkpointing(X, x, reentrant):
    def gradient(module):
        floats = (x / 255).double().requires_grad_()
        y = checkpoint(lambda x: module(x).square(), floats, use_reentrant=reentrant)
        y.sum().backward()
        return y.detach().numpy(), floats.grad.numpy()

    with pytest.raises(RuntimeError, match="checkpointing.*random_state=None"):
        gradient(jittering(0))
    squares, found = gradient(jittering(None))
    assert_close(found, 2 * squares / (X / 255 - IMAGENET_MEAN), 1e-5)


def test_seeded_jitter_stops_where_its_count_would_be_lost(x):
    with pytest.raises(RuntimeError, match="DataParallel.*random_state=None"):
        jittering(0)._replicate_for_data_parallel()(x)
    with pytest.raises(RuntimeError, match="traced.*random_state=None"):
        make_fx(jittering(0))(x)
    replica = jittering(None)._replicate_for_data_parallel
    assert not torch.equal(replica()(x), replica()(x))
