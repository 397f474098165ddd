"""Trees laid out like well-known datasets give the right statistics, or the right warning."""

import numpy as np
import pytest

from imgnorm import DataWarning, ImageFiles, ZNormalizer
from tests.io.datasets import blob, opened, photo, write_tree
from tests.oracle import assert_exact_statistics

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def cure_of(source, parameter):
    with pytest.warns(DataWarning, match=parameter) as caught:
        ZNormalizer().fit(source)
    (warning,) = caught
    parts = warning.message.args[0].parts
    return next(part.value for part in parts if getattr(part, "parameter", "") == parameter)


@pytest.mark.parametrize(
    "names",
    [
        ["train/n01440764/n01440764_{}.JPEG", "train/n01443537/n01443537_{}.JPEG", "val/{}.JPEG"],
        ["images/train/{}.jpg", "images/val/{}.jpg", "labels/train/{}.txt", "labels/{}.cache"],
        ["with_mask/{}.png", "without_mask/{}.png"],
        ["JPEGImages/2007_00{}.jpg", "Annotations/2007_00{}.xml"],
        ["apple_{}_red.png", "apple_{}_green.png"],
    ],
    ids=["ImageNet", "YOLO", "classes", "VOC detection", "colours"],
)
def test_a_clean_tree_gives_no_warning(tmp_path, rng, names):
    files = {name.format(n): b"0 0.5" for name in names for n in range(5)}
    images = [name for name in files if name.endswith(("JPEG", "jpg", "png"))]
    write_tree(tmp_path, files | {name: photo(rng) for name in images})
    assert_exact_statistics(ZNormalizer().fit(tmp_path), opened(*[tmp_path / n for n in images]))


def test_grey_blank_and_flat_images_give_no_warning(tmp_path, rng):
    trees = {
        "some grey": {f"{c}/{n}.png": photo(rng, 1 if c == "a" else 3) for c in "ab" for n in "12"},
        "blank": {"a/1.png": photo(rng), "b/1.png": photo(rng) * 0},
        "drawings": {f"{c}/{n}.png": blob(rng) for c in "ab" for n in range(5)},
        "frames": {f"clip{c}_{n:04}.png": photo(rng, 1) for c in "12" for n in range(12)},
        "wells": {f"plate_{row}0{n}.png": photo(rng, 1) for row in "ABCDEFGH" for n in "12"},
    }
    for name, files in trees.items():
        assert ZNormalizer().fit(write_tree(tmp_path / name, files)).n_samples_seen_ == len(files)


@pytest.mark.parametrize(
    ("image", "masks", "channels"),
    [
        ("train/images/{}.png", ["train/masks/{}.png"], 3),
        ("{}_sat.jpg", ["{}_mask.png"], 3),
        ("{}.jpg", ["{}.png"], 3),
        ("images/cju{}x.jpg", ["masks/cju{}x.jpg"], 3),
        ("CXR_png/CHNCXR_000{}_0.png", ["masks/CHNCXR_000{}_0_mask.png"], 1),
        (
            "CXR/MCU_{}.png",
            ["ManualMask/leftMask/MCU_{}.png", "ManualMask/rightMask/MCU_{}.png"],
            1,
        ),
        (
            "JPEGImages/07_{}.jpg",
            ["SegmentationClass/07_{}.png", "SegmentationObject/07_{}.png"],
            3,
        ),
        ("leftImg8bit/ulm_0{}_19_leftImg8bit.png", ["gtFine/ulm_0{}_19_gtFine_labelIds.png"], 3),
    ],
)
def test_label_maps_are_not_pooled_in_silence(tmp_path, rng, image, masks, channels):
    size, numbers = (160, 160), range(1, 13)
    write_tree(tmp_path, {image.format(n): photo(rng, channels, size) for n in numbers})
    palette = [0, 0, 0, 128, 0, 0] if "JPEGImages" in image else None
    labels = {m.format(n): blob(rng, 1 if palette else 255, size) for m in masks for n in numbers}
    write_tree(tmp_path, labels, palette)
    files = ImageFiles(tmp_path, exclude=cure_of(tmp_path, "exclude"))
    X = opened(*[tmp_path / image.format(n) for n in numbers])
    assert_exact_statistics(ZNormalizer().fit(files), X)
    assert cure_of(ImageFiles(tmp_path).sample(8, 0), "exclude")


@pytest.mark.parametrize(
    ("form", "bands"),
    [
        ("LC08_L2SP_04403{}_SR_{}.png", ["B1", "B2", "B10"]),
        ("imagesTr/case_00{}{}.png", ["_0000", "_0001"]),
        ("cell{}_{}.png", ["red", "blue", "green"]),
    ],
)
def test_bands_are_not_pooled_in_silence(tmp_path, rng, form, bands):
    X = np.stack([photo(rng, len(bands)) for _ in range(2)])
    write_tree(
        tmp_path, {form.format(n, b): X[n, [c]] for n in (0, 1) for c, b in enumerate(bands)}
    )
    assert cure_of(tmp_path, "bands") == bands
    assert_exact_statistics(ZNormalizer().fit(ImageFiles(tmp_path, bands=bands)), X)
    assert_exact_statistics(ZNormalizer().fit(tmp_path / f"**/*{bands[1]}.png"), X[:, 1:2])
