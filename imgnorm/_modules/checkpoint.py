"""What a ``Normalize`` holds, and how that is saved, checked and loaded.

Its settings are JSON behind a checksum, as one float64 tensor of byte values. So a checkpoint is
all tensors, and survives being averaged or cast, since loading rounds the values again. The last
two values are full brightness, and the expected full scale, which is negative if it is only
likely. Those follow the fitted data, and so may differ between the checkpoints that are averaged.
"""

import json
import math
import zlib
from typing import Any

import numpy as np
import torch

from imgnorm._core import parameters
from imgnorm._core.affine import replace
from imgnorm._core.arrays import Array, to_numpy
from imgnorm._core.distributions import QuantileTable
from imgnorm._core.formula import PER_IMAGE_METHODS, Formula, PerImageMethod
from imgnorm._core.jitter import Jitter
from imgnorm._core.messages import report
from imgnorm._core.options import Options
from imgnorm._core.ranges import Expected, is_whole
from imgnorm._core.serialization import FORMAT_VERSION, check_format_version
from imgnorm._core.stretch import check_stretch, stretch_from_plain, stretch_to_plain
from imgnorm._core.units import Units
from imgnorm._modules.buffers import ExactModule, PlanCache

Plain = dict[str, Any]  # as JSON and pickles hold it
Tensors = dict[str, torch.Tensor]

BUFFERS = ("mean", "std", "low", "high", "mean_image", "matrix", "levels", "shares")
_RECORDS = ("settings", "n_draws")
_SIZE = 1024  # most are padded to this, so that tools which pair tensors up find one shape


