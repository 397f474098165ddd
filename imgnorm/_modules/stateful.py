"""What a normaliser's module holds, and how that is moved, saved and loaded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from imgnorm._backends.torch.devices import has_float64
from imgnorm._core import parameters
from imgnorm._core.arrays import to_numpy
from imgnorm._core.formula import Formula, Options
from imgnorm._core.messages import DataWarning, warn
from imgnorm._core.serialization import FORMAT_VERSION, check_format_version
from imgnorm._core.units import Expected, Units
from imgnorm._modules import checkpoint
from imgnorm._modules.checkpoint import settings_of, units_from
from imgnorm._modules.plan_cache import KeptPlans

BUFFERS = ("mean", "std", "low", "high", "mean_image")
_RECORDS = ("settings", "n_draws")


class StatefulModule(torch.nn.Module):
    """Arrays are buffers, and the rest plain values. A module without an ``owner`` is blank."""

    _version = FORMAT_VERSION  # torch records it in every state_dict

    mean: torch.Tensor
    std: torch.Tensor
    low: torch.Tensor | None
    high: torch.Tensor | None
    mean_image: torch.Tensor | None

    _blank: dict[str, Any] | None = None  # what Normalize() was given, which outlasts any loading
    _seed: int | None = None
    _n_draws = 0

    def _adopt(self, formula: Formula, n_threads: int | None) -> None:
        # In the input's units, so that they still hold if the mean or std is changed.
        bounds = [
            None if b is None else b * formula.std + formula.mean
            for b in formula.clip or [None] * 2
        ]
        arrays = (formula.mean, formula.std, *bounds, formula.mean_image)
        self._set_buffers([None if a is None else torch.from_numpy(np.array(a)) for a in arrays])
        self._settings = settings_of(formula)
        self._n_threads = n_threads
        self._jitter: dict[str, Any] | None = None
        self._plans = KeptPlans()
        self._register_records()

    def _set_buffers(self, tensors: list[torch.Tensor | None]) -> None:
        for name, tensor in zip(BUFFERS, tensors, strict=True):
            if hasattr(self, name):
                delattr(self, name)
            if tensor is None:  # a buffer that is None confuses torch.export
                setattr(self, name, None)
            else:
                self.register_buffer(name, tensor)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Follow a move to another device, but no change of type."""

        def move(buffer: torch.Tensor) -> torch.Tensor:
            device = fn(buffer.new_empty(0, dtype=torch.float32)).device
            if not has_float64(device):
                return buffer
            return torch.empty_like(buffer, device=device) if buffer.is_meta else buffer.to(device)

        return super()._apply(move, recurse)

    def _content(self) -> dict[str, Any]:
        """All that the buffers do not say."""
        settings = None if self._settings["owner"] is None else self._settings
        buffers = [name for name in BUFFERS if getattr(self, name) is not None]
        return {
            "settings": settings,
            "buffers": buffers,
            "jitter": self._jitter,
            "seed": self._seed,
        }

    def _records(self) -> dict[str, torch.Tensor]:
        """The plain values as tensors. n_draws stands apart, since it changes in training."""
        records = {"settings": checkpoint.encode(self._content(), self.std.device)}
        if self._seed is not None:
            records["n_draws"] = self.std.new_tensor(self._n_draws, dtype=torch.float64)
        return records

    def _register_records(self) -> None:
        """No call reads them, but torch's tools expect a buffer for each key of a state_dict."""
        self._buffers.pop("n_draws", None)
        with torch.inference_mode(False):  # or they could not be written afterwards
            for name, tensor in self._records().items():
                self.register_buffer(name, tensor)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: tensor for name, tensor in self._records().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """Everything is checked before anything changes."""
        check_format_version(metadata.get("version", FORMAT_VERSION), "This state_dict")
        state_dict = dict(state_dict)
        saved, n_draws = (state_dict.pop(prefix + name, None) for name in _RECORDS)
        content = None if saved is None or saved.is_meta else checkpoint.decode(saved)
        n_draws = (
            0
            if n_draws is None
            else round(parameters.check_positive("n_draws", float(n_draws), or_zero=True))
        )
        arrays = {
            name: state_dict[prefix + name] for name in BUFFERS if prefix + name in state_dict
        }
        if self._blank is None:
            if misfits := self._misfits(arrays):
                errors += [f"size mismatch for {prefix}{misfit}" for misfit in misfits]
                return
            self._expect(arrays, content)
        elif arrays or content:
            self._become(arrays, content)
        for name in self._buffers.keys() & _RECORDS:  # so that none counts as missing
            state_dict[prefix + name] = self._buffers[name]
        super()._load_from_state_dict(
            state_dict, prefix, metadata, strict, missing, unexpected, errors
        )
        self._plans = KeptPlans()
        if content is not None and content["seed"] == self._seed:
            self._n_draws = n_draws
        self._register_records()

    def _misfits(self, arrays: dict[str, Any]) -> list[str]:
        return [
            f"{name}: it is {list(arrays[name].shape)} there and {list(own.shape)} here. "
            "Normalize() takes any shape."
            for name in BUFFERS[2:]
            if name in arrays
            and (own := getattr(self, name)) is not None
            and own.shape != arrays[name].shape
        ]

    def _expect(self, arrays: dict[str, Any], content: dict[str, Any] | None) -> None:
        """Check incoming statistics, and take their shapes. The settings stay."""
        if content is not None and content["settings"] is None:
            raise ValueError("This state_dict is of a blank Normalize. Save one that has loaded.")
        own = {name: getattr(self, name) for name in BUFFERS if getattr(self, name) is not None}
        arrays = {name: arrays.get(name, buffer) for name, buffer in own.items()}
        if any(array.is_meta for array in arrays.values()):
            return
        n_channels = checkpoint.check_arrays(arrays)
        if content is not None and (found := checkpoint.differences(self._content(), content)):
            warn(
                f"The checkpoint's normaliser has other settings, so this one will give other "
                f"numbers: {'; '.join(found)}. To take them too, load it into a blank Normalize().",
                DataWarning,
            )
        mean, std = to_numpy(arrays["mean"]), to_numpy(arrays["std"])
        if self.mean.is_meta or not np.array_equal(mean, to_numpy(self.mean)):
            brightest = Expected.of_constants(mean, std, units_from(self._settings)).full_scale
            self._settings = self._settings | {"brightest": brightest}
        if (mean.shape, std.shape) != (self.mean.shape, self.std.shape):
            self._settings = self._settings | {"n_channels": n_channels}
            device = self.std.device
            self.mean, self.std = (
                torch.tensor(a, dtype=torch.float64, device=device) for a in (mean, std)
            )

    def _become(self, arrays: dict[str, Any], content: dict[str, Any] | None) -> None:
        """Take the settings, and make room for the buffers."""
        assert self._blank is not None
        names = {"mean", "std", *(content["buffers"] if content else ())}
        if absent := sorted(names - arrays.keys()):
            raise ValueError(f"This state_dict lacks the normaliser's {absent}. Save it again.")
        n_channels = checkpoint.check_arrays(arrays)
        if content is None:
            warn(
                "This checkpoint has a normaliser's statistics but not its settings, so the "
                "defaults are used. If it had a max_value, a channel order or the like, load it "
                "into a module that has them.",
                DataWarning,
            )
        settings = content and content["settings"]
        if not settings:
            mean, std, units = (
                to_numpy(arrays["mean"]),
                to_numpy(arrays["std"]),
                Units(None, 1, "RGB"),
            )
            settings = settings_of(Formula(mean, std, Options(), units, n_channels))
            settings["brightest"] = Expected.of_constants(mean, std, units).full_scale
            settings["owner"] = "Normalize" if content is None else None
        if n_channels not in (None, settings["n_channels"]):
            raise ValueError(
                "The buffers of this state_dict do not fit its settings. Save it again."
            )
        if self._blank["key"] is not None:
            settings["form"]["key"] = self._blank["key"]
        device = arrays["std"].device if self.std.is_meta else self.std.device
        shapes = [arrays[name].shape if name in arrays else None for name in BUFFERS]
        own = [getattr(getattr(self, name), "shape", None) for name in BUFFERS]
        if shapes != own or self.std.is_meta:  # or they stay, since a captured graph reads them
            empty = partial(torch.empty, dtype=torch.float64, device=device)
            self._set_buffers([None if shape is None else empty(shape) for shape in shapes])
        self._settings = settings
        self._jitter, self._seed = (content["jitter"], content["seed"]) if content else (None, None)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_plans": {}, "_format_version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        check_format_version(state.pop("_format_version", None), "This Normalize")
        settings = state["_settings"]  # version 1 has no key
        state["_settings"] = settings | {"form": {"key": None} | settings["form"]}
        super().__setstate__(state | {"_plans": KeptPlans()})
        if "settings" not in self._buffers:  # as in version 1
            self._register_records()
