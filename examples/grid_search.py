"""Let cross-validation choose a Pipeline's normaliser, for digits under uneven lighting."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline
from sklearn.svm import SVC

from imgnorm import Flatten, MinMaxNormalizer, PerImageNormalizer, ZNormalizer


def unevenly_lit(images: np.ndarray) -> np.ndarray:
    """Give each image a contrast and a background of its own, as bytes."""
    rng = np.random.default_rng(0)
    contrast = rng.uniform(1, 8, (len(images), 1, 1))
    background = rng.uniform(0, 120, (len(images), 1, 1))
    return (images * contrast + background).astype(np.uint8)


def main() -> None:
    digits = load_digits()
    X = unevenly_lit(digits.images)[:, None]  # N, C, H, W
    X_train, X_test, y_train, y_test = train_test_split(X, digits.target, random_state=0)

    # The normaliser is fitted inside each fold, so no held-out image leaks into its statistics.
    pipe = Pipeline([("norm", ZNormalizer()), ("flatten", Flatten()), ("classify", SVC())])
    grid = [
        {"norm": [ZNormalizer()]},
        {"norm": [MinMaxNormalizer(clip=True)], "norm__percentiles": [(0, 100), (2, 98)]},
        {"norm": [PerImageNormalizer()], "norm__method": ["z", "minmax"]},
    ]
    search = GridSearchCV(pipe, grid, cv=3).fit(X_train, y_train)

    results = search.cv_results_
    for params, score in zip(results["params"], results["mean_test_score"], strict=True):
        settings = [f"{key[6:]}={value!r}" for key, value in params.items() if key != "norm"]
        print(f"{score:.1%}  {type(params['norm']).__name__}({', '.join(settings)})")
    print(f"Best: {search.best_estimator_['norm']}")
    print(f"Test accuracy: {search.score(X_test, y_test):.1%}")


if __name__ == "__main__":
    main()