class StatefulModule(ExactModule):
    """Arrays are buffers, and the rest plain values. A module without an ``owner`` is blank."""

    mean: torch.Tensor
    std: torch.Tensor
    low: torch.Tensor | None
    high: torch.Tensor | None
    mean_image: torch.Tensor | None
    matrix: torch.Tensor | None
    levels: torch.Tensor | None
    shares: torch.Tensor | None
    settings: torch.Tensor

    _blank: Plain | None = None  # the options that Normalize() was given, which outlast any loading
    _seed: int | None = None
    _n_draws = 0

    def _adopt(self, formula: Formula, jitter: Jitter | None, seed: int | None) -> None:
        # In the input's units, so that they still hold if the mean or std is changed.
        low, high = [b * formula.std + formula.mean for b in formula.clip or ()] or (None, None)
        table = (None, None) if formula.quantiles is None else formula.quantiles[1:]
        arrays = (formula.mean, formula.std, low, high, formula.mean_image, formula.matrix, *table)
        given = {name: a for name, a in zip(BUFFERS, arrays, strict=True) if a is not None}
        self._set_buffers({k: torch.from_numpy(np.array(a, order="C")) for k, a in given.items()})
        self._settings = _settings_of(formula)
        self._jitter, self._seed = jitter and jitter._asdict(), seed
        self._refresh()
        self.to(torch.empty(0).device)  # the default one

    def _formula(self, dtype: str | None = None) -> Formula:
        if self._settings["owner"] is None:
            raise RuntimeError(
                "This Normalize is blank. Load a checkpoint into it first, such as "
                "load_state_dict(normalizer.to_torch().state_dict())."
            )
        mean, std, clip = self.mean.double(), self.std.double(), None
        if self.low is not None and self.high is not None:
            clip = ((self.low - mean) / std, (self.high - mean) / std)
        formula = _formula_from(self._settings, mean, std, clip, self.mean_image, dtype)
        quantiles = None
        if self.levels is not None:
            quantiles = QuantileTable(self._settings["distribution"], self.levels, self.shares)
        return replace(formula, matrix=self.matrix, quantiles=quantiles)

    def _set_buffers(self, arrays: Tensors) -> None:
        for name in BUFFERS:
            if hasattr(self, name):
                delattr(self, name)
            self._register(name, arrays.get(name))

    def _arrays(self) -> Tensors:
        return {name: array for name in BUFFERS if (array := getattr(self, name)) is not None}

    def _content(self) -> Plain:
        """All that the buffers do not say."""
        settings = None if self._settings["owner"] is None else self._settings
        draws = {"jitter": self._jitter, "seed": self._seed}
        return {"settings": settings, "buffers": list(self._arrays())} | draws

    def _records(self) -> Tensors:
        """The plain values as tensors. n_draws stands apart, since it changes in training."""
        records = {"settings": _encode(self._content()).to(self.std.device)}
        if self._seed is not None:
            records["n_draws"] = self.std.new_tensor(self._n_draws, dtype=torch.float64)
        return records

    def _refresh(self) -> None:
        """No call reads the records, but torch's tools expect a buffer for each saved key."""
        self._plans = PlanCache()
        self._buffers.pop("n_draws", None)
        with torch.inference_mode(False):  # or they could not be written afterwards
            self._buffers.update(self._records())
        self._hold_originals()

    def register_buffer(
        self, name: str, tensor: torch.Tensor | None, persistent: bool = True
    ) -> None:
        """Loaders such as ``from_pretrained`` assign to meta buffers, without load_state_dict."""
        if name == "settings" and self.settings.is_meta and not (tensor is None or tensor.is_meta):
            if self._blank is not None:
                raise ValueError(
                    "This loader cannot fill a blank Normalize. Build one with the checkpoint's "
                    "settings and any mean and std of the right length, such as "
                    "Normalize([0, 0, 0], [1, 1, 1], max_value='auto')."
                )
            self._settings = self._settings_for(self._arrays(), _decode(tensor, {}))
        super().register_buffer(name, tensor, persistent)

    def _save_to_state_dict(self, destination: Tensors, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: tensor for name, tensor in self._records().items()})

    def _load_from_state_dict(self, *arguments: Any) -> None:
        """Everything is checked before anything changes."""
        given, prefix, metadata, *_ = arguments
        check_format_version(metadata.get("version", FORMAT_VERSION), "This state_dict")
        self._undo_cast()
        state = dict(given)
        saved, n_draws = state.pop(prefix + "settings", None), state.pop(prefix + "n_draws", 0)
        arrays = {name: state[prefix + name] for name in BUFFERS if prefix + name in state}
        content = None if saved is None or saved.is_meta else _decode(saved, arrays)
        n_draws = round(parameters.check_positive("n_draws", float(n_draws), or_zero=True))
        if content and (absent := sorted({*content["buffers"]} - arrays.keys())):
            raise ValueError(f"This state_dict lacks the normaliser's {absent}. Save it again.")
        if self._blank is None:
            arrays = self._arrays() | arrays
            self._settings = self._settings_for(arrays, content)
        elif arrays:
            self._become(arrays, content)
        self._make_room(arrays or self._arrays())
        for name in self._buffers.keys() & _RECORDS:  # so that none counts as missing
            state[prefix + name] = self._buffers[name]
        super()._load_from_state_dict(state, *arguments[1:])
        if content is not None and content["seed"] == self._seed:
            self._n_draws = n_draws
        self._refresh()

    def _settings_for(self, arrays: Tensors, content: Plain | None) -> Plain:
        """The module's own, with the range and the channels of these statistics, if they suit."""
        ours = self._content()
        theirs = content or ours | {"buffers": [name for name in BUFFERS if name in arrays]}
        has_values = not any(array.is_meta for array in arrays.values())
        n_channels = _check_arrays(arrays) if has_values else None
        _check_meaning(ours, theirs)
        _check_max_value(self._settings, theirs["settings"], arrays)
        settings = self._settings | {"expected": theirs["settings"]["expected"]}
        if not has_values:
            return settings
        mean, std = to_numpy(arrays["mean"]), to_numpy(arrays["std"])
        if not content and (self.mean.is_meta or not np.array_equal(mean, to_numpy(self.mean))):
            units = Units(**settings["units"])
            settings["expected"] = Expected.of_constants(mean, std, units)[:3]
        if any(arrays[name].shape != own.shape for name, own in self._arrays().items()):
            settings["n_channels"] = n_channels
        return settings

    def _become(self, arrays: Tensors, content: Plain | None) -> None:
        assert self._blank is not None
        n_channels, settings = _check_arrays(arrays), content and content["settings"]
        if content is None:
            report(
                self._blank.get("on_mismatch", "raise"),
                "This checkpoint has a normaliser's statistics but not its settings, so a blank "
                "Normalize would use the defaults. Load it into a module with its max_value, "
                "channel order and so on, such as Normalize(0, 1, max_value='auto').",
            )
        if not settings:
            mean, std = to_numpy(arrays["mean"]), to_numpy(arrays["std"])
            units = Units(model_order="RGB")
            settings = _settings_of(Formula(mean, std, Options(), units, n_channels))
            settings["expected"] = Expected.of_constants(mean, std, units)[:3]
            settings["owner"] = "Normalize" if content is None else None
        if n_channels not in (None, settings["n_channels"]):
            raise ValueError("This state_dict's buffers do not fit its settings. Save it again.")
        self._settings = settings | {"form": settings["form"] | self._blank}
        self._jitter, self._seed = (content["jitter"], content["seed"]) if content else (None, None)

    def _make_room(self, arrays: Tensors) -> None:
        """Buffers of the right shapes stay, since a captured graph reads them."""
        shapes = {name: array.shape for name, array in self._arrays().items()}
        have_room = shapes == {name: array.shape for name, array in arrays.items()}
        if not have_room or (self.std.is_meta and self._blank is not None):
            device = arrays["std"].device if self.std.is_meta else self.std.device
            self._set_buffers(
                {k: a.detach().to(device, torch.float64, copy=True) for k, a in arrays.items()}
            )

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_plans": {}}

    def __setstate__(self, state: Plain) -> None:
        super().__setstate__(state | {"_plans": PlanCache()})
        for name in BUFFERS:  # some are new in version 4
            if not hasattr(self, name):
                setattr(self, name, None)
        if self._blank == {"key": None}:  # as in version 2
            self._blank = {}
        if "brightest" in self._settings:  # as in versions 1 and 2
            settings = dict(self._settings)
            self._settings = _migrated(settings, settings.pop("brightest"), self._arrays())
        if len(self._settings["expected"]) == 2:  # as before version 4
            self._settings = _with_full_brightness(self._settings)
            self._refresh()


