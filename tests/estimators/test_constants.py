"""``mean_`` and ``std_`` of single constants, after a fit that never saw the channels."""

import pickle

import numpy as np
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import imgnorm
from imgnorm import FixedNormalizer, JitterNormalizer, PerImageNormalizer
from tests.oracle import assert_close

X = np.arange(96, dtype=np.uint8).reshape(2, 3, 4, 4)


@pytest.fixture(params=["folder", "stream", "pictures"])
def unread(request, tmp_path):
    picture = Image.fromarray(X[0].transpose(1, 2, 0))
    picture.save(tmp_path / "a.png")
    return {"folder": tmp_path, "stream": iter([X]), "pictures": [picture]}[request.param]


def saved_and_loaded(norm, folder):
    imgnorm.save(norm, folder / "norm.json")
    return imgnorm.load(folder / "norm.json")


def test_single_constants_are_there_after_any_fit(unread, tmp_path):
    fitted = FixedNormalizer(40, 20).fit(unread)
    for norm in (
        fitted,
        saved_and_loaded(fitted, tmp_path),
        pickle.loads(pickle.dumps(fitted)),
        clone(fitted).merge(fitted),
        saved_and_loaded(JitterNormalizer(clone(fitted)).fit(unread), tmp_path).normalizer_,
    ):
        assert norm.mean_.tolist() == [40]
        assert norm.std_.tolist() == [20]
        assert_close(norm.transform(X), (X - 40.0) / 20)
    with pytest.raises(NotFittedError):
        clone(fitted).mean_  # noqa: B018


def test_a_later_array_says_how_many_channels_there_are(unread):
    assert FixedNormalizer(40, 20).fit(unread).partial_fit(X).mean_.tolist() == [40, 40, 40]


def test_a_mask_that_was_given_with_unread_images_is_remembered_in_json(unread, tmp_path):
    norm = PerImageNormalizer().fit(unread, mask=[np.ones((4, 4), bool)])
    with pytest.raises(ValueError, match="fitted with a mask"):
        saved_and_loaded(norm, tmp_path).transform(X)
