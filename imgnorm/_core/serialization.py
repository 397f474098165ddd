"""The saved form of ``Statistics``: plain dicts and arrays, whose keys are spelled out here."""

import base64
import zlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from imgnorm._core.covariance import Covariance
from imgnorm._core.distributions import NYUL_PERCENTILES
from imgnorm._core.histogram import FRACTION_BITS, MAGNITUDE, MAX_KEYS, Counts, Histogram
from imgnorm._core.moments import Moments, PixelSums
from imgnorm._core.statistics import NOTHING, Statistics

# Of pickles, JSON and state_dicts alike. Raise it, and migrate on loading, when their content
# changes; tests/fixtures keeps files of every version.
FORMAT_VERSION = 4

# The saved keys of each value, in the order of its fields.
_MOMENTS = ("weight", "mean", "residual", "squares", "minimum", "maximum")
_PIXEL_SUMS = ("weight", "total")
_COVARIANCE = ("n_pixels", "weight", "mean", "products")
_INPUT_TYPES = ("uint8", "uint16", "int32", "int64")  # those that max_value="auto" takes
_LONGEST_PLAIN_TABLE = 256
_PACKED_TYPES = ("<u1", "<u2", "<u4", "<f8")


def check_format_version(version: object, what: str) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"{what} has the format version {version!r}; expected a positive integer.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{what} was saved in format version {version}, but this imgnorm reads versions up "
            f"to {FORMAT_VERSION}. Upgrade scikit-imgnorm."
        )


def statistics_to_plain(statistics: Statistics, *, packed: bool = False) -> dict[str, Any]:
    """If ``packed``, long tables of counts become text."""
    parts: dict[str, Any] = {
        name: dict(zip(keys, part, strict=True))
        for name, keys, part in (
            ("pixels", _MOMENTS, statistics.pixels),
            ("image_means", _MOMENTS, statistics.image_means),
            ("image_spreads", _MOMENTS, statistics.image_spreads),
            ("pixel_sums", _PIXEL_SUMS, statistics.pixel_sums),
            ("covariance", _COVARIANCE, statistics.covariance),
            ("landmarks", _MOMENTS, statistics.landmarks),
            ("unstretched", _MOMENTS, statistics.unstretched),
        )
        if part is not None
    }
    if statistics.histogram is not None:
        tables = [table_to_plain(table, packed) for table in statistics.histogram.channels]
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


def table_to_plain(table: Counts, packed: bool = False) -> dict[str, object]:
    """Keys are saved without the low bits that are alike in all, as they are for narrow types."""
    magnitudes = np.where(table.keys < 0, ~table.keys, table.keys)
    used = int(np.bitwise_or.reduce(magnitudes)) or 1
    padding = (used & -used).bit_length() - 1
    keys, sizes = table.keys >> padding, {"shift": table.shift, "padding": padding}
    if not packed or len(keys) <= _LONGEST_PLAIN_TABLE:
        return {"keys": keys, "weights": table.weights, **sizes}
    steps = _pack(np.diff(keys, prepend=keys[0]))
    return {"first_key": int(keys[0]), "key_steps": steps, "weights": _pack(table.weights), **sizes}


def statistics_from_plain(plain: dict[str, Any]) -> Statistics:
    """Raises ValueError for what no fit could have produced."""
    n_images = read_count("n_images", plain["n_images"])
    n_channels = read_count("n_channels", plain["n_channels"], least=1)
    grey, depths, scales = plain["grey"], plain["depths"], plain["scales"]
    require(grey is False or (grey is True and n_channels == 1), "grey is true or false")
    for name, names in (("depths", depths), ("scales", scales)):
        is_text = isinstance(names, list | tuple) and all(isinstance(each, str) for each in names)
        require(is_text, f"{name} is a list of strings")
    readers: dict[str, Callable[[Any, int], Any]] = {
        "pixels": _moments,
        "image_means": _moments,
        "image_spreads": _spreads,
        "histogram": _histogram,
        "pixel_sums": _pixel_sums,
        "covariance": _covariance,
        "landmarks": _landmarks,
        "unstretched": _moments,
    }
    saved = plain["statistics"]
    check_keys("statistics", saved, ["pixels"], readers)
    parts = {name: read(saved[name], n_channels) for name, read in readers.items() if name in saved}
    return Statistics(
        **parts,
        n_images=n_images,
        recipe=plain["recipe"],
        grey=grey,
        depths=dict.fromkeys(depths, NOTHING.source),
        scales=dict.fromkeys(scales, NOTHING.source),
        input_type=read_input_type(plain["input_type"]),
    )


def read_input_type(value: object) -> str | None:
    """Check the saved type that the inverse gives by default."""
    if value is None or (isinstance(value, str) and value in _INPUT_TYPES):
        return value
    raise ValueError(
        f"input_type must be null or one of {', '.join(_INPUT_TYPES)}; got {value!r:.80}."
    )


def check_keys(
    name: str,
    mapping: object,
    required: Collection[str] = (),
    optional: Collection[str] = (),
    *,
    open_ended: bool = False,
) -> None:
    if not isinstance(mapping, dict):
        raise ValueError(f"{name} must be keys and values, in braces; got {mapping!r:.80}.")
    known = list(dict.fromkeys([*required, *optional]))
    if not open_ended and (unknown := [key for key in mapping if key not in known]):
        cure = f"Its keys are {', '.join(known)}" if known else "It must be empty"
        raise ValueError(f"{name} cannot have {unknown}. {cure}.")
    if missing := [key for key in required if key not in mapping]:
        raise ValueError(f"{name} lacks {missing}. Restore what is missing, or fit again.")


