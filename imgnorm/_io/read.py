"""Reading one image file into the array that the user asked for.

A decoder gives a ``Raster``, which holds all that the file does. ``ReadOptions.render`` then
applies the parameters of ``read_image`` to it, in the same way for every format.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from io import FileIO
from numbers import Real
from typing import Any, BinaryIO, Literal

import numpy as np

from imgnorm._core.messages import Cure, ForPython, Message, report
from imgnorm._core.parameters import check_choice
from imgnorm._io.array_order import raster_of
from imgnorm._io.bands import parse_bands
from imgnorm._io.decoders import open_image
from imgnorm._io.errors import BadFile, Refusal
from imgnorm._io.raster import (
    Admit,
    Declared,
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

DRAWN_IN_ALPHA = "has its picture in its alpha"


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
    # The setting of the normaliser that is reading the file, or None if the user reads it directly.
    on_mismatch: str | None = None
    # The order of the axes in a .npy file or a reader's array, or None for the channels first.
    layout: str | None = None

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
        if self.reader is not None and _is_opencv_imread(self.reader):
            raise ValueError(
                "cv2.imread gives BGR, but a reader's colours are taken to be RGB, whatever "
                "input_order says. Leave reader out, since imgnorm reads the usual formats itself. "
                "Or pass reader=lambda path: cv2.imread(path)[..., ::-1].transpose(2, 0, 1), "
                "without the transpose if the normaliser's layout has the channels last."
            )

    def check_size(self, nbytes: int) -> None:
        """Refuse a file whose decoded pixels would take more than ``max_bytes``."""
        if nbytes > self.max_bytes:
            cause = (
                f"its header declares {nbytes:,} bytes of pixels, over the limit of "
                f"{int(self.max_bytes):,}. If you trust the file, "
            )
            raise Refusal(Message(cause, Cure("max_bytes", int(nbytes)), "."))

    def render(self, raster: Raster, *, is_whole: bool = True) -> Decoded:
        """Return the upright image, masked if the file can mark pixels as missing.

        ``is_whole`` is False if the raster is only one piece of a large image.
        """
        image = raster.colour
        missing = raster.missing
        declared = raster.declared
        caveat = raster.caveat

        if self.rescale and declared.scales:
            image, declared = _apply_scales(image, declared)
        if self.mode is not None:
            image, missing = self._convert_to_mode(image, missing)

        if raster.alpha is not None:
            if self.alpha == "mask":
                transparent = in_any_channel(raster.alpha == 0)
                missing = transparent if missing is None else missing | transparent
            elif self.alpha == "keep":
                image, missing = _append_alpha(image, missing, raster.alpha)
            elif raster.alpha_may_be_data:
                caveat = self._report_lost_alpha(
                    "has a band marked as alpha that holds data", image
                )
            elif raster.is_georeferenced and not raster.alpha.all():
                # The transparent collar around a scene holds no measurements.
                valid = ~in_any_channel(raster.alpha == 0)
                declared = declared._replace(valid=turn_upright(valid, raster.orientation))
            elif is_whole and self._is_drawn_in_alpha(raster.colour, raster.alpha):
                caveat = self._report_lost_alpha(DRAWN_IN_ALPHA, image)

        image = turn_upright(image, raster.orientation)
        if missing is not None:
            mask = np.empty_like(image, dtype=bool)
            mask[...] = turn_upright(missing, raster.orientation)
            image = np.ma.MaskedArray(image, mask)
        if self.channels is not None:
            image, declared = _select_channels(image, declared, self.channels)
        return Decoded(image, declared, caveat)

    def _convert_to_mode(
        self, image: np.ndarray, missing: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Convert a grey or RGB image, and its mask of missing pixels, to ``mode``."""
        if len(image) not in (1, 3):
            raise Refusal(
                f"mode={self.mode!r} needs a grey or RGB image, but it has {len(image)} bands. "
                "Use mode=None, and pick those that you want with bands."
            )
        if self.mode == "RGB" and len(image) == 1:
            image = image.repeat(3, axis=0)
        elif self.mode == "L" and len(image) == 3:
            image = rgb_to_grey(image)
            if missing is not None:
                missing = in_any_channel(missing)
        return image, missing

    def _is_drawn_in_alpha(self, colour: np.ndarray, alpha: np.ndarray) -> bool:
        """Tell whether only the alpha varies, as in a glyph, so that dropping it leaves a blank."""
        if not _is_uniform(colour) or _is_uniform(alpha):
            return False
        if self.on_mismatch is not None:
            return True
        # Without a normaliser there is no `on_mismatch` to overrule us. So only the surest case
        # counts, in which the one colour is black, white or grey.
        return bool((colour == colour.flat[0]).all())

    def _report_lost_alpha(self, finding: str, image: np.ndarray) -> Message | None:
        """Object to dropping an alpha channel that holds information, as ``finding`` describes.

        A normaliser gets the message back, to act on as its ``on_mismatch`` says. For any other
        reader it is an error.
        """
        if self.channels is not None:
            return None  # The user has chosen which bands to keep.
        caveat = Message(
            f"{finding}, which would be lost. To use it, ",
            Cure("alpha", "keep"),
            ForPython(" to ImageFiles"),
            "; to drop it, ",
            Cure("bands", list(range(len(image)))),
            ".",
        )
        if self.on_mismatch is None:
            raise Refusal(Message("it ", caveat))
        return caveat


