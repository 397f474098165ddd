"""Handing a normaliser to the real libraries, and taking one from them."""

import albumentations
import kornia
import lightning
import monai
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from imgnorm import FixedNormalizer, PerImageNormalizer, ZNormalizer
from imgnorm.nn import Normalize
from tests.oracle import assert_close, standardised

X = np.random.default_rng(0).integers(0, 256, (4, 3, 16, 16), dtype=np.uint8)
HWC = np.ascontiguousarray(X[0].transpose(1, 2, 0))
PICTURE = Image.fromarray(HWC)


def by_albumentations(mean, std):
    return albumentations.Normalize(mean, std)(image=HWC)["image"].transpose(2, 0, 1)


def by_timm(mean, std):
    return timm.data.create_transform(16, mean=mean, std=std, crop_pct=1)(PICTURE)


def by_kornia(mean, std):
    return kornia.enhance.Normalize(mean, std)(torch.from_numpy(X[:1]) / 255)[0]


def by_hugging_face(mean, std):
    processor = transformers.ViTImageProcessor(do_resize=False, image_mean=mean, image_std=std)
    return processor(PICTURE)["pixel_values"][0]


@pytest.mark.parametrize("library", [by_albumentations, by_timm, by_kornia, by_hugging_face])
def test_mean_std_suits_the_library(library):
    assert_close(np.asarray(library(*ZNormalizer().fit(X).mean_std())), standardised(X)[0], 1e-5)


def test_from_config_does_what_a_timm_model_expects():
    model = timm.create_model("test_vit", pretrained=False)
    config = timm.data.resolve_model_data_config(model)
    expected = by_timm(config["mean"], config["std"]).numpy()
    for source in (model, config):
        assert_close(FixedNormalizer.from_config(source).transform(X[0]), expected)


@pytest.mark.parametrize("name", ["ViT", "CLIP", "MobileViT", "EfficientNet"])
def test_from_config_does_what_a_processor_does(name):
    processor = getattr(transformers, f"{name}ImageProcessor")(
        do_resize=False, do_center_crop=False
    )
    expected = np.asarray(processor(PICTURE)["pixel_values"][0])
    assert_close(FixedNormalizer.from_config(processor).transform(PICTURE), expected, 1e-5)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.normalize, self.head = Normalize(), torch.nn.Conv2d(3, 1, 16)

    def setup(self, stage):
        if stage == "fit":
            norm = ZNormalizer(max_value="auto").fit(self.train_dataloader())
            self.normalize.load_state_dict(norm.to_torch().state_dict())

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.from_numpy(X), torch.ones(4)), batch_size=2)

    def training_step(self, batch):
        return self.head(self.normalize(batch[0])).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def test_a_lightning_model_fits_in_setup_and_is_restored(tmp_path):
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, logger=False, default_root_dir=tmp_path
    )
    trainer.fit(Classifier())
    restored = Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    for given in (torch.from_numpy(X), torch.from_numpy(X) / 255):
        assert_close(restored.normalize(given).numpy(), standardised(X))


def test_monai_resamples_image_and_label_alike_after_normalising():
    affine = torch.diag(torch.tensor([2.0, 2.0, 4.0, 1.0]))
    volume = torch.from_numpy(X[None, :, 0]).float()
    norm = PerImageNormalizer(layout="NCDHW", key="ct")
    sample = {
        "label": monai.data.MetaTensor(volume > 100, affine),
        "ct": monai.data.MetaTensor(volume, affine),
    }
    spacing = monai.transforms.Spacingd(["ct", "label"], (1, 1, 1), mode="nearest")
    result = monai.transforms.Compose([norm.to_torch(), spacing])(sample)
    theirs = monai.transforms.NormalizeIntensityd("ct")
    expected = monai.transforms.Compose([theirs, spacing])(sample)["ct"]
    assert result["ct"].shape == result["label"].shape == (1, 7, 31, 61)
    assert_close(result["ct"].numpy(), expected.numpy())
    assert torch.equal(sample["ct"].affine, affine.double())
    assert torch.equal(norm.transform(sample).affine, affine.double())


def test_the_recipes_for_monais_transforms():
    ct = torch.from_numpy(X[None, :, 0]).float() * 8 - 1000
    transforms, own = monai.transforms, {"layout": "NCDHW"}
    pairs = [
        (
            transforms.NormalizeIntensity(nonzero=True, channel_wise=True),
            PerImageNormalizer(nodata=0, fill_value=0, **own),
        ),
        (
            transforms.ScaleIntensityRange(-175, 250, 0, 1, clip=True),
            FixedNormalizer(-175, 425, clip_range=(-175, 250), **own),
        ),
        (
            transforms.ScaleIntensityRangePercentiles(1, 99, 0, 1, clip=True),
            PerImageNormalizer("minmax", percentiles=(1, 99), per_channel=False, clip=True, **own),
        ),
    ]
    for theirs, ours in pairs:
        assert_close(ours.transform(ct).numpy(), theirs(ct).numpy())


def pretrained(make_normalize):
    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.normalize, self.head = make_normalize(), torch.nn.Conv2d(3, 1, 1)
            self.post_init()

    return Model


def test_from_pretrained_loads_a_normaliser_or_says_how(tmp_path):
    fitted = pretrained(ZNormalizer(max_value="auto").fit(X).to_torch)
    fitted(transformers.PretrainedConfig()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"blank.*Normalize\(\[0, 0, 0\], \[1, 1, 1\]"):
        pretrained(Normalize).from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="model_order"):
        pretrained(lambda: Normalize([0] * 3, [1] * 3, model_order="BGR")).from_pretrained(tmp_path)
    cured = pretrained(lambda: Normalize([0, 0, 0], [1, 1, 1], max_value="auto"))
    for dtype, tolerance in (torch.float32, 2e-6), (torch.bfloat16, 8e-3):
        y = cured.from_pretrained(tmp_path, dtype=dtype).normalize(torch.from_numpy(X))
        assert y.dtype == dtype
        assert_close(y.float().numpy(), standardised(X), tolerance)
