"""Fitting a folder of JPEGs, against the few lines of OpenCV that one would write instead."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.contests import contest, rng
from benchmarks.rivals import Rival
from benchmarks.timing import at_least, at_most, on_threads, print_table
from imgnorm import ImageFiles, ZNormalizer

# Height, width, the number of files, and the target.
FOLDERS = [(32, 32, 2000, 1), (128, 128, 2000, 0.85), (375, 500, 512, 0.95)]


def write_jpegs(folder: Path, height: int, width: int, count: int) -> None:
    photographs = load_sample_images().images
    for number in range(count):
        top, left = rng.integers(427 - height), rng.integers(640 - width)
        crop = photographs[number % 2][top : top + height, left : left + width]
        Image.fromarray(crop).save(folder / f"{number}.jpg", quality=90)


def with_opencv(folder: Path) -> list[list[tuple[np.ndarray, np.ndarray]]]:
    paths = sorted(map(str, folder.iterdir()))

    def measure(share: slice) -> list[tuple[np.ndarray, np.ndarray]]:
        encoded = (np.fromfile(path, np.uint8) for path in paths[share])
        return [cv2.meanStdDev(cv2.imdecode(data, cv2.IMREAD_COLOR)) for data in encoded]

    return on_threads(measure, len(paths))


def pooled(shares: list[list[tuple[np.ndarray, np.ndarray]]]) -> np.ndarray:
    means, stds = np.concatenate(shares)[:, :, ::-1, 0].swapaxes(0, 1)
    return np.stack([means.mean(0), np.sqrt((stds**2).mean(0) + means.var(0))])


def rows() -> Iterator[list[object]]:
    for height, width, count, target in FOLDERS:
        with tempfile.TemporaryDirectory() as name:
            write_jpegs(folder := Path(name), height, width, count)
            timings = contest(
                partial(ZNormalizer().fit, folder),
                [Rival("OpenCV", partial(with_opencv, folder), pooled)],
                alone=partial(ZNormalizer(n_threads=1).fit, folder),
                unchecked=partial(ZNormalizer(on_mismatch="ignore").fit, folder),
            )
            files, start = ImageFiles(folder), time.thread_time()
            ZNormalizer().fit(files)
            in_caller, ours = time.thread_time() - start, timings["imgnorm"].median
        yield [
            f"{count:,} of {width}×{height}",
            f"{ours / count * 1e6:.0f}",
            at_least(timings["OpenCV"].median / ours, target),
            at_least(timings["alone"].median / ours, 1),
            at_most(ours / timings["unchecked"].median, 1.03),
            f"{in_caller / count * 1e6:.1f}",
        ]


def folders() -> None:
    header = ["JPEGs", "Microseconds a file", "Speed against OpenCV", "Against one thread"]
    header += ["Time against no checks", "Microseconds a file in the calling thread"]
    print_table("Folders", header, rows())
