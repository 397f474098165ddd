import itertools

import numpy as np
import pytest

from imgnorm._sources import tiles
from tests.sources.cases import LEARNERS, unlike_images


@pytest.fixture
def X(rng):
    return unlike_images(rng)


@pytest.fixture(params=LEARNERS)
def name(request):
    """Runs a test for each normaliser that learns."""
    return request.param


@pytest.fixture
def small_tiles(monkeypatch):
    """Less than one image of X."""
    monkeypatch.setattr(tiles, "TILE_BYTES", 256)


@pytest.fixture
def put(tmp_path):
    """Writes an array to a new store of the given kind."""
    import h5py  # here, so that the folder's CUDA tests run without them
    import zarr

    numbers = itertools.count()
    with h5py.File(tmp_path / "stores.h5", "w") as file:

        def put(kind, array, chunks=None):
            label = str(next(numbers))
            chunks = chunks or tuple((length + 1) // 2 for length in array.shape)
            if kind == "h5py":
                return file.create_dataset(label, data=array, chunks=chunks)
            if kind == "zarr":
                return zarr.array(array, chunks=chunks)
            order = "F" if kind == "F-ordered map" else "C"
            mapped = np.memmap(tmp_path / label, array.dtype, "w+", shape=array.shape, order=order)
            mapped[...] = array
            return mapped

        yield put
