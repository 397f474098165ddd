"""Writing and reading (C, H, W) images without imgnorm."""

import os
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

CONTROLS = "\n\x1b[2J" if os.name == "posix" else "\x85"  # such as a name can hold


def write_png(path, image):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image[0] if len(image) == 1 else np.moveaxis(image, 0, -1)).save(path)


def write_tiff(path, image, nodata=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(
        path,
        image[0] if len(image) == 1 else image,
        photometric="minisblack",
        planarconfig=None if len(image) == 1 else "separate",
        extratags=[] if nodata is None else [(42113, "s", 0, str(nodata))],
        **options,
    )


def read_tiff(path):
    with tifffile.TiffFile(path) as tiff:
        image, axes = tiff.pages.first.asarray(), tiff.pages.first.axes
    return image[None] if axes == "YX" else np.moveaxis(image, axes.index("S"), 0)


def pixels_of(images):
    return np.hstack([image.reshape(len(image), -1) for image in images]).astype(np.float64)


def files_in(folder):
    return sorted(p.relative_to(folder).as_posix() for p in Path(folder).rglob("*") if p.is_file())


def z(image, mean, std=1.0):
    return (image - np.reshape(mean, (-1, 1, 1))) / np.reshape(std, (-1, 1, 1))
