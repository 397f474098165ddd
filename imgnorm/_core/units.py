"""How the input's values and channel order relate to the model's."""

from typing import NamedTuple

from imgnorm._core.arrays import INTEGER_RANGES, full_brightness
from imgnorm._core.parameters import check_orders


class Units(NamedTuple):
    """The four parameters that take input into the model's range and channel order."""

    max_value: float | str | None = None
    model_max_value: float = 1.0
    model_order: str | None = None
    input_order: str | None = None

    @classmethod
    def for_rgb(cls, input_order: str | None, max_value: float | str | None = None) -> "Units":
        """Return the units of a normaliser whose statistics and results are in files' order."""
        check_orders(None, input_order)
        model_order = None
        if input_order is not None:
            model_order = "RGBA" if len(input_order) == 4 else "RGB"
        check_orders(model_order, input_order)
        return cls(max_value, 1.0, model_order, input_order)

    def divisor(self, source: str) -> float:
        """Return what input of the type ``source`` is divided by, to be in the model's units."""
        if self.max_value is None:
            return 1.0
        if not isinstance(self.max_value, str):
            return self.max_value / self.model_max_value
        if source in INTEGER_RANGES:
            return full_brightness(source) / self.model_max_value
        return 1.0

    def declaring(self, max_value: float | None) -> "Units":
        """Return the units for a file that declares its full brightness, which "auto" follows."""
        if max_value and self.max_value == "auto":
            return self._replace(max_value=max_value)
        return self

    def inverse_type_for(self, source: str, colour: str | None) -> str | None:
        """Return the type that the inverse gives after a fit on such input, or None for floats.

        Under "auto", floats are in another range than integers, so only the type gives X back.
        Files have a ``colour``, and say nothing about the type of the user's arrays.
        """
        is_integer_array = source in INTEGER_RANGES and source != "bool" and colour is None
        return source if is_integer_array and self.max_value == "auto" else None

    def channel_order(self, n_channels: int, colour: str | None = None) -> tuple[int, ...] | None:
        """Return the input channel for each of the model's, or None if they are in order.

        Files and PIL images say their own order, as ``colour``. Arrays follow ``input_order``.
        """
        model = self.model_order or self.input_order
        given = self.input_order if colour is None else colour
        if model is None or given is None or given == model:
            return None
        if colour is not None:
            has_no_order = colour not in ("RGB", "RGBA")
            only_adds_alpha = colour.startswith(model)
            if has_no_order or only_adds_alpha:
                return None
        if len(model) != n_channels or sorted(model) != sorted(given):
            raise ValueError(
                f"Cannot put {n_channels} channel(s) in the order {given!r} into the order "
                f"{model!r}. Both must name every channel: check layout and the two orders."
            )
        return tuple([given.index(letter) for letter in model])
