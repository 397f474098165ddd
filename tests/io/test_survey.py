"""Trees laid out like well-known datasets give the right statistics, or stop with the cure."""

import io
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from scipy.ndimage import gaussian_filter, zoom
from sklearn.datasets import load_digits

from imgnorm import DataWarning, FixedNormalizer, ImageFiles, ZNormalizer
from imgnorm._io import check_files
from imgnorm._io.survey import previews
from tests.io.datasets import blob, opened, photo, write_archive, write_tree
from tests.oracle import assert_exact_statistics

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SIZE = (48, 64)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def shape(rng):
    mask = np.zeros((1, *SIZE), np.uint8)
    top, left = rng.integers(0, 20, 2)
    mask[:, top : top + 20, left : left + 30] = 255
    return mask


def normals(rng):
    directions = rng.normal(size=(3, *SIZE))
    return np.uint8((directions / np.linalg.norm(directions, axis=0) + 1) * 127.5)


CONTENTS = {
    "colour": lambda rng: photo(rng, 3, SIZE),
    "grey": lambda rng: photo(rng, 1, SIZE),
    "dark": lambda rng: photo(rng, 1, SIZE) // 3,
    "small": lambda rng: photo(rng, 3, (12, 16)),
    "deep": lambda rng: rng.integers(500, 9000, (1, *SIZE), np.uint16),
    "sparse": lambda rng: photo(rng, 1, SIZE) * (shape(rng) > 0),
    "mask": shape,
    "classes": lambda rng: shape(rng) // 100 + 1,
    "painted": lambda rng: shape(rng) // np.array([1, 2, 9], np.uint8)[:, None, None],
    "blank": lambda rng: shape(rng) * 0,
    "soft": lambda rng: gaussian_filter(shape(rng), 3),
    "rgb mask": lambda rng: shape(rng).repeat(3, 0),
    "half": lambda rng: shape(rng)[:, ::2, ::2],
    "instances": lambda rng: shape(rng).astype(np.uint16),
    "array": lambda rng: npy(rng.random(SIZE, np.float32)),
    "counts": lambda rng: rng.poisson(0.03, (1, *SIZE)).astype(np.uint8),
    "rgba": lambda rng: photo(rng, 4, SIZE),
    "normals": normals,
    "last": lambda rng: npy(photo(rng, 3, SIZE).transpose(1, 2, 0)),
    "text": lambda rng: b"0 0.5",
}


def uuid(rng):
    return "-".join(rng.bytes(n).hex().upper() for n in (4, 2, 2, 2, 6))


def write(root, rng, forms, n=8):
    """Return the paths of each form, in which {n} is a number, {w} a word and {h} a hash.

    Each file has a hash {r} and a UUID {u} of its own.
    """
    words = [{"w": f"{'abc'[k % 3]}ear", "h": rng.bytes(6).hex()} for k in range(n)]
    paths = []
    for form, content in forms.items():
        own = [{"r": rng.bytes(6).hex(), "u": uuid(rng)} for _ in range(n)]
        names = [form.format(n=k + 1, **own[k], **words[k]) for k in range(n)]
        write_tree(root, {name: CONTENTS[content](rng) for name in names})
        paths.append([root / name for name in names])
    return paths


def cures_of(source, **options):
    with pytest.raises(ValueError, match="on_mismatch") as caught:
        ZNormalizer(**options).fit(source)
    parts = caught.value.args[0].parts
    return {part.parameter: part.value for part in parts[:-2] if not isinstance(part, str)}


