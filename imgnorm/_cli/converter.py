"""Normalising one decoded file for ``apply``, and restoring one for ``apply --inverse``."""

import copy
import hashlib
import math
from functools import cache, partial
from pathlib import Path

import numpy as np

from imgnorm import JitterNormalizer
from imgnorm._core.arrays import IMAGE_TYPES, INTEGER_RANGES, arithmetic_type
from imgnorm._core.fit_rules import different_scales
from imgnorm._core.formula import Formula
from imgnorm._core.layout import canonical_axes
from imgnorm._core.messages import report
from imgnorm._core.stretch import stretch_to_plain
from imgnorm._estimators.base import Transformer, plan_of
from imgnorm._io import Declared
from imgnorm._io.result_notes import Note, Origin, is_nifti_name
from imgnorm._io.writers import Result
from imgnorm._sources.pictures import PictureSource, colour_of


class Converter:
    """One normaliser, as it applies to files, whatever layout and device it was set up for.

    Images are (C, H, W) or (C, D, H, W), and RGB. Results are floats in the model's channel order.
    """

    def __init__(self, normalizer: Transformer, on_mismatch: str | None) -> None:
        normalizer = copy_with(normalizer, backend="numpy", device=None, key=None)
        if on_mismatch:
            normalizer = copy_with(normalizer, on_mismatch=on_mismatch)
        self.formula = plan_of(normalizer).formula

        # Without a fill_value, missing pixels come out as NaN, where they can still be found.
        plain = copy_with(normalizer, output_layout=None, dtype=None, fill_value=None, copy=True)
        plain.transform([])  # This stops if the normaliser needs a mask, which apply cannot give.
        self._normalizer_with = cache(partial(copy_with, plain))

        for_files = plan_of(self._normalizer_with(input_order=None)).formula  # Files are RGB.
        self.fingerprint = _fingerprint(for_files, normalizer)
        self._fill_value = _fill_value_in_floats(self.formula, for_files)
        self._scales: dict[str, str] = {}  # Each scale that was declared, with its first file.

    def check(self, image: np.ndarray, declared: Declared, path: str, result_name: Path) -> None:
        """Report a mismatch that only the decoded file can show."""
        formula = self.formula
        is_nifti = declared.nifti_header is not None
        expects_volumes = len(canonical_axes(formula.options.layout)) > len("NCHW")

        if formula.mirror and (is_nifti or declared.geotags):
            problem = "would no longer fit its position. Use a normaliser that does not mirror."
        elif is_nifti and not is_nifti_name(result_name.name):
            problem = "would lose its affine. Give it a name of its own, ending in .nii(.gz)."
        elif formula.measures_each_image and expects_volumes and image.ndim == 3:
            problem = (
                "is one slice, and would be normalised alone. For each series as a whole, use "
                "the GroupedNormalizer that 'imgnorm fit --by folder' saves."
            )
        else:
            return
        report(formula.options.on_mismatch, f"{path} {problem}")

    def normalise(self, image: np.ndarray, declared: Declared, path: str) -> Result:
        """Normalise an image, and note what ``restore`` will need to know of it."""
        layout = _layout_of(image)
        narrowest = "float64" if self.formula.options.dtype == "float64" else "float32"
        dtype = arithmetic_type(image.dtype.name, narrowest)
        # transform would take the array, but not what its file declares, such as a bit depth.
        picture = PictureSource.of_file(image, declared, layout, path)
        values = picture.apply(plan_of(self._normalizer_with(layout=layout, dtype=dtype)))
        self._check_scales(picture.batch().scales, path)

        missing = np.isnan(values)
        is_scene = bool(declared.geotags)
        valid = self._outside_padding(declared)
        nodata = None
        if self._fill_value is not None:
            values[missing] = self._fill_value
        elif np.ma.isMaskedArray(image) or (is_scene and missing.any()):
            nodata = math.nan  # GDAL takes NaN for data unless it is declared.
        if is_scene or valid is not None:
            values = np.ma.MaskedArray(values, missing)

        note = Note(Origin.of(image, declared), self.fingerprint)
        declared = declared._replace(nodata=nodata, valid=valid, scales=None, max_value=None)
        return Result(values, note, declared)

    def restore(self, stored: np.ndarray, declared: Declared, note: Note) -> Result:
        """Undo ``normalise``, as far as the note tells what the original was."""
        if stored.dtype.kind != "f":
            raise ValueError(f"--inverse takes the floats that apply wrote, not {stored.dtype}.")
        origin = note.origin or Origin()
        is_physical = declared.is_physical if origin.physical is None else origin.physical

        values, valid = _separate_padding(stored, origin)
        image = self._invert(values, origin)

        order = self.formula.units.channel_order(len(image), colour_of(image.shape, is_physical))
        if order:
            image = image[np.argsort(order)]
        if origin.grey:
            image = image[:1]

        nodata = origin.nodata
        if nodata is None and np.ma.isMaskedArray(stored) and np.isnan(image).any():
            nodata = math.nan  # The original was floats with a mask.
        declared = declared._replace(
            nodata=nodata,
            valid=None if valid is None else self._mirrored(valid),
            scales=origin.scales,
            max_value=origin.max_value,
        )
        return Result(image, Note(None, self.fingerprint), declared)

    def _invert(self, values: np.ndarray, origin: Origin) -> np.ndarray:
        """Return the inverse in the original's type, masked if its values cannot mark the NaN."""
        units = self.formula.units.declaring(origin.max_value)
        normalizer = self._normalizer_with(
            layout=_layout_of(values), input_order=None, max_value=units.max_value
        )
        dtype = origin.dtype or values.dtype.name

        # The inverse marks missing pixels as NaN in floats, or as the normaliser's nodata value.
        # A mask is needed if it can do neither, or if the original had a value of its own.
        has_nodata = self.formula.options.nodata_in(dtype) is not None
        can_mark = has_nodata or np.dtype(dtype).kind == "f"
        if can_mark and origin.nodata is None:
            return normalizer.inverse_transform(values, dtype=dtype)

        missing = np.isnan(values)
        if not can_mark:
            values = np.where(missing, 0, values)  # The inverse would refuse NaN.
        image = normalizer.inverse_transform(values, dtype=dtype)
        return np.ma.MaskedArray(image, self._mirrored(missing))

    def _check_scales(self, scales: str | None, path: str) -> None:
        """Apply fit's rule on declared scales to the files of this run.

        ``transform`` does so for the files of one call, but here each file has a call of its own.
        """
        if not scales or self.formula.scales or self.formula.measures_each_image:
            return
        report(self.formula.options.on_mismatch, different_scales(self._scales, {scales: path}))
        self._scales.setdefault(scales, path)

    def _outside_padding(self, declared: Declared) -> np.ndarray | None:
        """Return where a result is not padding, as (1, ...), or None if its file had none."""
        if declared.valid is None:
            return None
        return self._mirrored(np.asarray(declared.valid.all(axis=0, keepdims=True)))

    def _mirrored(self, mask: np.ndarray) -> np.ndarray:
        """Flip a mask from left to right if the normaliser flips the pixels."""
        return mask[..., ::-1] if self.formula.mirror else mask


