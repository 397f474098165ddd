"""One image at a time on one thread, as in a DataLoader worker: Python is most of the cost."""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import cv2
import numpy as np
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

from benchmarks.contests import contest, pixels
from benchmarks.rivals import MEAN, STD, Rival
from benchmarks.timing import Timing, at_least, print_table
from imgnorm import FixedNormalizer, ImageNetNormalizer, PerImageNormalizer, ZNormalizer


def float64_sums(images: list[np.ndarray]) -> np.ndarray:
    """The mean and the std of ``(..., C, H, W)`` arrays, from running sums."""
    total = squares = count = 0
    for image in images:
        values = image.reshape(3, -1).astype(np.float64)
        total, squares = total + values.sum(1), squares + (values * values).sum(1)
        count += values.shape[1]
    return np.stack([total / count, np.sqrt(squares / count - (total / count) ** 2)])


def z_score(X: np.ndarray) -> np.ndarray:
    floats = X.astype(np.float32)
    floats -= floats.mean((2, 3), keepdims=True)
    floats /= np.sqrt(np.square(floats).mean((2, 3), keepdims=True))
    return floats


def picture_of(side: int) -> Image.Image:
    return Image.fromarray(pixels(1, shape=(side, side, 3))[0])


class ByHand(torch.nn.Module):
    def __init__(self, mean: torch.Tensor, std: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x - self.mean) / self.std


def speed(name: str, ours: Callable, theirs: Callable, given: object, target: float) -> list:
    return row(name, contest(lambda: ours(given), [Rival("rival", lambda: theirs(given))]), target)


def row(name: str, timings: dict[str, Timing], target: float) -> list:
    ratio = timings["rival"].median / timings["imgnorm"].median
    return [name, f"{timings['imgnorm'].median * 1e6:,.1f}", at_least(ratio, target)]


def rows() -> Iterator[list]:
    module, normalize = ImageNetNormalizer(n_threads=1).to_torch(), v2.Normalize(MEAN, STD)
    from_picture = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    from_bytes = v2.Compose([v2.ToDtype(torch.float32, scale=True), normalize])
    norm, plain = ImageNetNormalizer(n_threads=1), FixedNormalizer(MEAN, STD).to_torch(plain=True)
    mean, std = MEAN[:, None, None], STD[:, None, None]
    by_hand = ByHand(torch.from_numpy(mean), torch.from_numpy(std))
    for_frames = ImageNetNormalizer(
        layout="HWC", output_layout="CHW", input_order="BGR", n_threads=1
    )
    blob = cv2.dnn.Image2BlobParams()
    blob.mean, blob.scalefactor, blob.swapRB = (MEAN * 255).tolist(), (1 / STD / 255).tolist(), True

    def opencv(frame: np.ndarray) -> np.ndarray:
        return cv2.dnn.blobFromImageWithParams(frame, blob)[0]

    for side, targets in ((32, (1.5, 0.6, 0.5)), (224, (2, 1.3, 2))):
        crop = torch.from_numpy(pixels(1, shape=(3, side + 8, side + 8))[0])[:, 4:-4, 4:-4]
        floats, frame = (
            pixels(1, "float32", (3, side, side))[0],
            pixels(1, shape=(side, side, 3))[0],
        )
        tensor, size = torch.from_numpy(floats), f"{side}×{side}"
        name = f"A module on a {size} PIL image, against `ToTensor` and `Normalize`"
        yield speed(name, module, from_picture, picture_of(side), targets[0])
        name = f"A module on a {size} cropped uint8 view, against v2's `ToDtype` and `Normalize`"
        yield speed(name, module, from_bytes, crop, targets[0])
        name = f"A module on a {size} float32 image, against v2's `Normalize`"
        yield speed(name, module, normalize, tensor, 2)
        name = "The plain module on that image, against a module written by hand"
        yield speed(name, plain, by_hand, tensor, 1)
        name = "The same, where the plain module also goes by the input's type"
        yield speed(name, norm.to_torch(plain=True), by_hand, tensor, 1)
        name = f"`transform` of a {size} float32 array, against NumPy"
        yield speed(name, norm.transform, lambda x: (x - mean) / std, floats, targets[1])
        name = f"A {size} BGR frame to CHW float32, against `cv2.dnn.blobFromImageWithParams`"
        yield speed(name, for_frames.transform, opencv, frame, targets[2])

    running = ZNormalizer(layout="NHWC", n_threads=1)
    name = "`partial_fit` of one 224×224 uint8 image, against `cv2.meanStdDev`"
    rival = Rival("rival", lambda: cv2.meanStdDev(frame), np.squeeze)
    yield row(name, contest(partial(running.partial_fit, frame[None]), [rival]), 0.4)
    image = np.ascontiguousarray(frame.transpose(2, 0, 1))[None]
    timings = contest(partial(ZNormalizer(n_threads=1).partial_fit, image), [rival])
    yield row("The same, where imgnorm has the channels first", timings, 0.4)
    running = ZNormalizer(n_threads=1).partial_fit(image)
    name = "`partial_fit` of one 224×224 image, against NumPy's float64 sums"
    yield speed(name, running.partial_fit, float64_sums, image, 2)
    name = "A per-image z-score of one 224×224 image, against NumPy"
    yield speed(name, PerImageNormalizer(n_threads=1).transform, z_score, image, 1.5)
    name = "`fit` of a list of 2,000 images of 3×32×32, against a loop of those sums"
    images = list(pixels(2000, shape=(3, 32, 32)))
    yield speed(name, ZNormalizer(n_threads=1).fit, float64_sums, images, 1)


def count_calls(run: Callable[[], object]) -> int:
    """The Python functions that a warm call enters, in any library."""
    events = []
    run(), run()
    sys.setprofile(lambda frame, event, _: events.append(event))
    run()
    sys.setprofile(None)
    return events.count("call") - 1


def small_calls() -> None:
    n_threads, opencv_threads = torch.get_num_threads(), cv2.getNumThreads()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    print_table("One image at a time", ["Work", "Microseconds", "Speed"], rows())
    torch.set_num_threads(n_threads)
    cv2.setNumThreads(opencv_threads)

    X, norm, running = pixels(1), ImageNetNormalizer(), ZNormalizer()
    out, module, picture = norm.transform(X), norm.to_torch(), picture_of(224)
    calls = {
        "`transform` of a view": lambda: norm.transform(X[..., 8:-8, 8:-8]),
        "`transform` with `out=`": lambda: norm.transform(X, out=out),
        "A module on a PIL image": lambda: module(picture),
        "`partial_fit`": lambda: running.partial_fit(X),
    }
    counts = [[name, count_calls(run)] for name, run in calls.items()]
    print_table("Python calls", ["Work", "Calls"], counts)
