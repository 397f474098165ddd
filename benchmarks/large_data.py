"""``make bench-data``: files, archives, stores and Dask. It needs Linux and 3 GB of disk."""

import argparse
import math
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import dask
import dask.array
import h5py
import imagecodecs
import numpy as np
import tifffile
import torch
import zarr
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks import volumes
from benchmarks.timing import (
    N_THREADS,
    at_least,
    at_most,
    describe_machine,
    on_threads,
    print_table,
    race,
)
from imgnorm import ImageFiles, ZNormalizer

rng = np.random.default_rng(0)

# These contests take seconds a turn, so a few rounds say enough.
N_ROUNDS = 3
# The second size of each source is this many times the first, to show that memory stays flat.
GROWTH = 5

# The peak is read from /proc, because getrusage would include the parent's.
FIT = """
import sys, time
import h5py, imagecodecs, numpy, tifffile, zarr
from imgnorm import ZNormalizer

def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) / 1e3

path, imports = sys.argv[1], peak()
ZNormalizer().fit(numpy.zeros((2, 3, 8, 8), "uint8"))
start = time.perf_counter()
norm = ZNormalizer({options}).fit({source})
print(time.perf_counter() - start, peak() - imports, peak(), norm.n_samples_seen_)
"""


def fit_in_a_new_process(name: str, source: str, path: Path, options: str = "") -> list[object]:
    """Twice: the first time may wait for the storage."""
    command = [sys.executable, "-c", FIT.format(source=source, options=options), str(path)]
    first, again = (list(map(float, subprocess.check_output(command).split())) for _ in range(2))
    seconds, n_images = again[0], again[3]
    above, peak = np.maximum(first, again)[1:3]
    rate = f"{n_images / seconds:,.0f}" if n_images > 1 else ""
    return [name, f"{first[0]:.2f}", f"{seconds:.2f}", rate, f"{above:.0f}", f"{peak:.0f}"]


def write_jpegs(folder: Path) -> list[Path]:
    (folder / "class").mkdir(parents=True)
    photographs, paths = load_sample_images().images, []
    for n in range(2000):
        y, x = rng.integers(0, 52), rng.integers(0, 140)
        paths.append(folder / "class" / f"{n}.jpg")
        Image.fromarray(photographs[n % 2][y : y + 375, x : x + 500]).save(paths[-1], quality=90)
    return paths


def jpeg_speeds(folder: Path, paths: list[Path]) -> None:
    import cv2

    def decoding(decode: Any) -> Any:
        return lambda: on_threads(lambda s: sum(decode(path).size for path in paths[s]), len(paths))

    def recipe() -> torch.Tensor:
        dataset = datasets.ImageFolder(str(folder), transforms.ToTensor())
        sums = torch.zeros(2, 3)
        for x, _ in DataLoader(dataset, batch_size=32, num_workers=N_THREADS):
            sums += torch.stack([x.mean((2, 3)).sum(0), (x * x).mean((2, 3)).sum(0)])
        return sums[0] / len(paths)

    np.testing.assert_allclose(recipe() * 255, ZNormalizer().fit(folder).mean_, rtol=1e-4)
    timings = race(
        {
            "imgnorm's `fit`": lambda: ZNormalizer().fit(folder),
            "Decoding alone: imagecodecs": decoding(
                lambda p: imagecodecs.jpeg8_decode(p.read_bytes())
            ),
            "Decoding alone: OpenCV": decoding(lambda path: cv2.imread(str(path))),
            "Decoding alone: Pillow": decoding(lambda path: np.asarray(Image.open(path))),
            "`ImageFolder`, `ToTensor` and `DataLoader`": recipe,
        },
        N_ROUNDS,
    )
    ours = timings["imgnorm's `fit`"].median
    rows = [
        [
            name,
            f"{2000 / t.median:,.0f} ±{t.spread / 2:.0%}",
            at_least(t.median / ours, 4 if "Loader" in name else 0.85),
        ]
        for name, t in timings.items()
    ]
    print_table(
        "2,000 JPEGs of 500×375", ["", "Images a second", "imgnorm's speed against it"], rows
    )


