"""joblib and pickle."""

import pickle
import pickletools

import joblib
import numpy as np
import pytest
import torch

from imgnorm import FixedNormalizer, JitterNormalizer, ZNormalizer
from imgnorm._core.serialization import FORMAT_VERSION
from tests.oracle import assert_close, assert_exact_statistics, standardised


@pytest.fixture
def X(rng):
    return rng.normal(1e4, 1, (6, 2, 5, 5))


@pytest.mark.parametrize("mmap_mode", [None, "r"])
def test_partial_fit_resumes_after_loading(X, tmp_path, mmap_mode):
    joblib.dump(ZNormalizer().fit(X[:2]), tmp_path / "norm.joblib")
    norm = joblib.load(tmp_path / "norm.joblib", mmap_mode=mmap_mode)
    assert_close(norm.transform(X[:2]), standardised(X[:2]))
    assert_exact_statistics(norm.partial_fit(X[2:]), X)


def test_a_pickle_names_no_private_module(X):
    norm = JitterNormalizer(ZNormalizer(clip_percentiles=(1, 99), backend="torch")).fit(X)
    norm.augment(X)
    module = norm.to_torch()
    module(torch.from_numpy(X))
    for saved, public in [(norm, {"imgnorm"}), (module, {"imgnorm.nn"})]:
        names = {str(argument) for _, argument, _ in pickletools.genops(pickle.dumps(saved))}
        assert {name for name in names if name.startswith("imgnorm")} == public


def test_tensor_parameters_are_saved_as_arrays(X):
    norm = FixedNormalizer(torch.tensor([1.0, 2.0]))
    assert b"torch" not in pickle.dumps(norm)
    assert isinstance(norm.mean, torch.Tensor)
    assert_close(pickle.loads(pickle.dumps(norm)).transform(X), X - np.reshape([1, 2], (2, 1, 1)))


@pytest.mark.parametrize("as_module", [False, True])
def test_a_newer_format_is_refused(X, as_module):
    norm = ZNormalizer().fit(X)
    saved = pickle.dumps(norm.to_torch() if as_module else norm, protocol=0)
    head, key, tail = saved.partition(b"_format_version")
    with pytest.raises(ValueError, match=f"version 99.*up to {FORMAT_VERSION}.*Upgrade"):
        pickle.loads(head + key + tail.replace(b"I%d\n" % FORMAT_VERSION, b"I99\n", 1))
