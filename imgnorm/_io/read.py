"""Reading one image file, with the caller's choices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from io import FileIO
from numbers import Real
from typing import Any, BinaryIO, Literal

import numpy as np

from imgnorm._core.messages import Cure, ForPython, Message, report
from imgnorm._core.parameters import check_choice
from imgnorm._io.bands import parse_bands
from imgnorm._io.decoders import open_image
from imgnorm._io.errors import BadFile, Refusal
from imgnorm._io.raster import (
    Admit,
    Decoded,
    Raster,
    WindowedImage,
    in_any_channel,
    rescaled,
    rgb_to_grey,
    turn_upright,
)
from imgnorm._io.storage import File, Storage

Reader = Callable[[Any], Any]


@dataclass(frozen=True)
class ReadOptions:
    """The parameters of ``read_image``, checked."""

    mode: str | None = None
    alpha: str = "drop"
    max_bytes: int = 2**32
    channels: tuple[int, ...] | None = None
    reader: Reader | None = None
    pages: str | None = None
    rescale: bool = False
    on_mismatch: str | None = None  # That of the normaliser which is reading, if one is.

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, (None, "RGB", "L"))
        check_choice("alpha", self.alpha, ("drop", "keep", "mask"))
        check_choice("pages", self.pages, (None, "channels", "depth"))
        if not isinstance(self.rescale, bool | np.bool_):
            raise ValueError(f"rescale must be True or False; got {self.rescale!r}.")
        if not (isinstance(self.max_bytes, Real) and self.max_bytes > 0):
            raise ValueError(f"max_bytes must be a positive number; got {self.max_bytes!r}.")
        if not (self.reader is None or callable(self.reader)):
            raise TypeError(f"reader must be a function of a path; got {self.reader!r}.")

    def check_size(self, nbytes: int) -> None:
        if nbytes > self.max_bytes:
            cause = f"its header declares {nbytes:,} bytes of pixels, over the limit of "
            cause += f"{int(self.max_bytes):,}. If you trust the file, "
            raise Refusal(Message(cause, Cure("max_bytes", int(nbytes)), "."))

    def render(self, raster: Raster, *, is_whole: bool = True) -> Decoded:
        """Return the upright image, masked if the file can mark pixels as missing."""
        image, missing, declared = raster.colour, raster.missing, raster.declared
        caveat = raster.caveat
        if self.rescale and declared.scales:
            scale, offset = np.transpose(declared.scales).reshape(2, -1, *[1] * (image.ndim - 3))
            image = rescaled(image, scale, offset)
            declared = declared._replace(
                scales=None, nodata=None, max_value=None, applied_scales=declared.scales
            )
        if self.mode is not None:
            image, missing = self._convert(image, missing)

        if raster.alpha is not None and self.alpha == "mask":
            transparent = in_any_channel(raster.alpha == 0)
            missing = transparent if missing is None else missing | transparent
        elif raster.alpha is not None and self.alpha == "keep":
            if missing is not None:  # Opacity is missing where the whole pixel is.
                no_alpha = np.broadcast_to(missing.all(axis=0), raster.alpha.shape)
                missing = np.concatenate([np.broadcast_to(missing, image.shape), no_alpha])
            image = np.concatenate([image, raster.alpha])
        elif raster.alpha is not None:
            if raster.alpha_may_be_data:
                caveat = self._losing_alpha("has a band marked as alpha that holds data", image)
            elif raster.is_georeferenced and not raster.alpha.all():
                valid = ~in_any_channel(raster.alpha == 0)
                declared = declared._replace(valid=turn_upright(valid, raster.orientation))
            elif is_whole and _is_flat(raster.colour) and not _is_flat(raster.alpha):
                # Only a normaliser can overrule this, so others stop only for black or white.
                stops = self.on_mismatch or (raster.colour == raster.colour.flat[0]).all()
                fact = "has its picture in its alpha"
                caveat = self._losing_alpha(fact, image) if stops else caveat

        image = turn_upright(image, raster.orientation)
        if missing is not None:
            mask = np.empty_like(image, dtype=bool)
            mask[...] = turn_upright(missing, raster.orientation)
            image = np.ma.MaskedArray(image, mask)
        if self.channels is not None:
            image, scales = _pick(image, self.channels), declared.scales or ()
            scales = tuple(scales[channel] for channel in self.channels if channel < len(scales))
            declared = declared._replace(scales=scales)
        return Decoded(image, declared, caveat)

    def _losing_alpha(self, fact: str, image: np.ndarray) -> Message | None:
        if self.channels is not None:  # The caller has chosen what to keep.
            return None
        keep, drop = Cure("alpha", "keep"), Cure("bands", list(range(len(image))))
        cause = f"{fact}, which would be lost. To use it, "
        caveat = Message(cause, keep, ForPython(" to ImageFiles"), "; to drop it, ", drop, ".")
        if self.on_mismatch is None:
            raise Refusal(Message("it ", caveat))
        return caveat

    def _convert(
        self, image: np.ndarray, missing: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        if len(image) not in (1, 3):
            raise Refusal(
                f"mode={self.mode!r} needs a grey or RGB image, but it has {len(image)} bands. "
                "Use mode=None, and pick those that you want with bands."
            )
        if self.mode == "RGB" and len(image) == 1:
            return image.repeat(3, axis=0), missing
        if self.mode == "L" and len(image) == 3:
            return rgb_to_grey(image), None if missing is None else in_any_channel(missing)
        return image, missing


def _is_flat(image: np.ndarray) -> bool:
    """Whether all the pixels are the same. One row usually shows that they are not."""
    first, middle = image[..., :1, :1], image[..., image.shape[-2] // 2, None, :]
    return bool((middle == first).all() and (image == first).all())


def _pick(image: np.ndarray, channels: tuple[int, ...]) -> np.ndarray:
    if max(channels) >= len(image):
        cause = f"it has no band {max(channels)}, as its {len(image)} are counted from 0. "
        raise Refusal(Message(cause, "Leave it out, or ", Cure("bands"), " that it has."))
    return image[list(channels)]


def read_image(
    path: File,
    *,
    mode: Literal["RGB", "L"] | None = None,
    alpha: Literal["drop", "keep", "mask"] = "drop",
    max_bytes: int = 2**32,
    bands: Sequence[int] | None = None,
    pages: Literal["channels", "depth"] | None = None,
    rescale: bool = False,
    reader: Reader | None = None,
) -> np.ndarray:
    """Read an image file, upright and at its own depth.

    JPEG, PNG, TIFF, GeoTIFF, BMP, WebP, GIF, PNM, AVIF, JPEG 2000, JPEG XL and ``.npy`` files are
    recognised by their content. So are HEIC, which needs the ``heif`` extra, and NIfTI and DICOM,
    which need ``medical``. Palette and CMYK images become RGB, and samples of under 8 bits are
    scaled to 0..255. Colour profiles and gamma are not applied.

    Parameters
    ----------
    path : str, path-like, bytes, binary file or dict
        A path, a URL or a member of an archive, such as ``"photos.zip/a.jpg"``; or the encoded
        image, also as ``{"bytes": ..., "path": ...}``.
        A ``.npy`` file must hold an array of shape (H, W) or (C, H, W).
    mode : {"RGB", "L"}, default=None
        Convert a grey or RGB image to three channels, or to one, keeping its depth.
    alpha : {"drop", "keep", "mask"}, default="drop"
        What to do with the transparency of a file that has any: leave it out, append it as the
        last channel, or mask the pixels that are fully transparent.
    max_bytes : int, default=2**32
        Refuse, before decoding it, a file whose pixels would take more memory than this.
    bands : sequence of int, default=None
        The channels to give, in this order, counted from 0.
    pages : {"channels", "depth"}, default=None
        What the pages of a TIFF are, where it has several and does not say.
    rescale : bool, default=False
        Apply the scale and offset that a GeoTIFF declares. Every TIFF then gives float32.
    reader : callable, default=None
        Decodes the file in imgnorm's place, as for :class:`ImageFiles`.

    Returns
    -------
    image : ndarray of shape (n_channels, height, width)
        A volume has its depth after the channels. Not always contiguous. A masked array if the
        file declares a nodata value or a mask, or has transparency and ``alpha="mask"``.

    Raises
    ------
    OSError
        If the file is missing, empty, truncated, too large, in need of an extra, or not an
        image; or if dropping its alpha would lose data, and ``bands`` does not ask for that.
        Unless the file could not be opened, the error is a ``ValueError`` too.

    Warns
    -----
    DataWarning
        If the file is animated, as only its first frame is read.

    See Also
    --------
    ImageFiles : A lazy sequence of the images in a folder.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from PIL import Image
    >>> from imgnorm import read_image
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "orange.png")
    ...     Image.new("RGB", (6, 4), (255, 128, 0)).save(path)
    ...     image = read_image(path)
    >>> image.shape
    (3, 4, 6)
    >>> image[:, 0, 0]
    array([255, 128,   0], dtype=uint8)
    """
    channels, band_names = parse_bands(bands)
    if band_names:
        raise ValueError("Bands that are named are files of their own: pass them to ImageFiles.")
    options = ReadOptions(mode, alpha, max_bytes, channels, reader, pages, rescale)
    return read_named(path, "the encoded image", options).pixels


def read_named(file: File, label: str, options: ReadOptions) -> Decoded:
    """Read one file. If it has no path, messages call it ``label``."""
    with Storage(max_bytes=options.max_bytes) as storage:
        name = storage.name_of(file, label)
        decoded = decode_file(storage, name, options, options.check_size)
    if decoded.caveat:
        report(options.on_mismatch or "warn", Message(f"{name} ", decoded.caveat))
    return decoded


def decode_file(storage: Storage, path: str, options: ReadOptions, admit: Admit) -> Decoded:
    """Return the whole image. This may run on any thread."""
    with storage.open(path, options.max_bytes) as file:
        if options.reader is None:
            raster = whole_raster(open_stored(file, storage, path, options, admit), admit)
        else:
            raster = _call_reader(options.reader, path if isinstance(file, FileIO) else file)
            admit(raster.colour.nbytes)
        return options.render(raster)


def open_stored(
    file: BinaryIO, storage: Storage, path: str, options: ReadOptions, admit: Admit
) -> Raster | WindowedImage:
    """``open_image``, for the file that ``storage`` has opened at ``path``."""
    read_sidecar = partial(storage.read_sidecar, path, options.max_bytes)
    return open_image(file, admit, options.pages, read_sidecar)


def whole_raster(image: Raster | WindowedImage, admit: Admit) -> Raster:
    if isinstance(image, WindowedImage):
        admit(max(image.nbytes, image.block_bytes))
        image = image.read(*map(range, image.size))
    return image


def _call_reader(reader: Reader, source: str | BinaryIO) -> Raster:
    try:
        image = np.asanyarray(reader(source))
    except (MemoryError, ImportError, Warning):
        raise
    except Exception as error:
        given = "" if isinstance(source, str) else ", given an open binary file,"
        raise BadFile(f"the reader{given} raised {type(error).__name__}: {error}.") from error
    if image.ndim < 2 or image.dtype.kind not in "biuf":
        raise Refusal(
            f"the reader gave {image.dtype} of shape {image.shape}. Make it return an array of "
            "real numbers, with the channels first."
        )
    image = image[None] if image.ndim == 2 else image
    missing = np.ma.getmaskarray(image) if np.ma.isMaskedArray(image) else None
    return Raster(np.ma.getdata(image), missing=missing)
