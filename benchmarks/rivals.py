"""The rivals, each in its best idioms, in its own layout, on all the cores.

A rival is listed once for each idiom, and its fastest counts. Preparing its input is not timed,
and nor is ``read``, which brings its result into our form so that it can be checked.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import albumentations
import cv2
import kornia
import numba
import numpy as np
import torch
from sklearn.preprocessing import StandardScaler
from torchvision.transforms import v2

from benchmarks.timing import N_THREADS, on_threads
from imgnorm._backends.cpu.intrinsics import bytes_to_line, fence, pointer, stream

torch.set_num_threads(N_THREADS)
cv2.setNumThreads(N_THREADS)

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)


class Rival(NamedTuple):
    name: str
    run: Callable[[], Any]
    read: Callable[[Any], np.ndarray] = np.asarray


def channels_last(X: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(X.transpose(0, 2, 3, 1))


def compiled(function: Callable[..., Any], *arguments: Any) -> Rival:
    torch._dynamo.config.recompile_limit = 64  # beyond the limit, it would run uncompiled
    fused = torch.compile(function, fullgraph=True, dynamic=False)
    return Rival("torch.compile", lambda: fused(*arguments))


def per_channel(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values).view(-1, 1, 1)


def normalisers(X: np.ndarray, *, from_nhwc: bool = False, half: bool = False) -> Iterator[Rival]:
    """ImageNet normalisation of X, which is NCHW in any strides.

    With ``from_nhwc``, every rival has to turn channels-last input into contiguous NCHW.
    """
    top = 255 if X.dtype == np.uint8 else 1
    x, mean, std = torch.from_numpy(X), per_channel(MEAN), per_channel(STD)
    gain, bias = 1 / (STD * top), -MEAN / STD
    target, dtype = (torch.float16, np.float16) if half else (torch.float32, np.float32)

    def planar(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous() if from_nhwc else tensor

    steps = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=top == 255)]
    recipe = v2.Compose(steps)
    yield Rival("torchvision", lambda: recipe(planar(x)).to(target))
    yield compiled(lambda x: planar(((x / top - mean) / std).to(target)), x)
    scale, shift = per_channel(gain), per_channel(bias)
    yield compiled(lambda x: planar((x * scale + shift).to(target)), x)
    scaled_mean, scaled_std = torch.from_numpy(MEAN * top), torch.from_numpy(STD * top)
    normalize = kornia.enhance.normalize
    yield Rival(
        "kornia", lambda: normalize(x.float().contiguous(), scaled_mean, scaled_std).to(target)
    )

    def with_numpy() -> np.ndarray:
        out = np.empty(X.shape, dtype)

        def work(share: slice) -> None:
            for image, result in zip(X[share], out[share], strict=True):  # one fits in the cache
                scaled = np.multiply(image, gain[:, None, None], out=None if half else result)
                np.add(scaled, bias[:, None, None], out=result)

        on_threads(work, len(X))
        return out

    yield Rival("NumPy", with_numpy)
    yield from _channels_last_normalisers(X, top, from_nhwc, dtype)


def _channels_last_normalisers(
    X: np.ndarray, top: int, from_nhwc: bool, dtype: Any
) -> Iterator[Rival]:
    images = channels_last(X)
    if not (X.flags.c_contiguous or X.transpose(0, 2, 3, 1).flags.c_contiguous):
        images = np.pad(images, ((0, 0), (8, 8), (8, 8), (0, 0)))[:, 8:-8, 8:-8]  # cropped too
    gain, bias = 1 / (STD * top), -MEAN / STD

    def finish(result: np.ndarray) -> np.ndarray:
        result = result.astype(dtype, copy=False)
        return np.ascontiguousarray(np.moveaxis(result, -1, -3)) if from_nhwc else result

    def read(shares: Any) -> np.ndarray:
        joined = np.concatenate(shares)
        return joined if from_nhwc else joined.transpose(0, 3, 1, 2)

    def shared(name: str, work: Callable[[np.ndarray], Any]) -> Rival:
        return Rival(name, lambda: on_threads(lambda share: work(images[share]), len(X)), read)

    normalize = albumentations.Normalize(MEAN.tolist(), STD.tolist(), max_pixel_value=top)
    yield shared("albumentations", lambda part: finish(normalize(images=part)["images"]))
    yield shared("albumentations", lambda part: [finish(normalize(image=i)["image"]) for i in part])

    table = (np.arange(256, dtype=np.float32)[:, None] * gain + bias)[None]
    matrix = np.column_stack([np.diag(gain), bias])

    def with_opencv(part: np.ndarray) -> np.ndarray:
        rows = part.reshape(-1, *part.shape[2:])
        out = np.empty(rows.shape, np.float32)
        cv2.LUT(rows, table, out) if top == 255 else cv2.transform(rows, matrix, out)
        return finish(out.reshape(part.shape))

    yield shared("OpenCV", with_opencv)
    yield Rival("OpenCV", lambda: [with_opencv(images)], read)  # on its own threads
    if from_nhwc:
        blob = cv2.dnn.Image2BlobParams()
        blob.scalefactor, blob.mean = gain.tolist(), (MEAN * top).tolist()
        yield shared("OpenCV", lambda part: cv2.dnn.blobFromImagesWithParams(list(part), blob))

    scaler = StandardScaler()
    scaler.mean_, scaler.scale_ = MEAN * top, STD * top

    def with_scaler(part: np.ndarray) -> np.ndarray:
        rows = scaler.transform(part.reshape(-1, 3).astype(np.float32), copy=False)
        return finish(rows.reshape(part.shape))

    yield shared("StandardScaler", with_scaler)


def _pooled(means: Any, variances: Any, counts: Any = None) -> np.ndarray:
    """Mean and std, ``(2, C)``, from those of each image."""
    means, variances = np.asarray(means, float), np.asarray(variances, float)
    weights = None if counts is None else np.broadcast_to(counts, means.shape)
    mean = np.average(means, 0, weights)
    return np.stack([mean, np.average(variances + (means - mean) ** 2, 0, weights) ** 0.5])


def fitters(X: np.ndarray) -> Iterator[Rival]:
    """Mean and std of X, which is NCHW in any strides."""
    x, images = torch.from_numpy(X), channels_last(X)

    def recipe(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        pixels = x.float().flatten(2)
        return pixels.mean(2), pixels.var(2, correction=0)

    def read(result: Any) -> np.ndarray:
        return _pooled(*result)

    def read_shares(shares: Any) -> np.ndarray:
        means, stds = np.concatenate(shares).reshape(len(X), 2, -1).swapaxes(0, 1)
        return _pooled(means, stds**2)

    def shared(name: str, work: Callable[[Any], Any], source: np.ndarray) -> Rival:
        def run() -> list[Any]:
            return on_threads(lambda share: [work(image) for image in source[share]], len(X))

        return Rival(name, run, read_shares)

    yield Rival("torch recipe", lambda: recipe(x), read)
    yield compiled(recipe, x)._replace(read=read)
    yield shared("OpenCV", cv2.meanStdDev, images)
    if X.flags.c_contiguous:
        yield shared(
            "OpenCV",
            lambda image: np.array([cv2.meanStdDev(p) for p in image])[..., 0].transpose(1, 0, 2),
            X,
        )
    yield shared("NumPy", lambda image: (image.mean((1, 2)), image.std((1, 2))), X)
    yield Rival(
        "StandardScaler",
        lambda: on_threads(lambda s: StandardScaler().fit(images[s].reshape(-1, 3)), len(X)),
        lambda fits: _pooled(
            *zip(*[(f.mean_, f.var_, [f.n_samples_seen_]) for f in fits], strict=True)
        ),
    )


def masked_fitters(
    X: np.ndarray, is_valid: Callable[..., Any], *masks: np.ndarray
) -> Iterator[Rival]:
    """The same, of the pixels where ``is_valid(x, *masks)``."""

    def sums(x: Any, *masks: Any, xp: Any = torch) -> Any:
        valid = is_valid(x, *masks)
        pixels, count = xp.where(valid, x, 0), valid.sum((-2, -1))
        mean = pixels.sum((-2, -1)) / count
        return mean, (pixels * pixels).sum((-2, -1)) / count - mean * mean, count

    tensors = [torch.from_numpy(array) for array in (X, *masks)]
    yield compiled(lambda x, *masks: sums(x.float(), *masks), *tensors)._replace(
        read=lambda r: _pooled(*r)
    )

    def shared(name: str, work: Callable[..., Any], source: np.ndarray) -> Rival:
        def each(share: slice) -> list[Any]:
            return list(map(work, source[share], *[mask[share] for mask in masks]))

        def read(shares: Any) -> np.ndarray:
            return _pooled(*zip(*[image for share in shares for image in share], strict=True))

        return Rival(name, lambda: on_threads(each, len(X)), read)

    yield shared("NumPy", lambda x, *m: sums(x.astype(np.float32, copy=False), *m, xp=np), X)

    def with_opencv(image: np.ndarray, *masks: np.ndarray) -> Any:
        valid = np.broadcast_to(is_valid(image, *masks), image.shape).view(np.uint8)
        mean, std = np.array(
            [cv2.meanStdDev(p, mask=v) for p, v in zip(image, valid, strict=True)]
        ).swapaxes(0, 1)
        return mean.ravel(), std.ravel() ** 2, [cv2.countNonZero(plane) for plane in valid]

    yield shared("OpenCV", with_opencv, X)


def plain_copy(X: np.ndarray) -> np.ndarray:
    """The same bytes read, and written to a new float32 array."""
    out = np.empty(X.shape, np.float32)
    on_threads(lambda share: np.copyto(out[share], X[share]), len(X))
    return out


def streaming_copy(X: np.ndarray) -> Callable[[], object]:
    """The limit for a transform: those bytes read, and as many streamed to memory that is ready."""
    words, out = X.reshape(len(X), -1).view(np.int32), np.zeros((len(X), X[0].size), np.int32)
    return lambda: on_threads(lambda share: _stream_copies(words[share], out[share]), len(X))


@numba.njit(nogil=True)
def _stream_copies(source: np.ndarray, out: np.ndarray) -> None:
    """Each kilobyte of the source is read once, and written as often as it takes to fill out."""
    n_copies = out.shape[1] // source.shape[1]
    for n in range(len(source)):
        for start in range(0, source.shape[1], 256):
            length = min(256, source.shape[1] - start)
            lead = bytes_to_line(pointer(out, (n, 0))) // 4 if start + 272 < source.shape[1] else 0
            for copy in range(n_copies):
                target = pointer(out, (n, lead + start * n_copies + copy * length))
                stream(target, pointer(source, (n, start)), length)
    fence()


def into_ready_arrays(X: np.ndarray) -> Iterator[Rival]:
    """ImageNet normalisation of NCHW bytes by those that can write into an array they are given."""
    gain, bias, out = 1 / (STD * 255), -MEAN / STD, np.zeros(X.shape, np.float32)

    def with_numpy(share: slice) -> None:
        for image, result in zip(X[share], out[share], strict=True):
            np.multiply(image, gain[:, None, None], out=result)
            result += bias[:, None, None]

    def with_opencv(share: slice) -> None:
        for image, result in zip(X[share], out[share], strict=True):
            for c in range(3):
                plane, a, b = image[c], float(gain[c]), float(bias[c])
                cv2.addWeighted(plane, a, plane, 0, b, result[c], cv2.CV_32F)

    x, y = torch.from_numpy(X), torch.from_numpy(out)
    a, b = per_channel(gain), per_channel(bias)
    yield Rival("NumPy", lambda: on_threads(with_numpy, len(X)), lambda _: out)
    yield Rival("OpenCV", lambda: on_threads(with_opencv, len(X)), lambda _: out)
    yield Rival("torch", lambda: y.copy_(x).mul_(a).add_(b))
    yield compiled(lambda x, y: y.copy_(x * a + b), x, y)


def plain_read(X: np.ndarray) -> object:
    """The limit for a fit."""
    words = X.reshape(-1).view(np.int32)
    return on_threads(lambda share: words[share].max(), len(words))
