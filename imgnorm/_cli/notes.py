"""What the files that ``apply`` writes record, for ``--inverse`` and against mistakes."""

import json
from typing import NamedTuple

import numpy as np

from imgnorm._formats.images import Declared

SOFTWARE = "imgnorm"


class Origin(NamedTuple):
    """What normalising loses of an image. The defaults are for a file from elsewhere."""

    dtype: str | None = None
    grey: bool = False
    nodata: float | None = None
    physical: bool | None = None  # A scan's channels are not colours, so they keep their order.

    @classmethod
    def of(cls, image: np.ndarray, declared: Declared) -> "Origin":
        nodata = _nodata_of(image, declared.nodata)
        return cls(image.dtype.name, len(image) == 1, nodata, declared.is_physical)


class Note(NamedTuple):
    """What a file records. One from version 0.1.0 has neither source nor normaliser."""

    origin: Origin | None = None  # Only if it is normalised.
    source: str | None = None
    normalizer: str | None = None  # A fingerprint.

    @property
    def text(self) -> str:
        origin = self.origin and self.origin._asdict()
        return json.dumps({SOFTWARE: origin, "source": self.source, "normalizer": self.normalizer})

    @classmethod
    def parse(cls, text: str | bytes) -> "Note":
        fields = json.loads(text or "{}")
        origin = fields.get(SOFTWARE)
        return cls(origin and Origin(**origin), fields.get("source"), fields.get("normalizer"))


def _nodata_of(image: np.ndarray, declared: float | None) -> float | None:
    """The one value that all the masked pixels have, and no others."""
    if not np.ma.isMaskedArray(image):
        return None
    values, missing = np.ma.getdata(image), np.ma.getmaskarray(image)
    candidate = values.flat[missing.argmax()].item() if missing.any() else declared
    if candidate is None:
        return None
    marked = np.isnan(values) if np.isnan(candidate) else values == candidate
    return candidate if np.array_equal(marked, missing) else None
