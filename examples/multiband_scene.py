"""Normalise a six-band GeoTIFF whose missing pixels are marked as nodata. It makes the scene up."""

import tempfile
from pathlib import Path

import numpy as np
import tifffile

import imgnorm

BANDS = {"blue": 600, "green": 900, "red": 800, "nir": 3200, "swir1": 2100, "swir2": 1300}
NODATA = -9999


def make_scene(size: int = 512) -> np.ndarray:
    """Reflectance times 10,000, with a corner outside the swath and dead lines in one band."""
    levels = np.array(list(BANDS.values()))[:, None, None]
    texture = np.random.default_rng(0).gamma(16, 1 / 16, (len(BANDS), size, size))
    scene = (levels * texture).astype(np.int16)
    rows, columns = np.indices((size, size))
    scene[:, rows + columns < size // 2] = NODATA
    scene[-1, ::16] = NODATA
    return scene


def write_geotiff(path: Path, scene: np.ndarray) -> None:
    tags = [
        (33550, "d", 3, (30, 30, 0)),  # 30 m pixels
        (33922, "d", 6, (0, 0, 0, 500_000, 5_700_000, 0)),  # the top left corner
        (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32630)),  # UTM zone 30N
        (42113, "s", 0, str(NODATA)),
    ]
    tifffile.imwrite(
        path,
        scene,
        photometric="minisblack",
        planarconfig="separate",
        tile=(256, 256),
        compression="zlib",
        extratags=tags,
    )


def main() -> None:
    scene = make_scene()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "scene.tif")
        write_geotiff(path, scene)
        # The file declares its nodata. The parameter is for plain arrays, and for the inverse.
        norm = imgnorm.ZNormalizer(nodata=NODATA).fit(path)
        masked = imgnorm.read_image(path)

    print("band   valid pixels     mean     std  mean if nodata counted")
    for c, band in enumerate(BANDS):
        statistics = f"{norm.n_pixels_seen_[c]:12} {norm.mean_[c]:8.1f} {norm.std_[c]:7.1f}"
        print(f"{band:6} {statistics} {scene[c].mean():23.1f}")

    Y = norm.transform(masked)
    print(f"{np.isnan(Y).sum()} values are NaN, for {np.ma.count_masked(masked)} that are nodata")
    n_changed = np.count_nonzero(norm.inverse_transform(Y, dtype="int16") != scene)
    print(f"{n_changed} values differ after the round trip")

    for_a_model = norm.set_params(fill_value=0).transform(masked)
    print(f"With fill_value=0, {np.isnan(for_a_model).sum()} values are NaN")

    stretch = imgnorm.MinMaxNormalizer(
        percentiles=(2, 98),
        clip=True,
        layout="CHW",
        output_layout="HWC",
        dtype="uint8",
        fill_value=0,
    )
    preview = stretch.fit_transform(masked[[2, 1, 0]])
    print(f"An RGB preview: {preview.dtype} {preview.shape}, {preview.min()} to {preview.max()}")


if __name__ == "__main__":
    main()
