"""Masks that are files: paired by name, and read as stored."""

import pickle
from pathlib import Path

import nibabel
import numpy as np
import pandas
import pytest
import tifffile

from imgnorm import DataWarning, ImageFiles, PerImageNormalizer, ZNormalizer
from tests.io.datasets import blob, encode, opened, photo, write_archive, write_tree
from tests.oracle import assert_exact_statistics

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NUMBERS = (1, 10, 11)


@pytest.fixture
def X(rng):
    return np.stack([photo(rng) for _ in NUMBERS])


@pytest.fixture
def labels(rng):
    return np.stack([blob(rng, 1) for _ in NUMBERS])


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch, X):
    monkeypatch.chdir(tmp_path)
    write_tree("images", named("{}.png", X))


def named(form, arrays):
    return {form.format(number): array for number, array in zip(NUMBERS, arrays, strict=True)}


def assert_selects(norm, X, labels):
    assert_exact_statistics(norm, np.where(labels != 0, X, np.nan))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}.png", "{}.bmp"),
        ("{}.png", "{}_mask.png"),
        ("{}.png", "{}.png.png"),
        ("img{}.png", "seg{}.png"),
        ("case_{}_0000.png", "case_{}.tif"),
        ("{0}caf\u00e9{0}.png", "{0}cafe\u0301{0}.png"),
        ("ulm_{}_leftImg8bit.png", "ulm_{}_gtFine_labelIds.png"),
        ("p017_s{}.png", "p17_mask{}.png"),
        ("{}/image.png", "{}/label.png"),
        ("{0}/{0}_sat.png", "{0}/{0}_mask.png"),
    ],
)
def test_masks_pair_by_name_and_not_by_position(X, labels, image, mask):
    write_tree("x", named(image, X))
    write_tree("y", named(mask, labels) | {mask.format(25): labels[0]})
    assert_selects(ZNormalizer().fit("x", mask="y"), X, labels)
    files = ImageFiles("x")
    index = files.paths.index("x/" + image.format(11))
    for part in (files[index : index + 1], pickle.loads(pickle.dumps(files[index : index + 1]))):
        assert_selects(ZNormalizer().fit(part, mask="y"), X[2:], labels[2:])


def test_masks_may_be_any_source(X, labels):
    masks = named("{}_mask.png", labels)
    write_tree("images", masks)
    write_archive("a.zip", named("x/{}.png", X) | named("y/{}.png", labels))
    files, paths = ImageFiles("images", exclude="*_mask.*", alpha="keep"), ImageFiles("images/*k.*")
    for mask in ("images/*_mask.png", paths, paths.paths[::-1], "a.zip/y", [*map(encode, labels)]):
        assert_selects(ZNormalizer().fit(files, mask=mask), X, labels)
    norm = ZNormalizer(layout="NHWC").fit("a.zip/x", mask="a.zip/y", sample_weight=[1, 0, 1])
    assert_selects(norm, X[::2], labels[::2])
    with pytest.raises(ValueError, match=r"look like masks.*exclude='\*_mask\*'"):
        ZNormalizer().fit("images", mask=paths)
    with pytest.raises(ValueError, match="both the images and the masks.*exclude"):
        ZNormalizer().fit(paths, mask=paths)


def test_a_record_may_hold_its_mask_as_a_file(X, labels):
    records = [{"jpg": encode(x), "seg": encode(y)} for x, y in zip(X, labels, strict=True)]
    assert_selects(ZNormalizer(key="jpg").fit(iter(records), mask="seg"), X, labels)


def test_names_pair_after_bands_are_stacked(X, labels):
    for band in range(3):
        write_tree("x", named(f"case_{{}}_000{band}.png", X[:, [band]]))
    files = ImageFiles("x", bands=["_0000", "_0001", "_0002"])
    norm = ZNormalizer().fit(files, mask=write_tree("y", named("case_{}.png", labels)))
    assert_selects(norm, X, labels)


@pytest.mark.parametrize("extension", ["png", "gif", "bmp", "tif"])
@pytest.mark.parametrize("palette", [[0, 0, 0, 128, 0, 0], [68, 1, 84, 0, 0, 0]])
def test_a_palette_mask_is_its_indices(X, labels, extension, palette):
    write_tree("y", named(f"{{}}.{extension}", labels), palette)
    assert_selects(ZNormalizer().fit("images", mask="y"), X, labels)


