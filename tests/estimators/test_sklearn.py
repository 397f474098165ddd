"""scikit-learn's common checks, versions of them for images, and its meta-estimators."""

import pickle

import numpy as np
import pytest
import sklearn
import torch
from numpy.testing import assert_allclose, assert_array_equal
from packaging.version import parse as parse_version
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import check_estimator
from sklearn.utils.validation import check_is_fitted

from imgnorm import (
    FixedNormalizer,
    Flatten,
    GroupedNormalizer,
    HistogramMatcher,
    ImageNetNormalizer,
    JitterNormalizer,
    MeanImageSubtractor,
    MinMaxNormalizer,
    PerImageNormalizer,
    QuantileNormalizer,
    RobustNormalizer,
    Unflatten,
    VGG16MeanSubtractor,
    WhiteningNormalizer,
    ZNormalizer,
)
from tests.oracle import assert_close, standardised

ANY_CHANNELS = [
    ZNormalizer(),
    ZNormalizer(clip_percentiles=(1, 99)),
    FixedNormalizer(1, 2),
    MinMaxNormalizer(),
    RobustNormalizer(),
    PerImageNormalizer(),
    MeanImageSubtractor(),
    ZNormalizer(stretch="asinh"),
    QuantileNormalizer(),
    HistogramMatcher(),
    HistogramMatcher("nyul"),
    WhiteningNormalizer(),
    JitterNormalizer(ZNormalizer(), max_contrast=0.5, mirror="random"),
    Flatten(),
]
THREE_CHANNELS = [ImageNetNormalizer(), VGG16MeanSubtractor()]
# These feed a fixed number of columns, which is not three.
NEED_OTHER_COLUMN_COUNTS = {
    "check_dtype_object",
    "check_estimators_dtypes",
    "check_estimators_fit_returns_self",
    "check_estimators_overwrite_params",
    "check_fit2d_1feature",
    "check_fit2d_1sample",
    "check_fit_check_is_fitted",
    "check_fit_idempotent",
    "check_n_features_in",
    "check_n_features_in_after_fitting",
    "check_positive_only_tag_during_fit",
    "check_readonly_memmap_input",
    "check_transformers_unfitted_stateless",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [*ANY_CHANNELS, *THREE_CHANNELS, Unflatten((-1,))], ids=repr)