LEGITIMATE = {
    "ImageNet": {"train/n01/n01_{n}.JPEG": "colour", "val/val_{n}.JPEG": "colour"},
    "YOLO": {"images/train/{n}.jpg": "colour", "labels/train/{n}.txt": "text"},
    "CIFAR": {f"{s}/{c}/{{n:04}}.png": "colour" for s in ("train", "test") for c in ("cat", "car")},
    "MNIST": {f"{s}/{c}/{{n}}.png": "mask" for s in ("train", "val") for c in "012"},
    "grey splits": {"train/{n}.png": "grey", "val/{n}.png": "dark"},
    "one grey class": {"a/{n}.png": "colour", "b/{n}.png": "colour", "c/{n}.png": "grey"},
    "a class of drawings": {"photo/{n}.png": "colour", "sketch/{n}.png": "painted"},
    "a format for each class": {"cat/{n}.png": "colour", "dog/{n}.jpg": "colour"},
    "formats with other names": {"a{h}.png": "colour", "b{r}.jpg": "colour"},
    "face masks": {"with_mask/{n}.png": "colour", "without_mask/{n}.png": "colour"},
    "a class called mask": {"mask/{n}.jpg": "colour", "face/{n}.jpg": "colour"},
    "sketches of masks": {"mask/{n}.png": "mask", "moon/{n}.png": "mask"},
    "unlabelled": {"train/{n}.png": "sparse", "unlabeled/{n}.png": "sparse"},
    "masks alone": {"masks/train/{n}.png": "mask", "masks/val/{n}.png": "mask"},
    "SIDD": {"{n:04}_S6/GT_SRGB_010.PNG": "colour", "{n:04}_S6/NOISY_SRGB_010.PNG": "colour"},
    "clean documents": {"noisy/{n}.png": "grey", "gt/{n}.png": "mask"},
    "clean cells": {"noisy/{n}.png": "grey", "ground_truth/{n}.png": "sparse"},
    "DIV2K": {"HR/{n:04}.png": "colour", "LR/X4/{n:04}x4.png": "small"},
    "stereo": {"image_2/{n:06}_10.png": "colour", "image_3/{n:06}_10.png": "colour"},
    "EuroSAT": {f"{c}/{c}_{{n}}.jpg": "colour" for c in ("Forest", "River")},
    "colours": {"apple_{n}_red.png": "colour", "apple_{n}_green.png": "colour"},
    "times": {"cell{n}_t1.png": "grey", "cell{n}_t2.png": "dark"},
    "wells": {"plate{n}_B02.png": "grey", "plate{n}_B03.png": "grey"},
    "treated wells": {"B02_s{n}.png": "grey", "B03_s{n}.png": "dark"},
    "a plate": {"p{n}_A02.png": "grey", "p{n}_B02.png": "grey", "p{n}_B03.png": "dark"},
    "chapters": {"ch1_page{n}.png": "grey", "ch2_page{n}.png": "grey"},
    "frames": {f"clip{{n}}_{k:04}.png": "dark" if k else "grey" for k in range(12)},
    "grey saved as RGB": {"real/{n}.png": "mask", "forged/{n}.png": "rgb mask"},
    "photon counts": {"long/{n}.png": "grey", "short/{n}.png": "counts"},
    "organelles": {"dna/dna_{n}.png": "grey", "actin/actin_{n}.png": "grey"},
    "left and right": {"{n}_L.png": "grey", "{n}_R.png": "dark"},
    "unrelated views": {"{n}_A.png": "grey", "{n}_B.png": "dark"},
    "gestures": {"palm/{n}.png": "colour", "thumbs_up/{n}.png": "small"},
    "healthy patients": {"normal/{n}.png": "colour", "tumour/{n}.png": "colour"},
    "classes of focus": {"shallow_depth_of_field/{n}.png": "colour", "deep/{n}.png": "colour"},
    "healthy X-rays": {"case{n}.png": "grey", "case{n}_normal.png": "grey"},
    "one band": {"scene{n}_B04.png": "grey"},
}


@pytest.mark.parametrize("name", LEGITIMATE)
def test_a_legitimate_tree_passes_without_a_word(tmp_path, rng, name):
    write(tmp_path, rng, LEGITIMATE[name])
    n_images = 8 * sum(content != "text" for content in LEGITIMATE[name].values())
    assert ZNormalizer().fit(tmp_path).n_samples_seen_ == n_images