def test_any_colour_selects_and_alpha_does_not(X, labels):
    rgba = np.concatenate([labels * 0, labels, labels * 0, labels * 0 + 255], 1)
    files = ImageFiles("images", bands=[2])
    norm = ZNormalizer().fit(files, mask=write_tree("y", named("{}.png", rgba)))
    assert_selects(norm, X[:, 2:], labels)


def test_a_jpeg_mask_is_cut_at_half_brightness(X, labels):
    write_tree("y", named("{}.jpg", labels * 255))
    assert (opened("y/1.jpg") > 0).sum() > labels[0].sum()
    assert_selects(ZNormalizer().fit("images", mask="y"), X, labels)


def test_missing_labels_select_nothing(X, labels, tmp_path):
    (tmp_path / "y").mkdir()
    for name, mask in named("y/{}.tif", np.where(labels, -0.5, np.nan)).items():
        mask[:, -1] = 9
        tifffile.imwrite(name, mask[0], extratags=[(42113, "s", 0, "9")])
    assert_selects(ZNormalizer().fit("images", mask="y"), X, labels)


def test_a_bad_mask_is_named_and_nothing_is_learned(X, labels, tmp_path):
    write_tree("y", named("{}.png", labels))
    norm = ZNormalizer().fit(X[:1])
    for files, message in (
        ({"11.png": labels[2, :, :5]}, r"y/11.png has shape \(1, 5, 32\).*images/11.png.*Resize"),
        ({"11.png": b""}, "y/11.png.*empty"),
        ({"11.bmp": labels[2]}, "images/11.png has 2 masks"),
    ):
        with pytest.raises(ValueError, match=message):
            norm.partial_fit("images", mask=write_tree("y", files))
    with pytest.raises(ValueError, match="no mask for images/10.png.*exclude"):
        norm.partial_fit("images", mask=["y/1.png", "y/11.bmp"])
    with pytest.raises(ValueError, match="no mask for images/1.png"):
        norm.partial_fit("images/1.png", mask="y/10.png")
    assert_exact_statistics(norm, X[:1])

    files = ImageFiles("images", on_error="skip")
    with pytest.warns(DataWarning, match="Skipped y/11.png"):
        assert_selects(norm.fit(files, mask="y/*.png"), X[:2], labels[:2])
    assert files.skipped == ["y/11.png"]


def test_bool_masks_do_not_pair_by_position(X):
    for number, image in zip((2, 3, 4), X, strict=True):
        np.save(f"{number}.npy", image > 99)
    with pytest.raises(ValueError, match="no mask for images/1.png"):
        ZNormalizer().fit("images", mask=ImageFiles("*.npy"))


@pytest.mark.parametrize(
    ("image", "mask"),
    [("p017_s{}", "p018_s{}"), ("img_7_{}", "mask_8_{}"), ("s{}_p017", "s{}_p018_mask")],
)
def test_another_patients_masks_do_not_pair(X, labels, image, mask):
    write_tree("x", named(f"{image}.png", X))
    write_tree("y", named(f"{mask}.png", labels))
    with pytest.raises(ValueError, match="no mask for x/"):
        ZNormalizer().fit("x", mask="y")


def test_a_uuid_is_ignored_unless_it_is_the_name(X, labels):
    uuids = [f"{n}BCDEF12-1234-5678-9ABC-DEF01234567{n}" for n in range(6)]
    write_tree("x", {f"B0{n}_w1{uuids[n]}.png": X[n] for n in range(3)})
    write_tree("y", {f"B0{n}_w1{uuids[5 - n]}_mask.png": labels[n] for n in range(3)})
    assert_selects(ZNormalizer().fit("x", mask="y"), X, labels)
    write_tree(".", {f"u/{uuids[0]}.png": X[0], f"v/{uuids[1]}.png": labels[0]})
    with pytest.raises(ValueError, match="no mask"):
        ZNormalizer().fit("u", mask="v")


def scan_and_mask(rng, affine):
    voxels = rng.normal(size=(4, 5, 6)).astype(np.float32)
    nibabel.Nifti1Image(voxels, affine).to_filename("scan.nii")
    return voxels[voxels > 0].mean(dtype=float), (voxels > 0).astype(np.uint8)


