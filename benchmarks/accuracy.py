"""The usual recipes for mean and std, against exact integer arithmetic."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_sample_images
from sklearn.preprocessing import StandardScaler

from benchmarks.timing import print_table
from imgnorm import ZNormalizer


def crops() -> np.ndarray:
    """256 crops of scikit-learn's two photographs, NHWC."""
    rng, photographs = np.random.default_rng(0), load_sample_images().images
    corners = zip(rng.integers(0, 200, 256), rng.integers(0, 400, 256), strict=True)
    return np.stack(
        [photographs[n % 2][y : y + 224, x : x + 224] for n, (y, x) in enumerate(corners)]
    )


def exact(integers: np.ndarray) -> np.ndarray:
    results = []
    for channel in np.moveaxis(integers, -1, 0):
        values = channel.astype(np.int64)
        mean = Fraction(int(values.sum()), values.size)
        results.append(
            (float(mean), math.sqrt(Fraction(int((values**2).sum()), values.size) - mean**2))
        )
    return np.transpose(results)


def sums_of_squares(x: torch.Tensor) -> Any:
    batches = x.split(32)
    mean = sum(batch.mean((0, 1, 2)) for batch in batches) / len(batches)
    squares = sum((batch**2).mean((0, 1, 2)) for batch in batches) / len(batches)
    return mean, (squares - mean**2) ** 0.5


def fitted(estimator: Any, X: np.ndarray) -> Any:
    return estimator.fit(X).mean_, estimator.scale_


RECIPES: dict[str, Callable[[Any], Any]] = {
    "imgnorm": lambda x: fitted(ZNormalizer(layout="NHWC"), x),
    "`StandardScaler` on a table of pixels": lambda x: fitted(
        StandardScaler(), x.numpy().reshape(-1, 3)
    ),
    "torch `mean` and `std` of the whole tensor": lambda x: (x.mean((0, 1, 2)), x.std((0, 1, 2))),
    "torch, the mean of squares minus the squared mean": sums_of_squares,
    "torch, the mean of each image's std": lambda x: (
        x.mean((1, 2)).mean(0),
        x.std((1, 2)).mean(0),
    ),
    "NumPy `mean` and `std`": lambda x: (x.numpy().mean((0, 1, 2)), x.numpy().std((0, 1, 2))),
}


def accuracy() -> None:
    datasets = [crops(), crops() // 32 + np.uint16(10_000)]
    truths = [exact(integers) for integers in datasets]
    rows = []
    for name, recipe in RECIPES.items():
        errors = [
            np.abs(
                np.array([np.asarray(v) for v in recipe(torch.from_numpy(X.astype("float32")))])
                / truth
                - 1
            ).max(1)
            for X, truth in zip(datasets, truths, strict=True)
        ]
        rows.append([name, *[f"{error:.0e}" if error else "0" for error in np.concatenate(errors)]])
    header = [
        "Recipe, on float32",
        "Photographs: mean",
        "std",
        "Mean 10,000 and std 2: mean",
        "std",
    ]
    print_table("Relative error", header, rows)
