"""The saved form of ``Statistics``, and the checks of plain values that all saved state shares.

The form is dicts and arrays, whose keys are spelled out here so that renaming a field in the code
cannot change it. Reading refuses what no fit could have produced. ``migrations`` has old versions.
"""

import base64
import math
import zlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from imgnorm._core.covariance import Covariance
from imgnorm._core.distributions import NYUL_PERCENTILES
from imgnorm._core.histogram import FRACTION_BITS, MAGNITUDE, MAX_KEYS, Counts, Histogram
from imgnorm._core.moments import Moments, PixelSums
from imgnorm._core.statistics import NOTHING, Statistics

Plain = dict[str, Any]  # as JSON and pickles hold it

# Of pickles, JSON and state_dicts alike. Raise it, and add a migration, when their content changes.
FORMAT_VERSION = 4

# The saved keys of each kind of value, in the order of its fields.
_MOMENTS = ("weight", "mean", "residual", "squares", "minimum", "maximum")
_PIXEL_SUMS = ("weight", "total")
_COVARIANCE = ("n_pixels", "weight", "mean", "products")
_KEYS_OF_PARTS = {
    "pixels": _MOMENTS,
    "image_means": _MOMENTS,
    "image_spreads": _MOMENTS,
    "pixel_sums": _PIXEL_SUMS,
    "covariance": _COVARIANCE,
    "landmarks": _MOMENTS,
    "unstretched": _MOMENTS,
}

_INPUT_TYPES = ("uint8", "uint16", "int32", "int64")  # those that max_value="auto" takes
# In JSON, a histogram of bytes stays readable. A longer one is packed, which makes it far smaller.
_LONGEST_PLAIN_TABLE = 256
_PACKED_TYPES = ("<u1", "<u2", "<u4", "<f8")
# bfloat16, the coarsest type that a checkpoint is cast to, rounds by less than this share.
_CAST_ROUNDING = 0.01


# Plain values


def check_format_version(version: object, what: str) -> None:
    """Check that this release can read a version. ``what`` starts the error's sentence."""
    if type(version) is not int or version < 1:
        raise ValueError(f"{what} has the format version {version!r}; expected a positive integer.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{what} was saved in format version {version}, but this imgnorm reads versions up "
            f"to {FORMAT_VERSION}. Upgrade scikit-imgnorm."
        )


def check_keys(
    name: str,
    mapping: object,
    required: Collection[str] = (),
    optional: Collection[str] = (),
    *,
    open_ended: bool = False,
) -> None:
    """Check that a value is a dict with the required keys, and no others unless ``open_ended``."""
    if not isinstance(mapping, dict):
        raise ValueError(f"{name} must be keys and values, in braces; got {mapping!r:.80}.")
    known = list(dict.fromkeys([*required, *optional]))
    unknown = [key for key in mapping if key not in known]
    if unknown and not open_ended:
        cure = f"Its keys are {', '.join(known)}" if known else "It must be empty"
        raise ValueError(f"{name} cannot have {unknown}. {cure}.")
    missing = [key for key in required if key not in mapping]
    if missing:
        raise ValueError(f"{name} lacks {missing}. Restore what is missing, or fit again.")


def read_count(name: str, value: object, least: int = 0) -> int:
    """Check a saved integer."""
    if type(value) is not int or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r:.80}.")
    return value


def read_numbers(name: str, value: object) -> np.ndarray:
    """Return saved numbers as float64. NumPy alone would take true, null and "1" for numbers."""
    if not isinstance(value, np.ndarray):
        value = np.array(value, dtype=object)
        if not set(map(type, value.ravel())) <= {int, float}:
            raise ValueError(
                f"{name} must hold numbers, in rows of one length; got {value.tolist()!r:.80}."
            )
    return value.astype(np.float64)