@pytest.mark.parametrize("turn", [[[0, -1], [1, 1], [2, 1]], [[2, 1], [0, -1], [1, -1]]])
def test_a_nifti_mask_is_turned_to_its_image(rng, turn):
    affine = nibabel.affines.from_matvec(np.diag([-0.7, 0.7, 3]), [90, -20, 4])
    mean, mask = scan_and_mask(rng, affine)
    nibabel.Nifti1Image(mask, affine).as_reoriented(np.array(turn)).to_filename("mask.nii")
    for X in ("scan.nii", [{"image": "scan.nii"}]):
        assert np.isclose(ZNormalizer(layout="NCDHW").fit(X, mask=Path("mask.nii")).mean_, mean)
    record, norm = (
        {"image": "scan.nii", "label": "mask.nii"},
        ZNormalizer(layout="NCDHW", key="image"),
    )
    for X in (record, [record], [record | {"image": ["scan.nii"] * 2}], pandas.DataFrame([record])):
        assert np.isclose(norm.fit(X, mask="label").mean_, mean)


def test_an_identity_affine_says_nothing_and_another_grid_stops(rng):
    mean, mask = scan_and_mask(rng, np.diag([-2.0, 2, 2, 1]))
    for affine in (np.eye(4), None):
        nibabel.Nifti1Image(mask, affine).to_filename("mask.nii")
        assert np.isclose(ZNormalizer(layout="NCDHW").fit("scan.nii", mask="mask.nii").mean_, mean)
    nibabel.Nifti1Image(mask, np.diag([2.0, 2, 2, 1])).to_filename("mask.nii")
    with pytest.raises(ValueError, match="mask.nii places it on another grid.*affine"):
        ZNormalizer(layout="NCDHW").fit("scan.nii", mask="mask.nii")


def shifted(affine, n_voxels):
    return affine @ nibabel.affines.from_matvec(np.eye(3), [0, n_voxels, 0])


def test_a_nifti_mask_with_another_origin_stops_unless_that_is_only_rounding(rng):
    affine = np.diag([-2.0, 2, 2, 1])
    mean, mask = scan_and_mask(rng, affine)
    for harmless in (shifted(affine, 0.01), np.diag([-1.0, -1, 1, 1])):
        nibabel.Nifti1Image(mask, harmless).to_filename("mask.nii")
        assert np.isclose(ZNormalizer(layout="NCDHW").fit("scan.nii", mask="mask.nii").mean_, mean)
    for elsewhere in (shifted(affine, 8), shifted(affine, 1), np.diag([-2.0, 2, 4, 1])):
        nibabel.Nifti1Image(mask, elsewhere).to_filename("mask.nii")
        with pytest.raises(ValueError, match="mask.nii places it on another grid"):
            ZNormalizer(layout="NCDHW").fit("scan.nii", mask="mask.nii")


@pytest.mark.parametrize("affine", [np.eye(4), np.diag([-0.7, 0.7, 3, 1])])
@pytest.mark.parametrize("turn", [[[0, -1], [1, 1], [2, 1]], [[2, 1], [0, -1], [1, -1]]])
def test_nifti_bands_are_turned_to_the_first(rng, affine, turn):
    first, second = rng.normal(size=(2, 4, 5, 6)).astype(np.float32)
    nibabel.Nifti1Image(first, affine).to_filename("a_t1.nii")
    nibabel.Nifti1Image(second, affine).as_reoriented(np.array(turn)).to_filename("a_t2.nii")
    stack = ImageFiles("a_*.nii", bands=["t1", "t2"])[0]
    np.testing.assert_array_equal(stack, [first.T, second.T])


def test_nifti_bands_with_different_origins_stop():
    affine = np.diag([2.0, 2, 2, 1])
    voxels = np.ones((4, 5, 6), np.float32)
    nibabel.Nifti1Image(voxels, affine).to_filename("a_t1.nii")
    nibabel.Nifti1Image(voxels, shifted(affine, 8)).to_filename("a_t2.nii")
    with pytest.raises(OSError, match="a_t2.nii.*another grid than a_t1.nii"):
        ImageFiles("a_*.nii", bands=["t1", "t2"])[0]