@pytest.mark.parametrize("n_plates", [1, 2, 3])
def test_a_few_wells_are_told_from_bands_by_what_they_show(tmp_path, rng, n_plates):
    for n in range(n_plates):
        scene = photo(rng, 1, SIZE)
        for k in (2, 3, 4):
            well, band = photo(rng, 1, SIZE) // (k + 2 * n * (k > 2)), scene // k
            write_tree(tmp_path, {f"wells/p{n}_B0{k}.png": well, f"bands/p{n}_B0{k}.png": band})
    assert ZNormalizer().fit(tmp_path / "wells").n_samples_seen_ == 3 * n_plates
    assert cures_of(tmp_path / "bands") == {"bands": ["B02", "B03", "B04"]}


def test_blurry_digits_are_not_taken_for_soft_masks(tmp_path):
    digits = (load_digits().images[:160, None] * 15).astype(np.uint8)
    for n, digit in enumerate(zoom(digits, (1, 1, 3.5, 3.5), order=1)):
        write_tree(tmp_path, {f"{n // 8}/{('labeled', 'test')[n % 2]}/{n // 2}.png": digit})
    for folder in tmp_path.iterdir():
        assert ZNormalizer().fit(folder).n_samples_seen_ == 8


def test_a_noisy_drawing_goes_with_its_clean_copy(tmp_path, rng):
    for n in range(8):
        clean = shape(rng).repeat(3, 0) // 2 + 50
        noisy = clean - 20 + rng.integers(0, 41, clean.shape, np.uint8)
        write_tree(tmp_path, {f"gt/{n}.png": clean, f"noisy/{n}.png": noisy})
    assert ZNormalizer().fit(tmp_path).n_samples_seen_ == 16


def test_a_word_in_one_name_is_no_mismatch(tmp_path, rng):
    write(tmp_path, rng, {"{n}.png": "colour"})
    write_tree(tmp_path, {"venetian mask.png": photo(rng, 1), "old map.png": blob(rng)})
    assert ZNormalizer().fit(tmp_path).n_samples_seen_ == 10


def test_damaged_twins_are_left_to_on_error(tmp_path, rng):
    _, others = write(tmp_path, rng, {"a/{n}.png": "colour", "masks/{n}.png": "text"})
    with pytest.raises(OSError, match=r"masks[/\\]1.png"):
        ZNormalizer().fit(tmp_path)
    files = ImageFiles(tmp_path, on_error="skip")
    with pytest.warns(DataWarning, match="Skipped"):
        assert ZNormalizer().fit(files).n_samples_seen_ == len(others)


