"""Caches whose keys may never repeat, as the sizes of images do not."""

from typing import Any, TypeVar

Value = TypeVar("Value")


def keep(cache: dict[Any, Value], key: Any, value: Value, limit: int = 256) -> Value:
    if len(cache) >= limit:
        cache.clear()
    cache[key] = value
    return value