def write_archive(path: Path, files: list[Path]) -> Path:
    """A tar is written as GNU tar does, unless its name asks for extended headers."""
    if path.suffix == ".zip":
        method = zipfile.ZIP_DEFLATED if "deflated" in path.name else zipfile.ZIP_STORED
        with zipfile.ZipFile(path, "w", method) as archive:
            for file in files:
                archive.write(file, file.name)
        return path
    form = tarfile.PAX_FORMAT if "pax" in path.name else tarfile.GNU_FORMAT
    options = {"mode": "w:gz", "compresslevel": 1} if path.suffix == ".gz" else {"mode": "w"}
    with tarfile.open(path, format=form, dereference=True, **options) as tar:
        for file in files:
            tar.add(file, file.name)
    return path


def archive_speeds(root: Path, paths: list[Path]) -> None:
    names = ("stored.zip", "deflated.zip", "gnu.tar", "pax.tar", "all.tar.gz")
    sources = {"A folder": root / "jpegs"} | {n: write_archive(root / n, paths) for n in names}
    sources["quarter.tar.gz"] = write_archive(root / "quarter.tar.gz", paths[:500])

    contenders = {name: partial(ZNormalizer().fit, source) for name, source in sources.items()}
    seconds = {k: t.median for k, t in race(contenders, N_ROUNDS).items()}
    rows = [
        [name, at_least(seconds["A folder"] / seconds[name], None if "gz" in name else 0.85)]
        for name in names
    ]
    print_table("The same JPEGs in an archive", ["", "Speed against the folder"], rows)
    growth = at_most(seconds["all.tar.gz"] / seconds["quarter.tar.gz"], 4.4)
    rows = [["A compressed tar, against a quarter of it", growth]]
    print_table("Time taken", ["", "Ratio"], rows)
    for name in sources.keys() - {"A folder"}:
        sources[name].unlink()


def sample_speed(folder: Path) -> None:
    """Listing the folder counts on both sides."""
    contenders = {
        "sample": lambda: ZNormalizer().fit(ImageFiles(folder).sample(500, 0)),
        "all": lambda: ZNormalizer().fit(folder),
    }
    sample, whole = race(contenders, N_ROUNDS).values()
    row = [sample, whole, at_most(sample.median / whole.median, 0.1)]
    print_table("A sample of 500 from 10,000", ["Sample, ms", "All, ms", "Ratio"], [row])


def file_rows(root: Path, paths: list[Path]) -> Iterator[list[object]]:
    """Fit a folder and its archives, and again after adding links to its files, which stay."""
    for n_copies in (0, GROWTH - 1):
        for copy in range(n_copies):
            for path in paths:
                os.link(path, path.with_stem(f"{path.stem}-{copy}"))
        files = sorted((root / "jpegs").glob("*/*.jpg"))
        yield fit_in_a_new_process(f"{len(files):,} JPEGs", "path", root / "jpegs")
        for kind in ("zip", "tar"):
            archive = write_archive(root / f"jpegs.{kind}", files)
            yield fit_in_a_new_process(f"{len(files):,} JPEGs in a {kind}", "path", archive)
            archive.unlink()


def memory_rows(root: Path, paths: list[Path], gigabytes: float) -> Iterator[list[object]]:
    yield from file_rows(root, paths)

    path = write_scene(root / "scene.tif", gigabytes)
    yield fit_in_a_new_process(f"A tiled TIFF of {gigabytes:g} GB", "path", path)
    path.unlink()

    yield from volume_rows(root, gigabytes)

    block = rng.integers(0, 256, (64, 3, 224, 224), "uint8")
    for kind in ("Memory map", "HDF5", "zarr"):
        for size in (gigabytes / GROWTH, gigabytes):
            with tempfile.TemporaryDirectory(dir=root) as folder:
                path = Path(folder) / "store"
                source = write_store(kind, path, block, math.ceil(size * 1e9 / block.nbytes))
                yield fit_in_a_new_process(f"{kind}, {size:g} GB", source, path)


