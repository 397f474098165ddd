"""Train a classifier on one site's images, and use it on a site whose colours have shifted.

The task is to tell which of six photographs a small patch was cut from. The photographs come with
scikit-image, which this needs. The shifts are simulated.
"""

import numpy as np
from skimage import data
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from imgnorm import (
    Flatten,
    GroupedNormalizer,
    QuantileNormalizer,
    WhiteningNormalizer,
    ZNormalizer,
)

PHOTOGRAPHS = ["astronaut", "cat", "coffee", "hubble_deep_field", "immunohistochemistry", "rocket"]
PATCH_SIZE = 4
PATCHES_PER_PHOTOGRAPH = 300

# Each takes pixels in 0..1, with their channels last.
SHIFTS = {
    "no shift": lambda x: x,
    "colour cast": lambda x: x * [0.6, 0.8, 0.7] + [0.0, 0.1, 0.3],
    "gamma": lambda x: x**2,
    "channel mix": lambda x: x @ [[0.5, 0.25, 0.25], [0.25, 0.5, 0.25], [0.25, 0.25, 0.5]],
}
NORMALIZERS = {
    "means and stds": ZNormalizer(layout="NHWC"),
    "histograms": QuantileNormalizer(layout="NHWC"),
    "covariance": WhiteningNormalizer(layout="NHWC"),
}


def cut_patches(photographs: list[np.ndarray], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut patches at random places, and label each with the number of its photograph."""
    rng = np.random.default_rng(seed)
    patches = []
    for photograph in photographs:
        for _ in range(PATCHES_PER_PHOTOGRAPH):
            top, left = rng.integers(np.array(photograph.shape[:2]) - PATCH_SIZE)
            patches.append(photograph[top : top + PATCH_SIZE, left : left + PATCH_SIZE])
    return np.stack(patches), np.arange(len(photographs)).repeat(PATCHES_PER_PHOTOGRAPH)


def main() -> None:
    photographs = [getattr(data, name)() for name in PHOTOGRAPHS]
    north, north_labels = cut_patches(photographs, seed=0)
    unshifted, south_labels = cut_patches(photographs, seed=1)

    # The model is trained once, and never sees the south.
    model = make_pipeline(ZNormalizer(layout="NHWC"), Flatten(), SVC(C=100))
    model.fit(north, north_labels)

    print(" " * 12 + "".join(f"{title:>16}" for title in ["as it is", *NORMALIZERS]))
    for name, shift in SHIFTS.items():
        south = np.rint(255 * shift(unshifted / 255)).astype(np.uint8)
        scores = [model.score(south, south_labels)]
        for normalizer in NORMALIZERS.values():
            # This takes each site's images, but none of their labels.
            sites = GroupedNormalizer(normalizer)
            sites.partial_fit(north, groups="north")
            sites.partial_fit(south, groups="south")
            like_north = sites.harmonize(south, to="north", groups="south")
            scores.append(model.score(like_north, south_labels))
        print(f"{name:12}" + "".join(f"{score:16.0%}" for score in scores))


if __name__ == "__main__":
    main()
