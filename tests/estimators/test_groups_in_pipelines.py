"""A ``GroupedNormalizer`` in scikit-learn's ``FrozenEstimator`` and ``cross_val_predict``."""

import pickle

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline

from imgnorm import Flatten, GroupedNormalizer, ZNormalizer
from tests.oracle import assert_close, standardised

SITES = np.arange(12) % 2
PATIENTS = np.arange(12) // 4
X = np.random.default_rng(0).integers(0, 100, (12, 3, 4, 4), dtype=np.uint8)
X[SITES == 1] += 120
TARGETS = np.arange(12.0)
RECORDS = [{"image": image, "site": site} for image, site in zip(X, SITES, strict=True)]

ROWS = np.empty((12, 48))
ROWS[0::2] = standardised(X[0::2]).reshape(6, -1)
ROWS[1::2] = standardised(X[1::2]).reshape(6, -1)


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


def test_a_frozen_normaliser_is_given_the_groups(routing):
    frozen = FrozenEstimator(GroupedNormalizer(ZNormalizer()).fit(X, groups=SITES))
    pipe = make_pipeline(frozen, Flatten(), Ridge()).fit(X[:4], TARGETS[:4], groups=SITES[:4])
    expected = Ridge().fit(ROWS[:4], TARGETS[:4]).predict(ROWS)
    assert_allclose(pipe.predict(X, groups=SITES), expected, atol=1e-4)
    assert_allclose(pipe[:1].inverse_transform(ROWS.reshape(X.shape), groups=SITES), X, atol=1e-4)
    scores = cross_val_score(pipe, X, TARGETS, cv=3, params={"groups": SITES})
    assert_allclose(scores, cross_val_score(Ridge(), ROWS, TARGETS, cv=3), rtol=1e-4)


def test_a_frozen_normaliser_may_ask_for_another_name(routing):
    norm = GroupedNormalizer(ZNormalizer()).fit(X, groups=SITES)
    norm.set_fit_request(groups="site").set_transform_request(groups="site")
    assert clone(norm).get_metadata_routing().transform.requests == {"groups": "site"}
    pipe = make_pipeline(FrozenEstimator(norm), Flatten())
    assert_close(pipe.fit_transform(X, site=SITES), ROWS)


def test_a_splitters_groups_never_overrule_a_frozen_normalisers_by(routing):
    norm = GroupedNormalizer(ZNormalizer(), by="site", unknown="pooled").fit(RECORDS)
    pipe = make_pipeline(FrozenEstimator(norm), Flatten(), Ridge())
    folds = {"cv": GroupKFold(3), "params": {"groups": PATIENTS}}
    expected = cross_val_predict(Ridge(), ROWS, TARGETS, **folds)
    assert_allclose(cross_val_predict(pipe, RECORDS, TARGETS, **folds), expected, atol=1e-4)


def test_the_default_requests_are_in_no_pickle():
    norm = GroupedNormalizer(ZNormalizer()).fit(X, groups=SITES)
    assert b"sklearn" not in pickle.dumps([norm, clone(norm)])


def test_cross_val_predict_names_a_cure_that_works(routing):
    pipe = make_pipeline(GroupedNormalizer(ZNormalizer()), Flatten(), Ridge())
    with pytest.raises(ValueError, match="cross_val_predict.*records.*by='site'"):
        cross_val_predict(pipe, X, TARGETS, cv=3, params={"groups": SITES})

    expected = np.empty(12)
    for patient in range(3):
        train = patient != PATIENTS
        rows = np.empty(X.shape)
        for site in (0, 1):
            seen = X[train & (site == SITES)]
            mean = seen.mean((0, 2, 3), keepdims=True)
            rows[site == SITES] = (X[site == SITES] - mean) / seen.std((0, 2, 3), keepdims=True)
        rows = rows.reshape(12, -1)
        expected[~train] = Ridge().fit(rows[train], TARGETS[train]).predict(rows[~train])
    pipe.set_params(groupednormalizer__by="site")
    assert_allclose(cross_val_predict(pipe, RECORDS, TARGETS, cv=3), expected, atol=1e-4)