# The first form is that of the pictures, and so is any other with the same content.
MIXED = {
    **{
        f"{picture} and {mask}": {"images/{n}.jpg": picture, "masks/{n}.png": mask}
        for picture in ("colour", "grey")
        for mask in ("mask", "blank", "soft", "half", "painted", "rgb mask", "instances")
    },
    "one folder": {"{n}.jpg": "colour", "{n}.png": "mask"},
    "one folder, painted": {"{w}/{n}.jpg": "colour", "{w}/{n}.png": "painted"},
    "copies": {"{n}.jpg": "colour", "{n}.png": "small"},
    "no word": {"a/{n}.png": "colour", "b/{n}.png": "mask"},
    "class numbers": {"img/{n}.png": "grey", "gt/{n}.png": "classes"},
    "abbreviations": {"img_dir/{n}.png": "grey", "ann_dir/{n}.png": "mask"},
    "saliency": {"Imgs/{n}.jpg": "colour", "GT/{n}.png": "rgb mask"},
    "KITTI road": {"image_2/um_{n:06}.png": "colour", "gt_image_2/um_road_{n:06}.png": "painted"},
    "CHASE": {"Image_{n:02}L.jpg": "colour", "Image_{n:02}L_1stHO.png": "mask"},
    "ADE": {"a{n}.jpg": "colour", "a{n}_seg.png": "painted", "a{n}_parts_1.png": "painted"},
    "CVPPP": {"p{n}_rgb.png": "colour", "p{n}_fg.png": "mask", "p{n}_centers.png": "mask"},
    "no numbers": {"{w}_photo.png": "grey", "{w}_label.png": "mask"},
    "prefixes": {"segmentation/img{n}.png": "grey", "segmentation/seg{n}.png": "mask"},
    "DeepGlobe": {"train/{n}_sat.jpg": "colour", "train/{n}_mask.png": "rgb mask"},
    "Kvasir": {"images/cju{h}.jpg": "colour", "masks/cju{h}.jpg": "rgb mask"},
    "Oxford pets": {"images/{w}_{n}.jpg": "colour", "annotations/trimaps/{w}_{n}.png": "classes"},
    "DAVIS": {"JPEGImages/{w}/{n:05}.jpg": "colour", "Annotations/{w}/{n:05}.png": "painted"},
    "ISIC": {"Input/ISIC_{n}.jpg": "colour", "GroundTruth/ISIC_{n}_segmentation.png": "mask"},
    "CamVid": {"train/01TP_{n}.png": "colour", "train_labels/01TP_{n}_L.png": "painted"},
    "BUSI": {"{w}/{w} ({n}).png": "grey", "{w}/{w} ({n})_mask.png": "mask"},
    "nuclei": {"{h}/images/{h}.png": "sparse", "{h}/masks/{r}.png": "mask"},
    "cell tracking": {"01/t{n:03}.tif": "deep", "01_GT/SEG/man_seg{n:03}.tif": "instances"},
    "case folders": {"case{n}/a.png": "colour", "case{n}/b.png": "deep"},
    "NYU": {"{w}/rgb_{n:05}.jpg": "colour", "{w}/sync_depth_{n:05}.png": "deep"},
    "NYU in one folder": {
        "test/{n:05}_colors.png": "colour",
        "test/{n:05}_depth.png": "deep",
        "train/{w}/{n}.jpg": "colour",
        "train/{w}/{n}.png": "grey",
    },
    "ground truth": {"top/{n}.png": "colour", "ground_truth/{n}.png": "painted"},
    "TUM": {"rgb/130.{n}7.png": "colour", "depth/130.{n}2.png": "deep"},
    "predictions": {"frames/{n}.png": "colour", "run3/{n}.png": "deep"},
    "renders": {
        "r_{n}.png": "colour",
        "r_{n}_depth_0001.png": "rgba",
        "r_{n}_normal_0001.png": "rgba",
    },
    "normals in a folder": {"rgb/{n}.png": "colour", "normal/{n}.png": "normals"},
    "infrared twice": {
        "crop_HR_visible/FLIR_{n}.jpg": "colour",
        "crop_LR_visible/FLIR_{n}.jpg": "colour",
        "cropinfrared/FLIR_{n}.jpg": "grey",
        "infrared/FLIR_{n}.png": "grey",
    },
    "two levels as RGB": {"a/{n}.png": "colour", "b/{n}.png": "rgb mask"},
    "two levels beside grey": {"a/{n}.png": "grey", "b/{n}.png": "mask"},
    "blank without a word": {"a/{n}.png": "colour", "b/{n}.png": "blank"},
    "channels-last caches": {"{n}.jpg": "colour", "{n}.npy": "last"},
    "thumbnails": {"E0{n}_s1{u}.png": "colour", "E0{n}_s1_thumb{u}.png": "small"},
    "depth arrays": {"{n}.png": "colour", "{n}_d.npy": "array"},
    "DRIVE": {
        "images/{n}_training.tif": "colour",
        "1st_manual/{n}_manual1.gif": "mask",
        "mask/{n}_training_mask.gif": "mask",
    },
    "VOC": {
        "JPEGImages/2007_{n}.jpg": "colour",
        "JPEGImages/2008_{n}.jpg": "colour",
        "SegmentationClass/2007_{n}.png": "painted",
        "SegmentationObject/2007_{n}.png": "painted",
    },
    "COCO": {
        "train2017/{n:012}.jpg": "colour",
        "val2017/9{n:011}.jpg": "colour",
        "annotations/panoptic_val2017/9{n:011}.png": "painted",
    },
    "Cityscapes": {
        "leftImg8bit/train/{w}/{w}_{n:06}_000019_leftImg8bit.png": "colour",
        "gtFine/train/{w}/{w}_{n:06}_000019_gtFine_color.png": "painted",
        "gtFine/train/{w}/{w}_{n:06}_000019_gtFine_labelIds.png": "classes",
        "gtFine/train/{w}/{w}_{n:06}_000019_gtFine_instanceIds.png": "instances",
    },
    "KITTI": {
        **{f"training/image_{k}/{{n:06}}_1{t}.png": "colour" for k in "23" for t in "01"},
        **{f"training/disp_{k}_0/{{n:06}}_10.png": "deep" for k in ("noc", "occ")},
        "training/obj_map/{n:06}_10.png": "classes",
    },
    "Middlebury": {"s{n}/im0.png": "colour", "s{n}/im1.png": "colour", "s{n}/disp0.png": "grey"},
    "MVTec": {
        **{f"grid/{k}/{{n:03}}.png": "grey" for k in ("train/good", "test/good", "test/bent")},
        "grid/ground_truth/bent/{n:03}_mask.png": "mask",
    },
}