def write_geotiff(name, plane, easting):
    utm = (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32632)
    tags = [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, easting, 5e6, 0))]
    tifffile.imwrite(name, plane, extratags=[*tags, (34735, "H", len(utm), utm)])


def test_a_geotiff_mask_or_band_from_another_place_stops(X, labels):
    write_geotiff("a_vv.tif", X[0, 0], 5e5)
    write_geotiff("a_vh.tif", labels[0, 0], 5e5 + 5)
    assert_selects(ZNormalizer().fit("a_vv.tif", mask="a_vh.tif"), X[:1, :1], labels[:1])
    write_geotiff("a_vh.tif", labels[0, 0], 5e5 + 80)
    with pytest.raises(ValueError, match="a_vh.tif places it on another grid"):
        ZNormalizer().fit("a_vv.tif", mask="a_vh.tif")
    with pytest.raises(OSError, match="another grid"):
        ImageFiles("a_*.tif", bands=["vv", "vh"])[0]


PATHS = [f"images/{number}.png" for number in NUMBERS]
AMONG_OTHER_THINGS = {
    "records": lambda: [{"image": path, "label": 3} for path in PATHS],
    "tuples": lambda: [(path, 3) for path in PATHS],
    "generator": lambda: iter(PATHS),
    "batches": lambda: iter([{"image": PATHS[:2]}, {"image": PATHS[2:]}]),
}


@pytest.mark.parametrize("kind", AMONG_OTHER_THINGS)
@pytest.mark.parametrize("given", [str, Path, ImageFiles, lambda name: ImageFiles(name).paths])
@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_paths_among_other_things_pair_by_name_too(X, labels, kind, given, dtype):
    write_tree("masks", named("{}_mask.png", labels.astype(dtype)))
    assert_selects(ZNormalizer().fit(AMONG_OTHER_THINGS[kind](), mask=given("masks")), X, labels)


def test_paths_under_a_key_pair_by_name_for_each_image(X, labels):
    write_tree("masks", named("{}_mask.png", labels))
    records = [{"file": path} for path in PATHS]
    offset, _ = PerImageNormalizer(key="file").statistics(records, mask="masks")
    assert np.allclose(offset, np.nanmean(np.where(labels != 0, X, np.nan), (2, 3)))


def test_an_absent_path_keeps_its_place_beside_the_weights(X, labels):
    write_tree("masks", named("{}_mask.png", labels))
    masks = [None, *(f"masks/{number}_mask.png" for number in NUMBERS)]
    norm = ZNormalizer().fit([None, *PATHS], mask=masks, sample_weight=[1, 0, 1, 1])
    assert np.allclose(norm.mean_, np.nanmean(np.where(labels != 0, X, np.nan)[1:], (0, 2, 3)))


def test_a_key_comes_before_a_folder_of_its_name(X, labels):
    write_tree("masks", named("{}.png", 1 - labels))
    records = [{"image": path, "masks": own} for path, own in zip(PATHS, labels, strict=True)]
    assert_selects(ZNormalizer().fit(iter(records), mask="masks"), X, labels)


def test_a_mistyped_key_is_not_taken_for_a_file():
    with pytest.raises(ValueError, match="no 'msk.png'.*'mask.png'"):
        ZNormalizer().fit([{"image": path, "mask.png": path} for path in PATHS], mask="msk.png")


def test_arrays_have_no_names_to_pair_by(X):
    with pytest.raises(ValueError, match="pair with image files by name.*as an array"):
        ZNormalizer().fit(list(X), mask=Path("images"))


def test_a_glob_leads_into_several_shards(X, labels):
    Path("shards").mkdir()
    for number, image, label in zip(NUMBERS, X, labels, strict=True):
        write_archive(f"shards/{number}.tar", {"a.image.png": image, "a.mask.png": label})
    norm = ZNormalizer().fit("shards/*.tar/*.image.png", mask="shards/*.tar/*.mask.png")
    assert_selects(norm, X, labels)


def test_a_records_mask_is_one_file_and_not_a_folder(X, labels):
    write_tree("masks", named("{}.png", labels))
    with pytest.raises(ValueError, match="must be one file.*3 files"):
        ZNormalizer().fit([{"image": PATHS[0], "label": "masks"}], mask="label")
