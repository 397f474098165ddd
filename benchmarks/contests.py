"""imgnorm, through its public interface, against the rivals and the memory limit."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torchvision.transforms import v2

from benchmarks import rivals
from benchmarks.rivals import MEAN, STD, Rival, channels_last, per_channel
from benchmarks.timing import Timing, at_least, at_most, on_threads, print_table, race
from imgnorm import FixedNormalizer, ImageNetNormalizer, JitterNormalizer, ZNormalizer, pad_images

rng = np.random.default_rng(0)


def pixels(
    n_images: int, dtype: str = "uint8", shape: tuple[int, ...] = (3, 224, 224)
) -> np.ndarray:
    X = rng.integers(0, 256, (n_images, *shape), "uint8")
    return X if dtype == "uint8" else X.astype(dtype) / np.float32(255)


def contest(
    ours: Callable[[], Any], others: Iterable[Rival], **references: Any
) -> dict[str, Timing]:
    """Check every rival's result against ours, race them, and keep each one's fastest idiom."""
    expected, others = ours(), list(others)
    if isinstance(expected, ZNormalizer):
        expected = np.stack([expected.mean_, expected.std_])
    expected = np.asarray(expected)
    tolerance = {"uint8": 0, "float16": 4e-3}.get(expected.dtype.name, 1e-3)
    sample = np.s_[:: max(len(expected) // 16, 1)]
    for rival in others:
        result = rival.read(rival.run())[sample]
        np.testing.assert_allclose(
            result, expected[sample], tolerance, tolerance, err_msg=rival.name
        )
    contenders = {("imgnorm", 0): ours} | {(name, 0): run for name, run in references.items()}
    contenders |= {(rival.name, number): rival.run for number, rival in enumerate(others)}
    slowest_first = sorted(race(contenders).items(), key=lambda item: item[1], reverse=True)
    return {name: timing for (name, _), timing in slowest_first}


def best_rival(timings: dict[str, Timing]) -> str:
    return min(timings.keys() - {"imgnorm", "limit", "copy", "plain"}, key=timings.__getitem__)


class Work(NamedTuple):
    name: str
    timings: dict[str, Timing]
    usual: str  # the rival that most people use
    targets: tuple[float | None, float | None]  # against the best rival, and against a copy


def main_work(n_images: int) -> Iterator[Work]:
    size, is_large = f", {n_images} images", n_images == 256
    X, floats = pixels(n_images), pixels(n_images, "float32")
    nhwc = channels_last(X)

    def transforms(norm: Any, given: np.ndarray, others: Iterable[Rival]) -> dict[str, Timing]:
        references = {
            "copy": lambda: rivals.plain_copy(given),
            "limit": rivals.streaming_copy(given),
        }
        return contest(lambda: norm.transform(given), others, **references)

    norm = ImageNetNormalizer()
    timings = transforms(norm, X, rivals.normalisers(X))
    yield Work("uint8 to float32" + size, timings, "torchvision", (1.4, 2 if is_large else 1.3))
    timings = transforms(norm, floats, rivals.normalisers(floats))
    yield Work(
        "float32 to float32" + size, timings, "torchvision", (1.4, 1.5 if is_large else None)
    )
    norm = ImageNetNormalizer(layout="NHWC", output_layout="NCHW")
    timings = transforms(norm, nhwc, rivals.normalisers(nhwc.transpose(0, 3, 1, 2), from_nhwc=True))
    name = "NHWC uint8 to NCHW float32" + size
    yield Work(name, timings, "torchvision", (1.4, 1.7 if is_large else None))

    for given in (floats, X):
        timings = contest(
            lambda given=given: ZNormalizer().fit(given),
            rivals.fitters(given),
            limit=lambda given=given: rivals.plain_read(given),
        )
        yield Work(f"`fit`, {given.dtype}" + size, timings, "torch recipe", (1, None))


def headline() -> list[Work]:
    works = [*main_work(256), *main_work(32)]
    rows = []
    for name, timings, usual, targets in works:
        ours, best = timings["imgnorm"], best_rival(timings)
        speed = {rival: timing.median / ours.median for rival, timing in timings.items()}
        rows.append(
            [
                name,
                ours,
                at_least(speed[usual], None),
                f"{at_least(speed[best], targets[0])} {best}",
                at_least(speed["copy"], targets[1]) if "copy" in speed else "",
                at_most(1 / speed["limit"], None),
            ]
        )
    header = ["Work", "Milliseconds", "Speed against torchvision, or the torch recipe"]
    header += ["Against the best rival", "Against a copy into new memory", "Time against the limit"]
    print_table("Batches", header, rows)
    return works


def sources_of_the_gain() -> None:
    """uint8 to float32, where memory cannot be used again, is read at once, or is given."""

    def then_read(run: Callable[[], Any]) -> Callable[[], Any]:
        def both() -> Any:
            result = run()
            for array in tree_leaves(result):
                array.ravel("K").view(np.int32).max()
            return result

        return both

    def row(name: str, ours: Callable[[], Any], others: Iterable[Rival]) -> list[object]:
        timings = contest(ours, others)
        best = best_rival(timings)
        speed = timings[best].median / timings["imgnorm"].median
        return [name, timings["imgnorm"], f"{at_least(speed, None)} {best}"]

    def rows() -> Iterator[list[object]]:
        norm = ImageNetNormalizer()
        for X in (pixels(32), pixels(256)):
            run = partial(norm.transform, X)
            others = [each for each in rivals.normalisers(X) if each.name in ("NumPy", "OpenCV")]
            reading = [each._replace(run=then_read(each.run)) for each in others]
            yield row(f"{len(X)} images, and then reading the result", then_read(run), reading)
        with mock.patch.dict(os.environ, IMGNORM_REUSE_MEMORY="0"):
            yield row("256 images into new memory, as on a first call", run, others)
        into = partial(norm.transform, X, out=np.zeros(X.shape, np.float32))
        yield row("256 images into a ready array", into, rivals.into_ready_arrays(X))

    header = ["Work", "Milliseconds", "Speed against the best rival"]
    print_table("What the gain is made of", header, rows())


class Cliff(NamedTuple):
    name: str
    ours: Callable[[], Any]
    others: Iterable[Rival]
    n_bytes: int  # read and written
    fits: str | None = None  # the type of the plain case, if that is a fit


def formula_rivals(formula: Callable[..., Any], *arrays: np.ndarray) -> list[Rival]:
    """Where no library has the feature: one formula, by NumPy, torch and torch.compile."""
    tensors = [torch.from_numpy(array) for array in arrays]

    def with_numpy(share: slice) -> list[np.ndarray]:
        return [formula(np, *image) for image in zip(*[a[share] for a in arrays], strict=True)]

    return [
        Rival("torch", lambda: formula(torch, *tensors)),
        rivals.compiled(lambda *tensors: formula(torch, *tensors), *tensors),
        Rival("NumPy", lambda: on_threads(with_numpy, len(arrays[0])), np.concatenate),
    ]


def cliff_cases() -> Iterator[Cliff]:
    X, norm = pixels(256), ImageNetNormalizer()
    Y = norm.transform(X)
    mean = {np: MEAN[:, None, None] * 255, torch: per_channel(MEAN * 255)}
    std = {np: STD[:, None, None] * 255, torch: per_channel(STD * 255)}

    def as_type(array: Any, name: str) -> Any:
        return array.to(getattr(torch, name)) if torch.is_tensor(array) else array.astype(name)

    def invert(xp: Any, y: Any) -> Any:
        return as_type((y * std[xp] + mean[xp]).round().clip(0, 255), "uint8")

    def transforming(
        name: str, ours: Callable[[], Any], others: Iterable[Rival], *read: Any
    ) -> Cliff:
        return Cliff(name, ours, others, sum(array.nbytes for array in (*read, ours())))

    yield transforming(
        "Inverse, to uint8",
        lambda: norm.inverse_transform(Y, dtype="uint8"),
        formula_rivals(invert, Y),
        Y,
    )
    half = ImageNetNormalizer(dtype="float16")
    yield transforming(
        "float16 output", lambda: half.transform(X), rivals.normalisers(X, half=True), X
    )

    bands = rng.integers(0, 100, (64, 13, 224, 224), "uint16") * np.uint16(100)
    scene = FixedNormalizer(5000, 3000, nodata=0, fill_value=0)

    def fill(xp: Any, x: Any) -> Any:
        x = as_type(x, "float32")
        return xp.where(x == 0, 0, (x - 5000) / 3000)

    name = "uint16, 13 bands, nodata"
    yield transforming(name, lambda: scene.transform(bands), formula_rivals(fill, bands), bands)
    others = rivals.masked_fitters(bands, lambda x: x != 0)
    yield Cliff(
        f"`fit`, {name}", lambda: ZNormalizer(nodata=0).fit(bands), others, bands.nbytes, "uint8"
    )

    floats = pixels(256, "float32")
    for given in (X, floats):
        nhwc, dtype = channels_last(given), given.dtype.name
        ours = lambda nhwc=nhwc: ZNormalizer(layout="NHWC").fit(nhwc)  # noqa: E731
        yield Cliff(
            f"`fit`, NHWC {dtype}",
            ours,
            rivals.fitters(nhwc.transpose(0, 3, 1, 2)),
            nhwc.nbytes,
            dtype,
        )
    floats[rng.random(floats.shape, "float32") < 0.01] = np.nan
    others = rivals.masked_fitters(floats, lambda x: x == x)
    yield Cliff(
        "`fit`, 1% NaN", lambda: ZNormalizer().fit(floats), others, floats.nbytes, "float32"
    )
    mask = rng.random((256, 224, 224), "float32") < 0.9
    others = rivals.masked_fitters(X, lambda x, mask: mask, mask[:, None])
    yield Cliff(
        "`fit`, with a mask",
        lambda: ZNormalizer().fit(X, mask=mask),
        others,
        X.nbytes + mask.nbytes,
        "uint8",
    )
    masked = np.ma.masked_less(X, 25)
    others = formula_rivals(
        lambda xp, x, m: xp.where(m, np.nan, (x - mean[xp]) / std[xp]), X, masked.mask
    )
    yield transforming("A masked array", lambda: norm.transform(masked), others, X, masked.mask)

    shapes = {
        "50,000 images of 3×32×32": lambda: pixels(50_000, shape=(3, 32, 32)),
        "One image of 3×8192×8192": lambda: pixels(1, shape=(3, 8192, 8192)),
        "A `channels_last` tensor": lambda: channels_last(X).transpose(0, 3, 1, 2),
        "A cropped view": lambda: pixels(256, shape=(3, 256, 256))[..., 16:-16, 16:-16],
    }
    for name, make in shapes.items():
        array = make()
        x = torch.from_numpy(array)
        yield transforming(name, lambda x=x: norm.transform(x), rivals.normalisers(array), x)
        if "channels_last" not in name:
            name = f"`fit`, {name[0].lower()}{name[1:]}"
            yield Cliff(
                name, lambda x=x: ZNormalizer().fit(x), rivals.fitters(array), x.nbytes, "uint8"
            )


def cliffs() -> None:
    X, floats, norm = pixels(256), pixels(256, "float32"), ImageNetNormalizer()
    plain_cases = {
        None: (lambda: norm.transform(X), X.size * 5),
        "uint8": (lambda: ZNormalizer().fit(X), X.nbytes),
        "float32": (lambda: ZNormalizer().fit(floats), floats.nbytes),
    }

    def row(case: Cliff) -> list[object]:
        plain, plain_bytes = plain_cases[case.fits]
        timings = contest(case.ours, case.others, plain=plain)
        ours, best = timings["imgnorm"], best_rival(timings)
        cost = (ours.median / case.n_bytes) / (timings["plain"].median / plain_bytes)
        return [
            case.name,
            ours,
            f"{at_least(timings[best].median / ours.median, 1)} {best}",
            at_most(cost, 3),
        ]

    header = [
        "Work",
        "Milliseconds",
        "Speed against the best rival",
        "Cost a byte, against the plain case",
    ]
    print_table("No cliffs", header, map(row, cliff_cases()))


def features() -> None:
    X, large, norm = pixels(256), pixels(2560), ImageNetNormalizer()
    jitter = JitterNormalizer(norm, max_contrast=0.2, max_illumination=0.1, mirror="random")
    sizes = zip(rng.integers(560, 641, 32), rng.integers(760, 841, 32), strict=True)
    images = [torch.from_numpy(pixels(1, shape=(3, *size))[0]) for size in sizes]
    recipe = v2.Compose(
        [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    )

    def pad_with_torchvision() -> torch.Tensor:
        batch = torch.zeros(32, *np.max([image.shape for image in images], axis=0))
        for slot, image in zip(batch, images, strict=True):
            slot[:, : image.shape[1], : image.shape[2]] = recipe(image)
        return batch

    def ratio(first: Callable[[], object], second: Callable[[], object]) -> float:
        timings = race({1: first, 2: second})
        return timings[1].median / timings[2].median

    padding = contest(
        lambda: pad_images(images, normalizer=norm).images,
        [Rival("torchvision", pad_with_torchvision)],
    )
    rows = [
        [
            "Jitter with a random mirror: time against `transform`",
            at_most(ratio(lambda: jitter.augment(X), lambda: norm.transform(X)), 1.5),
        ],
        [
            "Normalising and padding 32 images of about 3×600×800: speed against torchvision",
            at_least(padding["torchvision"].median / padding["imgnorm"].median, 3),
        ],
        [
            "`transform` of 2,560 images: time against 256",
            at_most(ratio(lambda: norm.transform(large), lambda: norm.transform(X)), None),
        ],
        [
            "`transform` of 1,600 images: time against 160",
            at_most(
                ratio(lambda: norm.transform(large[:1600]), lambda: norm.transform(X[:160])), None
            ),
        ],
        [
            "`fit` of 2,560 images: time against 256",
            at_most(ratio(lambda: ZNormalizer().fit(large), lambda: ZNormalizer().fit(X)), None),
        ],
    ]
    print_table("Jitter, padding and scaling", ["Work", "Ratio"], rows)