@pytest.mark.parametrize("name", MIXED)
def test_a_mixed_tree_stops_and_its_cure_works(tmp_path, rng, name):
    contents = list(MIXED[name].values())
    paths = zip(write(tmp_path, rng, MIXED[name]), contents, strict=True)
    pictures = sorted({path for each, content in paths if content == contents[0] for path in each})
    cures = cures_of(tmp_path, max_value="auto" if "deep" in contents[1:] else None)
    files = ImageFiles(tmp_path, exclude=cures["exclude"])
    assert_exact_statistics(ZNormalizer().fit(files), opened(*pictures))
    if cures.get("mask"):
        assert ZNormalizer().fit(files, mask=cures["mask"]).n_samples_seen_ == len(pictures)


@pytest.mark.parametrize("form", ["masks/{n}.png", "images/{n}_mask.png", "images/{n}.png"])
def test_the_cure_names_the_masks(tmp_path, rng, form):
    images, masks = write(tmp_path, rng, {"images/{n}.jpg": "colour", form: "mask"})
    cures = cures_of(tmp_path)
    norm = ZNormalizer().fit(ImageFiles(tmp_path, exclude=cures["exclude"]), mask=cures["mask"])
    assert_exact_statistics(norm, np.where(opened(*masks), opened(*images), np.nan))


@pytest.mark.parametrize(
    ("image", "mask"), [("case_001_0000", "case_001"), ("21_training", "21_manual1")]
)
def test_a_lone_image_pairs_with_a_mask_of_its_number(tmp_path, rng, image, mask):
    pixels, labels = photo(rng), blob(rng)
    write_tree(tmp_path, {f"{image}.png": pixels, f"{mask}.png": labels, "case_002.png": labels})
    norm = ZNormalizer().fit(tmp_path / f"{image}.png", mask=tmp_path / f"{mask}.png")
    assert_exact_statistics(norm, np.where(labels, pixels, np.nan)[None])
    with pytest.raises(ValueError, match="no mask"):
        ZNormalizer().fit([tmp_path / f"{image}.png"], mask=[tmp_path / "case_002.png"])


def test_depth_is_not_offered_as_a_mask_and_earlier_patterns_stay(tmp_path, rng):
    write(tmp_path, rng, {"rgb/{n}.png": "colour", "depth/{n}.png": "deep", "old/{n}.png": "mask"})
    assert cures_of(ImageFiles(tmp_path, exclude="old", mode="RGB")) == {
        "exclude": ["old", "depth"]
    }


