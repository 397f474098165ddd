"""Checking that a mask or a band lies where its image does, if both files say where they lie.

Arrays of one shape need not cover the same place. A NIfTI file may store its axes in any order and
direction, which can be undone. It may also be shifted or scaled, as a GeoTIFF may, which cannot.
"""

import itertools

import numpy as np

from imgnorm._io.raster import Declared

# Within half a voxel, resampling to the nearest neighbour would change nothing.
_MAX_VOXELS_OFF = 0.5
# A GeoTIFF's position may refer to a pixel's corner or its centre, and tools confuse the two.
_MAX_PIXELS_OFF = 1

# What nibabel's users and SimpleITK write when they have no geometry to give.
_DEFAULT_AFFINES = (np.eye(4), np.diag([-1, -1, 1, 1]))

_PIXEL_SCALE_TAG = 33550
_TIE_POINT_TAG = 33922
_COORDINATE_SYSTEM_TAG = 34735


def on_grid_of(pixels: np.ndarray, declared: Declared, image: Declared) -> np.ndarray | None:
    """Return a mask or a band with its axes running as its image's do, or None if it is elsewhere.

    ``declared`` is what the file of ``pixels`` says, and ``image`` is what the image's file says.
    """
    if _are_scenes_apart(declared, image):
        return None
    affine = _affine_of(declared)
    image_affine = _affine_of(image)
    if affine is None or image_affine is None:
        return pixels

    from nibabel import orientations

    to_image = np.linalg.solve(image_affine, affine)  # From its own voxels to the image's.
    turn = orientations.io_orientation(to_image)
    is_slice = pixels.ndim == 3
    volume = pixels[:, None] if is_slice else pixels
    voxels = volume.T  # nibabel has the axes in reverse, as (X, Y, Z, C).
    turned = orientations.apply_orientation(voxels, turn)
    turned_to_image = to_image @ orientations.inv_ornt_aff(turn, voxels.shape)

    if _largest_shift(turned_to_image, turned.shape[:3]) < _MAX_VOXELS_OFF:
        return turned.T[:, 0] if is_slice else turned.T
    if _is_default(affine) or _is_default(image_affine):
        return pixels
    return None


def _affine_of(declared: Declared) -> np.ndarray | None:
    """Return a NIfTI file's map from voxels to positions, if it has one that can be inverted."""
    header = declared.nifti_header
    if header is None or not (header["sform_code"] or header["qform_code"]):
        return None
    affine = header.get_best_affine()
    if not np.isfinite(affine).all() or np.linalg.det(affine) == 0:
        return None
    return affine


def _is_default(affine: np.ndarray) -> bool:
    """Tell whether an affine is only a placeholder, which says nothing of where the voxels lie."""
    return any(np.allclose(affine, default) for default in _DEFAULT_AFFINES)


def _largest_shift(affine: np.ndarray, shape: tuple[int, ...]) -> float:
    """Return how far an affine moves the voxels of a volume at most, which is at a corner."""
    corners = np.array(list(itertools.product(*[(0, length - 1) for length in shape])))
    moved = corners @ affine[:3, :3].T + affine[:3, 3]
    return np.abs(moved - corners).max()


def _are_scenes_apart(declared: Declared, image: Declared) -> bool:
    """Tell whether two GeoTIFFs in one coordinate system start at different places."""
    if not (declared.geotags and image.geotags):
        return False
    tags = _values_by_tag(declared)
    image_tags = _values_by_tag(image)
    system = tags.get(_COORDINATE_SYSTEM_TAG)
    if system is None or not np.array_equal(system, image_tags.get(_COORDINATE_SYSTEM_TAG, ())):
        return False
    origin = _origin(tags)
    image_origin = _origin(image_tags)
    if origin is None or image_origin is None:
        return False
    pixel_size = np.abs(image_tags[_PIXEL_SCALE_TAG][:2])
    return bool((np.abs(origin - image_origin) >= _MAX_PIXELS_OFF * pixel_size).any())


def _values_by_tag(declared: Declared) -> dict[int, np.ndarray]:
    """Return the values of a GeoTIFF's tags, by each tag's number."""
    return {code: np.ravel(value) for code, _, _, value, *_ in declared.geotags}


def _origin(tags: dict[int, np.ndarray]) -> np.ndarray | None:
    """Return where a GeoTIFF's first pixel lies, if one tie point and a scale give its position."""
    tie_point = tags.get(_TIE_POINT_TAG, np.empty(0))
    scale = tags.get(_PIXEL_SCALE_TAG, np.empty(0))
    if len(tie_point) != 6 or len(scale) != 3:
        return None
    column, row, _, x, y, _ = tie_point
    return np.array([x - column * scale[0], y + row * scale[1]])
