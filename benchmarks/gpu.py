"""The CUDA kernels beside a device copy, torchvision and torch.compile, as a Markdown table.

It needs only torch, torchvision and imgnorm. Times are wall times, so Python's share is counted.
The last column is the time of a copy, or for ``fit`` a read, of the bytes that have to move,
divided by imgnorm's. On the CPU, the script only shows that it runs.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torchvision.transforms import v2

from imgnorm import (
    HistogramMatcher,
    ImageNetNormalizer,
    JitterNormalizer,
    PerImageNormalizer,
    QuantileNormalizer,
    WhiteningNormalizer,
    ZNormalizer,
)

MEAN = [0.485, 0.456, 0.406]
STD = [0.229, 0.224, 0.225]
RIVALS = ("torchvision or torch", "torch.compile", "Copy or read")
LARGE = 256  # images, from which the kernel counts for more than Python does
ROUNDS = 7  # of which the median counts
CALLS = 10  # in a round
FITTED_IMAGES = 8  # which are enough to see every level of a byte

Runs = dict[str, Callable[[], Any]]
Targets = dict[str, float]


def row(title: str, x: torch.Tensor, runs: Runs, targets: Targets, calls: int = CALLS) -> str:
    """Time the runs in turn, and return a row of the table, in which missed targets are bold."""
    synchronise = torch.get_device_module(x.device).synchronize
    samples: dict[str, list[float]] = {name: [] for name in runs}
    rounds = ROUNDS
    if not x.is_cuda:
        rounds = calls = 1
    for _ in range(rounds):
        for name, run in runs.items():
            run()
            synchronise()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            synchronise()
            samples[name].append((time.perf_counter() - start) / calls)
    seconds = {name: statistics.median(times) for name, times in samples.items()}

    def speed(rival: str) -> str:
        if rival not in seconds:
            return ""
        ratio = seconds[rival] / seconds["imgnorm"]
        target = targets.get(rival, 0)
        return f"{ratio:.2f}×" + (f" **(target {target:g}×)**" if ratio < target else "")

    cells = [title, f"{len(x):,}", f"{seconds['imgnorm'] * 1e6:,.0f}", *map(speed, RIVALS)]
    return f"| {' | '.join(cells)} |"


def compiled(function: Callable[..., Any], x: torch.Tensor) -> Runs:
    """Return the compiled rival, but only for large batches, as each takes seconds to compile."""
    if x.is_cuda and len(x) < LARGE:
        return {}
    torch.compiler.reset()
    function = torch.compile(function, dynamic=False, disable=not x.is_cuda)
    return {RIVALS[1]: lambda: function(x)}


def copy_of(x: torch.Tensor, dtype: torch.dtype) -> Runs:
    """Return a copy that reads and writes as many bytes as a transform to this type must."""
    n_bytes = x.nbytes + x.numel() * dtype.itemsize
    return {RIVALS[2]: torch.empty(n_bytes // 8, dtype=torch.float32, device=x.device).clone}


def transform(title: str, x: torch.Tensor, dtype: torch.dtype, to_planar: bool = False) -> str:
    norm = ImageNetNormalizer(dtype=dtype, output_layout="NCHW" if to_planar else None)
    top = 255 if x.dtype == torch.uint8 else 1
    recipe = v2.Compose(
        [v2.ToDtype(dtype, scale=True), v2.Normalize(MEAN, STD, inplace=top == 255)]
    )
    mean = per_channel(MEAN, x)
    std = per_channel(STD, x)

    def planar(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous() if to_planar else tensor

    runs = {"imgnorm": lambda: norm.transform(x), RIVALS[0]: lambda: recipe(planar(x))}
    runs |= compiled(lambda x: planar(((x / top - mean) / std).to(dtype)), x)
    for run in runs.values():
        tolerance = 1e-5 if dtype == torch.float32 else 0.05
        torch.testing.assert_close(run()[-2:], norm.transform(x[-2:]), rtol=0, atol=tolerance)
    targets = (3 if top == 255 else 1, 1, 0.9) if len(x) >= LARGE else (1, 0, 0)
    return row(title, x, runs | copy_of(x, dtype), dict(zip(RIVALS, targets, strict=True)))


def beside_a_copy(title: str, x: torch.Tensor, function: Callable[..., Any]) -> str:
    return row(title, x, {"imgnorm": lambda: function(x)} | copy_of(x, torch.float32), {})


def curves_and_matrices(x: torch.Tensor) -> Iterator[str]:
    """Yield the rows of the normalisers that are not affine.

    They run as plain operations in float64, which take far longer than a kernel does. So a round
    has one call, and the largest batches are left out.
    """
    if len(x) > LARGE:
        return
    sample = x[:FITTED_IMAGES]
    stretch = ZNormalizer(stretch="log1p").fit(sample)
    whitening = WhiteningNormalizer().fit(sample)
    mean = per_channel(stretch.mean_, x)
    std = per_channel(stretch.std_, x)
    centre = per_channel(whitening.mean_, x)
    matrix = torch.tensor(whitening.whitening_, dtype=torch.float32, device=x.device)

    def stretch_by_hand() -> torch.Tensor:
        return (x.float().log1p() - mean) / std

    def whiten_by_hand() -> torch.Tensor:
        return torch.einsum("dc,nchw->ndhw", matrix, x - centre)

    def compare(title: str, norm: Any, by_hand: Callable[[], torch.Tensor] | None = None) -> str:
        runs = {"imgnorm": lambda: norm.transform(x)}
        if by_hand is not None:
            torch.testing.assert_close(by_hand(), norm.transform(x), rtol=0, atol=1e-4)
            runs[RIVALS[0]] = by_hand
        return row(title, x, runs | copy_of(x, torch.float32), {}, calls=1)

    yield compare("A log1p stretch", stretch, stretch_by_hand)
    yield compare("Whitening", whitening, whiten_by_hand)
    yield compare("Quantiles", QuantileNormalizer().fit(sample))
    yield compare("Histogram matching", HistogramMatcher().fit(sample))


def per_channel(values: Any, x: torch.Tensor) -> torch.Tensor:
    """Return a value for each channel as a tensor that broadcasts against x."""
    return torch.tensor(values, dtype=torch.float32, device=x.device).view(3, 1, 1)


def fit(title: str, x: torch.Tensor) -> str:
    def recipe(x: torch.Tensor) -> torch.Tensor:
        return torch.stack(torch.std_mean(x.float(), (0, 2, 3), correction=0)).cpu()

    expected = torch.from_numpy(ZNormalizer().fit(x).std_).float()
    torch.testing.assert_close(recipe(x)[0], expected, rtol=1e-3, atol=0)
    words = torch.zeros(x.nbytes // 4, device=x.device)
    runs = {
        "imgnorm": lambda: ZNormalizer().fit(x),
        RIVALS[0]: lambda: recipe(x),
        RIVALS[2]: lambda: words.sum().item(),
    }
    return row(title, x, runs, {RIVALS[2]: 0.75} if len(x) >= 2048 else {})


def lines(device: torch.device, batches: list[int]) -> Iterator[str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    yield f"{name}, torch {torch.__version__}. Ratios are imgnorm's speed against each rival.\n"
    yield f"| 3×224×224 | Images | imgnorm, µs | {' | '.join(RIVALS)} |\n|{'---|' * 6}"
    for n in batches:
        x = torch.randint(256, (n, 3, 224, 224), dtype=torch.uint8, device=device)
        odd = torch.randint(256, (n, 3, 299, 299), dtype=torch.uint8, device=device)
        last = x.contiguous(memory_format=torch.channels_last)
        yield transform("uint8 to float32", x, torch.float32)
        yield transform("uint8 to bfloat16", x, torch.bfloat16)
        yield transform("float32 to float32", x / 255, torch.float32)
        yield transform("channels_last", last, torch.float32)
        yield transform("NHWC to NCHW", last, torch.float32, to_planar=True)
        yield beside_a_copy("299×299", odd, ImageNetNormalizer().transform)
        bgr = ImageNetNormalizer(input_order="BGR")
        yield beside_a_copy("BGR, channels_last", last, bgr.transform)
        jitter = JitterNormalizer(ImageNetNormalizer(), max_contrast=0.1, mirror="random")
        yield beside_a_copy("Jitter and mirror", x, jitter.augment)
        yield beside_a_copy("The module", x, ImageNetNormalizer().to_torch().to(device))
        yield beside_a_copy("Each image by itself", x, PerImageNormalizer().transform)
        yield from curves_and_matrices(x)
        yield fit("`fit` on uint8", x)
        yield fit("`fit` on uint8, channels_last", last)
        yield fit("`fit` on float32", x / 255)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--batches", type=int, nargs="+", default=[32, 256, 2048])
    parser.add_argument("--table", type=Path, default="build/gpu.md")
    arguments = parser.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    arguments.table.parent.mkdir(parents=True, exist_ok=True)
    with arguments.table.open("w", encoding="utf-8") as table:
        for line in lines(arguments.device, arguments.batches):
            print(line, flush=True)
            print(line, file=table, flush=True)
    print(f"The table is in {arguments.table}.")


if __name__ == "__main__":
    main()
