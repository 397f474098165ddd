"""Saving and loading."""

import os
from typing import Any

from imgnorm._core.saved import FORMAT_VERSION, check_format_version
from imgnorm._formats.atomic import atomic_write
from imgnorm._formats.json_text import read_json
from imgnorm._persistence.document import build, describe
from imgnorm._persistence.values import to_text


def save(normalizer: Any, path: str | os.PathLike[str]) -> None:
    """Write a normaliser as JSON, with all that ``partial_fit`` needs to go on.

    The file has the ``"class"``, its ``"params"``, its ``"fitted"`` attributes, and
    ``"internal"`` state that is not for editing. ``load`` says what may be edited.

    Parameters
    ----------
    normalizer : normaliser
        Fitted or not. For a Pipeline or a subclass, use joblib.
    path : str or path-like
        The file, which is replaced only once the new one is complete.

    Examples
    --------
    >>> import tempfile
    >>> from imgnorm import ZNormalizer, load, save
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(ZNormalizer().fit([[1.0], [3.0]]), f"{folder}/norm.json")
    ...     load(f"{folder}/norm.json").partial_fit([[8.0]]).mean_
    array([4.])
    """
    try:
        document = describe(normalizer)
        build(document)  # never write what could not be read
    except ValueError as error:
        raise ValueError(f"Cannot save this {type(normalizer).__name__}: {error}") from None
    text = to_text({"format": "imgnorm", "version": FORMAT_VERSION, **document})
    with atomic_write(path) as file:
        file.write(text.encode() + b"\n")


def load(path: str | os.PathLike[str]) -> Any:
    """Read a normaliser that ``save`` wrote. It builds only imgnorm's own classes.

    An edit to the file either takes effect or is refused. Parameters may change, but for those
    that decided what was learned, such as ``max_value``. So may the numbers that ``transform``
    reads: ``mean_``, ``scale_``, ``low_``, ``high_`` and ``mean_image_``. That gives a warning,
    because ``partial_fit`` and ``merge`` go on from the data that was seen, not from the edit.
    A new ``nodata`` applies from then on, and does not change what was learned.

    Parameters
    ----------
    path : str or path-like
        The file, in UTF-8 or UTF-16.

    Returns
    -------
    normaliser

    Raises
    ------
    ValueError
        If the file is damaged, contradicts itself, or is from a later version of imgnorm.
    """
    document = read_json(path)
    if not isinstance(document, dict) or document.pop("format", None) != "imgnorm":
        raise ValueError(
            f"{path} is not a file from imgnorm.save. For a model's configuration, use "
            "FixedNormalizer.from_config."
        )
    check_format_version(document.pop("version", None), str(path))
    try:
        return build(document)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"Cannot load {path}: {error}") from None
