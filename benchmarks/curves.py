"""Stretches, quantiles, histogram matching and whitening, beside the libraries that people use.

stainx is not installed with the other rivals, because it builds from source and needs Python 3.11.
Its row appears if it is there.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import torchio
from skimage.exposure import match_histograms
from sklearn.base import clone
from sklearn.datasets import load_sample_images
from sklearn.decomposition import PCA
from sklearn.preprocessing import QuantileTransformer
from threadpoolctl import threadpool_limits

from benchmarks import rivals
from benchmarks.contests import contest, rng
from benchmarks.rivals import Rival, channels_last
from benchmarks.timing import N_THREADS, at_least, print_table, race
from imgnorm import HistogramMatcher, QuantileNormalizer, WhiteningNormalizer, ZNormalizer

SIDE = 224
CHANNEL_AXES = (0, 2, 3)
# Two threads should be this many times as fast as one, unless they are as fast as a copy.
MIN_THREAD_GAIN = 1.5

Row = list[object]


def photographs(n_images: int) -> np.ndarray:
    """Return crops of real photographs, since counting is quicker on noise than on those."""
    scenes = load_sample_images().images
    crops = []
    for number in range(n_images):
        top = rng.integers(427 - SIDE)
        left = rng.integers(640 - SIDE)
        crops.append(scenes[number % 2][top : top + SIDE, left : left + SIDE])
    return np.ascontiguousarray(np.stack(crops).transpose(0, 3, 1, 2))


def photon_counts(n_images: int) -> np.ndarray:
    return rng.lognormal(6, 1, (n_images, 3, SIDE, SIDE)).clip(0, 65535).astype(np.uint16)


def radar(n_images: int) -> np.ndarray:
    return rng.lognormal(-2, 1, (n_images, 3, SIDE, SIDE)).astype(np.float32)


def as_table(X: np.ndarray) -> np.ndarray:
    return channels_last(X).reshape(-1, X.shape[1])


def as_images(table: np.ndarray) -> np.ndarray:
    return table.reshape(-1, SIDE, SIDE, table.shape[1]).transpose(0, 3, 1, 2)


@contextmanager
def one_thread() -> Iterator[None]:
    torch.set_num_threads(1)
    with threadpool_limits(1):
        yield
    torch.set_num_threads(N_THREADS)


def row(work: str, ours: Callable[[], Any], idioms: list[Rival], target: float) -> Row:
    """Check the results of one rival's idioms, and compare imgnorm with the fastest of them."""
    timings = contest(ours, idioms)
    rival = idioms[0].name
    speed = timings[rival].median / timings["imgnorm"].median
    return [work, timings["imgnorm"], rival, at_least(speed, target)]


def numpy_idioms(curve: Callable[[], np.ndarray], norm: ZNormalizer) -> list[Rival]:
    mean = norm.mean_.astype(np.float32)[:, None, None]
    std = norm.std_.astype(np.float32)[:, None, None]

    def in_place() -> np.ndarray:
        y = curve()
        y -= mean
        y *= 1 / std
        return y

    return [Rival("NumPy", lambda: (curve() - mean) / std), Rival("NumPy", in_place)]


def stretch_rows() -> Iterator[Row]:
    counts = photon_counts(32)

    def log1p() -> np.ndarray:
        y = counts + np.float32(1)  # far quicker than np.log1p
        return np.log(y, out=y)

    def fit_with_numpy() -> np.ndarray:
        y = log1p()
        return np.stack([y.mean(CHANNEL_AXES), y.std(CHANNEL_AXES)])

    norm = ZNormalizer(stretch="log1p", n_threads=1)
    yield row(
        "`log1p` of uint16: `fit`", partial(norm.fit, counts), [Rival("NumPy", fit_with_numpy)], 3
    )
    idioms = numpy_idioms(log1p, norm)
    yield row("`log1p` of uint16: `transform`", partial(norm.transform, counts), idioms, 4)

    power = radar(32)
    norm = ZNormalizer(stretch="log", n_threads=1).fit(power)
    idioms = numpy_idioms(partial(np.log, power), norm)
    yield row("`log` of float32: `transform`", partial(norm.transform, power), idioms, 1.2)


