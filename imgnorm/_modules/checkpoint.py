"""Saving and loading a module whose state is some buffers and its ``Settings``."""

from dataclasses import replace
from typing import Any, ClassVar

import torch

from imgnorm._core import migrations, parameters
from imgnorm._core.serialization import FORMAT_VERSION, Plain, check_format_version
from imgnorm._modules import encoding
from imgnorm._modules.buffers import ExactModule
from imgnorm._modules.settings import Settings, describe, read_description

Tensors = dict[str, torch.Tensor]


class SavedModule(ExactModule):
    """The base of both sorts of module. A subclass says what it takes from a checkpoint.

    Its *arrays* are the buffers that calls read. Its other buffers, such as ``settings``, only
    repeat Python values for the ``state_dict``.
    """

    _version = FORMAT_VERSION  # torch records it in every state_dict
    _array_names: ClassVar[tuple[str, ...]]  # of all that such a module can have

    settings: torch.Tensor
    _settings: Settings

    def _adopt_checkpoint(self, arrays: Tensors, saved: Settings | None, n_draws: int) -> None:
        """Check a checkpoint, and only then take its settings and make room for its arrays."""
        raise NotImplementedError

    def _adopt_assigned_settings(self, saved: Settings) -> None:
        """Check and take a checkpoint's settings, from a loader that assigns buffers one by one."""
        raise NotImplementedError

    def _arrays(self) -> Tensors:
        """Return the arrays that this module has, also where a user has made one a Parameter."""
        arrays = {}
        for name in self._array_names:
            array = getattr(self, name)
            if array is not None:
                arrays[name] = array
        return arrays

    def _set_arrays(self, arrays: Tensors) -> None:
        """Make these the module's only arrays."""
        for name in self._array_names:
            if hasattr(self, name):
                delattr(self, name)
            if name in arrays:
                self.register_buffer(name, arrays[name])
            else:
                setattr(self, name, None)  # A buffer that is None would confuse torch.export.

    def _make_room(self, arrays: Tensors) -> None:
        """Give the module arrays of these names and shapes, for torch to load the values into."""
        shapes = {name: array.shape for name, array in arrays.items()}
        if shapes != {name: array.shape for name, array in self._arrays().items()}:
            self._copy_arrays(arrays)  # Otherwise they stay, since a captured graph reads them.

    def _copy_arrays(self, arrays: Tensors) -> None:
        """Replace the arrays with copies of these, on the module's device if it has a real one."""
        device = self._device()
        if device.type == "meta":
            device = next(iter(arrays.values())).device
        copies = {}
        for name, array in arrays.items():
            copies[name] = array.detach().to(device, self._buffer_type, copy=True)
        self._set_arrays(copies)

    def _device(self) -> torch.device:
        """Return the device that the arrays are on."""
        return getattr(self, self._array_names[0]).device

    def _current_settings(self) -> Settings:
        """Return the settings, with the names of the arrays that the module has now."""
        return replace(self._settings, buffers=tuple(self._arrays()))

    def _encoded_values(self) -> Tensors:
        """Return the tensors that stand for Python values in the ``state_dict``."""
        encoded = encoding.encode(self._current_settings(), self._buffer_type)
        return {"settings": encoded.to(self._device())}

    def _refresh(self) -> None:
        """Write the settings, and any other Python state, into buffers again after a change.

        torch's tools expect each key of a ``state_dict`` to be a buffer.
        """
        with torch.inference_mode(False):  # Otherwise they could not be written to afterwards.
            self._buffers.update(self._encoded_values())
        self._hold_originals()

    def register_buffer(
        self, name: str, tensor: torch.Tensor | None, persistent: bool = True
    ) -> None:
        """Notice a loader that assigns to meta buffers, as Hugging Face's from_pretrained does."""
        has_values = tensor is not None and not tensor.is_meta
        if name == "settings" and has_values and self.settings.is_meta:
            assert tensor is not None
            self._adopt_assigned_settings(encoding.decode(tensor, {}))
        super().register_buffer(name, tensor, persistent)

    def _save_to_state_dict(self, destination: Tensors, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, tensor in self._encoded_values().items():
            destination[prefix + name] = tensor

    def _load_from_state_dict(self, *arguments: Any) -> None:
        """Load a checkpoint. One that is refused leaves the module as it was."""
        given, prefix, metadata, *others = arguments
        check_format_version(metadata.get("version", FORMAT_VERSION), "This state_dict")
        self._undo_cast()
        arrays = {
            name: given[prefix + name] for name in self._array_names if prefix + name in given
        }
        state = dict(given)
        saved = self._read_settings(state.pop(prefix + "settings", None), arrays)
        n_draws = float(state.pop(prefix + "n_draws", 0))
        parameters.check_positive("n_draws", n_draws, or_zero=True)
        self._adopt_checkpoint(arrays, saved, round(n_draws))

        # Give torch the module's own encoded values, so that none is missing or of another shape.
        for name in self._buffers.keys() - set(self._array_names):
            state[prefix + name] = self._buffers[name]
        super()._load_from_state_dict(state, prefix, metadata, *others)
        self._refresh()

    def _read_settings(self, encoded: torch.Tensor | None, arrays: Tensors) -> Settings | None:
        """Decode a checkpoint's settings, if it has any, and check that their arrays are there."""
        if encoded is None or encoded.is_meta:
            return None
        saved = encoding.decode(encoded, arrays)
        if not set(saved.buffers) <= set(self._array_names):
            raise ValueError(
                "A Normalize and a plain module cannot load each other's checkpoints. Make this "
                "module as the saved one was made: with to_torch(), or with to_torch(plain=True)."
            )
        absent = [name for name in saved.buffers if name not in arrays]
        if absent:
            raise ValueError(f"This state_dict lacks the normaliser's {absent}. Save it again.")
        return saved

    def __getstate__(self) -> Plain:
        state = super().__getstate__()
        state["_settings"] = describe(self._current_settings())
        state["_format_version"] = FORMAT_VERSION
        return state

    def __setstate__(self, state: Plain) -> None:
        state = dict(state)
        version = state.pop("_format_version", None)
        check_format_version(version, f"This {type(self).__name__}")
        if version < FORMAT_VERSION:
            state = migrations.upgrade_pickled_module(state, float_type=torch.float32)
        state["_settings"] = read_description(state["_settings"])
        super().__setstate__(state)
        if version < FORMAT_VERSION:
            self._refresh()