def write_scene(path: Path, gigabytes: float) -> Path:
    tile = rng.integers(0, 4096, (512, 512, 3), "uint16")
    n_across = round(math.sqrt(gigabytes * 1e9 / tile.nbytes))
    tifffile.imwrite(
        path,
        (tile for _ in range(n_across**2)),
        shape=(512 * n_across, 512 * n_across, 3),
        dtype="uint16",
        photometric="rgb",
        tile=(512, 512),
        bigtiff=True,
    )
    return path


def volume_rows(root: Path, gigabytes: float) -> Iterator[list[object]]:
    options = "layout='NCDHW', clip_percentiles=(0.5, 99.5)"
    for n_cases in (20, 20 * GROWTH):
        path = volumes.write_cases(root / f"{n_cases} cases", n_cases)
        source = "path + '/imagesTr', mask=path + '/labelsTr'"
        yield fit_in_a_new_process(f"{n_cases} CTs with masks", source, path, options)
    path = volumes.write_stack(root / "stack.ome.tif", gigabytes)
    name = f"A stack of pages of {gigabytes:g} GB"
    yield fit_in_a_new_process(name, "path", path, "layout='NCDHW'")
    path.unlink()


def write_store(kind: str, path: Path, block: np.ndarray, n_blocks: int) -> str:
    """Uncompressed, in chunks of one block. Returns the expression that opens it."""
    layout: dict[str, Any] = {"shape": (n_blocks * len(block), *block.shape[1:]), "dtype": "uint8"}
    if kind == "Memory map":
        store = np.lib.format.open_memmap(path, "w+", **layout)
        source = "numpy.load(path, mmap_mode='r')"
    elif kind == "HDF5":
        store = h5py.File(path, "w").create_dataset("X", chunks=block.shape, **layout)
        source = "h5py.File(path)['X']"
    else:
        store = zarr.create_array(path, chunks=block.shape, compressors=None, **layout)
        source = "zarr.open_array(path, mode='r')"
    for start in range(0, store.shape[0], len(block)):
        store[start : start + len(block)] = block
    if kind == "HDF5":
        store.file.close()
    return source


def dask_row(dtype: str) -> list[object]:
    X = rng.integers(0, 256, (2048, 3, 224, 224), "uint8").astype(dtype)
    x = dask.array.from_array(X, chunks=(128, -1, -1, -1), name=False).persist()

    def with_dask() -> Any:
        return dask.compute(x.mean((0, 2, 3)), x.std((0, 2, 3)))

    np.testing.assert_allclose(with_dask()[1], ZNormalizer().fit(x).std_, rtol=1e-3)
    ours, theirs = race({1: lambda: ZNormalizer().fit(x), 2: with_dask}).values()
    return [dtype, ours, theirs, at_least(theirs.median / ours.median, 3)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to put the temporary files")
    parser.add_argument("--gigabytes", type=float, default=2, help="the size of the largest files")
    arguments = parser.parse_args()
    print(describe_machine("imagecodecs", "pillow", "tifffile", "nibabel", "h5py", "zarr", "dask"))
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        root = Path(folder)
        paths = write_jpegs(root / "jpegs")
        jpeg_speeds(root / "jpegs", paths)
        archive_speeds(root, paths)
        volumes.nifti_speed(volumes.write_cases(root / "cases", 20))
        header = ["Source", "Seconds", "Seconds again", "Images a second, again"]
        header += ["Peak MB above the imports", "Peak MB"]
        print_table("`fit` in a new process", header, memory_rows(root, paths, arguments.gigabytes))
        sample_speed(root / "jpegs")
    header = ["2,048 images", "`fit`, ms", "`x.mean` and `x.std`, ms", "Speed"]
    print_table("A Dask array in memory", header, map(dask_row, ("uint8", "float32")))


if __name__ == "__main__":
    main()
