"""Many groups stay cheap to use and to save. Work is counted, since times would be noisy."""

import copy
import gc
import pickle
import weakref

import joblib
import numpy as np
import pytest

import imgnorm
from imgnorm import GroupedNormalizer, RobustNormalizer, ZNormalizer
from imgnorm._core.statistics import Statistics
from tests.oracle import assert_close
from tests.recipes import RECIPES

X = np.random.default_rng(0).integers(0, 256, (40, 3, 4, 4), dtype=np.uint8)


def z_score(x, seen):
    return RECIPES["z"].formula(x / 1, seen / 1, 255)


def count_calls(monkeypatch, cls, name):
    """Return a list that grows by one in each call of a method."""
    calls = []
    method = getattr(cls, name)

    def counted(*arguments):
        calls.append(name)
        return method(*arguments)

    monkeypatch.setattr(cls, name, counted)
    return calls


@pytest.fixture
def norm():
    return GroupedNormalizer(ZNormalizer(), unknown="pooled").fit(X, groups=np.arange(len(X)))


def test_the_groups_are_pooled_only_once(norm, monkeypatch):
    before = pickle.dumps(norm)
    merges = count_calls(monkeypatch, Statistics, "merge")
    Y = norm.transform(X, groups=-1)
    assert len(merges) >= len(X) - 1
    merges.clear()
    assert_close(norm.transform(X, groups=-2), z_score(X, X))
    assert np.array_equal(norm.inverse_transform(Y, groups=-3, dtype="uint8"), X)
    assert norm.harmonize(X, to=0, groups=-4).shape == X.shape
    assert not merges
    assert len(pickle.dumps(norm)) == len(before)


def test_the_pooled_statistics_follow_every_change(norm):
    def assert_pools(seen):
        assert_close(norm.transform(X, groups=-1), z_score(X, np.concatenate(seen)), 1e-5)

    dark = X // 2
    assert_pools([X])
    norm.pooled_.mean_[:] = 0
    assert_pools([X])
    norm.partial_fit(dark, groups=0)
    assert_pools([X, dark])
    norm.normalizers_[1].partial_fit(dark)
    assert_pools([X, dark, dark])
    del norm.normalizers_[0]
    assert_pools([X[1:], dark])
    norm.fit(dark, groups=5)
    assert_pools([dark])
    norm.set_params(normalizer__dtype="float64")
    assert norm.transform(X, groups=-1).dtype == np.float64


def test_the_kept_pool_does_not_keep_its_normaliser_alive():
    norm = GroupedNormalizer(ZNormalizer(), unknown="pooled").fit(X, groups=0)
    norm.transform(X, groups=1)
    reference = weakref.ref(norm)
    del norm
    gc.collect()
    assert reference() is None


def test_saving_reads_back_only_the_first_group_if_none_was_edited(norm, monkeypatch, tmp_path):
    norm.transform(X[:20], groups=np.arange(20))
    restored = count_calls(monkeypatch, ZNormalizer, "_restored_state")
    imgnorm.save(norm, tmp_path / "norm.json")
    assert len(restored) == 1
    Y = imgnorm.load(tmp_path / "norm.json").transform(X, groups=np.arange(len(X)))
    assert_close(Y, RECIPES["per_image_z"].formula(X / 1, None, 255))


@pytest.mark.parametrize("was_used", [False, True])
@pytest.mark.parametrize(
    ("name", "value"),
    [("scale_", np.zeros(3)), ("mean_", np.zeros(2)), ("data_max_", np.zeros(3)), ("note_", 1)],
)
def test_a_bad_edit_of_any_group_stops_the_saving(norm, tmp_path, name, value, was_used):
    if was_used:
        norm.transform(X, groups=17)
    setattr(norm.normalizers_[17], name, value)
    with pytest.raises(ValueError, match=f"Cannot save.*{name}"):
        imgnorm.save(norm, tmp_path / "norm.json")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", ["float32", "uint16"])
def test_a_pickle_of_histograms_is_no_larger_than_their_json(rng, tmp_path, dtype):
    x = rng.normal(9000, 900, (2, 3, 100, 100)).astype(dtype)
    norm = GroupedNormalizer(RobustNormalizer()).fit(x, groups=[0, 1])
    imgnorm.save(norm, tmp_path / "norm.json")
    joblib.dump(norm, tmp_path / "norm.joblib")
    assert (tmp_path / "norm.joblib").stat().st_size <= (tmp_path / "norm.json").stat().st_size
    for loaded in (joblib.load(tmp_path / "norm.joblib"), copy.deepcopy(norm)):
        loaded.partial_fit(x[1:], groups=0)
        assert_close(loaded.normalizers_[0].center_, np.median(x.astype("f8"), (0, 2, 3)), 1e-9)
