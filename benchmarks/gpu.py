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

from imgnorm import ImageNetNormalizer, JitterNormalizer, PerImageNormalizer, ZNormalizer

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
RIVALS = ("torchvision or torch", "torch.compile", "Copy or read")
LARGE = 256  # images, from which the kernel counts for more than Python does

Runs = dict[str, Callable[[], Any]]
Targets = dict[str, float]


def row(title: str, x: torch.Tensor, runs: Runs, targets: Targets) -> str:
    synchronise = torch.get_device_module(x.device).synchronize
    samples: dict[str, list[float]] = {name: [] for name in runs}
    rounds, calls = (7, 10) if x.is_cuda else (1, 1)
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
        ratio, target = seconds[rival] / seconds["imgnorm"], targets.get(rival, 0)
        return f"{ratio:.2f}×" + (f" **(target {target:g}×)**" if ratio < target else "")

    cells = [title, f"{len(x):,}", f"{seconds['imgnorm'] * 1e6:,.0f}", *map(speed, RIVALS)]
    return f"| {' | '.join(cells)} |"


def compiled(function: Callable[..., Any], x: torch.Tensor) -> Runs:
    """Only for large batches, since each takes seconds to compile."""
    if x.is_cuda and len(x) < LARGE:
        return {}
    torch.compiler.reset()
    function = torch.compile(function, dynamic=False, disable=not x.is_cuda)
    return {RIVALS[1]: lambda: function(x)}


def copy_of(x: torch.Tensor, dtype: torch.dtype) -> Runs:
    n_bytes = x.nbytes + x.numel() * dtype.itemsize
    return {RIVALS[2]: torch.empty(n_bytes // 8, dtype=torch.float32, device=x.device).clone}


def transform(title: str, x: torch.Tensor, dtype: torch.dtype, to_planar: bool = False) -> str:
    norm = ImageNetNormalizer(dtype=dtype, output_layout="NCHW" if to_planar else None)
    top = 255 if x.dtype == torch.uint8 else 1
    recipe = v2.Compose(
        [v2.ToDtype(dtype, scale=True), v2.Normalize(MEAN, STD, inplace=top == 255)]
    )
    mean, std = (torch.tensor(values, device=x.device).view(3, 1, 1) for values in (MEAN, STD))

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
