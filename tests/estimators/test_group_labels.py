"""A label in decomposed Unicode, as macOS gives a folder's name, matches its composed form."""

import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone

import imgnorm
from imgnorm import GroupedNormalizer, ZNormalizer
from imgnorm._cli.main import main
from tests.oracle import assert_close, standardised

COMPOSED = "Z\u00fcrich"
DECOMPOSED = "Zu\u0308rich"
X = np.random.default_rng(0).integers(0, 100, (4, 3, 6, 7), dtype=np.uint8)
BERN = X + np.uint8(120)

either_way = pytest.mark.parametrize(
    ("fitted", "given"), [(COMPOSED, DECOMPOSED), (DECOMPOSED, COMPOSED)], ids=["NFC", "NFD"]
)


def two_sites(label):
    """It pools unknown groups, so a label that fails to match gives wrong numbers."""
    norm = GroupedNormalizer(ZNormalizer(), unknown="pooled")
    return norm.fit([X, BERN], groups=[label] * 4 + ["Bern"] * 4)


def write_folder(folder):
    folder.mkdir(parents=True)
    for number, image in enumerate(X):
        Image.fromarray(image.transpose(1, 2, 0)).save(folder / f"{number}.png")
    return folder


@either_way
def test_every_method_matches_the_other_spelling_also_after_saving(fitted, given, tmp_path):
    imgnorm.save(two_sites(fitted), tmp_path / "norm.json")
    unpickled = pickle.loads(pickle.dumps(two_sites(fitted)))
    for norm in (two_sites(fitted), imgnorm.load(tmp_path / "norm.json"), unpickled):
        assert norm.groups_ == ["Bern", fitted]
        Y = norm.transform(X, groups=[given, fitted, given, given])
        assert_close(Y, standardised(X))
        assert np.array_equal(norm.inverse_transform(Y, groups=given, dtype="uint8"), X)
        assert np.array_equal(norm.harmonize(BERN, to=given, groups="Bern"), X)


@either_way
def test_a_module_matches_the_other_spelling(fitted, given):
    module = two_sites(fitted).to_torch()
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    for call in (module, compiled):
        assert_close(call(torch.from_numpy(X), given).numpy(), standardised(X))
        pooled = standardised(np.concatenate([X, BERN]))[:4]
        assert_close(call(torch.from_numpy(X), "Gen\u00e8ve").numpy(), pooled)


@either_way
def test_both_spellings_are_fitted_as_one_group(fitted, given):
    blank = GroupedNormalizer(ZNormalizer())
    first = clone(blank).fit(X[:2], groups=fitted)
    second = clone(blank).fit(X[2:], groups=given)
    for norm in (
        clone(blank).fit(X, groups=[fitted, given, given, fitted]),
        clone(blank).fit(X[:2], groups=fitted).partial_fit(X[2:], groups=[given, fitted]),
        first.merge(second),
        blank.merge(first, second),
    ):
        assert norm.groups_ == [fitted]
        assert norm.normalizers_[fitted].n_samples_seen_ == 4
        assert_close(norm.transform(X, groups=given), standardised(X))


def test_a_file_that_has_both_spellings_as_two_groups_keeps_them(tmp_path):
    path = tmp_path / "norm.json"
    imgnorm.save(two_sites(COMPOSED), path)
    document = json.loads(path.read_text())
    document["fitted"]["groups_"] = [DECOMPOSED, COMPOSED]
    path.write_text(json.dumps(document))
    norm = imgnorm.load(path)
    assert_close(norm.transform(BERN, groups=DECOMPOSED), standardised(BERN))
    assert_close(norm.transform(X, groups=COMPOSED), standardised(X))


@either_way
@pytest.mark.parametrize("by", ["folder", r"(\w+)/\d\.png", f"({COMPOSED})", f"({DECOMPOSED})"])
def test_a_folder_matches_the_other_spelling(fitted, given, by, tmp_path):
    folder = write_folder(tmp_path / given)
    Y = two_sites(fitted).set_params(by=by).transform(folder)
    assert_close(np.stack(Y), standardised(X))


@either_way
def test_the_command_line_matches_the_other_spelling(fitted, given, tmp_path):
    write_folder(tmp_path / "in" / given)
    imgnorm.save(two_sites(fitted).set_params(by="folder"), tmp_path / "norm.json")
    main(["apply", str(tmp_path / "norm.json"), str(tmp_path / "in"), "-o", str(tmp_path / "out")])
    results = sorted((tmp_path / "out").rglob("*.tif"))
    assert_close(np.stack([imgnorm.read_image(path) for path in results]), standardised(X))


def test_two_folders_whose_names_differ_only_in_spelling_are_not_joined_in_silence(tmp_path):
    write_folder(tmp_path / "train" / COMPOSED)
    write_folder(tmp_path / "test" / DECOMPOSED)
    with pytest.raises(ValueError, match="would become one group"):
        GroupedNormalizer(ZNormalizer(), by="folder").fit(tmp_path)