def test_every_way_in_is_checked_and_can_be_overruled(tmp_path, rng):
    images, masks = write(tmp_path, rng, {"images/{n}.png": "grey", "masks/{n}.png": "mask"})
    files = ImageFiles(tmp_path)
    contents = {str(path.relative_to(tmp_path)): path.read_bytes() for path in images + masks}
    for source in (images + masks, files.sample(9, 0), write_archive(tmp_path / "a.tgz", contents)):
        assert cures_of(source)["exclude"] == "masks"
    with pytest.raises(ValueError, match="exclude='masks'"):
        FixedNormalizer(100, 50).transform(files)
    assert_exact_statistics(ZNormalizer().fit(files[:8]), opened(*images))
    with pytest.warns(DataWarning, match=r"masks[/\\].*images[/\\]"):
        ZNormalizer(on_mismatch="warn").fit(files)
    assert_exact_statistics(ZNormalizer(on_mismatch="ignore").fit(files), opened(*images, *masks))


@pytest.mark.parametrize("name", ["labels.npy", "y.npy"])
@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
@pytest.mark.parametrize("content", ["grey", "colour"])
def test_an_array_of_labels_is_no_picture(tmp_path, rng, name, dtype, content):
    (pictures,) = write(tmp_path, rng, {"{n}.png": content})
    np.save(tmp_path / name, np.eye(8, 5, dtype=dtype))
    files = ImageFiles(tmp_path, exclude=cures_of(tmp_path)["exclude"])
    assert_exact_statistics(ZNormalizer().fit(files), opened(*pictures))


