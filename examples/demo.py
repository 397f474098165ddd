"""``make demo``: photographs fitted in chunks, normalised, saved, loaded and restored."""

import statistics
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import joblib
import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits, load_sample_images
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from torchvision.transforms import v2

from imgnorm import Flatten, ZNormalizer

PICTURE = Path("before-and-after.png")


def random_crops(photographs: np.ndarray) -> np.ndarray:
    rng = np.random.default_rng(0)
    corners = zip(rng.integers(0, 200, 256), rng.integers(0, 400, 256), strict=True)
    crops = [photographs[n % 2, :, y : y + 224, x : x + 224] for n, (y, x) in enumerate(corners)]
    return np.ascontiguousarray(np.stack(crops))


def milliseconds(run: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(run, number=1, repeat=9)) * 1e3


def draw(before: np.ndarray, after: np.ndarray) -> None:
    figure = Figure(figsize=(11, 5), layout="constrained")
    rows = [
        ("Before", before, before / 255),
        ("After, shown from -2.5 to 2.5", after, after / 5 + 0.5),
    ]
    for axes, (title, images, shown) in zip(figure.subplots(2, 3), rows, strict=True):
        for ax, image in zip(axes, shown, strict=False):
            ax.imshow(image.transpose(1, 2, 0).clip(0, 1))
            ax.set_axis_off()
        axes[0].set_title(title, loc="left")
        for c, colour in enumerate(["tab:red", "tab:green", "tab:blue"]):
            axes[2].hist(images[:, c].ravel(), bins=64, color=colour, histtype="step")
        axes[2].set(yticks=[], xlabel="pixel value")
    figure.savefig(PICTURE, dpi=110)


def main() -> None:
    np.set_printoptions(precision=4, suppress=True)
    photographs = np.stack(load_sample_images().images).transpose(0, 3, 1, 2)
    X = random_crops(photographs)

    print(f"Fitting {len(X)} crops of two photographs, in chunks of 32")
    norm = ZNormalizer(max_value="auto")
    for chunk in np.split(X, 8):
        norm.partial_fit(chunk)
    error = np.abs(norm.std_ * 255 / X.std((0, 2, 3)) - 1).max()
    print(f"  mean {norm.mean_}, std {norm.std_}, within {error:.0e} of NumPy in float64")

    print("Saving with joblib, loading, normalising and restoring")
    with tempfile.TemporaryDirectory() as folder:
        joblib.dump(norm, f"{folder}/norm.joblib")
        norm = joblib.load(f"{folder}/norm.joblib")
    Y = norm.transform(X)
    mean, std = Y.mean((0, 2, 3), dtype=float), Y.std((0, 2, 3), dtype=float)
    print(f"  {Y.dtype} with mean {mean.round(4) + 0} and std {std}")
    n_changed = np.count_nonzero(norm.inverse_transform(Y, dtype="uint8") != X)
    print(f"  {n_changed} of {X.size:,} bytes differ after the round trip")

    print("Timing uint8 to float32 on that batch")
    steps = [
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(norm.mean_, norm.std_, inplace=True),
    ]
    recipe, x = v2.Compose(steps), torch.from_numpy(X)
    ours, theirs = milliseconds(lambda: norm.transform(x)), milliseconds(lambda: recipe(x))
    print(
        f"  imgnorm {ours:.1f} ms, torchvision {theirs:.1f} ms: {theirs / ours:.1f} times as fast"
    )
    print(f"  the two results differ by at most {np.abs(recipe(x).numpy() - Y).max():.0e}")

    print("Classifying handwritten digits in a Pipeline")
    digits = load_digits()
    pipe = make_pipeline(ZNormalizer(layout="NHW"), Flatten(), LogisticRegression(max_iter=1000))
    scores = cross_val_score(pipe, digits.images, digits.target)
    print(f"  cross-validated accuracy {scores.mean():.1%}")

    draw(photographs, norm.transform(photographs))
    print(f"Wrote {PICTURE}")


if __name__ == "__main__":
    main()