def _settings_of(formula: Formula) -> Plain:
    """The names of the fields in it are part of the saved format."""
    return {
        "form": formula.options._asdict(),
        "units": formula.units._asdict(),
        "n_channels": formula.n_channels,
        "crop": formula.crop,
        "own_statistics": formula.per_image and formula.per_image._asdict(),
        "stretch": stretch_to_plain(formula.stretch),
        "distribution": formula.quantiles and formula.quantiles.method,
        "scale": formula.scale,
        "mirror": formula.mirror,
        "expected": formula.expected[:3],
        "has_max_value": formula.expected.has_max_value,
        "order_unknown": formula.order_unknown,
        "owner": formula.owner,
    }


def _formula_from(
    settings: Plain,
    mean: Array,
    std: Array,
    clip: tuple[Array, Array] | None = None,
    mean_image: Array | None = None,
    dtype: str | None = None,
) -> Formula:
    own, options = settings["own_statistics"], settings["form"]
    return Formula(
        mean,
        std,
        Options(**{**options, "dtype": options["dtype"] or dtype}),
        Units(**settings["units"]),
        n_channels=settings["n_channels"],
        clip=clip,
        mean_image=mean_image,
        crop=settings["crop"],
        stretch=check_stretch(stretch_from_plain(settings.get("stretch"))),
        per_image=None if own is None else PerImageMethod(**own),
        scale=settings["scale"],
        mirror=settings["mirror"],
        expected=Expected(*settings["expected"], settings["has_max_value"]),  # type: ignore[call-arg]
        order_unknown=settings["order_unknown"],
        owner=settings["owner"],
    )


def _encode(content: Plain) -> torch.Tensor:
    settings = content["settings"] and dict(content["settings"])
    expected = Expected(*settings.pop("expected")) if settings else Expected()
    content = content | {"version": FORMAT_VERSION, "settings": settings}
    text = json.dumps(content, sort_keys=True).encode().ljust(_SIZE - 6)
    data = np.frombuffer(zlib.crc32(text).to_bytes(4, "big") + text, np.uint8)
    full_scale = (expected.full_scale or 0) * (1 if expected.is_certain else -1)
    unchecked = [expected.full_brightness or 0, full_scale]
    return torch.from_numpy(np.append(data.astype(np.float64), unchecked))


