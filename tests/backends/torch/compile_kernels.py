"""Compile the Triton kernels for real GPUs, with the arguments that imgnorm really passes.

Triton is given a stand-in for the CUDA driver, and compiles each launch without running it.
``python -m tests.backends.torch.compile_kernels`` prints what the machine code is like.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from imgnorm import (
    FixedNormalizer,
    JitterNormalizer,
    MeanImageSubtractor,
    VGG16MeanSubtractor,
    ZNormalizer,
)
from imgnorm._backends.torch import fused
from imgnorm._backends.torch.kernels.terms import bind_terms


def forms():
    X = np.random.default_rng(0).integers(0, 256, (2, 3, 224, 224), "uint8")
    x, on_torch = torch.from_numpy(X), {"backend": "torch"}
    last = x.contiguous(memory_format=torch.channels_last)
    odd = torch.zeros((2, 3, 299, 299), dtype=torch.uint8)
    bands = torch.zeros((2, 16, 16, 200), dtype=torch.uint16).permute(0, 3, 1, 2)
    masked = np.ma.masked_equal(X.astype("uint16"), 3)

    fixed = FixedNormalizer(dtype="float16", **on_torch)

    def transform(images, **params):
        norm = ZNormalizer(**params).fit(images if images is masked else images.numpy())
        return lambda: norm.set_params(**on_torch).transform(images)

    def fit(images):
        if isinstance(images, torch.Tensor) and len(images) > 1:  # enough for a program to loop
            images = images.new_empty_strided((1024, *images.shape[1:]), images.stride())
        return lambda: ZNormalizer(**on_torch).fit(images)

    def mirror(images, norm):
        jitter = JitterNormalizer(norm.fit(X).set_params(**on_torch), mirror="random")
        return lambda: jitter.augment(images)

    def bgr(images):
        norm = VGG16MeanSubtractor(input_order="RGB", **on_torch)
        return lambda: norm.transform(images)

    return {
        "NCHW": transform(x),
        "NCHW to bfloat16": transform(x, dtype="bfloat16"),
        "NCHW floats": transform(x.float(), clip_percentiles=(1, 99)),
        "channels_last": transform(last),
        "BGR": bgr(x),
        "BGR, channels_last": bgr(last),
        "mirror": mirror(x, ZNormalizer()),
        "mirror, channels_last": mirror(last, MeanImageSubtractor()),
        "299": transform(odd),
        "299, channels_last": transform(odd.contiguous(memory_format=torch.channels_last)),
        "NHWC to NCHW": transform(last, output_layout="NCHW"),
        "bands": transform(bands),
        "huge": lambda: fixed.transform(torch.empty((1, 1, 2**15, 2**15 + 1), dtype=torch.uint8)),
        "masked": transform(masked, nodata=0, fill_value=1, dtype="uint8", on_mismatch="ignore"),
        "one pixel": transform(x[:1, :1, :1, :1]),
        "buffers": bind_terms(
            [*torch.ones(4, 3).double(), x[0].double()], 255.0, 1 / 255, torch.float32
        ),
        "fit bytes": fit(x),
        "fit bytes, channels_last": fit(last),
        "fit bytes, 299": fit(odd),
        "fit one byte": fit(x[:1, :1, :1, :1]),
        "fit floats": fit(x.float()),
        "fit one float": fit(x[:1, :1, :1, :1].float()),
        "fit bands": fit(bands),
        "fit masked": fit(masked),
    }


def describe(binary):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([\w.]+)([^;]*);", text)
    code = [(int(at, 16), name, operands) for at, name, operands in lines if name != "NOP"]
    loops = [
        range(int(operands.split()[-1], 16), at)
        for at, name, operands in code
        if name.startswith("BRA")
    ]
    names = [name for _, name, _ in code]
    looped = [name for at, name, _ in code if any(at in loop for loop in loops)]
    return {
        "instructions": len(names),
        "registers": int(re.search(r"REG:(\d+)", text)[1]),
        "spills": sum(name.startswith(("STL", "LDL")) for name in names),
        "barriers": sum(name.startswith("BAR") for name in names),
        "loads": Counter(name for name in names if name.startswith("LDG")),
        "stores": Counter(name for name in names if name.startswith("STG")),
        "in loops": len(looped),
        "float64 in loops": sum(bool(re.match(r"D(ADD|MUL|FMA|SETP)|.*F64", n)) for n in looped),
    }


def main(pattern=""):
    def compile_for_each_target(kernel, *arguments, grid, warmup, **options):
        launched.add(form)
        for capability in (80, 90):
            target = GPUTarget("cuda", capability, 32)
            driver.set_active(
                SimpleNamespace(
                    get_current_device=lambda: target.arch,  # noqa: B023
                    get_current_stream=lambda _: 0,
                    get_current_target=lambda: target,  # noqa: B023
                )
            )
            binary = run(kernel, *arguments, grid=grid, warmup=True, **options)
            if binary.hash not in seen:
                seen.add(binary.hash)
                facts = {"form": form, "kernel": binary.name, "sm": capability}
                print(json.dumps(facts | describe(binary)), flush=True)

    seen = set()
    launched = set()
    run, triton.JITFunction.run = triton.JITFunction.run, compile_for_each_target
    fused.DEVICE_TYPES = ("cpu",)
    for form, launch in forms().items():
        if re.search(pattern, form):
            with suppress(ValueError):  # no kernel has filled the table
                launch()
            assert form in launched, f"{form!r} was refused before it reached a kernel"


if __name__ == "__main__":
    main(*sys.argv[1:])