@pytest.mark.parametrize(
    ("form", "bands"),
    [
        ("LC08_L2SP_04403{n}_SR_{band}.png", ["B1", "B2", "B10"]),
        ("S2A_{n}/S2A_{n}_{band}_10m.tif", ["B02", "B03"]),
        ("imagesTr/case_00{n}{band}.png", ["_0000", "_0001", "_0002"]),
        ("{scene}_{band}.png", ["red", "green", "blue"]),
        ("train_{band}/{band}_patch_{n}.tif", ["red", "nir"]),
        ("{band}/{n}.tif", ["DAPI", "phalloidin"]),
        ("r01c0{n}f01p01-{band}sk1fk1fl1.tiff", ["ch1", "ch2", "ch10"]),
        ("B0{n}_s1_{band}{file}.tif", ["w1", "w2", "w4"]),
        ("{band}-cell{n}.tif", ["C1", "C2"]),
        ("plate_D08_T0001F00{n}L01A0{action}Z01{band}.tif", ["C01", "C02"]),
        ("Channel {action}-0{n}-A-01.tif", ["Channel 1", "Channel 2"]),
        ("MFGTMP_A0{n}f00{band}.tif", ["d0", "d1"]),
    ],
)
def test_bands_stop_and_their_cure_works(tmp_path, rng, form, bands):
    X = np.array([[photo(rng, 1)[0] // (c + 1) for c in range(len(bands))] for _ in range(8)])
    for n, scene in enumerate(uuid(rng) for _ in X):
        fields = {"n": n, "scene": scene}
        names = [form.format(band=b, action=b[-1], file=uuid(rng), **fields) for b in bands]
        write_tree(tmp_path, dict(zip(names, X[n, :, None], strict=True)))
    assert cures_of(tmp_path) == {"bands": bands}
    assert_exact_statistics(ZNormalizer().fit(ImageFiles(tmp_path, bands=bands)), X)


@pytest.mark.parametrize(
    ("form", "bands"),
    [
        ("9987_B02_s1_{}.tif", ["w1", "w2"]),
        ("AS_D03f00{}.tif", ["d0", "d1"]),
        ("r01c01f01p01-{}sk1fk1fl1.tif", ["ch1", "ch2"]),
    ],
)
def test_a_screen_is_known_by_its_names_when_its_stains_are_equally_bright(
    tmp_path, rng, form, bands
):
    write_tree(tmp_path, {form.format(band): photo(rng, 1) for band in bands})
    assert cures_of(tmp_path) == {"bands": bands}


def test_stains_may_be_named_by_their_initials(tmp_path, rng):
    for n in range(3):
        cells = shape(rng)
        stains = {"G": cells // 2 + photo(rng, 1, SIZE) // 4, "R": cells // 9}
        write_tree(tmp_path, {f"pos{n}_{letter}.png": stains[letter] for letter in stains})
    assert cures_of(tmp_path) == {"bands": ["G", "R"]}


def test_grey_bands_that_were_saved_as_rgb_stop(tmp_path, rng):
    X = np.stack([photo(rng, 3) for _ in range(3)])
    bands = ["red", "green", "nir"]
    for n, image in enumerate(X):
        write_tree(tmp_path, {f"{b}_{n}.png": image[[c, c, c]] for c, b in enumerate(bands)})
    cures = cures_of(tmp_path)
    assert cures == {"bands": bands, "mode": "L"}
    assert_exact_statistics(ZNormalizer().fit(ImageFiles(tmp_path, **cures)), X)


@pytest.mark.parametrize("form", ["T32_{band}.tif", "R{metres}m/T32_{band}_{metres}m.tif"])
def test_the_bands_of_each_size_are_listed(tmp_path, rng, form):
    sizes = {10: "B02 B03 B04 B08", 20: "B05 B06 B07 B11 B12 B8A", 60: "B01 B09"}
    for metres, bands in sizes.items():
        scene = photo(rng, 1, (600 // metres,) * 2)
        for k, band in enumerate(bands.split()):
            write_tree(tmp_path, {form.format(band=band, metres=metres): scene // (k + 1)})
    assert cures_of(tmp_path) == {"bands": ["B02", "B03", "B04", "B08"]}
    for group in (r"B04, B08 \(60 x 60", r"B11, B12 \(30 x 30", r"B01, B09 \(10 x 10"):
        with pytest.raises(ValueError, match=group):
            ZNormalizer().fit(tmp_path)


def test_a_grey_class_with_the_same_numbers_can_be_pooled(tmp_path, rng):
    cats, xrays = write(tmp_path, rng, {"cat/{n}.jpg": "colour", "xray/{n}.png": "grey"})
    assert cures_of(tmp_path) == {"exclude": "xray", "mode": "RGB"}
    X = np.concatenate([opened(*cats), opened(*xrays).repeat(3, 1)])
    assert_exact_statistics(ZNormalizer().fit(ImageFiles(tmp_path, mode="RGB")), X)


@pytest.mark.parametrize(("folder", "content"), [("1st_manual", "mask"), ("depth", "soft")])
def test_only_masks_are_offered_as_masks(tmp_path, rng, folder, content):
    write(tmp_path, rng, {"images/{n}.png": "colour", folder + "/{n}.png": content})
    assert cures_of(tmp_path) == {"exclude": folder}
    write(tmp_path, rng, {"mask/{n}.png": "mask"})
    assert Path(cures_of(tmp_path)["mask"]) == tmp_path / "mask"


def test_one_volume_among_slices_is_all_that_the_cure_leaves_out(tmp_path, rng):
    forms = {"a/{n}.tif": "deep", "b/{n}.tif": "deep", "c/{n}.png": "deep"}
    slices = [path for paths in write(tmp_path, rng, forms) for path in paths]
    volume = rng.integers(0, 999, (6, 8, 9), np.int16)
    nibabel.Nifti1Image(volume, np.eye(4)).to_filename(tmp_path / "a" / "0_all.nii")
    assert cures_of(tmp_path) == {"exclude": "*.nii"}
    assert_exact_statistics(
        ZNormalizer().fit(ImageFiles(tmp_path, exclude="*.nii")), opened(*slices)
    )


def test_a_scene_stacks_the_bands_of_one_size(tmp_path, rng):
    X = np.stack([photo(rng, 1) // n for n in (1, 2, 3)], 1)
    files = {f"T32_B0{c + 2}.tif": X[:, c] for c in range(3)}
    others = {"B01": photo(rng, 1, (4, 5)), "TCI": photo(rng), "SCL": blob(rng)}
    write_tree(tmp_path, files | {f"T32_{word}.tif": image for word, image in others.items()})
    assert_exact_statistics(ZNormalizer().fit(ImageFiles(tmp_path, **cures_of(tmp_path))), X)


@pytest.mark.parametrize("words", [["flair", "t1ce", "t1", "t2", "seg"], ["ct", "gt"]])
def test_scans_are_told_from_their_labels(tmp_path, rng, words):
    X = rng.integers(0, 999, (4, len(words) - 1, 6, 8, 9), np.int16)
    for n, scans in enumerate(X):
        for word, voxels in zip(words, [*scans, (scans[0] > 500).astype(np.uint8)], strict=True):
            nibabel.Nifti1Image(voxels.T, np.eye(4)).to_filename(tmp_path / f"c{n}_{word}.nii.gz")
    cures = cures_of(tmp_path, layout="NCDHW")
    cures.pop("mask", None)
    norm = ZNormalizer(layout="NCDHW").fit(ImageFiles(tmp_path, **cures))
    np.testing.assert_allclose(norm.mean_, X.mean((0, 2, 3, 4)))


def test_large_files_are_not_decoded_whole(tmp_path, rng, monkeypatch):
    write(tmp_path, rng, {"a/images/{n}.png": "colour", "a/labels/{n}.png": "painted"}, 2)
    for name, image in {"x1": photo(rng, 1, SIZE), "x1_mask": shape(rng)}.items():
        tifffile.imwrite(tmp_path / f"{name}.tif", image[0], tile=(16, 16))
    monkeypatch.setattr(previews, "MAX_BYTES", 1000)
    monkeypatch.setattr(previews, "WINDOW_BYTES", 1000)
    with pytest.raises(ValueError, match="very large.*exclude='labels'"):
        ZNormalizer().fit(tmp_path / "a")
    with pytest.raises(ValueError, match="1-channel uint8.*exclude='.*_mask"):
        ZNormalizer().fit(tmp_path / "*.tif")


@pytest.mark.parametrize(("n_classes", "fewest", "most"), [(1, 0, 0), (10, 1, 16), (50, 0, 16)])
def test_few_files_are_decoded_however_many_there_are(tmp_path, rng, n_classes, fewest, most):
    names = [f"class{n % n_classes}/{n // n_classes}.jpg" for n in range(2000)]
    read = []
    archive = write_archive(tmp_path / "a.zip", dict.fromkeys(names, b"x"))
    files = ImageFiles(archive, reader=lambda file: (read.append(file), photo(rng))[1])
    for part in (files, files[:100]):
        check_files(part, "raise")
    assert fewest <= len(read) <= most


def silhouette(rng, n_colours):
    return np.concatenate([np.zeros((n_colours, *SIZE), np.uint8), shape(rng)])


@pytest.mark.parametrize("place", [0, 17])
def test_one_silhouette_among_many_sprites_passes(tmp_path, rng, place):
    sprites = [photo(rng, 4, SIZE) for _ in range(60)]
    sprites[place] = silhouette(rng, 1)
    write_tree(tmp_path, {f"{n:02}.png": sprite for n, sprite in enumerate(sprites)})
    X = np.stack([np.broadcast_to(sprite[:-1], (3, *SIZE)) for sprite in sprites])
    norm = ZNormalizer().fit(tmp_path)
    assert_exact_statistics(norm, X)
    assert len(norm.transform(tmp_path)) == 60


def test_many_silhouettes_stop_with_a_cure_for_the_whole_folder(tmp_path, rng):
    sprites = [photo(rng, 4, SIZE) if n % 3 else silhouette(rng, 1) for n in range(9)]
    write_tree(tmp_path, {f"{n}.png": sprite for n, sprite in enumerate(sprites)})
    cures = cures_of(tmp_path)
    assert cures == {"alpha": "keep", "mode": "RGB"}
    X = np.stack([sprite[[0, 0, 0, 1]] if len(sprite) == 2 else sprite for sprite in sprites])
    assert_exact_statistics(ZNormalizer().fit(ImageFiles(tmp_path, **cures)), X)

    write_tree(tmp_path, {"9.png": photo(rng, 3, SIZE)})
    assert cures_of(tmp_path) == {"exclude": None}
