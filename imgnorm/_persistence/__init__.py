"""Normalisers as strict, versioned JSON that runs no code."""

from imgnorm._persistence.files import load, save

__all__ = ["load", "save"]
