"""What X can be. ``open_source`` finds the kind, and each kind is a ``Source``."""

from imgnorm._sources.lists import refuse_stream
from imgnorm._sources.opening import open_source

__all__ = ["open_source", "refuse_stream"]
