"""Stand-ins for parts of the standard library that torch.compile cannot trace in torch 2.6."""

from typing import Any, TypeVar

Value = TypeVar("Value")


def replace(value: Value, **changes: Any) -> Value:
    """As ``dataclasses.replace``."""
    cls: Any = type(value)
    return cls(**{**{name: getattr(value, name) for name in cls.__match_args__}, **changes})