def _checked_text(values: np.ndarray) -> bytes:
    """Return the JSON behind the checksum. Before version 4, one value followed it, not two."""
    for n_unchecked in (2, 1):
        with np.errstate(invalid="ignore"):
            data = np.rint(values[:-n_unchecked]).astype(np.uint8).tobytes()
        if len(data) > 4 and zlib.crc32(data[4:]) == int.from_bytes(data[:4], "big"):
            return data[4:]
    raise ValueError("their checksum is wrong")


def _usual_scale(value: float, model_max_value: float) -> float | None:
    """Return the scale that a cast has rounded to this value. An average of scales is none."""
    for scale in (model_max_value, 65535.0, 255.0, 1.0):
        if math.isclose(scale, abs(value), rel_tol=0.01):
            return scale
    return None


def _decode(tensor: torch.Tensor, arrays: Tensors) -> Plain:
    """The content that ``_encode`` was given, checked."""
    values = parameters.check_numbers("settings", tensor).ravel()
    try:
        content = json.loads(_checked_text(values))
        version = content.pop("version")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise _damaged(error) from None
    check_format_version(version, "This state_dict")
    try:
        if settings := content["settings"]:
            brightness, last = values[-2:].tolist()
            model_max_value = settings["units"]["model_max_value"]
            full_scale = _usual_scale(last, model_max_value)
            settings["expected"] = (full_scale, full_scale is not None and last > 0)
            if version < 3:
                settings = _migrated(settings, last, arrays)
            if version < 4:
                settings = _with_full_brightness(settings)
            else:
                settings["expected"] += (_usual_scale(brightness, model_max_value),)
            content["settings"] = settings
            _check_settings(content)
        content["buffers"] = [str(name) for name in content["buffers"]]
    except (ValueError, TypeError, KeyError) as error:
        raise _damaged(error) from None
    return content


def _with_full_brightness(settings: Plain) -> Plain:
    """Add full brightness to settings from before version 4, where they imply it."""
    full_scale, is_certain = settings["expected"]
    units = Units(**settings["units"])
    was_fitted = settings["owner"] not in ("FixedNormalizer", "Normalize")
    brightness = None
    if units.max_value is not None or units.model_max_value != 1:
        brightness = units.model_max_value
    elif full_scale == 1 or (full_scale == 255 and is_certain and was_fitted):
        brightness = full_scale
    return settings | {"expected": (full_scale, is_certain, brightness)}


def _damaged(error: Exception) -> ValueError:
    return ValueError(
        f"The normaliser's settings in this state_dict are damaged ({str(error).rstrip('.')}). "
        "Save it again. If checkpoints were averaged, their normalisers must be the same. "
        "If the checkpoint has no normaliser, add the module after loading."
    )


def _migrated(settings: Plain, peak: float | None, arrays: Tensors) -> Plain:
    """Versions 1 and 2 held the brightest fitted pixel, and nothing of its type."""
    units, peak, expected = Units(**settings["units"]), peak or 0, Expected()
    means = [to_numpy(a).mean() for k, a in arrays.items() if "mean" in k and not a.is_meta]
    if units.model_max_value != 1:
        expected = Expected(units.model_max_value, True)
    elif units.max_value is not None and peak <= 2:  # a fit under "auto" may be of dark uint16
        expected = Expected(1.0, (settings["owner"], units.max_value) != ("ZNormalizer", "auto"))
    elif 0.2 <= peak <= 1.25:
        expected = Expected(1.0, is_whole(np.array(255 * peak), 1e-4))
    elif peak <= 320 and (sum(means) >= 16 or peak >= 128):  # less may be a hot pixel
        expected = Expected(255.0, peak in range(250, 256)) if peak else expected
    elif sum(means) > 510 and peak:
        expected = Expected(65535.0)
    options = {"key": None, "on_mismatch": "raise"} | settings["form"]
    return settings | {"form": options, "expected": expected[:2]}


