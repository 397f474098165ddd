"""What X can be. ``open_source`` finds the kind, and each kind is a ``Source``."""

from imgnorm._sources.collections import open_source, refuse_stream

__all__ = ["open_source", "refuse_stream"]
