"""The finished float32 constants of a plain module, worked out from its formulas."""

from collections.abc import Sequence

import numpy as np

from imgnorm._core.affine import Affine
from imgnorm._core.chain import Chain
from imgnorm._core.distributions import FLOAT64_TOLERANCE
from imgnorm._core.formula import Formula
from imgnorm._core.layout import canonical_axes, rearrange

# Under max_value="auto" there are constants for each of these types, in this order.
_AUTO_TYPES = ("float32", "uint8", "uint16")

# Rounding a centre to float32 costs under 1e-6 while it is within this many standard deviations
# of zero. Beyond that a bias makes up for it, at the price of one more pass over the pixels.
_MAX_CENTRE_WITHOUT_BIAS = 16
# The rows of the table that ``Affine.rounded`` gives.
_CENTRE = 0
_GAIN = 1
_BIAS = 2
# No bias can make up for the rounding of a stretched pixel. It costs about 1e-4 at this distance.
_MAX_STRETCHED_CENTRE = 1000


def find_obstacle(formula: Formula) -> str | None:
    """Return what a plain module would have to do for this formula but cannot, or None."""
    options = formula.options
    if formula.measures_each_image:
        return "use each image's own statistics"
    if formula.crop:
        return "crop its mean image"
    if "N" in options.layout[1:] or "N" in (options.output_layout or "")[1:]:
        return "take a layout in which N is not first"
    if not _fits_float32(formula):
        return "hold these statistics in float32"
    return None


def _fits_float32(formula: Formula) -> bool:
    """Tell whether a formula's constants are within float32's range, and its precision."""
    for source in _source_types(formula):
        affine = _affine_part(map_of(formula, source))
        if affine.arithmetic_type("float32", "float32") != "float32":
            return False
    others = [formula.matrix, formula.quantiles and formula.quantiles.levels]
    if any(array is not None and abs(array).max() > np.finfo(np.float32).max for array in others):
        return False
    if formula.stretch is None:
        return True
    return _distance_from_zero(formula) <= _MAX_STRETCHED_CENTRE


def _distance_from_zero(formula: Formula) -> float:
    """Return how far the farthest centre is from zero, in standard deviations of the result."""
    if formula.matrix is not None:
        return float((abs(formula.matrix) @ abs(formula.mean)).max())
    return float(abs(formula.mean / formula.std).max())


def _source_types(formula: Formula) -> tuple[str, ...]:
    """Return a type of input for each set of constants that a formula needs."""
    return _AUTO_TYPES if formula.units.max_value == "auto" else ("float32",)


def map_of(formula: Formula, source: str = "float32") -> Affine | Chain:
    """Return a formula's map for input of one type."""
    n_channels = formula.n_channels or len(formula.units.model_order or "")
    return formula.forward_map(source, formula.options.dtype or "float32", n_channels)


def _affine_part(mapping: Affine | Chain) -> Affine:
    """Return the affine map that follows any curve or matrix."""
    return mapping.last if isinstance(mapping, Chain) else mapping


def constants_of(formulas: Sequence[Formula], axes: str, is_grouped: bool) -> dict[str, np.ndarray]:
    """Return a plain module's buffers, for images with these axes. Each group has a formula.

    Under ``max_value="auto"`` the first axis of an affine term, and of ``divisor``, is for the
    input's type. In a grouped module the next is for the group, and is the first of the others.
    """
    first = formulas[0]
    sources = _source_types(first)
    of_types = 0 if len(sources) == 1 else slice(None)
    of_groups = slice(None) if is_grouped else 0

    terms = np.array(
        [[_affine_terms(formula, source, axes) for formula in formulas] for source in sources]
    )
    centre, gain, bias, low, high = np.moveaxis(terms, 2, 0)[:, of_types, of_groups]
    constants = {"centre": centre, "gain": gain}
    if first.matrix is not None or np.nanmax(abs(centre * gain)) > _MAX_CENTRE_WITHOUT_BIAS:
        constants["bias"] = bias
    if first.clip is not None:
        constants["low"] = low
        constants["high"] = high

    if first.stretch is not None:
        # It has an axis of its own, since torch would round a scalar to a float16 input's type.
        divisors = [[first.units.divisor(source)] for source in sources]
        constants["divisor"] = np.array(divisors)[of_types]
    if first.matrix is not None:
        constants["matrix"] = np.array([formula.matrix for formula in formulas])[of_groups]
    tables = [formula.quantiles for formula in formulas if formula.quantiles is not None]
    if tables:
        levels = _stacked([table.levels for table in tables])
        constants["levels"] = _rounded_without_new_ties(levels)[of_groups]
        constants["shares"] = _stacked([table.shares for table in tables])[of_groups]
    return {name: np.array(array, np.float32, order="C") for name, array in constants.items()}


def _affine_terms(formula: Formula, source: str, axes: str) -> np.ndarray:
    """Return centre, gain, bias, low and high, to broadcast against one image with these axes."""
    affine = _affine_part(map_of(formula, source))
    table, image = affine.rounded(np.dtype("float32"))
    canonical = canonical_axes(formula.options.layout)
    pixel_axes = (1,) * (len(canonical) - 2)
    table = table.reshape(len(table), -1, *pixel_axes)

    # A mean image, or the mean before a matrix, takes the place of the centre, which is then 0.
    # What rounding takes from it goes into the bias.
    if image is not None:
        rounded, remainder = image
        table = table + np.zeros_like(rounded)  # This broadcasts each term to the image's shape.
        table[_CENTRE] = rounded
        table[_BIAS] = -remainder * table[_GAIN]
    if formula.matrix is not None:
        rounded = formula.mean.astype(np.float32)
        remainder = formula.matrix @ (formula.mean - rounded)
        table[_CENTRE] = rounded.reshape(-1, *pixel_axes)
        table[_BIAS] = -remainder.reshape(-1, *pixel_axes) * table[_GAIN]
    return rearrange(table, canonical, "N" + axes)


def _rounded_without_new_ties(levels: np.ndarray) -> np.ndarray:
    """Round quantiles to float32, but keep each on its own side of the pixel values beside it.

    Interpolation can leave a quantile a hair from a pixel's value, as in 57.00000000000001.
    Rounding would make the two equal, and so give that pixel another share than ``transform`` does.
    """
    rounded = levels.astype(np.float32)
    error = levels - rounded
    is_beside_value = (error != 0) & (abs(error) <= FLOAT64_TOLERANCE * abs(levels))
    neighbours = np.nextafter(rounded, np.copysign(np.inf, error).astype(np.float32))
    return np.maximum.accumulate(np.where(is_beside_value, neighbours, rounded), axis=-1)


def _stacked(tables: list[np.ndarray]) -> np.ndarray:
    """Stack the groups' tables of quantiles. A short one repeats its last point."""
    length = max(table.shape[1] for table in tables)
    return np.stack([np.pad(t, [(0, 0), (0, length - t.shape[1])], mode="edge") for t in tables])
