"""Learning percentiles, each image's own, and saving the tables behind them."""

import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import imgnorm
from benchmarks.contests import contest, pixels, rng
from benchmarks.rivals import Rival
from benchmarks.timing import at_least, at_most, on_threads, print_table, race
from imgnorm import MinMaxNormalizer, PerImageNormalizer

PERCENTS = (1, 99)


def stretched(X: np.ndarray) -> np.ndarray:
    low, high = np.percentile(X, PERCENTS, (2, 3), keepdims=True).astype(np.float32)
    return (X - low) / (high - low)


def speeds() -> Iterator[list[object]]:
    def learn(X: object, layout: str = "NCHW") -> np.ndarray:
        norm = MinMaxNormalizer(percentiles=PERCENTS, layout=layout).fit(X)
        return np.stack([norm.low_, norm.high_])

    volumes = rng.normal(0, 300, (8, 1, 64, 256, 256)).astype(np.float32)
    numpy = Rival("NumPy", lambda: np.percentile(volumes, PERCENTS)[:, None])
    timings = contest(lambda: learn(volumes, "NCDHW"), [numpy])
    speed = at_least(timings["NumPy"].median / timings["imgnorm"].median, 5)
    yield [
        "Learning from 33 million float32 voxels: speed against NumPy",
        timings["imgnorm"],
        speed,
    ]

    cells = rng.integers(100, 4096, (32, 2, 512, 512), "uint16")
    each = PerImageNormalizer("minmax", percentiles=PERCENTS)
    numpy = Rival("NumPy", lambda: on_threads(lambda s: stretched(cells[s]), 32), np.concatenate)
    timings = contest(lambda: each.transform(cells), [numpy])
    speed = at_least(timings["NumPy"].median / timings["imgnorm"].median, 5)
    yield [
        "Stretching 32 uint16 images of 2×512×512: speed against NumPy",
        timings["imgnorm"],
        speed,
    ]

    for dtype in ("uint8", "float32"):
        small = pixels(1000, dtype, (3, 32, 32))
        listed = list(small)
        timings = race({1: lambda X=listed: learn(X), 2: lambda X=small: learn(X)})
        name = f"Learning from a list of 1,000 {dtype} images of 3×32×32: time against one array"
        yield [name, timings[1], at_most(timings[1].median / timings[2].median, 3)]


def saving(n_channels: int) -> list[object]:
    X = rng.normal(0, 1, (1, n_channels, 512, 512)).astype(np.float32)
    norm = MinMaxNormalizer(percentiles=PERCENTS).fit(X)
    with tempfile.TemporaryDirectory() as folder:
        path, start = Path(folder, "norm.json"), time.perf_counter()
        imgnorm.save(norm, path)
        saved = time.perf_counter()
        imgnorm.load(path)
        loaded = time.perf_counter()
        tracemalloc.start()
        imgnorm.save(norm, path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        figures = path.stat().st_size / 1e6, peak / 1e6, saved - start, loaded - saved
    return [n_channels, *[f"{figure:.3g}" for figure in figures]]


def percentiles() -> None:
    print_table("Percentiles", ["Work", "Milliseconds", "Ratio"], speeds())
    header = ["Float channels", "File, MB", "Memory to save, MB", "Seconds to save", "To load"]
    print_table("Saving their tables", header, map(saving, (20, 200)))