def read_count(name: str, value: object, least: int = 0) -> int:
    if type(value) is not int or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r:.80}.")
    return value


def read_numbers(name: str, value: object) -> np.ndarray:
    """As float64. NumPy alone would take true, null and "1" for numbers."""
    if not isinstance(value, np.ndarray):
        value = np.array(value, dtype=object)
        if not set(map(type, value.ravel())) <= {int, float}:
            raise ValueError(
                f"{name} must hold numbers, in rows of one length; got {value.tolist()!r:.80}."
            )
    return value.astype(np.float64)


def _arrays(name: str, fields: Any, keys: Collection[str]) -> list[np.ndarray]:
    check_keys(name, fields, keys)
    return [read_numbers(key, fields[key]) for key in keys]


def _moments(fields: object, n_channels: int, rows: tuple[int, ...] = ()) -> Moments:
    moments = Moments(*_arrays("a set of moments", fields, _MOMENTS))
    require(
        all(field.shape == (*rows, n_channels) for field in moments),
        f"moments have a value for each of the {n_channels} channel(s)",
    )
    require(np.isfinite(moments[:4]).all(), "moments are finite")
    require((moments.weight >= 0).all(), "a number of pixels is never negative")
    require((moments.squares >= 0).all(), "a variance is never negative")
    ordered = (moments.minimum <= moments.maximum) | (moments.weight == 0)
    require(ordered.all(), "a minimum is never above its maximum")
    return moments


def _spreads(fields: object, n_channels: int) -> Moments:
    spreads = _moments(fields, n_channels)
    require(not (spreads.average() < 0).any(), "a variance is never negative")
    return spreads


def _landmarks(fields: object, n_channels: int) -> Moments:
    return _moments(fields, n_channels, rows=NYUL_PERCENTILES.shape)


def _covariance(fields: Any, n_channels: int) -> Covariance:
    _, weight, mean, products = _arrays("covariance", fields, _COVARIANCE)
    require(
        (weight.shape, mean.shape, products.shape) == ((), (n_channels,), (n_channels, n_channels)),
        f"a covariance has a row for each of the {n_channels} channel(s)",
    )
    require(np.isfinite(mean).all() and np.isfinite(products).all(), "a covariance is finite")
    require(0 <= weight < np.inf, "a number of pixels is never negative")
    require((products == products.T).all(), "a covariance is symmetric")
    return Covariance(read_count("n_pixels", fields["n_pixels"]), float(weight), mean, products)


def _histogram(fields: Any, n_channels: int) -> Histogram:
    check_keys("histogram", fields, ("channels", "divisor"))
    tables, divisor = fields["channels"], read_numbers("divisor", fields["divisor"])
    require(
        isinstance(tables, list | tuple) and len(tables) == n_channels,
        "a histogram has a table for each channel",
    )
    require(divisor.ndim == 0 and 0 < divisor < np.inf, "a divisor is positive")
    return Histogram(tuple(map(_counts, tables)), float(divisor))


def _counts(fields: Any) -> Counts:
    """Read one channel's table, and give its keys back the low bits that were not saved."""
    check_keys("a histogram's table", fields, ("shift", "padding"), open_ended=True)
    shift = read_count("shift", fields["shift"])
    padding = read_count("padding", fields["padding"])
    require(shift <= FRACTION_BITS, "a shift is less than a key's length")
    keys, weights = read_keys_and_weights(fields, MAGNITUDE >> (shift + padding))
    # The low bits of a negative key are ones.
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


def _pixel_sums(fields: object, n_channels: int) -> PixelSums:
    sums = PixelSums(*_arrays("pixel_sums", fields, _PIXEL_SUMS))
    require(
        sums.weight.shape == sums.total.shape and sums.total.shape[:1] == (n_channels,),
        f"pixel sums have the shape of an image of {n_channels} channel(s)",
    )
    require(np.isfinite(sums).all(), "pixel sums are finite")
    require((sums.weight >= 0).all(), "a number of pixels is never negative")
    return sums


def require(condition: object, rule: str) -> None:
    if not condition:
        raise ValueError(f"the statistics break the rule that {rule}. Restore them, or fit again.")


def _pack(values: np.ndarray) -> dict[str, str]:
    """In the narrowest type that holds them exactly, deflated, in base 64."""
    with np.errstate(invalid="ignore"):
        dtype = next(each for each in _PACKED_TYPES if (values.astype(each) == values).all())
    # The first bytes of all the numbers, then the second: high bytes are mostly alike.
    planes = values.astype(dtype).view(np.uint8).reshape(len(values), -1).T
    return {"type": dtype, "packed": base64.b64encode(zlib.compress(planes.tobytes(), 1)).decode()}


def _unpack(fields: dict[str, Any], max_length: int) -> np.ndarray:
    try:
        if set(fields) != {"type", "packed"} or fields["type"] not in _PACKED_TYPES:
            raise ValueError("it needs a type and its packed text")
        dtype, inflater = np.dtype(fields["type"]), zlib.decompressobj()
        data = inflater.decompress(base64.b64decode(fields["packed"]), max_length * 8 + 1)
        if not inflater.eof:
            raise ValueError("it is cut short, or too long")
        planes = np.frombuffer(data, np.uint8).reshape(dtype.itemsize, -1)
    except (ValueError, TypeError, zlib.error) as error:
        raise ValueError(f"a packed table is damaged: {error}. Restore it, or fit again.") from None
    return np.ascontiguousarray(planes.T).view(dtype).ravel().astype(np.float64)
