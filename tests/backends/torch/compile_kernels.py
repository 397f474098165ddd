"""Compile the Triton kernels for real GPUs, with the arguments that imgnorm really passes.

Triton is given a stand-in for the CUDA driver, and compiles each launch without running it.
"""

from types import SimpleNamespace

import numpy as np
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from imgnorm import FixedNormalizer, JitterNormalizer, MeanImageSubtractor, ZNormalizer
from imgnorm._backends.torch import fused, triton_kernels


def compile_for_each_target(name, n_programs, n_pixels, *arguments, **constants):
    for capability in (80, 90):
        target = GPUTarget("cuda", capability, 32)
        driver.set_active(
            SimpleNamespace(
                get_current_device=lambda: target.arch,  # noqa: B023
                get_current_stream=lambda _: 0,
                get_current_target=lambda: target,  # noqa: B023
            )
        )
        huge = arguments[0].dtype == torch.bfloat16  # so that this form is compiled too
        kernel = getattr(triton_kernels, name).warmup(*arguments, grid=(1,), HUGE=huge, **constants)
        assert kernel.asm["cubin"]
        print(name, f"sm_{capability}", "vectorised" * ("ld.global.v4" in kernel.asm["ptx"]))
    return False  # plain operations compute the result


def main():
    fused.DEVICE_TYPES, fused._launch = ("cpu",), compile_for_each_target
    X = np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32), "uint8")
    x, torch_backend = torch.from_numpy(X), {"backend": "torch"}
    last = x.contiguous(memory_format=torch.channels_last)

    ZNormalizer(**torch_backend).fit_transform(x.float())
    ZNormalizer(dtype="bfloat16", **torch_backend).fit_transform(last)
    ZNormalizer(output_layout="NHWC", **torch_backend).fit_transform(x.bfloat16()[..., 1:-1])
    masked = np.ma.masked_equal(X.astype("uint16"), 3)
    ZNormalizer(nodata=0, fill_value=1, dtype="uint8", **torch_backend).fit_transform(masked)
    FixedNormalizer(input_order="BGR", clip_range=(1, 9), **torch_backend).transform(last.half())
    jitter = JitterNormalizer(MeanImageSubtractor(**torch_backend), mirror=True).fit(x)
    jitter.inverse_transform(jitter.augment(x), dtype="uint16")
    FixedNormalizer(**torch_backend).transform(x[:1, :1, :1, :1])
    ZNormalizer(**torch_backend).fit(x[:1, :1, :1, :1])
