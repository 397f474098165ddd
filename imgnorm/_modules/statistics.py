"""The state of a ``Normalize``: its statistics, and what it takes from a checkpoint."""

from dataclasses import replace

import numpy as np
import torch

from imgnorm._core.arrays import to_numpy
from imgnorm._core.formula import Formula
from imgnorm._core.jitter import Jitter
from imgnorm._core.messages import report
from imgnorm._core.ranges import Expected
from imgnorm._core.serialization import Plain
from imgnorm._core.stretch import count_stretches
from imgnorm._core.units import Units
from imgnorm._modules.checkpoint import SavedModule, Tensors
from imgnorm._modules.compatibility import check_fits_module, check_statistics
from imgnorm._modules.plans import AFFINE_BUFFERS, PlanCache
from imgnorm._modules.settings import Settings


class StatisticsModule(SavedModule):
    """A module that holds a ``Formula``, with its arrays as float64 buffers."""

    _array_names = (*AFFINE_BUFFERS, "matrix", "levels", "shares")

    mean: torch.Tensor
    std: torch.Tensor
    low: torch.Tensor | None
    high: torch.Tensor | None
    mean_image: torch.Tensor | None
    matrix: torch.Tensor | None
    levels: torch.Tensor | None
    shares: torch.Tensor | None

    # The options that a blank Normalize() was given, which outlast any loading. Others have None.
    _blank_options: Plain | None = None
    _n_draws = 0  # how many calls have jittered under the module's own seed

    def _hold(
        self, formula: Formula, jitter: Jitter | None = None, seed: int | None = None
    ) -> None:
        """Become the module of this formula, on torch's default device."""
        arrays = {"mean": formula.mean, "std": formula.std}
        if formula.clip is not None:
            # The bounds are kept in the input's units, so they hold if the mean or std is changed.
            arrays["low"] = formula.clip[0] * formula.std + formula.mean
            arrays["high"] = formula.clip[1] * formula.std + formula.mean
        if formula.mean_image is not None:
            arrays["mean_image"] = formula.mean_image
        if formula.matrix is not None:
            arrays["matrix"] = formula.matrix
        if formula.quantiles is not None:
            arrays["levels"] = formula.quantiles.levels
            arrays["shares"] = formula.quantiles.shares

        copies = {name: np.array(array, order="C") for name, array in arrays.items()}
        self._set_arrays({name: torch.from_numpy(copy) for name, copy in copies.items()})
        self._settings = replace(Settings.of_formula(formula), jitter=jitter, seed=seed)
        self._refresh()
        self.to(torch.empty(0).device)

    def _check_is_not_blank(self) -> None:
        if self._settings.owner is None:
            raise RuntimeError(
                "This Normalize is blank. Load a checkpoint into it first, such as "
                "load_state_dict(normalizer.to_torch().state_dict())."
            )

    def _formula(self, default_type: str | None = None) -> Formula:
        """Return the formula of the buffers themselves, so that gradients can reach them."""
        self._check_is_not_blank()
        # A user may have assigned a buffer of another type.
        arrays = {name: array.double() for name, array in self._arrays().items()}
        return self._settings.formula(arrays, default_type)

    def _formula_on_host(self, default_type: str | None = None) -> Formula:
        """Return the formula with the buffers' present values as NumPy arrays."""
        self._check_is_not_blank()
        arrays = {name: to_numpy(array.double()) for name, array in self._arrays().items()}
        return self._settings.formula(arrays, default_type)

    def _encoded_values(self) -> Tensors:
        """Return the encoded settings, and the count of a seeded jitter's draws."""
        encoded = super()._encoded_values()
        if self._settings.seed is not None:
            # It changes in training, so it would break the settings' checksum in an average.
            encoded["n_draws"] = self.std.new_tensor(self._n_draws, dtype=torch.float64)
        return encoded

    def _refresh(self) -> None:
        """Drop the plans and the encoded values, which followed the old state, and encode anew."""
        self._plans = PlanCache()
        self._buffers.pop("n_draws", None)  # It comes back only if there is still a seed.
        super()._refresh()

    def _adopt_checkpoint(self, arrays: Tensors, saved: Settings | None, n_draws: int) -> None:
        """Take a checkpoint's statistics. Only a blank module takes its settings too."""
        if self._blank_options is None:
            arrays = self._arrays() | arrays
            self._settings = self._settings_after_loading(arrays, saved)
            self._make_room(arrays)
        elif arrays:
            self._settings = self._settings_for_blank(arrays, saved)
            if self.std.is_meta:  # Loading into meta buffers would do nothing.
                self._copy_arrays(arrays)
            self._make_room(arrays)
        if saved is not None and saved.seed == self._settings.seed:
            self._n_draws = n_draws  # The jitter goes on where it stopped.

    def _adopt_assigned_settings(self, saved: Settings) -> None:
        """Check a checkpoint's settings and take its expected range, as ``load_state_dict`` would.

        This is for loaders that assign the buffers one by one, such as ``from_pretrained``. They
        need each buffer's shape beforehand, so they cannot fill a blank module.
        """
        if self._blank_options is not None:
            raise ValueError(
                "This loader cannot fill a blank Normalize. Build one with the checkpoint's "
                "settings and any mean and std of the right length, such as "
                "Normalize([0, 0, 0], [1, 1, 1], max_value='auto')."
            )
        self._settings = self._settings_after_loading(self._arrays(), saved)

    def _settings_after_loading(self, arrays: Tensors, saved: Settings | None) -> Settings:
        """Return the module's own settings, with the range and the channels of these statistics."""
        ours = self._current_settings()
        has_values = not any(array.is_meta for array in arrays.values())
        n_channels = ours.n_channels
        if has_values:
            n_loaded_channels = check_statistics(arrays)
            if any(arrays[name].shape != own.shape for name, own in self._arrays().items()):
                n_channels = n_loaded_channels

        # Without settings, the checkpoint is taken to have the module's.
        names = tuple(name for name in self._array_names if name in arrays)
        theirs = saved or replace(ours, buffers=names)
        check_fits_module(ours, theirs, arrays)
        if names != theirs.buffers:
            raise _contradiction()

        expected = theirs.expected
        if saved is None and has_values and self._is_new_mean(arrays["mean"]):
            expected = _guess_range(arrays, ours)
        return replace(
            ours,
            n_channels=count_stretches(ours.stretch, n_channels),
            expected=expected._replace(has_max_value=ours.expected.has_max_value),
        )

    def _is_new_mean(self, mean: torch.Tensor) -> bool:
        """Tell whether a loaded mean differs from the one that the module has."""
        return self.mean.is_meta or not np.array_equal(to_numpy(mean), to_numpy(self.mean))

    def _settings_for_blank(self, arrays: Tensors, saved: Settings | None) -> Settings:
        """Return the checkpoint's settings, with the options that the blank module was given."""
        assert self._blank_options is not None
        n_channels = check_statistics(arrays)
        if saved is None:
            report(
                self._blank_options.get("on_mismatch", "raise"),
                "This checkpoint has a normaliser's statistics but not its settings, so a blank "
                "Normalize would use the defaults. Load it into a module with its max_value, "
                "channel order and so on, such as Normalize(0, 1, max_value='auto').",
            )
            saved = Settings("Normalize", units=Units(model_order="RGB"), n_channels=n_channels)
            saved = replace(saved, expected=_guess_range(arrays, saved), buffers=tuple(arrays))

        has_table = saved.quantile_method is not None
        if tuple(arrays) != saved.buffers or ("levels" in arrays) != has_table:
            raise _contradiction()
        if n_channels not in (None, saved.n_channels):
            raise _contradiction()
        return replace(saved, options=saved.options._replace(**self._blank_options))

    def __getstate__(self) -> Plain:
        state = super().__getstate__()
        del state["_plans"]
        return state

    def __setstate__(self, state: Plain) -> None:
        super().__setstate__(state | {"_plans": PlanCache()})


def _guess_range(arrays: Tensors, settings: Settings) -> Expected:
    """Judge which input some statistics are for, if they came without their settings."""
    if settings.stretch is not None or "matrix" in arrays or "levels" in arrays:
        return Expected.of_units(settings.units)  # Their mean and std say nothing about it.
    return Expected.of_constants(to_numpy(arrays["mean"]), to_numpy(arrays["std"]), settings.units)


def _contradiction() -> ValueError:
    """Make the error for a checkpoint whose arrays are not those that its settings describe."""
    return ValueError("This state_dict's buffers do not fit its settings. Save it again.")
