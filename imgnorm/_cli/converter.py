"""A normaliser at work on decoded files, whatever arrays and device it was saved for."""

import hashlib
from dataclasses import replace
from functools import cache

import numpy as np

from imgnorm._backends.backend import Backend
from imgnorm._cli.notes import Origin
from imgnorm._core.dtypes import IMAGE_TYPES, INTEGER_RANGES, arithmetic_type, as_held_by
from imgnorm._core.formula import Formula, Options
from imgnorm._engine.plan import Plan
from imgnorm._estimators.base import Transformer
from imgnorm._formats.images import Declared
from imgnorm._sources.array import ArraySource
from imgnorm._sources.picture import PictureSource, colour_of


class Converter:
    """Images are (C, H, W) or (C, D, H, W), and RGB. Results are floats in the model's order."""

    def __init__(self, normalizer: Transformer) -> None:
        formula = normalizer._plan().formula
        saved, fill_value = formula.options, formula.options.fill_value
        if fill_value is not None and saved.dtype in IMAGE_TYPES:  # It is in the output's units.
            fill_value /= INTEGER_RANGES[saved.dtype][1]
        self._narrowest = "float64" if saved.dtype == "float64" else "float32"
        self.fill_value = fill_value
        self._formula = replace(formula, options=Options(nodata=saved.nodata))
        self.fingerprint = _fingerprint(formula)
        self.backend = Backend.checked("numpy", None, None)
        self._forward, self._inverse = cache(self._forward_plan), cache(self._inverse_plan)

    def normalise(self, image: np.ndarray, declared: Declared, name: str) -> np.ndarray:
        """Missing pixels are NaN, not yet ``fill_value``."""
        layout = _layout_of(image)
        plan = self._forward(arithmetic_type(image.dtype.name, self._narrowest), layout)
        return PictureSource.of_file(image, declared, layout, name).apply(plan)

    def restore(
        self, values: np.ndarray, declared: Declared, origin: Origin, name: str
    ) -> np.ndarray:
        """The image, masked where its own values could not say that a pixel is missing."""
        if values.dtype.kind != "f":
            raise ValueError(
                f"{name} is {values.dtype.name}, but normalised images are floats. "
                "Give --inverse the folder that apply wrote."
            )
        values, layout = np.ma.filled(values, np.nan), _layout_of(values)
        image = ArraySource(values, layout, name).apply(self._inverse(origin.dtype, layout))
        missing = np.isnan(values[..., ::-1] if self._formula.mirror else values)
        holds_nodata = as_held_by(image.dtype.name, self._formula.options.nodata) is not None
        if origin.nodata is not None or not (holds_nodata or image.dtype.kind == "f"):
            image = np.ma.MaskedArray(image, missing)
        is_physical = declared.is_physical if origin.physical is None else origin.physical
        colour = colour_of(image.shape, is_physical)
        if order := self._formula.units.channel_order(len(image), colour):
            image = image[np.argsort(order)]
        return image[:1] if origin.grey else image

    def _forward_plan(self, dtype: str, layout: str) -> Plan:
        options = self._formula.options._replace(dtype=dtype, layout=layout)
        return Plan(replace(self._formula, options=options), self.backend)

    def _inverse_plan(self, dtype: str | None, layout: str) -> Plan:
        """It keeps the model's order: ``input_order`` is that of arrays, not of files."""
        units = self._formula.units._replace(model_order=None, input_order=None)
        options = self._formula.options._replace(layout=layout)
        formula = replace(self._formula, units=units, options=options)
        return Plan(formula, self.backend, inverse=True, inverse_type=dtype)


def _layout_of(image: np.ndarray) -> str:
    return "NCHW" if image.ndim == 3 else "NCDHW"


def _fingerprint(formula: Formula) -> str:
    """The same for normalisers that give the same numbers, however they were saved."""
    units, own = formula.units, formula.own_statistics
    words = (units.max_value == "auto", units.model_order, own and own.method, formula.mirror)
    numbers = [formula.mean, formula.std, formula.mean_image, formula.offset, formula.scale]
    numbers += [*(formula.clip or ()), units.model_max_value, *(own.percentiles if own else ())]
    numbers.append(None if units.max_value == "auto" else units.max_value)
    digest = hashlib.sha256(repr(words).encode())
    for each in numbers:
        digest.update(b"-" if each is None else np.asarray(each, "<f8").tobytes())
    return digest.hexdigest()[:16]