def read_input_type(value: object) -> str | None:
    """Check the saved type that the inverse gives by default."""
    if value is None or (isinstance(value, str) and value in _INPUT_TYPES):
        return value
    raise ValueError(
        f"input_type must be null or one of {', '.join(_INPUT_TYPES)}; got {value!r:.80}."
    )


def read_scale(value: float, model_max_value: float) -> float | None:
    """Return the top of a range from a checkpoint, whose tensors may have been cast or averaged.

    The average of two different tops is none of the usual ones, and gives None.
    """
    for scale in (model_max_value, 65535.0, 255.0, 1.0):
        if math.isclose(scale, value, rel_tol=_CAST_ROUNDING):
            return scale
    return None


def require(condition: object, rule: str) -> None:
    """Raise an error that names the rule, unless saved statistics meet the condition."""
    if not condition:
        raise ValueError(f"the statistics break the rule that {rule}. Restore them, or fit again.")


# Writing statistics


def statistics_to_plain(statistics: Statistics, *, for_json: bool = False) -> Plain:
    """Return the saved form of statistics. Tables of counts are packed: as text, or as bytes."""
    parts: Plain = {}
    for name, keys in _KEYS_OF_PARTS.items():
        part = getattr(statistics, name)
        if part is not None:
            parts[name] = dict(zip(keys, part, strict=True))
    if statistics.histogram is not None:
        tables = [table_to_plain(table, for_json) for table in statistics.histogram.channels]
        parts["histogram"] = {"channels": tables, "divisor": statistics.histogram.divisor}
    return {
        "n_images": statistics.n_images,
        "n_channels": statistics.n_channels,
        "recipe": statistics.recipe,
        "grey": statistics.grey,
        "depths": sorted(statistics.depths),
        "scales": sorted(statistics.scales),
        "input_type": statistics.input_type,
        "statistics": parts,
    }


def table_to_plain(table: Counts, for_json: bool = False) -> Plain:
    """Return the saved form of one channel's histogram."""
    padding = _count_unused_bits(table.keys)
    keys = table.keys >> padding
    bits = {"shift": table.shift, "padding": padding}
    if len(keys) == 0 or (for_json and len(keys) <= _LONGEST_PLAIN_TABLE):
        return {"keys": keys, "weights": table.weights, **bits}
    steps = np.diff(keys, prepend=keys[0])  # These are small, and so pack well.
    return {
        "first_key": int(keys[0]),
        "key_steps": _pack(steps, for_json),
        "weights": _pack(table.weights, for_json),
        **bits,
    }


def _count_unused_bits(keys: np.ndarray) -> int:
    """Count the low bits that no key uses, of which the values of a narrow type leave many."""
    magnitudes = np.where(keys < 0, ~keys, keys)
    used_bits = int(np.bitwise_or.reduce(magnitudes))
    if used_bits == 0:
        return 0
    lowest_used_bit = used_bits & -used_bits
    return lowest_used_bit.bit_length() - 1


def _pack(values: np.ndarray, as_text: bool) -> Plain:
    """Deflate numbers in the narrowest type that is exact. As text, they are in base 64."""
    with np.errstate(invalid="ignore"):
        dtype = next(each for each in _PACKED_TYPES if (values.astype(each) == values).all())
    # Take the first bytes of all the numbers, and then the second, since high bytes are alike.
    planes = values.astype(dtype).view(np.uint8).reshape(len(values), -1).T
    deflated = zlib.compress(planes.tobytes(), level=1)
    if as_text:
        return {"type": dtype, "packed": base64.b64encode(deflated).decode()}
    return {"type": dtype, "packed": deflated}


# Reading statistics


