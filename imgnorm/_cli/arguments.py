"""The commands' arguments and their help. Nothing slow is imported here, so --help is quick."""

import argparse
import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NoReturn

from imgnorm._cli.messages import say
from imgnorm._core.messages import ON_MISMATCH
from imgnorm._core.presets import PRESETS

_PICKLE_WARNING = (
    "A joblib file runs code when it is loaded, so it is opened only with --trust-pickle."
)

# Those of Stretch, whose module would import NumPy.
_STRETCH_NAMES = ("log", "log1p", "db", "sqrt", "asinh")


class _Parser(argparse.ArgumentParser):
    """A parser that reports a mistake in one line, without the whole usage."""

    def error(self, message: str) -> NoReturn:
        say(f"error: {message}. See '{self.prog} --help'.")
        self.exit(2)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Return the name of the ``command``, and the options of the function that runs it."""
    parser = _Parser(
        "imgnorm",
        description="Measure the mean and std of image files, and normalise them.",
        epilog=_PICKLE_WARNING,
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=summary, epilog=_PICKLE_WARNING, allow_abbrev=False
        )

    fit = add_command("fit", "Measure each channel's exact mean and std.")
    _add_reading_arguments(fit)
    _add_fit_arguments(fit)

    apply = add_command("apply", "Write normalised images as float TIFF or NIfTI files.")
    _add_normalizer_arguments(apply)
    _add_reading_arguments(apply)
    _add_apply_arguments(apply)

    show = add_command("show", "Print a normaliser's parameters and statistics.")
    _add_normalizer_arguments(show)

    options = parser.parse_args(list(_with_nodata_joined(argv)))
    if options.command == "fit":
        _check_fit_options(options, fit)
    return options


def _check_fit_options(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    """Exit with an error if the values of fit's flags do not go together."""
    if options.seed is not None and options.sample is None:
        parser.error("--seed needs --sample")
    if options.by and options.sample:
        parser.error("--sample could miss a group, so it does not go with --by")
    if options.percentiles:
        low, high = options.percentiles
        if not 0 <= low < high <= 100:
            parser.error("--percentiles needs 0 <= LOW < HIGH <= 100")


def _add_fit_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", dest="output", type=_parse_text, metavar="FILE", help="save it, as .json or .joblib")
    add(
        "--max-value",
        type=_parse_max_value,
        metavar="auto|N",
        help="the value of full brightness, which pixels are divided by first; auto goes by each "
        "file's bit depth (default: keep the files' units)",
    )
    add(
        "--nodata",
        action="extend",
        type=_parse_nodata,
        metavar="V[,V...]",
        help="leave out pixels of these values, as well as NaN and what a file declares as nodata",
    )
    add(
        "--stretch",
        choices=_STRETCH_NAMES,
        metavar="NAME",
        help=f"apply this curve before measuring: {', '.join(_STRETCH_NAMES)}",
    )
    add("--skip-errors", action="store_true", help="leave out the files that cannot be read")
    add(
        "--max-bytes",
        type=_parse_byte_count,
        default=2**32,
        metavar="N",
        help="refuse a file that takes more memory than this to decode (default: 4 GiB)",
    )
    add("--mask", type=_parse_text, metavar="PATH", help="measure where these files are nonzero")
    add(
        "--sample",
        type=partial(_parse_whole_number, least=1),
        metavar="N",
        help="measure N images, chosen at random, and give standard errors",
    )
    add("--seed", type=_parse_whole_number, metavar="S", help="which sample to take (default: 0)")
    add(
        "--percentiles",
        type=partial(_parse_number, expected="a percentage"),
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="report these percentiles, and make the saved normaliser clip to them",
    )
    add("--json", action="store_true", help="print the result as JSON")
    add("--plot", type=_parse_text, metavar="FILE", help="draw the result, as .png, .pdf or .svg")
    add("--scheduler", type=_parse_text, metavar="ADDRESS", help="fit on this Dask cluster")


def _add_apply_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-o",
        dest="output",
        type=_parse_text,
        required=True,
        metavar="OUT",
        help="the folder to fill",
    )
    add("--inverse", action="store_true", help="turn normalised files back into images")
    add("--overwrite", action="store_true", help="replace files in OUT, but never an input")


