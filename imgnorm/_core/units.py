"""Value ranges and channel orders."""

from typing import NamedTuple

from imgnorm._core.arrays import INTEGER_RANGES, full_brightness


class Units(NamedTuple):
    """How input values and channels relate to the model's."""

    max_value: float | str | None = None
    model_max_value: float = 1.0
    model_order: str | None = None
    input_order: str | None = None

    def divisor(self, source: str) -> float:
        """What input of type ``source`` is divided by, to be in the model's units."""
        if self.max_value is None:
            return 1.0
        if not isinstance(self.max_value, str):
            return self.max_value / self.model_max_value
        return full_brightness(source) / self.model_max_value if source in INTEGER_RANGES else 1.0

    def channel_order(self, n_channels: int, colour: str | None = None) -> tuple[int, ...] | None:
        """The input channel of each of the model's. Files and PIL images have a ``colour``."""
        model = self.model_order or self.input_order
        given = self.input_order if colour is None else colour
        if model is None or given is None or given == model:
            return None
        if colour is not None and (colour not in ("RGB", "RGBA") or colour.startswith(model)):
            return None
        if len(model) != n_channels or sorted(model) != sorted(given):
            raise ValueError(
                f"Cannot put {n_channels} channel(s) in the order {given!r} into the order "
                f"{model!r}. Both must name every channel: check layout and the two orders."
            )
        return tuple([given.index(letter) for letter in model])