def statistics_from_plain(plain: Plain) -> Statistics:
    """Undo ``statistics_to_plain``, and check each value."""
    n_images = read_count("n_images", plain["n_images"])
    n_channels = read_count("n_channels", plain["n_channels"], least=1)
    grey = plain["grey"]
    require(grey is False or (grey is True and n_channels == 1), "grey is true or false")
    depths = _read_strings("depths", plain["depths"])
    scales = _read_strings("scales", plain["scales"])

    readers: dict[str, Callable[[Any, int], Any]] = {
        "pixels": _read_moments,
        "image_means": _read_moments,
        "image_spreads": _read_spreads,
        "histogram": _read_histogram,
        "pixel_sums": _read_pixel_sums,
        "covariance": _read_covariance,
        "landmarks": _read_landmarks,
        "unstretched": _read_moments,
    }
    saved = plain["statistics"]
    check_keys("statistics", saved, ["pixels"], readers)
    parts = {name: readers[name](fields, n_channels) for name, fields in saved.items()}
    return Statistics(
        **parts,
        n_images=n_images,
        recipe=plain["recipe"],
        grey=grey,
        depths=dict.fromkeys(depths, NOTHING.source),
        scales=dict.fromkeys(scales, NOTHING.source),
        input_type=read_input_type(plain["input_type"]),
    )


def _read_strings(name: str, value: Any) -> list[str]:
    """Check a saved list of strings."""
    is_list = isinstance(value, list | tuple)
    require(
        is_list and all(isinstance(each, str) for each in value), f"{name} is a list of strings"
    )
    return list(value)


def _read_arrays(name: str, fields: Any, keys: Collection[str]) -> list[np.ndarray]:
    """Return the numbers under each key of a dict, which must have just those keys."""
    check_keys(name, fields, keys)
    return [read_numbers(key, fields[key]) for key in keys]


def _read_moments(fields: object, n_channels: int, rows: tuple[int, ...] = ()) -> Moments:
    """Read moments whose fields have the shape ``(*rows, n_channels)``."""
    moments = Moments(*_read_arrays("a set of moments", fields, _MOMENTS))
    require(
        all(field.shape == (*rows, n_channels) for field in moments),
        f"moments have a value for each of the {n_channels} channel(s)",
    )
    # The extremes are left out, since they are infinite in a channel that has had no pixel.
    sums = [moments.weight, moments.mean, moments.residual, moments.squares]
    require(np.isfinite(sums).all(), "moments are finite")
    require((moments.weight >= 0).all(), "a number of pixels is never negative")
    require((moments.squares >= 0).all(), "a variance is never negative")
    are_ordered = (moments.minimum <= moments.maximum) | (moments.weight == 0)
    require(are_ordered.all(), "a minimum is never above its maximum")
    return moments


def _read_spreads(fields: object, n_channels: int) -> Moments:
    """Read the moments of the images' own variances or standard deviations."""
    spreads = _read_moments(fields, n_channels)
    require(not (spreads.average() < 0).any(), "a variance is never negative")
    return spreads


def _read_landmarks(fields: object, n_channels: int) -> Moments:
    """Read the moments of the images' own landmarks, which have a row for each landmark."""
    return _read_moments(fields, n_channels, rows=NYUL_PERCENTILES.shape)


def _read_covariance(fields: Any, n_channels: int) -> Covariance:
    """Read the sums that give the channels' covariance."""
    _, weight, mean, products = _read_arrays("covariance", fields, _COVARIANCE)
    require(
        (weight.shape, mean.shape, products.shape) == ((), (n_channels,), (n_channels, n_channels)),
        f"a covariance has a row for each of the {n_channels} channel(s)",
    )
    require(np.isfinite(mean).all() and np.isfinite(products).all(), "a covariance is finite")
    require(0 <= weight < np.inf, "a number of pixels is never negative")
    require((products == products.T).all(), "a covariance is symmetric")
    return Covariance(read_count("n_pixels", fields["n_pixels"]), float(weight), mean, products)


def _read_pixel_sums(fields: object, n_channels: int) -> PixelSums:
    """Read the sums that give a mean image."""
    sums = PixelSums(*_read_arrays("pixel_sums", fields, _PIXEL_SUMS))
    require(
        sums.weight.shape == sums.total.shape and sums.total.shape[:1] == (n_channels,),
        f"pixel sums have the shape of an image of {n_channels} channel(s)",
    )
    require(np.isfinite(sums).all(), "pixel sums are finite")
    require((sums.weight >= 0).all(), "a number of pixels is never negative")
    return sums


