"""Old formats that no file in tests/fixtures happens to hold."""

import json

import numpy as np
import pytest

import imgnorm
from tests.oracle import assert_close

xr = pytest.importorskip("xarray")


def from_json_of_version_2(norm, path):
    imgnorm.save(norm, path)
    document = json.loads(path.read_text())
    del document["internal"]["dimensions"]
    document["internal"]["channel_labels"] = ["b", "g", "r"]
    path.write_text(json.dumps(document | {"version": 2}))
    return imgnorm.load(path)


def from_pickle_of_version_2(norm, path):
    state = norm.__getstate__() | {"_format_version": 2, "_channel_labels": ["b", "g", "r"]}
    del state["_dimensions"]
    loaded = object.__new__(type(norm))
    loaded.__setstate__(state)
    return loaded


@pytest.mark.parametrize("reopen", [from_json_of_version_2, from_pickle_of_version_2])
@pytest.mark.parametrize("cls", [imgnorm.ZNormalizer, imgnorm.ImageNetNormalizer])
def test_labels_that_were_saved_in_the_order_of_the_input_keep_their_channels(
    rng, tmp_path, cls, reopen
):
    X = rng.integers(0, 256, (2, 3, 6, 6), dtype=np.uint8)
    labelled = xr.DataArray(X, dims=("n", "band", "y", "x"), coords={"band": ["b", "g", "r"]})
    norm = reopen(cls(input_order="BGR").fit(labelled), tmp_path / "norm.json")
    expected = cls().fit_transform(X[:, ::-1])
    assert_close(norm.transform(labelled).values, expected)
    assert_close(norm.transform(labelled.sel(band=["g", "r", "b"])).values, expected)
