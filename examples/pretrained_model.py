"""Feed microsoft/resnet-50 through ``from_config``, and compare with the model's own processor.

It needs ``pip install transformers``, and downloads the model from Hugging Face on its first run.
"""

import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image
from transformers import AutoImageProcessor, AutoModelForImageClassification

from imgnorm import FixedNormalizer

MODEL = "microsoft/resnet-50"


@torch.no_grad()
def main() -> None:
    model = AutoModelForImageClassification.from_pretrained(MODEL).eval()
    processor = AutoImageProcessor.from_pretrained(MODEL)
    norm = FixedNormalizer.from_config(hf_hub_download(MODEL, "preprocessor_config.json"))

    # imgnorm neither resizes nor crops, so both are given an image of the model's size.
    image = ImageOps.fit(Image.fromarray(load_sample_image("china.jpg")), (224, 224))
    inputs = {
        "imgnorm": norm.to_torch()(image)[None],
        "its processor": processor(image, do_resize=False, return_tensors="pt")["pixel_values"],
    }

    logits = {name: model(pixels).logits[0] for name, pixels in inputs.items()}
    for name, scores in logits.items():
        probability, label = scores.softmax(0).max(0)
        print(f"Through {name}: {model.config.id2label[label.item()]}, {probability:.2%}")
    ours, theirs = logits.values()
    print(f"The logits differ by at most {(ours - theirs).abs().max():.1e}")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


if __name__ == "__main__":
    main()