def _read_histogram(fields: Any, n_channels: int) -> Histogram:
    """Read a histogram, which has a table for each channel."""
    check_keys("histogram", fields, ("channels", "divisor"))
    tables = fields["channels"]
    divisor = read_numbers("divisor", fields["divisor"])
    require(
        isinstance(tables, list | tuple) and len(tables) == n_channels,
        "a histogram has a table for each channel",
    )
    require(divisor.ndim == 0 and 0 < divisor < np.inf, "a divisor is positive")
    return Histogram(tuple(map(_read_table, tables)), float(divisor))


def _read_table(fields: Any) -> Counts:
    """Read one channel's histogram. A key names a bin, by the top bits of the values in it.

    ``shift`` is how many low bits were dropped to make the bins wider. ``padding`` is how many more
    were left out of the file because no key used them, and those are put back here.
    """
    check_keys("a histogram's table", fields, ("shift", "padding"), open_ended=True)
    shift = read_count("shift", fields["shift"])
    padding = read_count("padding", fields["padding"])
    require(shift <= FRACTION_BITS, "a shift is less than a key's length")
    keys, weights = read_keys_and_weights(fields, MAGNITUDE >> (shift + padding))
    # The unused bits of a negative key are ones.
    keys = np.where(keys < 0, ~(~keys << padding), keys << padding)
    return Counts(keys, weights, shift)


def read_keys_and_weights(fields: Any, largest_key: int) -> tuple[np.ndarray, np.ndarray]:
    """Read the two columns of a histogram's table, whether they are packed or not."""
    name = "a histogram's table"
    if "key_steps" in fields:
        check_keys(name, fields, ("first_key", "key_steps", "weights", "shift"), ["padding"])
        steps = _unpack(fields["key_steps"], MAX_KEYS)
        keys = read_numbers("first_key", fields["first_key"]) + np.cumsum(steps)
        weights = _unpack(fields["weights"], MAX_KEYS)
    else:
        check_keys(name, fields, ("keys", "weights", "shift"), ["padding"])
        keys = read_numbers("keys", fields["keys"])
        weights = read_numbers("weights", fields["weights"])
    require(keys.ndim == 1 and keys.shape == weights.shape, "each key has one weight")
    are_valid = (keys == np.rint(keys)) & (abs(keys) <= largest_key)
    require(are_valid.all(), "keys are whole and in range")
    require(keys.size <= MAX_KEYS and (keys[:-1] < keys[1:]).all(), "keys are in order")
    require((np.isfinite(weights) & (weights > 0)).all(), "weights are positive")
    return keys.astype(np.int64), weights


def _unpack(fields: Plain, max_length: int) -> np.ndarray:
    """Undo ``_pack``. Text that would inflate beyond ``max_length`` numbers is refused."""
    max_bytes = max_length * np.dtype(np.float64).itemsize
    try:
        if set(fields) != {"type", "packed"} or fields["type"] not in _PACKED_TYPES:
            raise ValueError("it needs a type and its packed text")
        dtype = np.dtype(fields["type"])
        deflated = fields["packed"]
        if not isinstance(deflated, bytes):
            deflated = base64.b64decode(deflated)
        inflater = zlib.decompressobj()
        data = inflater.decompress(deflated, max_bytes + 1)
        if not inflater.eof:
            raise ValueError("it is cut short, or too long")
        planes = np.frombuffer(data, np.uint8).reshape(dtype.itemsize, -1)
    except (ValueError, TypeError, zlib.error) as error:
        raise ValueError(f"a packed table is damaged: {error}. Restore it, or fit again.") from None
    return np.ascontiguousarray(planes.T).view(dtype).ravel().astype(np.float64)