def _is_opencv_imread(reader: Reader) -> bool:
    """Tell whether this is ``cv2.imread``. A caller who has it has imported OpenCV already."""
    return reader is getattr(sys.modules.get("cv2"), "imread", None)


def _apply_scales(image: np.ndarray, declared: Declared) -> tuple[np.ndarray, Declared]:
    """Convert each channel to physical units, and withdraw what was declared of the stored ones."""
    pairs = np.array(declared.scales)
    # One number for each channel, which a volume repeats for every slice.
    shape = (-1, 1) if image.ndim == 4 else (-1,)
    image = rescaled(image, scale=pairs[:, 0].reshape(shape), offset=pairs[:, 1].reshape(shape))
    declared = declared._replace(
        scales=None, nodata=None, max_value=None, applied_scales=declared.scales
    )
    return image, declared


def _append_alpha(
    image: np.ndarray, missing: np.ndarray | None, alpha: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """Add alpha as the last channel. It is missing only where every other channel is."""
    if missing is not None:
        missing_colour = np.broadcast_to(missing, image.shape)
        missing_alpha = np.broadcast_to(missing.all(axis=0), alpha.shape)
        missing = np.concatenate([missing_colour, missing_alpha])
    return np.concatenate([image, alpha]), missing


def _is_uniform(image: np.ndarray) -> bool:
    """Tell whether all the pixels have the same colour."""
    first_pixel = image[..., :1, :1]
    # One row usually shows that they do not, which saves a pass over the image.
    middle = image.shape[-2] // 2
    if not (image[..., middle : middle + 1, :] == first_pixel).all():
        return False
    return bool((image == first_pixel).all())


def _select_channels(
    image: np.ndarray, declared: Declared, channels: tuple[int, ...]
) -> tuple[np.ndarray, Declared]:
    """Return these channels of the image in this order, and declare only their scales."""
    if max(channels) >= len(image):
        cause = f"it has no band {max(channels)}, as its {len(image)} are counted from 0. "
        raise Refusal(Message(cause, "Leave it out, or ", Cure("bands"), " that it has."))
    all_scales = declared.scales or ()
    # An alpha channel comes last, and has no scale.
    scales = tuple(all_scales[channel] for channel in channels if channel < len(all_scales))
    return image[list(channels)], declared._replace(scales=scales)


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
        Decodes the file in imgnorm's place, as for :class:`ImageFiles`, to a ``(C, ...)`` array.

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
    options = ReadOptions(
        mode=mode,
        alpha=alpha,
        max_bytes=max_bytes,
        channels=channels,
        reader=reader,
        pages=pages,
        rescale=rescale,
    )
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
    """Open the file at ``path``, and return its whole image. This may run on any thread."""
    with storage.open(path, options.max_bytes) as file:
        if options.reader is None:
            image = open_stored(file, storage, path, options, admit)
            raster = whole_raster(image, admit)
        else:
            is_on_disk = isinstance(file, FileIO)
            array = _call_reader(options.reader, path if is_on_disk else file)
            raster = raster_of(array, options.layout)
            admit(raster.colour.nbytes)
        return options.render(raster)


def open_stored(
    file: BinaryIO, storage: Storage, path: str, options: ReadOptions, admit: Admit
) -> Raster | WindowedImage:
    """Call ``open_image`` on a file that ``storage`` has opened, and let it read sidecar files."""
    read_sidecar = partial(storage.read_sidecar, path, options.max_bytes)
    return open_image(file, admit, options.pages, read_sidecar, options.layout)


def whole_raster(image: Raster | WindowedImage, admit: Admit) -> Raster:
    """Decode all the pixels of an opened image, unless its decoder has done that already."""
    if not isinstance(image, WindowedImage):
        return image
    admit(max(image.nbytes, image.block_bytes))  # A tile may be larger than the image.
    everything = [range(length) for length in image.size]
    return image.read(*everything)


def _call_reader(reader: Reader, source: str | BinaryIO) -> np.ndarray:
    """Decode a file with the user's own ``reader``, and check that it gives an image."""
    try:
        image = np.asanyarray(reader(source))
    except (MemoryError, ImportError, Warning):
        raise  # These are not the file's fault, so they are no reason to skip it.
    except Exception as error:
        # A reader that expects a path fails on a file in an archive or at a URL.
        given = "" if isinstance(source, str) else ", given an open binary file,"
        raise BadFile(f"the reader{given} raised {type(error).__name__}: {error}.") from error

    if image.ndim < 2 or image.dtype.kind not in "biuf":
        raise Refusal(
            f"the reader gave {image.dtype} of shape {image.shape}. Make it return an array of "
            "real numbers, with at least two axes."
        )
    return image