def test_common_checks(estimator):
    results = check_estimator(estimator, on_fail=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert failed.keys() == (NEED_OTHER_COLUMN_COUNTS if estimator in THREE_CHANNELS else set()), (
        failed
    )
    n_stateless = 45 if parse_version(sklearn.__version__) >= parse_version("1.9") else 44
    assert len(results) >= (52 if get_tags(estimator).requires_fit else n_stateless)
    assert sum(r["status"] == "skipped" for r in results) <= 1  # the array API, unless switched on


class OneGroup(GroupedNormalizer):
    """The common checks pass no groups."""

    def fit(self, X, y=None, sample_weight=None):
        return super().fit(X, y, sample_weight, groups=0)

    def partial_fit(self, X, y=None, sample_weight=None):
        return super().partial_fit(X, y, sample_weight, groups=0)

    def transform(self, X, groups=None):
        return super().transform(X, groups=0)


@pytest.mark.filterwarnings("ignore")
def test_common_checks_of_a_grouped_normalizer():
    results = check_estimator(OneGroup(ZNormalizer()))
    assert sum(r["status"] == "passed" for r in results) >= 51


@pytest.fixture
def X(rng):
    return rng.integers(0, 256, (8, 3, 5, 6), "uint8")


@pytest.fixture(params=[*ANY_CHANNELS, *THREE_CHANNELS], ids=repr)
def estimator(request):
    return clone(request.param)


def test_fit_returns_self_and_changes_no_parameter(estimator, X):
    before = repr(estimator.get_params())
    assert estimator.fit(X) is estimator
    assert repr(estimator.get_params()) == before
    assert estimator.n_features_in_ == 3
    check_is_fitted(estimator)
    assert not hasattr(clone(estimator), "n_features_in_")


def test_it_needs_fitting_exactly_if_it_says_so(estimator, X):
    if get_tags(estimator).requires_fit:
        with pytest.raises(NotFittedError):
            check_is_fitted(estimator)
        with pytest.raises(NotFittedError):
            estimator.transform(X)
    else:
        assert_array_equal(estimator.transform(X), clone(estimator).fit_transform(X))


def test_an_image_does_not_depend_on_its_batch(estimator, X, rng):
    X.flags.writeable = False
    Y = estimator.fit_transform(X)
    # Matching gives all the images the same few levels: at most one for each of their 90 values.
    assert len(np.unique(Y)) > (60 if isinstance(estimator, HistogramMatcher) else 100)
    order = rng.permutation(len(X))[:5]
    assert_array_equal(estimator.transform(X[order]), Y[order])
    assert_array_equal(estimator.fit(X).transform(X), Y)


def test_transform_changes_no_state(estimator, X):
    before = pickle.dumps(estimator.fit(X))
    estimator.transform(X)
    assert pickle.dumps(estimator) == before


def test_other_channels_are_refused_after_fit(estimator, X):
    with pytest.raises(ValueError, match="2"):
        estimator.fit(X).transform(X[:, :2])


def test_a_pipeline_inverts_and_takes_set_output(X):
    pipe = make_pipeline(ZNormalizer(), Flatten()).set_output(transform="pandas")
    rows = pipe.fit_transform(X)
    assert_close(rows, standardised(X).reshape(8, 90))
    assert_allclose(pipe.inverse_transform(rows), X, atol=1e-4)
    assert "ZNormalizer" in pipe._repr_html_()


def test_flatten_and_unflatten_keep_tensors_and_check_shapes(X):
    rows = Flatten().transform(list(torch.from_numpy(X)))
    assert torch.equal(Unflatten((3, -1, 6)).transform(rows), torch.from_numpy(X))
    with pytest.raises(ValueError, match="would not line up"):
        Flatten().fit(X).transform(X.transpose(0, 2, 3, 1))
    with pytest.raises(ValueError, match=r"\(3, 4, 4\).*\(8, 90\)"):
        Unflatten((3, 4, 4)).fit(rows)


@pytest.mark.slow
def test_grid_search_in_two_processes():
    X, y = load_digits(return_X_y=True)
    pipe = make_pipeline(Unflatten((1, 8, 8)), ZNormalizer(), Flatten(), RidgeClassifier())
    grid = {"znormalizer__std_method": ["pooled", "mean_of_stds"]}
    search = GridSearchCV(pipe, grid, cv=2, n_jobs=2, error_score="raise").fit(X, y)
    assert search.best_score_ > 0.85
    assert_allclose(search.best_estimator_[1].mean_, X.mean())


@pytest.mark.parametrize("method", ["fit", "fit_transform"])
def test_sample_weight_and_mask_are_routed(X, rng, method):
    weights, mask = rng.random(8), rng.random((8, 5, 6)) < 0.5
    with sklearn.config_context(enable_metadata_routing=True):
        norm = ZNormalizer().set_fit_request(sample_weight=True, mask=True)
        getattr(make_pipeline(norm, Flatten()), method)(X, sample_weight=weights, mask=mask)
    per_pixel = np.broadcast_to((weights[:, None, None] * mask)[:, None], X.shape)
    assert_allclose(norm.mean_, np.average(X, (0, 2, 3), per_pixel))


def test_out_and_dtype_are_not_metadata(estimator):
    takes_mask = isinstance(estimator, PerImageNormalizer | HistogramMatcher)
    assert hasattr(estimator, "set_transform_request") == takes_mask
    requests = estimator.get_metadata_routing().transform.requests
    assert requests == ({"mask": False} if takes_mask else {})
    assert not hasattr(estimator, "set_inverse_transform_request")
