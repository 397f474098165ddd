"""The commands' arguments, and their help."""

import argparse
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

from imgnorm._cli.messages import say
from imgnorm._core.messages import ON_MISMATCH
from imgnorm._core.presets import PRESETS

_PICKLES = "A joblib file runs code when it is loaded, so it is opened only with --trust-pickle."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"error: {message}. See '{self.prog} --help'.")
        self.exit(2)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The ``command``, and the options of the function that runs it."""
    description = "Measure the mean and std of image files, and normalise them."
    parser = _Parser("imgnorm", description=description, epilog=_PICKLES, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    add_command = partial(commands.add_parser, epilog=_PICKLES, allow_abbrev=False)
    for name, summary, add_arguments in (
        ("fit", "Measure each channel's exact mean and std.", _add_fit),
        ("apply", "Write normalised images as float TIFF or NIfTI files.", _add_apply),
        ("show", "Print a normaliser's parameters and statistics.", _add_normalizer),
    ):
        add_arguments(add_command(name, help=summary, description=summary))
    options = parser.parse_args(list(_with_nodata_joined(argv)))
    if options.command == "fit":
        refuse, pair = commands.choices["fit"].error, options.percentiles
        if options.seed is not None and options.sample is None:
            refuse("--seed needs --sample")
        if options.by and options.sample:
            refuse("--sample could miss a group, so it does not go with --by")
        if pair and not 0 <= pair[0] < pair[1] <= 100:
            refuse("--percentiles needs 0 <= LOW < HIGH <= 100")
    return options


def _add_fit(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_reading(parser)
    add("-o", dest="output", type=_text, metavar="FILE", help="save it, as .json or .joblib")
    add(
        "--max-value",
        type=_max_value,
        metavar="auto|N",
        help="the value of full brightness, which pixels are divided by first; auto goes by each "
        "file's bit depth (default: keep the files' units)",
    )
    add(
        "--nodata",
        action="extend",
        type=_nodata,
        metavar="V[,V...]",
        help="leave out pixels of these values, as well as NaN and what a file declares as nodata",
    )
    add("--skip-errors", action="store_true", help="leave out the files that cannot be read")
    add(
        "--max-bytes",
        type=_byte_count,
        default=2**32,
        metavar="N",
        help="refuse a file that takes more memory than this to decode (default: 4 GiB)",
    )
    add("--mask", type=_text, metavar="PATH", help="measure where these files are nonzero")
    add(
        "--sample",
        type=partial(_whole_number, least=1),
        metavar="N",
        help="measure N images, chosen at random, and give standard errors",
    )
    add("--seed", type=_whole_number, metavar="S", help="which sample to take (default: 0)")
    add(
        "--percentiles",
        type=partial(_number, expected="a percentage"),
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="report these percentiles, and make the saved normaliser clip to them",
    )
    add("--json", action="store_true", help="print the result as JSON")
    add("--plot", type=_text, metavar="FILE", help="draw the result, as .png, .pdf or .svg")
    add("--scheduler", type=_text, metavar="ADDRESS", help="fit on this Dask cluster")


def _add_apply(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_normalizer(parser)
    _add_reading(parser)
    add("-o", dest="output", type=_text, required=True, metavar="OUT", help="the folder to fill")
    add("--inverse", action="store_true", help="turn normalised files back into images")
    add("--overwrite", action="store_true", help="replace files in OUT, but never an input")


def _add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", type=_text, metavar="PATH", help="a folder, archive, glob, URL or file")
    add(
        "--exclude",
        action="append",
        type=_text,
        metavar="GLOB",
        help="leave out what matches, such as masks or '*_mask.*'; repeat it for several",
    )
    add(
        "--bands",
        type=_bands,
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
        type=_text,
        metavar="folder|REGEX",
        help="group the files by the folder that holds each, or by what this pattern's first "
        "brackets find in its path",
    )
    add("--on-mismatch", choices=ON_MISMATCH, help="for files that are evidently not as described")


def _add_normalizer(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    sources = f"a .json or .joblib file, or one of {', '.join(PRESETS)}"
    add("source", type=_text, metavar="NORMALIZER|PRESET", help=sources)
    add("--trust-pickle", action="store_true", help="open a .joblib file, which can run any code")


def _with_nodata_joined(argv: Sequence[str]) -> Iterator[str]:
    """argparse takes -3.4e38 for an option, unless it follows an equals sign."""
    words = iter(argv)
    for word in words:
        yield f"{word}={next(words, '')}" if word == "--nodata" else word
        if word == "--":
            yield from words


def _text(text: str) -> str:
    if not text:  # An unset shell variable must not stand for the current folder.
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _number(text: str, expected: str, *, positive: bool = False) -> float:
    for parse_as in (int, float):  # Integers first, since a float would round the widest.
        with suppress(ValueError):
            number = parse_as(text)
            if not positive or 0 < number < math.inf:
                return number
    raise argparse.ArgumentTypeError(f"expected {expected}; got {text!r}")


def _whole_number(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number from {least}; got {text!r}")
    return int(text)


def _bands(text: str) -> list[int] | list[str]:
    """01 is a name, as no channel's number is written so."""
    words = [word.strip() for word in text.split(",")]
    if not all(words) or any(re.fullmatch(r"-\d+", word) for word in words):
        raise argparse.ArgumentTypeError(f"expected a list such as 3,2,1 or B04,B03; got {text!r}")
    are_numbers = all(re.fullmatch(r"0|[1-9]\d*", word) for word in words)
    return list(map(int, words)) if are_numbers else words


def _nodata(text: str) -> list[float]:
    numbers = [_number(word, "a number") for word in text.split(",")]
    return [number for number in numbers if not math.isnan(number)]  # NaN is always left out.


def _max_value(text: str) -> float | str:
    return text if text == "auto" else _number(text, "auto or a positive number", positive=True)


def _byte_count(text: str) -> int:
    return math.ceil(_number(text, "a positive number of bytes, such as 8e9", positive=True))
