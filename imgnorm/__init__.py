"""Exact, streaming, invertible image normalisers as scikit-learn transformers."""

from imgnorm._core.warnings import LayoutWarning, RangeWarning

__version__ = "0.1.0"

__all__ = ["LayoutWarning", "RangeWarning"]