def copy_with(normalizer: Transformer, **settings: object) -> Transformer:
    """Copy a normaliser with what it has learned, and set those of the settings that it has."""
    duplicate = copy.copy(normalizer)
    if isinstance(duplicate, JitterNormalizer):
        duplicate.normalizer = copy_with(duplicate.normalizer, **settings)
    parameters = normalizer.get_params(deep=False)
    return duplicate.set_params(**{name: settings[name] for name in settings if name in parameters})


def _layout_of(image: np.ndarray) -> str:
    """Return the layout that takes this decoded picture or volume as one image."""
    return "NCHW" if image.ndim == 3 else "NCDHW"


def _separate_padding(stored: np.ndarray, origin: Origin) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a result's values with NaN where they are missing, and where it is not padding.

    Masked pixels usually are missing. Padding is masked too, but it keeps its values, so that
    it comes back exactly.
    """
    if not origin.padded:
        return np.ma.filled(stored, np.nan), None
    masked = np.ma.getmaskarray(stored)
    valid = np.asarray(~masked.all(axis=0, keepdims=True))  # Padding covers every channel.
    return np.where(masked & valid, np.nan, np.ma.getdata(stored)), valid


def _fill_value_in_floats(formula: Formula, float_formula: Formula) -> float | None:
    """Return the normaliser's ``fill_value`` in the units of the floats that apply writes.

    ``float_formula`` is the same normaliser's without its ``dtype``. Where that is an integer type
    and the pixels go to 0..1 without it, a fill value in the type's levels has to go there too.
    """
    fill_value = formula.options.fill_value
    dtype = formula.options.dtype
    # A matched image is in the reference's own levels, whatever its type.
    if fill_value is None or dtype not in IMAGE_TYPES or formula.matches_each_image:
        return fill_value
    # A range such as (0, 255) is in the type's levels already, and so changes with the dtype.
    if not np.array_equal(float_formula.std, formula.std):
        return fill_value
    _, brightest = INTEGER_RANGES[dtype]
    return fill_value / brightest


def _fingerprint(formula: Formula, normalizer: Transformer) -> str:
    """Return a hash that is the same for normalisers that give the same numbers.

    Results hold it, and ``--inverse`` compares it. So it must never change for a normaliser of an
    earlier release: add a new term to the hash only for the normalisers that have that term.
    """
    units = formula.units
    per_image = formula.per_image
    if isinstance(normalizer, JitterNormalizer):
        normalizer = normalizer.normalizer
    model_order = getattr(normalizer, "model_order", units.model_order)
    is_auto = units.max_value == "auto"
    choices = (is_auto, model_order, per_image.method if per_image else None, formula.mirror)

    numbers = [formula.mean, formula.std, formula.mean_image, formula.offset, formula.scale]
    if formula.clip:
        numbers += formula.clip
    numbers.append(units.model_max_value)
    if per_image:
        numbers += per_image.percentiles
    numbers.append(None if is_auto else units.max_value)

    digest = hashlib.sha256(repr(choices).encode())
    if formula.stretch is not None:
        digest.update(repr(stretch_to_plain(formula.stretch)).encode())
    if formula.quantiles is not None:
        digest.update(formula.quantiles.method.encode())
        numbers += [formula.quantiles.levels, formula.quantiles.shares]
    if formula.matrix is not None:
        numbers.append(formula.matrix)
    for number in numbers:
        digest.update(b"-" if number is None else np.asarray(number, "<f8").tobytes())
    return digest.hexdigest()[:16]
