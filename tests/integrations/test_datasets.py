"""Datasets from the real libraries."""

import datasets
import numpy as np
import pandas as pd
import pytest
import webdataset
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline

from imgnorm import Flatten, ImageFiles, ZNormalizer
from tests.oracle import assert_close, assert_exact_statistics, standardised

X = np.random.default_rng(0).integers(0, 256, (6, 3, 5, 7), dtype=np.uint8)
LABELS = X[:, 0] // 100
PICTURES = [Image.fromarray(x.transpose(1, 2, 0)) for x in X]


@pytest.mark.parametrize("form", ["decoded", "undecoded", "iterable", "torch"])
def test_a_hugging_face_dataset(form):
    kind = datasets.Image(decode=form != "undecoded")
    dataset = datasets.Dataset.from_dict(
        {"jpg": PICTURES, "label": list(map(Image.fromarray, LABELS))},
        datasets.Features({"jpg": kind, "label": kind}),
    )
    dataset = dataset.to_iterable_dataset() if form == "iterable" else dataset
    dataset = dataset.with_format("torch") if form == "torch" else dataset
    assert_exact_statistics(ZNormalizer(key="jpg").fit(dataset), X)
    inside = np.where(LABELS[:, None], X, np.nan)
    assert_exact_statistics(ZNormalizer(key="jpg").fit(dataset, mask="label"), inside)
    if form != "iterable":
        assert_exact_statistics(ZNormalizer().fit(dataset["jpg"]), X)


def test_webdataset_shards(tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "%d.tar"), maxcount=4, verbose=0) as writer:
        for number, picture in enumerate(PICTURES):
            writer.write({"__key__": f"{number:03}", "png": picture, "cls": number})
    shards = sorted(map(str, tmp_path.iterdir()))
    assert_exact_statistics(ZNormalizer().fit(ImageFiles(tmp_path / "*.tar")), X)
    for decode in (lambda data: data, lambda data: data.decode("pil")):
        dataset = decode(webdataset.WebDataset(shards, shardshuffle=False))
        assert_exact_statistics(ZNormalizer(key="png").fit(dataset), X)


def test_a_pipeline_on_a_column_of_paths(tmp_path):
    frame = pd.DataFrame({"path": [str(tmp_path / f"{n}.png") for n in range(6)], "age": range(6)})
    for picture, path in zip(PICTURES, frame["path"], strict=True):
        picture.save(path)
    y, expected = [0, 1] * 3, standardised(X).reshape(6, -1)
    for features in (
        make_pipeline(ZNormalizer(key="path"), Flatten()),
        make_column_transformer((make_pipeline(ZNormalizer(), Flatten()), "path")),
        make_column_transformer((make_pipeline(ZNormalizer(), Flatten()), ["path"])),
    ):
        pipe = make_pipeline(features, RidgeClassifier()).fit(frame, y)
        assert_close(pipe[0].transform(frame), expected)
        assert pipe.predict(frame).tolist() == y