def matching_rows() -> Iterator[Row]:
    X = photographs(32)
    match = partial(HistogramMatcher(n_threads=1).fit(X[:1]).transform, X)

    def with_skimage() -> list[list[np.ndarray]]:
        return [list(map(match_histograms, image, X[0])) for image in X]

    yield row("`HistogramMatcher` on uint8", match, [Rival("scikit-image", with_skimage)], 8)
    if find_spec("stainx") is not None:
        yield stainx_row(X)

    volume = rng.gamma(3, 100, (1, 128, 192, 192)).astype(np.float32)
    nyul = HistogramMatcher("nyul", layout="CDHW", n_threads=1).fit(volume)
    standardise = torchio.HistogramStandardization({"scan": nyul.landmarks_[0]}, copy=False)

    def with_torchio() -> np.ndarray:
        subject = torchio.Subject(scan=torchio.ScalarImage(tensor=torch.from_numpy(volume)))
        return standardise(subject)["scan"].numpy()

    name = '`"nyul"` on a float32 volume of 128×192×192'
    yield row(name, partial(nyul.transform, volume), [Rival("TorchIO", with_torchio)], 1)


def stainx_row(X: np.ndarray) -> Row:
    """Time stainx, which matches a whole batch as one image. So it is checked on one image."""
    from stainx import HistogramMatching

    x = torch.from_numpy(X)
    theirs = HistogramMatching(device="cpu").fit(x[:1])
    ours = HistogramMatcher(dtype="uint8", n_threads=1).fit(X[:1])
    np.testing.assert_allclose(theirs.transform(x[2:3]).float(), ours.transform(X[2:3]), atol=1)
    timings = race({"ours": partial(ours.transform, X), "theirs": partial(theirs.transform, x)})
    speed = at_least(timings["theirs"].median / timings["ours"].median, 1)
    return ["`HistogramMatcher` on uint8, to uint8", timings["ours"], "stainx", speed]


def quantile_row() -> Row:
    X = photographs(32)
    table = as_table(X)
    theirs = QuantileTransformer(subsample=None).fit(table)
    rival = Rival("`QuantileTransformer`", partial(theirs.transform, table), as_images)
    ours = partial(QuantileNormalizer(n_threads=1).fit(X).transform, X)
    return row("`QuantileNormalizer.transform` on uint8", ours, [rival], 80)


def whitening_rows() -> Iterator[Row]:
    X = photographs(32)
    table = as_table(X)
    norm = WhiteningNormalizer("pca", n_threads=1)
    pca = PCA(whiten=True)
    rival = Rival("`PCA`", lambda: PCA().fit(table).get_covariance())
    yield row("`WhiteningNormalizer.fit` on uint8", lambda: norm.fit(X).covariance_, [rival], 15)
    rival = Rival("`PCA`", partial(pca.fit(table).transform, table), as_images)
    yield row("`WhiteningNormalizer.transform` on uint8", partial(norm.transform, X), [rival], 15)

    cube = rng.integers(0, 4096, (1, 200, 512, 512), np.uint16)
    rival = Rival("`np.cov`", partial(np.cov, cube.reshape(200, -1), ddof=0))
    name = "`WhiteningNormalizer.fit` on 200 bands of 512×512"
    yield row(name, lambda: norm.fit(cube).covariance_, [rival], 1)


def rows_on_one_thread() -> Iterator[Row]:
    with one_thread():
        yield from stretch_rows()
        yield from matching_rows()
        yield quantile_row()
        yield from whitening_rows()


def thread_row(name: str, norm: Any, X: np.ndarray) -> Row:
    shared = clone(norm).fit(X[:32])
    alone = clone(norm).set_params(n_threads=1).fit(X[:32])
    np.testing.assert_array_equal(shared.transform(X), alone.transform(X))
    timings = race(
        {
            "shared": partial(shared.transform, X),
            "alone": partial(alone.transform, X),
            "copy": partial(rivals.plain_copy, X),
        }
    )
    seconds = timings["shared"].median
    against_copy = timings["copy"].median / seconds
    target = None if against_copy >= 1 else MIN_THREAD_GAIN
    gain = at_least(timings["alone"].median / seconds, target)
    return [name, timings["shared"], gain, at_least(against_copy, None)]


def rows_on_all_threads() -> Iterator[Row]:
    yield thread_row("`log1p` of uint16", ZNormalizer(stretch="log1p"), photon_counts(256))
    yield thread_row("`log` of float32", ZNormalizer(stretch="log"), radar(256))
    X = photographs(256)
    for norm in (HistogramMatcher(), QuantileNormalizer(), WhiteningNormalizer()):
        yield thread_row(f"`{type(norm).__name__}` on uint8", norm, X)


def curves() -> None:
    header = ["Work on 32 images and one thread", "Milliseconds", "Rival", "Speed against it"]
    print_table("Curves and whitening", header, rows_on_one_thread())
    header = ["`transform` of 256 images", "Milliseconds", "Against one thread", "Against a copy"]
    print_table("The same on all threads", header, rows_on_all_threads())