def _add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that say which files to read and how, which fit and apply share."""
    add = parser.add_argument
    add(
        "paths",
        nargs="+",
        type=_parse_text,
        metavar="PATH",
        help="a folder, archive, glob, URL or file",
    )
    add(
        "--exclude",
        action="append",
        type=_parse_text,
        metavar="GLOB",
        help='leave out what matches, such as masks or "*_mask.*"; repeat it for several',
    )
    add(
        "--bands",
        type=_parse_bands,
        metavar="LIST",
        help="the channels to use, from 0, such as 3,2,1; or the names that tell the files of one "
        "image apart, such as B04,B03,B02",
    )
    add(
        "--alpha",
        choices=("drop", "keep", "mask"),
        default="drop",
        help="leave transparency out (the default), keep it as a channel, or leave out the "
        "transparent pixels",
    )
    add("--pages", choices=("channels", "depth"), help="what a TIFF's pages are, unless it says")
    add("--rescale", action="store_true", help="apply the scale and offset that GeoTIFFs declare")
    add(
        "--by",
        type=_parse_text,
        metavar="folder|REGEX",
        help="group the files by the folder that holds each, or by what this pattern's first "
        "brackets find in its path",
    )
    add("--on-mismatch", choices=ON_MISMATCH, help="for files that are evidently not as described")


def _add_normalizer_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that name a normaliser, which apply and show share."""
    add = parser.add_argument
    add(
        "source",
        type=_parse_text,
        metavar="NORMALIZER|PRESET",
        help=f"a .json or .joblib file, or one of {', '.join(PRESETS)}",
    )
    add("--trust-pickle", action="store_true", help="open a .joblib file, which can run any code")


def _with_nodata_joined(argv: Sequence[str]) -> Iterator[str]:
    """Rewrite ``--nodata V`` as ``--nodata=V``, or argparse would take -3.4e38 for a flag."""
    words = iter(argv)
    for word in words:
        if word == "--nodata":
            value = next(words, "")
            yield f"--nodata={value}"
        elif word == "--":  # All that follows is a path, whatever it looks like.
            yield word
            yield from words
        else:
            yield word


def _parse_text(text: str) -> str:
    """Refuse an empty argument, since an unset shell variable must not mean the current folder."""
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _parse_number(text: str, expected: str, *, positive: bool = False) -> float:
    """Parse an integer or a float. The error for anything else says what was ``expected``."""
    for number_type in (int, float):  # Integers come first, since a float would round wide ones.
        try:
            number = number_type(text)
        except ValueError:
            continue
        if not positive or 0 < number < math.inf:
            return number
    raise argparse.ArgumentTypeError(f"expected {expected}; got {text!r}")


def _parse_whole_number(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number from {least}; got {text!r}")
    return int(text)


def _parse_bands(text: str) -> list[int] | list[str]:
    """Parse a list of channel numbers, such as 3,2,1, or of names, such as B04,B03."""
    words = [word.strip() for word in text.split(",")]
    has_negative = any(re.fullmatch(r"-\d+", word) for word in words)
    if "" in words or has_negative:
        raise argparse.ArgumentTypeError(f"expected a list such as 3,2,1 or B04,B03; got {text!r}")
    # With a leading zero, as in 01, it is part of a file's name and not a channel's number.
    if all(re.fullmatch(r"0|[1-9]\d*", word) for word in words):
        return [int(word) for word in words]
    return words


def _parse_nodata(text: str) -> list[float]:
    """Parse a list of numbers, and drop NaN from it, which is always left out anyway."""
    numbers = [_parse_number(word, "a number") for word in text.split(",")]
    return [number for number in numbers if not math.isnan(number)]


def _parse_max_value(text: str) -> float | str:
    if text == "auto":
        return text
    return _parse_number(text, "auto or a positive number", positive=True)


def _parse_byte_count(text: str) -> int:
    """Parse a number of bytes, which may be written as a float, such as 8e9."""
    return math.ceil(_parse_number(text, "a positive number of bytes, such as 8e9", positive=True))
