"""Scenes as GDAL writes and reads them."""

import rasterio

POSITION = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 399960, 0, -10, 5300040)}


def write_scene(path, bands, valid=None, tags=None, scale=None, offset=0, **options):
    count, height, width = bands.shape
    options = {"driver": "GTiff", "dtype": bands.dtype, **POSITION, **options}
    with rasterio.open(path, "w", width=width, height=height, count=count, **options) as file:
        file.write(bands)
        file.update_tags(**tags or {})
        if valid is not None:
            file.write_mask(valid)
        if scale is not None:
            file.scales, file.offsets = [scale] * count, [offset] * count
    return path


def by_gdal(path):
    with rasterio.open(path) as file:
        return file.read(masked=True)
