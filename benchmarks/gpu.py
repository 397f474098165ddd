"""``make bench-gpu``: the CUDA kernels beside a device copy, torchvision and torch.compile.

It needs only torch, torchvision and imgnorm. GB/s counts the bytes that have to be read and
written, so a contender that moves more shows less. The targets are a transform at 85% of the
copy's bandwidth and 3 times torchvision's speed from uint8, and a fit at 70% of the read's.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torchvision.transforms import v2

from imgnorm import ImageNetNormalizer, ZNormalizer

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def report(
    title: str, n_bytes: int, device: torch.device, runs: dict[str, Callable[[], Any]]
) -> None:
    """The first run is imgnorm's. Wall time, so that Python's share is counted."""
    synchronise = torch.get_device_module(device).synchronize
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(7):
        for name, run in runs.items():
            run()
            synchronise()
            start = time.perf_counter()
            for _ in range(10):
                run()
            synchronise()
            samples[name].append((time.perf_counter() - start) / 10)
    ours, *_ = seconds = [statistics.median(times) for times in samples.values()]
    print(f"\n{title}")
    for name, each in zip(runs, seconds, strict=True):
        print(
            f"  {name:14} {each * 1e3:8.3f} ms {n_bytes / each / 1e9:8.1f} GB/s"
            f"   imgnorm is {each / ours:.2f}x"
        )


def transform(title: str, x: torch.Tensor, dtype: torch.dtype, to_planar: bool = False) -> None:
    norm = ImageNetNormalizer(dtype=dtype, output_layout="NCHW" if to_planar else None)
    top = 255 if x.dtype == torch.uint8 else 1
    recipe = v2.Compose(
        [v2.ToDtype(dtype, scale=True), v2.Normalize(MEAN, STD, inplace=top == 255)]
    )
    mean, std = (torch.tensor(values, device=x.device).view(3, 1, 1) for values in (MEAN, STD))

    def planar(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous() if to_planar else tensor

    torch.compiler.reset()
    formula = torch.compile(lambda x: planar(((x / top - mean) / std).to(dtype)), dynamic=False)
    runs = {
        "imgnorm": lambda: norm.transform(x),
        "torchvision": lambda: recipe(planar(x)),
        "torch.compile": lambda: formula(x),
    }
    for run in runs.values():
        tolerance = 1e-5 if dtype == torch.float32 else 0.05
        torch.testing.assert_close(run()[-2:], norm.transform(x[-2:]), rtol=0, atol=tolerance)
    n_bytes = x.nbytes + x.numel() * dtype.itemsize
    half = torch.empty(n_bytes // 8, dtype=torch.float32, device=x.device)
    report(title, n_bytes, x.device, runs | {"copy": half.clone})


def fit(title: str, x: torch.Tensor) -> None:
    torch.compiler.reset()
    formula = torch.compile(lambda x: torch.std_mean(x.float(), (0, 2, 3), correction=0))
    expected = torch.from_numpy(ZNormalizer().fit(x).std_).float()
    torch.testing.assert_close(formula(x)[0].cpu(), expected, rtol=1e-3, atol=0)
    words = torch.zeros(x.nbytes // 4, device=x.device)
    runs = {
        "imgnorm": lambda: ZNormalizer().fit(x),
        "torch recipe": lambda: [f(x.float().flatten(2), 2).cpu() for f in (torch.mean, torch.var)],
        "torch.compile": lambda: formula(x)[0].cpu(),
        "read": lambda: words.sum().item(),
    }
    report(title, x.nbytes, x.device, runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--batches", type=int, nargs="+", default=[256, 2048])
    arguments = parser.parse_args()
    if arguments.device.type == "cuda":
        if not torch.cuda.is_available():
            parser.error("there is no CUDA device")
        print(torch.cuda.get_device_name(arguments.device))
    print("torch", torch.__version__)
    for n in arguments.batches:
        x = torch.randint(256, (n, 3, 224, 224), dtype=torch.uint8, device=arguments.device)
        last = x.contiguous(memory_format=torch.channels_last)
        transform(f"{n} images, uint8 to float32", x, torch.float32)
        transform(f"{n} images, uint8 to bfloat16", x, torch.bfloat16)
        transform(f"{n} images, float32 to float32", x / 255, torch.float32)
        transform(f"{n} images, channels_last uint8 to float32", last, torch.float32)
        transform(f"{n} images, channels_last uint8 to NCHW float32", last, torch.float32, True)
        fit(f"{n} images, fit on uint8", x)
        fit(f"{n} images, fit on float32", x / 255)


if __name__ == "__main__":
    main()