def _check_settings(content: Plain) -> None:
    """Check what a checkpoint says of a module, and give its lists back their tuples."""
    settings, jitter, seed = content["settings"], content["jitter"], content["seed"]
    settings["form"] = Options.checked(**settings["form"])._asdict()
    formula = _formula_from(settings, None, None)
    parameters.check_max_value(formula.units.max_value)
    parameters.check_positive("model_max_value", formula.units.model_max_value)
    parameters.check_orders(formula.units.model_order, formula.units.input_order)
    parameters.check_positive("scale", formula.scale)
    if own := settings["own_statistics"]:
        parameters.check_choice("method", own["method"], PER_IMAGE_METHODS)
        pairs = np.transpose(own["percentiles"])
        own["percentiles"] = parameters.check_percentiles("percentiles", pairs)
    if jitter is not None:
        Jitter(**jitter)
    if seed is not None:
        parameters.check_count("seed", seed + 1)


def _check_arrays(arrays: Tensors) -> int | None:
    """The number of channels that the buffers agree on, or None if any will do."""
    if not {"mean", "std"} <= arrays.keys() or ("low" in arrays) != ("high" in arrays):
        raise ValueError(f"This state_dict has only the normaliser's {[*arrays]}. Save it again.")
    mean = parameters.check_per_channel("mean", arrays["mean"])
    std = parameters.check_per_channel("std", arrays["std"], positive=True)
    counts = {parameters.check_same_channels(mean, std)}
    if "low" in arrays:
        low, high = to_numpy(arrays["low"]), to_numpy(arrays["high"])
        if low.ndim > 1 or low.shape != high.shape or not (low <= high).all():
            raise ValueError(f"low must not be above high; got {low} and {high}. Save it again.")
        counts.add(len(low) if low.ndim else None)
    if "mean_image" in arrays:
        image = to_numpy(arrays["mean_image"])
        if image.ndim == 0 or np.isinf(image).any():
            raise ValueError("mean_image must be an image without infinity. Save it again.")
        counts.add(len(image))
    counts.discard(None)
    if len(counts) > 1:
        raise ValueError("The buffers of this state_dict differ in their channels. Save it again.")
    return counts.pop() if counts else None


def _check_meaning(ours: Plain, theirs: Plain) -> None:
    """How the input and the result are described may differ, but for a swap that would be lost."""
    if theirs["settings"] is None:
        raise ValueError("This state_dict is of a blank Normalize. Save one that has loaded.")
    here, there = _meaning(ours), _meaning(theirs)
    found = [f"{k} is {there[k]!r} there and {here[k]!r} here" for k in here if here[k] != there[k]]
    if found:
        raise ValueError(
            f"The checkpoint's statistics mean something else: {'; '.join(found)}. "
            "Load it into a module with its settings, or into a blank Normalize()."
        )
    units = Units(**theirs["settings"]["units"])
    swaps = units.model_order and units.input_order not in (None, units.model_order)
    if swaps and ours["settings"]["units"]["input_order"] is None:
        raise ValueError(
            f"The checkpoint's normaliser takes {units.input_order} input, but this module was "
            f"given no input_order. Pass input_order={units.input_order!r}, or "
            f"input_order={units.model_order!r} if the input no longer needs the swap."
        )


def _meaning(content: Plain) -> dict[str, object]:
    settings = content["settings"]
    units = Units(**settings["units"])
    return {
        "model_order": (units.model_order or units.input_order or "RGB").removesuffix("A"),
        "model_max_value": units.model_max_value,
        "the per-image method": settings["own_statistics"],
        "stretch": settings.get("stretch"),
        "the distribution": settings.get("distribution"),
        "the list of buffers": content["buffers"],
        "scale": settings["scale"],
        "mirror": settings["mirror"],
    }


def _check_max_value(ours: Plain, theirs: Plain, arrays: Tensors) -> None:
    units = Units(**ours["units"])
    if units.max_value is None or theirs["units"]["max_value"] is not None:
        return
    known = [a for name, a in arrays.items() if name in ("mean", "std") and not a.is_meta]
    peak = theirs["expected"][0] or max([abs(to_numpy(a)).max() for a in known], default=0)
    if peak > 1.25 * units.model_max_value:
        raise ValueError(
            f"The checkpoint's statistics were learned without a max_value, and are not in "
            f"0..{units.model_max_value:g}, where max_value={units.max_value!r} would put the "
            "input. Load it into a module without max_value, or into a blank Normalize()."
        )
