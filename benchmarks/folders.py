"""Fitting a folder of JPEGs, against the few lines of OpenCV that one would write instead.

A second table gives what the survey for masks and bands costs, in CPU time.
"""

import hashlib
import statistics
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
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
from imgnorm._io import check_files

# Height, width, the number of files, and the target.
FOLDERS = [(32, 32, 2000, 1), (128, 128, 2000, 0.85), (375, 500, 512, 0.95)]

N_NAMES = 200_000
# Each gives the name of a file from its number. A hash makes every name unlike all the others.
NAMINGS: dict[str, Callable[[int], str]] = {
    "one folder": lambda number: f"img_{number}.jpg",
    "10 classes with the same numbers": lambda number: f"c{number % 10}/{number // 10}.jpg",
    "1,000 classes": lambda number: f"n{number % 1000}/n{number % 1000}_{number}.jpg",
    "hashes": lambda number: f"{hash_of(number)}.jpg",
    "hashes in 3 classes": lambda number: f"class{number % 3}/{hash_of(number)}.jpg",
}
MAX_SURVEY_PERCENT = 3
MAX_SURVEY_SECONDS = 1
N_REPEATS = 5


def hash_of(number: int) -> str:
    return hashlib.md5(str(number).encode()).hexdigest()


def write_jpegs(folder: Path, height: int, width: int, count: int) -> None:
    photographs = load_sample_images().images
    for number in range(count):
        top = rng.integers(427 - height)
        left = rng.integers(640 - width)
        crop = photographs[number % 2][top : top + height, left : left + width]
        Image.fromarray(crop).save(folder / f"{number}.jpg", quality=90)


def with_opencv(folder: Path) -> list[list[tuple[np.ndarray, np.ndarray]]]:
    """Return the mean and standard deviation of each file, in a list for each thread."""
    paths = sorted(map(str, folder.iterdir()))

    def measure(share: slice) -> list[tuple[np.ndarray, np.ndarray]]:
        encoded = (np.fromfile(path, np.uint8) for path in paths[share])
        return [cv2.meanStdDev(cv2.imdecode(data, cv2.IMREAD_COLOR)) for data in encoded]

    return on_threads(measure, len(paths))


def pooled(shares: list[list[tuple[np.ndarray, np.ndarray]]]) -> np.ndarray:
    """Combine the statistics of images of one size, and put their channels in RGB order."""
    means, stds = np.concatenate(shares)[:, :, ::-1, 0].swapaxes(0, 1)
    return np.stack([means.mean(0), np.sqrt((stds**2).mean(0) + means.var(0))])


def rows() -> Iterator[list[object]]:
    for height, width, count, target in FOLDERS:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_jpegs(folder, height, width, count)
            timings = contest(
                partial(ZNormalizer().fit, folder),
                [Rival("OpenCV", partial(with_opencv, folder), pooled)],
                alone=partial(ZNormalizer(n_threads=1).fit, folder),
                unchecked=partial(ZNormalizer(on_mismatch="ignore").fit, folder),
            )
            files = ImageFiles(folder)
            start = time.thread_time()
            ZNormalizer().fit(files)
            in_caller = time.thread_time() - start
        ours = timings["imgnorm"].median
        yield [
            f"{count:,} of {width}×{height}",
            f"{ours / count * 1e6:.0f}",
            at_least(timings["OpenCV"].median / ours, target),
            at_least(timings["alone"].median / ours, 1),
            at_most(ours / timings["unchecked"].median, 1.03),
            f"{in_caller / count * 1e6:.1f}",
        ]


def cpu_seconds(function: Callable[[], object]) -> float:
    """Return the median CPU time of a call, on all threads together."""
    durations = []
    for _ in range(N_REPEATS):
        start = time.process_time()
        function()
        durations.append(time.process_time() - start)
    return statistics.median(durations)


def with_limit(value: float, limit: float) -> str:
    """Format a figure, and point out the limit if it is over that."""
    if value > limit:
        return f"{value:.2f} **(target {limit})**"
    return f"{value:.2f}"


def survey_seconds(files: ImageFiles) -> float:
    """Return the CPU time of the survey alone."""

    def survey() -> None:
        files._findings.clear()  # It would otherwise be remembered.
        check_files(files, "raise")

    return cpu_seconds(survey)


def small_folder_row(n_classes: int) -> list[object]:
    """Compare the survey of 2,000 small JPEGs with their whole fit."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number in range(n_classes):
            (folder / f"class{number}").mkdir()
            write_jpegs(folder / f"class{number}", 32, 32, 2000 // n_classes)
        fit = cpu_seconds(partial(ZNormalizer().fit, folder))
        survey = survey_seconds(ImageFiles(folder))
    percent = with_limit(100 * survey / fit, MAX_SURVEY_PERCENT)
    return [f"2,000 of 32×32, in {n_classes} folder(s)", f"{survey:.4f}", percent]


def many_names_row(naming: str) -> list[object]:
    """Survey many names. They are those of copies of one JPEG in a zip, which is quick to make."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_jpegs(folder, 32, 32, 1)
        content = (folder / "0.jpg").read_bytes()
        with zipfile.ZipFile(folder / "all.zip", "w") as archive:
            for number in range(N_NAMES):
                archive.writestr(NAMINGS[naming](number), content)
        with ImageFiles(folder / "all.zip") as files:
            survey = survey_seconds(files)
    return [f"{N_NAMES:,} names: {naming}", with_limit(survey, MAX_SURVEY_SECONDS), ""]


def survey_rows() -> Iterator[list[object]]:
    yield small_folder_row(n_classes=1)
    yield small_folder_row(n_classes=10)
    yield from map(many_names_row, NAMINGS)


def folders() -> None:
    header = ["JPEGs", "Microseconds a file", "Speed against OpenCV", "Against one thread"]
    header += ["Time against no checks", "Microseconds a file in the calling thread"]
    print_table("Folders", header, rows())
    print_table("The survey", ["Files", "CPU seconds", "Percent of the fit"], survey_rows())
